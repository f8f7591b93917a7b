// RUN: hlopass run %s --passes refine-shapes --arg-types 'tensor<5xf32>' --split-input-file --verify-diagnostics
// RUN: not hlopass run %s --arg-types '5xf32' --split-input-file 2>&1 | filecheck %s

// CHECK: cannot read '5xf32' as types, such as

// expected-error @below {{@main takes (tensor<?xi32>), not (tensor<5xf32>)}}
func.func @main(%x: tensor<?xi32>) {
  return
}

// -----

// expected-error @below {{@main takes (tensor<4xf32>), not (tensor<5xf32>)}}
func.func @main(%x: tensor<4xf32>) {
  return
}

// -----

// expected-error @below {{@main takes (tensor<?xf32>, tensor<?xf32>), not (tensor<5xf32>)}}
func.func @main(%x: tensor<?xf32>, %y: tensor<?xf32>) {
  return
}

// -----

func.func @main(%x: tensor<?xf32>) {
  %n = stablehlo.get_dimension_size %x, dim = 0 : (tensor<?xf32>) -> tensor<i32>
  %eight = stablehlo.constant dense<8> : tensor<i32>
  %is_enough = stablehlo.compare GE, %n, %eight : (tensor<i32>, tensor<i32>) -> tensor<i1>
  // expected-error @below {{cannot refine the shapes for (tensor<5xf32>): the size 5 is less than 8}}
  stablehlo.custom_call @shape_assertion(%is_enough, %n) {api_version = 2 : i32, error_message = "the size {0} is less than 8", has_side_effect = true} : (tensor<i1>, tensor<i32>) -> ()
  return
}

// -----

func.func @main(%x: tensor<?xf32>) -> tensor<?xf32> {
  // expected-error @below {{cannot refine the shapes for (tensor<5xf32>): 'stablehlo.custom_call' op has dynamic shapes}}
  %y = stablehlo.custom_call @opaque(%x) : (tensor<?xf32>) -> tensor<?xf32>
  return %y : tensor<?xf32>
}
