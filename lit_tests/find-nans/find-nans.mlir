// RUN: hlopass run %s --split-input-file --verify-diagnostics --passes find-nans | filecheck %s

// A NaN that a select would hide is seen, in the one extra result. What only moves values is not looked at.
// CHECK-LABEL: module @hidden
// CHECK:         -> (tensor<4xf32>, tensor<1xi32> {jax.result_info = "first_nan"})
// CHECK:         %[[LOG:.*]] = stablehlo.log %arg0
// CHECK:         stablehlo.compare NE, %[[LOG]], %[[LOG]]
// CHECK:         stablehlo.reverse
// CHECK-NEXT:    stablehlo.select
// CHECK:         stablehlo.compare NE, %arg0, %arg0
module @hidden {
  func.func @main(%x: tensor<4xf32>, %keep: tensor<4xi1>) -> tensor<4xf32> {
    %log = stablehlo.log %x : tensor<4xf32>
    %reversed = stablehlo.reverse %log, dims = [0] : tensor<4xf32>
    %y = stablehlo.select %keep, %reversed, %x : tensor<4xi1>, tensor<4xf32>
    return %y : tensor<4xf32>
  }
}

// -----

// Calls and composites share a copy of their function, which also returns its path.
// CHECK-LABEL: module @calls
// CHECK:         call @root_watched(%arg0) : (tensor<f32>) -> (tensor<f32>, tensor<1xi32>)
// CHECK:         call @root_watched(%{{.*}}#0) : (tensor<f32>) -> (tensor<f32>, tensor<1xi32>)
// CHECK:         return {{.*}} : tensor<f32>, tensor<2xi32>
// CHECK-NOT:   @root(
// CHECK:       func.func private @root_watched
// CHECK:         stablehlo.compare NE, %0, %0
module @calls {
  func.func @main(%x: tensor<f32>) -> tensor<f32> {
    %0 = call @root(%x) : (tensor<f32>) -> tensor<f32>
    %1 = stablehlo.composite "my.root" %0 {decomposition = @root} : (tensor<f32>) -> tensor<f32>
    return %1 : tensor<f32>
  }
  func.func private @root(%x: tensor<f32>) -> tensor<f32> {
    %0 = stablehlo.sqrt %x : tensor<f32>
    return %0 : tensor<f32>
  }
}

// -----

// A loop carries the iteration and its body's path. Its condition is repeated where it can be looked at.
// CHECK-LABEL: module @loop
// CHECK:         stablehlo.constant dense<[-1, 2147483647]>
// CHECK:         stablehlo.while({{.*}}) : tensor<f32>, tensor<2xi32>
// CHECK:         } do {
// CHECK-NEXT:      %[[ROOT:.*]] = stablehlo.sqrt
// CHECK:           stablehlo.compare NE, %[[ROOT]], %[[ROOT]]
// CHECK:           stablehlo.return {{.*}} : tensor<f32>, tensor<2xi32>
// CHECK:         stablehlo.sqrt %{{.*}}#0
// CHECK:         return {{.*}} : tensor<f32>, tensor<3xi32>
module @loop {
  func.func @main(%x: tensor<f32>) -> tensor<f32> {
    %y = stablehlo.while(%value = %x) : tensor<f32> cond {
      %root = stablehlo.sqrt %value : tensor<f32>
      %goes_on = stablehlo.compare LT, %root, %value : (tensor<f32>, tensor<f32>) -> tensor<i1>
      stablehlo.return %goes_on : tensor<i1>
    } do {
      %next = stablehlo.log %value : tensor<f32>
      stablehlo.return %next : tensor<f32>
    }
    return %y : tensor<f32>
  }
}

// -----

// A branch that is not taken has found nothing.
// CHECK-LABEL: module @branch
// CHECK:         stablehlo.if
// CHECK:           stablehlo.return {{.*}} : tensor<f32>, tensor<1xi32>
// CHECK:           %[[NONE:.*]] = stablehlo.constant dense<2147483647> : tensor<1xi32>
// CHECK-NEXT:      stablehlo.return %arg0, %[[NONE]]
module @branch {
  func.func @main(%x: tensor<f32>, %which: tensor<i1>) -> tensor<f32> {
    %y = "stablehlo.if"(%which) ({
      %log = stablehlo.log %x : tensor<f32>
      stablehlo.return %log : tensor<f32>
    }, {
      stablehlo.return %x : tensor<f32>
    }) : (tensor<i1>) -> tensor<f32>
    return %y : tensor<f32>
  }
}

// -----

// Each device of a manual region has a path, and the least is kept.
// CHECK-LABEL: module @manual
// CHECK:         out_shardings=[<@mesh, [{"x"}]>, <@mesh, [{"x"}, {}]>]
// CHECK:         applies stablehlo.minimum across dimensions = [0] : (tensor<2x1xi32>, tensor<i32>) -> tensor<1xi32>
module @manual {
  sdy.mesh @mesh = <["x"=2]>
  func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
    %y = sdy.manual_computation(%x) in_shardings=[<@mesh, [{"x"}]>] out_shardings=[<@mesh, [{"x"}]>]
        manual_axes={"x"} (%part: tensor<2xf32>) {
      %log = stablehlo.log %part : tensor<2xf32>
      sdy.return %log : tensor<2xf32>
    } : (tensor<4xf32>) -> tensor<4xf32>
    return %y : tensor<4xf32>
  }
}

// -----

sdy.mesh @mesh = <["x"=2]>
func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  // expected-error @below {{cannot look for NaNs in a value that is unreduced}}
  %y = stablehlo.add %x, %x {sdy.sharding = #sdy.sharding_per_value<[<@mesh, [{}], unreduced={"x"}>]>} : tensor<4xf32>
  return %y : tensor<4xf32>
}
