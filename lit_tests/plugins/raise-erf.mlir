// RUN: hlopass run %s --plugin %S/../../examples/raise_erf.py --passes raise-erf,cleanup | filecheck %s

// CHECK:      %[[ERF:.*]] = chlo.erf %arg0
// CHECK-NEXT: stablehlo.custom_call @mhlo.tan(%[[ERF]])
func.func @main(%x: tensor<8xf32>) -> tensor<8xf32> {
  %0 = stablehlo.custom_call @mhlo.erf(%x) {mhlo.attributes = {}, mhlo.version = 1 : i64} : (tensor<8xf32>) -> tensor<8xf32>
  %1 = stablehlo.custom_call @mhlo.tan(%0) : (tensor<8xf32>) -> tensor<8xf32>
  return %1 : tensor<8xf32>
}
