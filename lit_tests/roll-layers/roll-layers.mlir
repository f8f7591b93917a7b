// RUN: hlopass run %s --passes roll-layers | %golden
// RUN: hlopass run %s --passes 'roll-layers{stack-arguments}' | filecheck %s
// RUN: hlopass run %s --passes 'roll-layers{min-layers=4}' | filecheck %s --check-prefix FEW

// CHECK:     @main(%arg0: tensor<4xf32>, %arg1: tensor<3x4xf32> {hlopass.stacked_from = [1, 2, 3], mhlo.sharding = "{devices=[1,2]<=[2]}"})
// CHECK-NOT: concatenate
// CHECK:     stablehlo.while
// CHECK:       stablehlo.dynamic_slice %arg1
// CHECK:       stablehlo.tanh
// CHECK-NOT: stablehlo.tanh

// FEW-NOT: stablehlo.while
func.func @main(
    %x: tensor<4xf32>,
    %w0: tensor<4xf32> {mhlo.sharding = "{devices=[2]0,1}"},
    %w1: tensor<4xf32> {mhlo.sharding = "{devices=[2]0,1}"},
    %w2: tensor<4xf32> {mhlo.sharding = "{devices=[2]0,1}"}
) -> tensor<4xf32> {
  %0 = stablehlo.multiply %x, %w0 : tensor<4xf32>
  %1 = stablehlo.tanh %0 : tensor<4xf32>
  %2 = stablehlo.multiply %1, %w1 : tensor<4xf32>
  %3 = stablehlo.tanh %2 : tensor<4xf32>
  %4 = stablehlo.multiply %3, %w2 : tensor<4xf32>
  %5 = stablehlo.tanh %4 : tensor<4xf32>
  return %5 : tensor<4xf32>
}
