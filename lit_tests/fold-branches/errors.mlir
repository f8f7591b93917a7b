// RUN: hlopass run %s --passes fold-branches --split-input-file --verify-diagnostics

// expected-error @below {{recursive calls, which XLA cannot compile: @main -> @main}}
func.func @main(%x: tensor<i1>) -> tensor<i1> {
  %true = stablehlo.constant dense<true> : tensor<i1>
  %y = call @main(%true) : (tensor<i1>) -> tensor<i1>
  %z = stablehlo.select %x, %y, %x : tensor<i1>, tensor<i1>
  return %z : tensor<i1>
}
