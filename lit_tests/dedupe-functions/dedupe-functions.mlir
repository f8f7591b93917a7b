// RUN: hlopass run %s --passes dedupe-functions --split-input-file -o %t
// RUN: filecheck %s < %t
// RUN: %golden < %t

// Equal call trees merge, through composites and in nested modules too.
// CHECK-LABEL: module @trees
// CHECK:         decomposition = @block_1
// CHECK-NOT:     _2
module @trees {
  func.func @main(%x: tensor<f32>) -> tensor<f32> {
    %0 = call @block_1(%x) : (tensor<f32>) -> tensor<f32>
    %y = stablehlo.composite "my.op" %0 {decomposition = @block_2} : (tensor<f32>) -> tensor<f32>
    return %y : tensor<f32>
  }
  func.func private @block_1(%x: tensor<f32>) -> tensor<f32> {
    %y = call @leaf_1(%x) : (tensor<f32>) -> tensor<f32>
    return %y : tensor<f32>
  }
  func.func private @block_2(%x: tensor<f32>) -> tensor<f32> {
    %y = call @leaf_2(%x) : (tensor<f32>) -> tensor<f32>
    return %y : tensor<f32>
  }
  func.func private @leaf_1(%x: tensor<f32>) -> tensor<f32> {
    %y = stablehlo.sine %x : tensor<f32>
    return %y : tensor<f32>
  }
  func.func private @leaf_2(%x: tensor<f32>) -> tensor<f32> {
    %y = stablehlo.sine %x : tensor<f32>
    return %y : tensor<f32>
  }
  module @kernel {
    func.func @main(%x: tensor<f32>) -> tensor<f32> {
      %y = call @leaf_2(%x) : (tensor<f32>) -> tensor<f32>
      return %y : tensor<f32>
    }
    func.func private @leaf_1(%x: tensor<f32>) -> tensor<f32> {
      %y = stablehlo.sine %x : tensor<f32>
      return %y : tensor<f32>
    }
    func.func private @leaf_2(%x: tensor<f32>) -> tensor<f32> {
      %y = stablehlo.sine %x : tensor<f32>
      return %y : tensor<f32>
    }
  }
}

// -----

// CHECK-LABEL: module @public_symbols
// CHECK-NEXT:    func.func @main
// CHECK-NEXT:      call @one
// CHECK:         func.func @one
// CHECK:         func.func @other
module @public_symbols {
  func.func @main(%x: tensor<f32>) -> tensor<f32> {
    %y = call @hidden(%x) : (tensor<f32>) -> tensor<f32>
    return %y : tensor<f32>
  }
  func.func private @hidden(%x: tensor<f32>) -> tensor<f32> {
    %y = stablehlo.sine %x : tensor<f32>
    return %y : tensor<f32>
  }
  func.func @one(%x: tensor<f32>) -> tensor<f32> {
    %y = stablehlo.sine %x : tensor<f32>
    return %y : tensor<f32>
  }
  func.func @other(%x: tensor<f32>) -> tensor<f32> {
    %y = stablehlo.sine %x : tensor<f32>
    return %y : tensor<f32>
  }
}

// -----

// A function equals the one that it calls in dead code. Keeping the caller would make it call itself.
// CHECK-LABEL: module @dead_call
// CHECK:         call @inner
// CHECK-NOT:     @outer
module @dead_call {
  func.func @main(%x: tensor<f32>) -> tensor<f32> {
    %y = call @outer(%x) : (tensor<f32>) -> tensor<f32>
    return %y : tensor<f32>
  }
  func.func private @outer(%x: tensor<f32>) -> tensor<f32> {
    %0 = call @inner(%x) : (tensor<f32>) -> tensor<f32>
    %y = stablehlo.sine %x : tensor<f32>
    return %y : tensor<f32>
  }
  func.func private @inner(%x: tensor<f32>) -> tensor<f32> {
    %y = stablehlo.sine %x : tensor<f32>
    return %y : tensor<f32>
  }
}

// -----

// A sharding stays on its mesh, and an axis may have a function's name.
// CHECK-LABEL: module @meshes
// CHECK:         func.func private @model
// CHECK-NOT:     @same_mesh
// CHECK:         func.func private @other_mesh
module @meshes {
  sdy.mesh @a = <["model"=2]>
  sdy.mesh @b = <["model"=2], device_ids=[1, 0]>
  func.func private @model(%x: tensor<8xf32>) -> tensor<8xf32> {
    %y = sdy.sharding_constraint %x <@a, [{"model"}]> : tensor<8xf32>
    return %y : tensor<8xf32>
  }
  func.func private @same_mesh(%x: tensor<8xf32>) -> tensor<8xf32> {
    %y = sdy.sharding_constraint %x <@a, [{"model"}]> : tensor<8xf32>
    return %y : tensor<8xf32>
  }
  func.func private @other_mesh(%x: tensor<8xf32>) -> tensor<8xf32> {
    %y = sdy.sharding_constraint %x <@b, [{"model"}]> : tensor<8xf32>
    return %y : tensor<8xf32>
  }
}

// -----

// Nothing says that two elided constants were equal.
// CHECK-LABEL: module @elided
// CHECK:         func.func private @one
// CHECK:         func.func private @other
module @elided {
  func.func private @one(%x: tensor<f32>) -> tensor<f32> {
    %y = stablehlo.constant dense_resource<__elided__> : tensor<f32>
    return %y : tensor<f32>
  }
  func.func private @other(%x: tensor<f32>) -> tensor<f32> {
    %y = stablehlo.constant dense_resource<__elided__> : tensor<f32>
    return %y : tensor<f32>
  }
}
