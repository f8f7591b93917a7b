// RUN: hlopass run %s --passes 'find-nans{by-location=true}' | filecheck %s

// Of the ops of one location, only what leaves them is looked at. A composite stays, as one op.
// CHECK-LABEL: func.func @main
// CHECK-NEXT:    stablehlo.log
// CHECK-NEXT:    %[[SAFE:.*]] = stablehlo.select
// CHECK:         stablehlo.compare NE, %[[SAFE]], %[[SAFE]]
// CHECK:         %[[ROOT:.*]] = stablehlo.composite "my.root"
// CHECK:         stablehlo.compare NE, %[[ROOT]], %[[ROOT]]
func.func @main(%x: tensor<4xf32>, %keep: tensor<4xi1>) -> tensor<4xf32> {
  %log = stablehlo.log %x : tensor<4xf32> loc("model.py":1:1)
  %safe = stablehlo.select %keep, %log, %x : tensor<4xi1>, tensor<4xf32> loc("model.py":1:1)
  %y = stablehlo.composite "my.root" %safe {decomposition = @root} : (tensor<4xf32>) -> tensor<4xf32>
  return %y : tensor<4xf32>
}

func.func private @root(%x: tensor<4xf32>) -> tensor<4xf32> {
  %0 = stablehlo.sqrt %x : tensor<4xf32>
  return %0 : tensor<4xf32>
}
