// RUN: hlopass run --passes stack-ranks --split-input-file --verify-diagnostics %s | filecheck %s

// CHECK-LABEL: module @summed attributes {mhlo.num_partitions = 2 : i32}
// CHECK: sdy.mesh @mesh = <["ranks"=2]>
// CHECK: func.func @main(%arg0: tensor<2x4xf32> {jax.buffer_donor = true, sdy.sharding = #sdy.sharding<@mesh, [{"ranks"}, {}]>}) -> (tensor<2x4xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"ranks"}, {}]>})
// CHECK-NEXT: sdy.manual_computation(%arg0) in_shardings=[<@mesh, [{"ranks"}, {}]>] out_shardings=[<@mesh, [{"ranks"}, {}]>] manual_axes={"ranks"} (%arg1: tensor<1x4xf32>)
// CHECK-NEXT: stablehlo.reshape %arg1 : (tensor<1x4xf32>) -> tensor<4xf32>
// CHECK-NEXT: "stablehlo.all_reduce"
module @summed {
  func.func @main(%x: tensor<4xf32> {jax.buffer_donor = true, mhlo.layout_mode = "{0}"}) -> tensor<4xf32> {
    %y = "stablehlo.all_reduce"(%x) <{channel_handle = #stablehlo.channel_handle<handle = 1, type = 0>, replica_groups = dense<[[0, 1]]> : tensor<1x2xi64>, use_global_device_ids}> ({
    ^bb0(%a: tensor<f32>, %b: tensor<f32>):
      %c = stablehlo.add %a, %b : tensor<f32>
      stablehlo.return %c : tensor<f32>
    }) : (tensor<4xf32>) -> tensor<4xf32>
    return %y : tensor<4xf32>
  }
}

// -----

// CHECK-LABEL: module @alone {
// CHECK-NEXT: func.func @main(%arg0: tensor<4xf32>) -> tensor<4xf32>
module @alone {
  func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
    return %x : tensor<4xf32>
  }
}

// -----

module @shifted {
  func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
    // expected-error @+1 {{the module is for one rank, and nothing says how many there are}}
    %y = "stablehlo.collective_permute"(%x) <{channel_handle = #stablehlo.channel_handle<handle = 1, type = 0>, source_target_pairs = dense<[[0, 1]]> : tensor<1x2xi64>}> : (tensor<4xf32>) -> tensor<4xf32>
    return %y : tensor<4xf32>
  }
}
