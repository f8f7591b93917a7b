// RUN: hlopass run %s --passes 'set-target{target=h100:1},roll-layers{if-it-pays stack-arguments}' | filecheck %s
// RUN: hlopass run %s --passes 'set-target{target=h100:1 memory=least},roll-layers{if-it-pays stack-arguments}' | filecheck %s --check-prefix LEAST

// CHECK-NOT: stablehlo.while
// CHECK:     return
// LEAST:     stablehlo.while
func.func @main(%x: tensor<4x4xf32>, %a: tensor<4x4xf32>, %b: tensor<4x4xf32>, %c: tensor<4x4xf32>) -> tensor<4x4xf32> {
  %0 = stablehlo.dot_general %x, %a, contracting_dims = [1] x [0] : (tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4x4xf32>
  %1 = stablehlo.tanh %0 : tensor<4x4xf32>
  %2 = stablehlo.dot_general %1, %b, contracting_dims = [1] x [0] : (tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4x4xf32>
  %3 = stablehlo.tanh %2 : tensor<4x4xf32>
  %4 = stablehlo.dot_general %3, %c, contracting_dims = [1] x [0] : (tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4x4xf32>
  %5 = stablehlo.tanh %4 : tensor<4x4xf32>
  return %5 : tensor<4x4xf32>
}
