// RUN: hlopass run %s --passes unroll-layers --check | filecheck %s

// This is the gradient of a scan over three layers. No loop is left, and no stack of activations.
// CHECK-NOT: stablehlo.while
// CHECK-NOT: tensor<3x4x2xf32>
// CHECK:     stablehlo.concatenate {{.*}} -> tensor<3x2x2xf32>
module @"<lambda>" attributes {mhlo.num_partitions = 1 : i32, mhlo.num_replicas = 1 : i32} {
  func.func public @main(%arg0: tensor<3x2x2xf32> {hlopass.name = "w", tf.aliasing_output = 0 : i32}, %arg1: tensor<4x2xf32> {hlopass.name = "x"}) -> (tensor<3x2x2xf32> {jax.result_info = "result"}) {
    %cst = stablehlo.constant dense<0.000000e+00> : tensor<3x4x2xf32>
    %c = stablehlo.constant dense<0> : tensor<i32>
    %0:4 = stablehlo.while(%iterArg = %arg0, %iterArg_2 = %c, %iterArg_3 = %arg1, %iterArg_4 = %cst) : tensor<3x2x2xf32>, tensor<i32>, tensor<4x2xf32>, tensor<3x4x2xf32>
    cond {
      %c_5 = stablehlo.constant dense<3> : tensor<i32>
      %3 = stablehlo.compare LT, %iterArg_2, %c_5, SIGNED : (tensor<i32>, tensor<i32>) -> tensor<i1>
      stablehlo.return %3 : tensor<i1>
    } do {
      %c_5 = stablehlo.constant dense<0> : tensor<i32>
      %3 = stablehlo.dynamic_slice %iterArg, %iterArg_2, %c_5, %c_5, sizes = [1, 2, 2] : (tensor<3x2x2xf32>, tensor<i32>, tensor<i32>, tensor<i32>) -> tensor<1x2x2xf32>
      %4 = stablehlo.reshape %3 : (tensor<1x2x2xf32>) -> tensor<2x2xf32>
      %5 = stablehlo.dot_general %iterArg_3, %4, contracting_dims = [1] x [0], precision = [DEFAULT, DEFAULT] : (tensor<4x2xf32>, tensor<2x2xf32>) -> tensor<4x2xf32>
      %6 = stablehlo.broadcast_in_dim %iterArg_3, dims = [1, 2] : (tensor<4x2xf32>) -> tensor<1x4x2xf32>
      %7 = stablehlo.dynamic_update_slice %iterArg_4, %6, %iterArg_2, %c_5, %c_5 : (tensor<3x4x2xf32>, tensor<1x4x2xf32>, tensor<i32>, tensor<i32>, tensor<i32>) -> tensor<3x4x2xf32>
      %c_6 = stablehlo.constant dense<1> : tensor<i32>
      %8 = stablehlo.add %iterArg_2, %c_6 : tensor<i32>
      stablehlo.return %iterArg, %8, %5, %7 : tensor<3x2x2xf32>, tensor<i32>, tensor<4x2xf32>, tensor<3x4x2xf32>
    }
    %cst_0 = stablehlo.constant dense<1.000000e+00> : tensor<4x2xf32>
    %cst_1 = stablehlo.constant dense<0.000000e+00> : tensor<3x2x2xf32>
    %1:5 = stablehlo.while(%iterArg = %arg0, %iterArg_2 = %0#3, %iterArg_3 = %c, %iterArg_4 = %cst_0, %iterArg_5 = %cst_1) : tensor<3x2x2xf32>, tensor<3x4x2xf32>, tensor<i32>, tensor<4x2xf32>, tensor<3x2x2xf32>
    cond {
      %c_6 = stablehlo.constant dense<3> : tensor<i32>
      %3 = stablehlo.compare LT, %iterArg_3, %c_6, SIGNED : (tensor<i32>, tensor<i32>) -> tensor<i1>
      stablehlo.return %3 : tensor<i1>
    } do {
      %c_6 = stablehlo.constant dense<3> : tensor<i32>
      %3 = stablehlo.subtract %c_6, %iterArg_3 : tensor<i32>
      %c_7 = stablehlo.constant dense<1> : tensor<i32>
      %4 = stablehlo.subtract %3, %c_7 : tensor<i32>
      %c_8 = stablehlo.constant dense<0> : tensor<i32>
      %5 = stablehlo.dynamic_slice %iterArg, %4, %c_8, %c_8, sizes = [1, 2, 2] : (tensor<3x2x2xf32>, tensor<i32>, tensor<i32>, tensor<i32>) -> tensor<1x2x2xf32>
      %6 = stablehlo.reshape %5 : (tensor<1x2x2xf32>) -> tensor<2x2xf32>
      %7 = stablehlo.dynamic_slice %iterArg_2, %4, %c_8, %c_8, sizes = [1, 4, 2] : (tensor<3x4x2xf32>, tensor<i32>, tensor<i32>, tensor<i32>) -> tensor<1x4x2xf32>
      %8 = stablehlo.reshape %7 : (tensor<1x4x2xf32>) -> tensor<4x2xf32>
      %9 = stablehlo.dot_general %8, %iterArg_4, contracting_dims = [0] x [0], precision = [DEFAULT, DEFAULT] : (tensor<4x2xf32>, tensor<4x2xf32>) -> tensor<2x2xf32>
      %10 = stablehlo.dot_general %iterArg_4, %6, contracting_dims = [1] x [1], precision = [DEFAULT, DEFAULT] : (tensor<4x2xf32>, tensor<2x2xf32>) -> tensor<4x2xf32>
      %11 = stablehlo.broadcast_in_dim %9, dims = [1, 2] : (tensor<2x2xf32>) -> tensor<1x2x2xf32>
      %12 = stablehlo.dynamic_update_slice %iterArg_5, %11, %4, %c_8, %c_8 : (tensor<3x2x2xf32>, tensor<1x2x2xf32>, tensor<i32>, tensor<i32>, tensor<i32>) -> tensor<3x2x2xf32>
      %13 = stablehlo.add %iterArg_3, %c_7 : tensor<i32>
      stablehlo.return %iterArg, %iterArg_2, %13, %10, %12 : tensor<3x2x2xf32>, tensor<3x4x2xf32>, tensor<i32>, tensor<4x2xf32>, tensor<3x2x2xf32>
    }
    %2 = stablehlo.subtract %arg0, %1#4 : tensor<3x2x2xf32>
    return %2 : tensor<3x2x2xf32>
  }
}
