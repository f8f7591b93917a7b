// RUN: hlopass run %s --passes sink-broadcasts | filecheck %s

// CHECK-NOT:  stablehlo.broadcast_in_dim
// CHECK:      stablehlo.while
// CHECK:      } do {
// CHECK-NEXT: stablehlo.broadcast_in_dim %arg1
// CHECK-NEXT: stablehlo.convert
func.func @main(%x: tensor<8x4xf32>, %row: tensor<4xbf16>, %go: tensor<i1>) -> tensor<8x4xf32> {
  %0 = stablehlo.broadcast_in_dim %row, dims = [1] : (tensor<4xbf16>) -> tensor<8x4xbf16>
  %1 = stablehlo.convert %0 : (tensor<8x4xbf16>) -> tensor<8x4xf32>
  %2:2 = stablehlo.while(%y = %x, %more = %go) : tensor<8x4xf32>, tensor<i1> cond {
    stablehlo.return %more : tensor<i1>
  } do {
    %3 = stablehlo.multiply %y, %1 : tensor<8x4xf32>
    %4 = stablehlo.not %more : tensor<i1>
    stablehlo.return %3, %4 : tensor<8x4xf32>, tensor<i1>
  }
  return %2#0 : tensor<8x4xf32>
}
