// RUN: hlopass run %s --passes cleanup --split-input-file | filecheck %s

// Dead chains go, in regions too, and then the functions that only they called.
// CHECK-LABEL: module @dead
// CHECK-NEXT:    func.func @main
// CHECK-NEXT:      "stablehlo.case"
// CHECK-NEXT:        stablehlo.return %arg0
// CHECK-NOT:     private
// CHECK:         func.func @exported
module @dead {
  func.func @main(%x: tensor<f32>, %i: tensor<i32>) -> tensor<f32> {
    %0 = call @helper(%x) : (tensor<f32>) -> tensor<f32>
    %1 = "stablehlo.case"(%i) ({
      %2 = stablehlo.cosine %0 : tensor<f32>
      stablehlo.return %x : tensor<f32>
    }) : (tensor<i32>) -> tensor<f32>
    return %1 : tensor<f32>
  }
  func.func private @helper(%x: tensor<f32>) -> tensor<f32> {
    return %x : tensor<f32>
  }
  func.func @exported() {
    return
  }
}

// -----

// CHECK-LABEL: module @kept
// CHECK:         func.func @main
// CHECK-NEXT:      sdy.sharding_constraint
// CHECK-NEXT:      call @logs
// CHECK-NEXT:      call @declared
// CHECK-NEXT:      stablehlo.composite "my.op"
// CHECK:         func.func private @logs
// CHECK-NEXT:      stablehlo.custom_call @log
// CHECK:         func.func private @decomposition
module @kept {
  sdy.mesh @mesh = <["x"=2]>
  func.func @main(%x: tensor<8xf32>) -> tensor<8xf32> {
    %0 = sdy.sharding_constraint %x <@mesh, [{"x"}]> : tensor<8xf32>
    %1 = call @logs(%x) : (tensor<8xf32>) -> tensor<8xf32>
    %2 = call @declared(%x) : (tensor<8xf32>) -> tensor<8xf32>
    %3 = stablehlo.composite "my.op" %x {decomposition = @decomposition} : (tensor<8xf32>) -> tensor<8xf32>
    return %3 : tensor<8xf32>
  }
  func.func private @declared(tensor<8xf32>) -> tensor<8xf32>
  func.func private @logs(%x: tensor<8xf32>) -> tensor<8xf32> {
    stablehlo.custom_call @log(%x) {has_side_effect = true} : (tensor<8xf32>) -> ()
    return %x : tensor<8xf32>
  }
  func.func private @decomposition(%x: tensor<8xf32>) -> tensor<8xf32> {
    return %x : tensor<8xf32>
  }
}
