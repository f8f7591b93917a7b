// RUN: hlopass run %s --passes 'raise-attention{lower=false}' -o %t
// RUN: filecheck %s --check-prefix RAISED < %t
// RUN: hlopass run %t --passes lower-attention | filecheck %s

// RAISED: stablehlo.composite "hlopass.attention"
// RAISED-SAME: empty_rows = "impossible"
// CHECK-NOT: stablehlo.composite
// CHECK: tpu_custom_call
func.func @main(%q: tensor<128x16xf32>, %k: tensor<128x16xf32>, %v: tensor<128x16xf32>) -> tensor<128x16xf32> {
  %s = stablehlo.dot_general %q, %k, contracting_dims = [1] x [1] : (tensor<128x16xf32>, tensor<128x16xf32>) -> tensor<128x128xf32>
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %e = stablehlo.exponential %s : tensor<128x128xf32>
  %sum = stablehlo.reduce(%e init: %zero) applies stablehlo.add across dimensions = [1] : (tensor<128x128xf32>, tensor<f32>) -> tensor<128xf32>
  %sums = stablehlo.broadcast_in_dim %sum, dims = [0] : (tensor<128xf32>) -> tensor<128x128xf32>
  %p = stablehlo.divide %e, %sums : tensor<128x128xf32>
  %o = stablehlo.dot_general %p, %v, contracting_dims = [1] x [0] : (tensor<128x128xf32>, tensor<128x16xf32>) -> tensor<128x16xf32>
  return %o : tensor<128x16xf32>
}
