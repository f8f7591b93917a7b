// RUN: hlopass run %s --passes 'set-target{target=cpu},lower-ragged-dots' | filecheck %s

// One batched matmul takes the first rows of each group, and a loop the rest.
// CHECK-NOT: chlo.ragged_dot
// CHECK:     stablehlo.dot_general {{.*}} batching_dims = [0] x [0]
// CHECK:     stablehlo.while
// CHECK-NOT: chlo.ragged_dot
func.func @main(%rows: tensor<6x4xf32>, %matrices: tensor<2x4x3xf32>, %sizes: tensor<2xi32>) -> tensor<6x3xf32> {
  %0 = "chlo.ragged_dot"(%rows, %matrices, %sizes) {ragged_dot_dimension_numbers = #chlo.ragged_dot<lhs_batching_dimensions = [], rhs_batching_dimensions = [], lhs_contracting_dimensions = [1], rhs_contracting_dimensions = [1], lhs_ragged_dimensions = [0], rhs_group_dimensions = [0]>} : (tensor<6x4xf32>, tensor<2x4x3xf32>, tensor<2xi32>) -> tensor<6x3xf32>
  return %0 : tensor<6x3xf32>
}
