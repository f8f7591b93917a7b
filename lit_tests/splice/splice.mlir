// RUN: hlopass run %s --passes splice --split-input-file | filecheck %s

// Sites with equal statics share a function, and a branch on a static disappears.
// CHECK-LABEL: module @statics
// CHECK:         %[[A:.*]] = call @kernel_wave(%arg0)
// CHECK-NEXT:    %[[B:.*]] = call @kernel_wave_1(%[[A]])
// CHECK-NEXT:    %[[C:.*]] = call @kernel_wave(%[[B]])
// CHECK-NEXT:    stablehlo.custom_call @unbound(%[[C]])
// CHECK:       func.func private @kernel_wave(%arg0: tensor<8xf32>)
// CHECK-NEXT:    stablehlo.sine
// CHECK-NEXT:    return
// CHECK:       func.func private @kernel_wave_1(%arg0: tensor<8xf32>)
// CHECK-NEXT:    stablehlo.cosine
// CHECK-NEXT:    return
// CHECK-NOT:   @my.wave
module @statics {
  func.func @main(%x: tensor<8xf32>) -> tensor<8xf32> {
    %a = stablehlo.custom_call @my.wave(%x) {backend_config = "{\22odd\22: true}"} : (tensor<8xf32>) -> tensor<8xf32>
    %b = stablehlo.custom_call @my.wave(%a) {backend_config = "{\22odd\22: false}"} : (tensor<8xf32>) -> tensor<8xf32>
    %c = stablehlo.custom_call @my.wave(%b) {api_version = 4 : i32, backend_config = {odd = true}} : (tensor<8xf32>) -> tensor<8xf32>
    %d = stablehlo.custom_call @unbound(%c) : (tensor<8xf32>) -> tensor<8xf32>
    return %d : tensor<8xf32>
  }
  module @my.wave {
    func.func @main(%odd: tensor<i1> {hlopass.static = "odd"}, %x: tensor<8xf32>) -> tensor<8xf32> {
      %y = "stablehlo.if"(%odd) ({
        %0 = stablehlo.sine %x : tensor<8xf32>
        stablehlo.return %0 : tensor<8xf32>
      }, {
        %0 = stablehlo.cosine %x : tensor<8xf32>
        stablehlo.return %0 : tensor<8xf32>
      }) : (tensor<i1>) -> tensor<8xf32>
      return %y : tensor<8xf32>
    }
  }
}

// -----

// A polymorphic kernel takes the site's shape, and the composite's decomposition goes.
// CHECK-LABEL: module @composite
// CHECK:         call @kernel_flip(%arg0)
// CHECK-NOT:   @decomposition
// CHECK:       func.func private @kernel_flip(%arg0: tensor<3xf32>) -> tensor<3xf32>
// CHECK-NEXT:    stablehlo.negate %arg0 : tensor<3xf32>
module @composite {
  func.func @main(%x: tensor<3xf32>) -> tensor<3xf32> {
    %y = stablehlo.composite "my.flip" %x {decomposition = @decomposition} : (tensor<3xf32>) -> tensor<3xf32>
    return %y : tensor<3xf32>
  }
  func.func private @decomposition(%x: tensor<3xf32>) -> tensor<3xf32> {
    return %x : tensor<3xf32>
  }
  module @my.flip {
    func.func @main(%x: tensor<?xf32>) -> tensor<?xf32> {
      %y = stablehlo.negate %x : tensor<?xf32>
      return %y : tensor<?xf32>
    }
  }
}

// -----

// The host's style stays, and so does the sharding of a site's result.
// CHECK-LABEL: module @gspmd
// CHECK:         %[[Y:.*]] = call @kernel_k(%arg0)
// CHECK-NEXT:    stablehlo.custom_call @Sharding(%[[Y]]) {{.*}}mhlo.sharding = "{devices=[2]1,0}"
// CHECK-NOT:   sdy.
module @gspmd {
  func.func @main(%x: tensor<8xf32>) -> tensor<8xf32> {
    %y = stablehlo.custom_call @k(%x) {mhlo.sharding = "{devices=[2]1,0}"} : (tensor<8xf32>) -> tensor<8xf32>
    return %y : tensor<8xf32>
  }
  module @k {
    func.func @main(%x: tensor<8xf32>) -> tensor<8xf32> {
      return %x : tensor<8xf32>
    }
  }
}

// -----

// A kernel's mesh positions become the host's devices, in shardings and in collectives.
// CHECK-LABEL: module @permuted
// CHECK:       func.func private @kernel_shift
// CHECK-NEXT:    sdy.manual_computation(%arg0) in_shardings=[<mesh<["data"=4], device_ids=[2, 0, 3, 1]>, [{"data"}]>]
// CHECK-NEXT:      source_target_pairs = dense<{{\[}}[2, 0], [0, 3]]>
module @permuted {
  sdy.mesh @mesh = <["data"=4], device_ids=[2, 0, 3, 1]>
  func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
    %y = stablehlo.custom_call @shift(%x) : (tensor<4xf32>) -> tensor<4xf32>
    return %y : tensor<4xf32>
  }
  module @shift {
    sdy.mesh @mesh = <["i"=4]>
    func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
      %y = sdy.manual_computation(%x) in_shardings=[<@mesh, [{"i"}]>] out_shardings=[<@mesh, [{"i"}]>] manual_axes={"i"} (%part: tensor<1xf32>) {
        %moved = "stablehlo.collective_permute"(%part) {source_target_pairs = dense<[[0, 1], [1, 2]]> : tensor<2x2xi64>, channel_handle = #stablehlo.channel_handle<handle = 1, type = 1>} : (tensor<1xf32>) -> tensor<1xf32>
        sdy.return %moved : tensor<1xf32>
      } : (tensor<4xf32>) -> tensor<4xf32>
      return %y : tensor<4xf32>
    }
  }
}
