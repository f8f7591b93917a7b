// RUN: hlopass run %s --passes refine-shapes --arg-types 'tensor<6x2xf32>' --split-input-file | filecheck %s

// Sizes reach callees and dynamic ops, a passing assertion goes, and the signature keeps its attributes.
// CHECK-LABEL: module @polymorphic {
// CHECK:       func.func @main(%arg0: tensor<6x2xf32> {jax.buffer_donor = true}) -> tensor<6xf32>
// CHECK-NOT:     shape_assertion
// CHECK:         stablehlo.iota dim = 0 : tensor<6xf32>
module @polymorphic attributes {jax.uses_shape_polymorphism = true} {
  func.func @main(%x: tensor<?x2xf32> {jax.buffer_donor = true}) -> tensor<?xf32> {
    %n = stablehlo.get_dimension_size %x, dim = 0 : (tensor<?x2xf32>) -> tensor<i32>
    %one = stablehlo.constant dense<1> : tensor<i32>
    %is_positive = stablehlo.compare GE, %n, %one : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.custom_call @shape_assertion(%is_positive) {api_version = 2 : i32, error_message = "n is 0", has_side_effect = true} : (tensor<i1>) -> ()
    %y = call @ramp(%n) : (tensor<i32>) -> tensor<?xf32>
    return %y : tensor<?xf32>
  }
  func.func private @ramp(%n: tensor<i32> {jax.global_constant = "n"}) -> tensor<?xf32> {
    %shape = stablehlo.reshape %n : (tensor<i32>) -> tensor<1xi32>
    %y = stablehlo.dynamic_iota %shape, dim = 0 : (tensor<1xi32>) -> tensor<?xf32>
    return %y : tensor<?xf32>
  }
}

// -----

// The entry may have any name. A nested kernel waits for its sites.
// CHECK-LABEL: module @with_kernel
// CHECK-NEXT:  func.func @{{.*}}(%arg0: tensor<6x2xf32>) -> tensor<6x2xf32>
// CHECK:       module @k
// CHECK-NEXT:    func.func @main(%arg0: tensor<?xf32>)
module @with_kernel {
  func.func @forward(%x: tensor<?x?xf32>) -> tensor<?x?xf32> {
    %y = stablehlo.sine %x : tensor<?x?xf32>
    return %y : tensor<?x?xf32>
  }
  module @k {
    func.func @main(%x: tensor<?xf32>) -> tensor<?xf32> {
      return %x : tensor<?xf32>
    }
  }
}
