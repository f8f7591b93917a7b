// RUN: hlopass run %s --passes 'chunk-loss{count=2}' --check | filecheck %s

// CHECK-NOT: tensor<8x32xf32>
// CHECK:     stablehlo.while
// CHECK:     stablehlo.dot_general {{.*}} -> tensor<4x32xf32>
// CHECK-NOT: tensor<8x32xf32>
func.func @main(%h: tensor<8x4xf32> {hlopass.role = "data"}, %w: tensor<4x32xf32> {hlopass.role = "weight"}) -> tensor<8xf32> {
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %0 = stablehlo.dot_general %h, %w, contracting_dims = [1] x [0] : (tensor<8x4xf32>, tensor<4x32xf32>) -> tensor<8x32xf32>
  %1 = stablehlo.exponential %0 : tensor<8x32xf32>
  %2 = stablehlo.reduce(%1 init: %zero) applies stablehlo.add across dimensions = [1] : (tensor<8x32xf32>, tensor<f32>) -> tensor<8xf32>
  %3 = stablehlo.log %2 : tensor<8xf32>
  return %3 : tensor<8xf32>
}
