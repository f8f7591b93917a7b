// RUN: hlopass run %s --passes 'roll-layers{min-layers=1}' --verify-diagnostics

// expected-error @unknown {{min-layers must be at least 2}}
func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  return %x : tensor<4xf32>
}
