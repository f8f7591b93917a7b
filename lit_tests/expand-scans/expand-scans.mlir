// Older jaxlibs cannot parse the op.
// RUN: python -c "import jaxlib.mlir.dialects.chlo as c; exit(hasattr(c, 'ScanOp'))" || hlopass run %s --passes expand-scans | filecheck %s

// CHECK:      stablehlo.reduce_window"(%arg0, %{{.*}}) <{padding = dense<{{..}}0, 0], [7, 0]]> : tensor<2x2xi64>, window_dimensions = array<i64: 1, 8>}>
// CHECK-NOT:  chlo.scan
func.func @main(%x: tensor<4x8xf32>) -> tensor<4x8xf32> {
  %zeros = stablehlo.constant dense<0.0> : tensor<4xf32>
  %y:2 = chlo.scan(%x) inits (%zeros) dimension=1 attributes {is_associative = true, is_reverse = false} {
  ^bb0(%input: tensor<4xf32>, %carry: tensor<4xf32>):
    %sum = stablehlo.add %input, %carry : tensor<4xf32>
    stablehlo.return %sum, %sum : tensor<4xf32>, tensor<4xf32>
  } : (tensor<4x8xf32>, tensor<4xf32>) -> (tensor<4x8xf32>, tensor<4xf32>)
  return %y#0 : tensor<4x8xf32>
}
