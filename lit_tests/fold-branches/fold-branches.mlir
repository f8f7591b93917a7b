// RUN: hlopass run %s --passes fold-branches | filecheck %s

// CHECK-LABEL: func.func @case_out_of_range_takes_the_last
// CHECK-NEXT:    stablehlo.cosine
// CHECK-NEXT:    return
func.func @case_out_of_range_takes_the_last(%x: tensor<f32>) -> tensor<f32> {
  %index = stablehlo.constant dense<-2> : tensor<i32>
  %y = "stablehlo.case"(%index) ({
    stablehlo.return %x : tensor<f32>
  }, {
    %0 = stablehlo.cosine %x : tensor<f32>
    stablehlo.return %0 : tensor<f32>
  }) : (tensor<i32>) -> tensor<f32>
  return %y : tensor<f32>
}

// CHECK-LABEL: func.func @one_branch_decides_the_next
// CHECK-NEXT:    return %arg1
func.func @one_branch_decides_the_next(%x: tensor<f32>, %y: tensor<f32>, %unknown: tensor<i1>) -> tensor<f32> {
  %false = stablehlo.constant dense<false> : tensor<i1>
  %p = "stablehlo.if"(%false) ({
    stablehlo.return %unknown : tensor<i1>
  }, {
    stablehlo.return %false : tensor<i1>
  }) : (tensor<i1>) -> tensor<i1>
  %z = stablehlo.select %p, %x, %y : tensor<i1>, tensor<f32>
  return %z : tensor<f32>
}

// CHECK-LABEL: func.func @huge_masks_are_never_built
// CHECK-NEXT:    return %arg1
!huge = tensor<1000000x1000000xf32>
!mask = tensor<1000000x1000000xi1>
func.func @huge_masks_are_never_built(%x: !huge, %y: !huge) -> !huge {
  %true = stablehlo.constant dense<true> : tensor<i1>
  %broadcast = stablehlo.broadcast_in_dim %true, dims = [] : (tensor<i1>) -> !mask
  %splat = stablehlo.constant dense<true> : !mask
  %p = stablehlo.xor %broadcast, %splat : !mask
  %z = stablehlo.select %p, %x, %y : !mask, !huge
  return %z : !huge
}

// CHECK-LABEL: func.func @undecided
// CHECK-COUNT-3: stablehlo.select
func.func @undecided(%x: tensor<2xf32>, %y: tensor<2xf32>, %any: tensor<?xf32>) -> (tensor<2xf32>, tensor<2xf32>, tensor<?xf32>) {
  %mixed = stablehlo.constant dense<[true, false]> : tensor<2xi1>
  %0 = stablehlo.select %mixed, %x, %y : tensor<2xi1>, tensor<2xf32>
  %elided = stablehlo.constant dense_resource<__elided__> : tensor<2xi1>
  %1 = stablehlo.select %elided, %x, %y : tensor<2xi1>, tensor<2xf32>
  %true = stablehlo.constant dense<true> : tensor<i1>
  %2 = stablehlo.select %true, %x, %any : (tensor<i1>, tensor<2xf32>, tensor<?xf32>) -> tensor<?xf32>
  return %0, %1, %2 : tensor<2xf32>, tensor<2xf32>, tensor<?xf32>
}

// CHECK-LABEL: func.func @a_call_is_inlined_only_if_that_decides_a_branch
// CHECK-NEXT:    %[[ZERO:.*]] = stablehlo.constant
// CHECK-NEXT:    %[[Y:.*]] = call @where(%arg1, %arg0, %[[ZERO]])
// CHECK-NEXT:    return %[[Y]]
func.func @a_call_is_inlined_only_if_that_decides_a_branch(%x: tensor<f32>, %p: tensor<i1>) -> tensor<f32> {
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %true = stablehlo.constant dense<true> : tensor<i1>
  %y = call @where(%p, %x, %zero) : (tensor<i1>, tensor<f32>, tensor<f32>) -> tensor<f32>
  %z = call @where(%true, %y, %zero) : (tensor<i1>, tensor<f32>, tensor<f32>) -> tensor<f32>
  return %z : tensor<f32>
}
func.func private @where(%p: tensor<i1>, %x: tensor<f32>, %y: tensor<f32>) -> tensor<f32> {
  %z = stablehlo.select %p, %x, %y : tensor<i1>, tensor<f32>
  return %z : tensor<f32>
}

// CHECK-LABEL: func.func @a_callee_with_a_sharding_is_specialized
// CHECK:         call @sharded_where_1
// CHECK:       func.func private @sharded_where_1({{.*}}{mhlo.sharding = "{devices=[2]0,1}"}
// CHECK-NEXT:    return %arg2
func.func @a_callee_with_a_sharding_is_specialized(%x: tensor<2xf32>, %y: tensor<2xf32>) -> tensor<2xf32> {
  %false = stablehlo.constant dense<false> : tensor<i1>
  %p = stablehlo.broadcast_in_dim %false, dims = [] : (tensor<i1>) -> tensor<2xi1>
  %z = call @sharded_where(%p, %x, %y) : (tensor<2xi1>, tensor<2xf32>, tensor<2xf32>) -> tensor<2xf32>
  return %z : tensor<2xf32>
}
func.func private @sharded_where(%p: tensor<2xi1>, %x: tensor<2xf32>, %y: tensor<2xf32> {mhlo.sharding = "{devices=[2]0,1}"}) -> tensor<2xf32> {
  %z = stablehlo.select %p, %x, %y : tensor<2xi1>, tensor<2xf32>
  return %z : tensor<2xf32>
}
