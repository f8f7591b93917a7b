// RUN: hlopass run %s --passes normalize-shardings --split-input-file | filecheck %s --check-prefixes CHECK,SDY
// RUN: hlopass run %s --passes 'normalize-shardings{sharding=gspmd}' --split-input-file | filecheck %s --check-prefixes CHECK,HLO

// torch_xla sorts each group of replicas, so only the slices tell the device order.
// CHECK-LABEL: module @permuted
// CHECK-SAME:    mhlo.num_partitions = 8
// SDY-NEXT:    sdy.mesh @mesh = <["axis0"=4, "axis1"=2], device_ids=[3, 7, 6, 0, 1, 5, 4, 2]>
// SDY-NEXT:      <@mesh, [{"axis0"}, {}]>
// SDY-SAME:      <@mesh, [{"axis1"}, {"axis0"}]>
// HLO-NEXT:      "{devices=[4,1,2]3,7,0,6,1,5,2,4 last_tile_dim_replicate}"
// HLO-SAME:      "{devices=[2,4]3,6,1,4,7,0,5,2}"
module @permuted {
  func.func @main(%w: tensor<8x8xf32> {mhlo.sharding = "{devices=[4,1,2]3,7,0,6,1,5,2,4 last_tile_dim_replicate}"},
                  %x: tensor<8x8xf32> {mhlo.sharding = "{devices=[2,4]3,6,1,4,7,0,5,2}"}) {
    return
  }
}

// -----

// Unspecified is not replicated, a scalar keeps its sharding, and donation stays.
// CHECK-LABEL: module @ports
// SDY:         %arg0: tensor<8xf32>, %arg1: tensor<8xf32>, %arg2: tensor<f32> {sdy.sharding = #sdy.sharding<@mesh, []>}
// SDY-SAME:    %arg3: tensor<8xf32> {sdy.sharding = #sdy.sharding<@mesh, [{}]>, tf.aliasing_output = 0 : i32}
// HLO:         %arg0: tensor<8xf32>, %arg1: tensor<8xf32>, %arg2: tensor<f32> {mhlo.sharding = "{replicated}"}
// HLO-SAME:    %arg3: tensor<8xf32> {mhlo.sharding = "{replicated}", tf.aliasing_output = 0 : i32}
// CHECK-SAME:  jax.buffer_donor = true
module @ports {
  func.func @main(%a: tensor<8xf32>, %b: tensor<8xf32> {mhlo.sharding = "{unknown}"},
                  %s: tensor<f32> {mhlo.sharding = "{replicated}"},
                  %c: tensor<8xf32> {mhlo.sharding = "{devices=[1,4]<=[4] last_tile_dim_replicate}", tf.aliasing_output = 0 : i32},
                  %d: tensor<8xf32> {jax.buffer_donor = true}) -> tensor<8xf32> {
    return %c : tensor<8xf32>
  }
}

// -----

// GSPMD opens a dimension only in a constraint, and has no priorities.
// CHECK-LABEL: module @open
// SDY:         -> (tensor<8x8xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"b":(1)2}, {"a", ?}p1], replicated={"b":(2)2}>})
// SDY-NEXT:    sdy.sharding_constraint %arg0 <@mesh, [{?}, {"b"}]>
// HLO:         -> tensor<8x8xf32> {
// HLO-NEXT:    "unspecified_dims=[0]", mhlo.sharding = "{devices=[1,4,2]<=[2,4]T(1,0) last_tile_dim_replicate}"
// HLO-NEXT:    "unspecified_dims=[1]", mhlo.sharding = "{devices=[2,2,2]<=[2,2,2]T(1,0,2) last_tile_dim_replicate}"
module @open {
  sdy.mesh @mesh = <["a"=2, "b"=4]>
  func.func @main(%x: tensor<8x8xf32>)
      -> (tensor<8x8xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"b":(1)2}, {"a", ?}p1], replicated={"b":(2)2}>}) {
    %y = stablehlo.custom_call @Sharding(%x) {backend_config = "unspecified_dims=[0]",
      mhlo.sharding = "{devices=[1,4,2]0,4,1,5,2,6,3,7 last_tile_dim_replicate}"} : (tensor<8x8xf32>) -> tensor<8x8xf32>
    return %y : tensor<8x8xf32>
  }
}

// -----

// Shardy does not propagate between meshes, so two that are one become one.
// CHECK-LABEL: module @meshes
// SDY-NEXT:    sdy.mesh @mesh = <["a"=2, "b"=4]>
// SDY-NEXT:      <@mesh, [{"a"}]>
// SDY-SAME:      <@mesh, [{"a", "b":(1)2}]>
// HLO-NEXT:    func.func
module @meshes {
  sdy.mesh @first = <["a"=2, "b"=4]>
  sdy.mesh @second = <["x"=4, "y"=2]>
  func.func @main(%x: tensor<8xf32> {sdy.sharding = #sdy.sharding<@first, [{"a"}]>},
                  %y: tensor<8xf32> {sdy.sharding = #sdy.sharding<@second, [{"x"}]>}) {
    return
  }
}

// -----

// Shardy cannot shard a tuple, so the call gets several results.
// CHECK-LABEL: module @tuple
// SDY:         %0:2 = stablehlo.custom_call @split(%arg0) {sdy.sharding = #sdy.sharding_per_value<[<@mesh, [{"axis0"}]>, <@mesh, []>]>}
// HLO:         {mhlo.sharding = "{{[{][{]}}devices=[2]<=[2]}, {replicated}}"}
module @tuple {
  func.func @main(%x: tensor<8xf32>) -> tensor<f32> {
    %t = stablehlo.custom_call @split(%x) {mhlo.sharding = "{{devices=[2]0,1}, {replicated}}"}
      : (tensor<8xf32>) -> tuple<tensor<8xf32>, tensor<f32>>
    %y = stablehlo.get_tuple_element %t[1] : (tuple<tensor<8xf32>, tensor<f32>>) -> tensor<f32>
    return %y : tensor<f32>
  }
}

// -----

// CHECK-LABEL: module @manual
// SDY:         sdy.manual_computation(%arg0) in_shardings=[<@mesh, [{"axis0"}]>] out_shardings=[<@mesh, [{"axis0"}]>] manual_axes={"axis0"}
// SDY-NEXT:      stablehlo.sine
// HLO:         @Sharding(%arg0)
// HLO-NEXT:    @SPMDFullToShardShape
// HLO-NEXT:    call @manual_body
// HLO-NEXT:    @Sharding
// HLO-NEXT:    @SPMDShardToFullShape
module @manual {
  func.func @main(%x: tensor<8xf32> {mhlo.sharding = "{devices=[2]0,1}"}) -> tensor<8xf32> {
    %a = stablehlo.custom_call @SPMDFullToShardShape(%x) {mhlo.sharding = "{manual}"} : (tensor<8xf32>) -> tensor<4xf32>
    %b = stablehlo.sine %a {mhlo.sharding = "{manual}"} : tensor<4xf32>
    %y = stablehlo.custom_call @SPMDShardToFullShape(%b) {mhlo.sharding = "{devices=[2]0,1}"} : (tensor<4xf32>) -> tensor<8xf32>
    return %y : tensor<8xf32>
  }
}

// -----

// CHECK-LABEL: module @shardy_ops
// SDY:         sdy.constant
// SDY-NEXT:    sdy.propagation_barrier
// SDY-NEXT:    sdy.reshard
// HLO:         %cst = stablehlo.constant
// HLO-NEXT:    @Sharding(%cst)
module @shardy_ops {
  sdy.mesh @mesh = <["a"=2]>
  func.func @main() -> tensor<8xf32> {
    %a = sdy.constant dense<1.0> : tensor<8xf32>
    %b = sdy.propagation_barrier %a allowed_direction=NONE : tensor<8xf32>
    %y = sdy.reshard %b <@mesh, [{"a"}]> : tensor<8xf32>
    return %y : tensor<8xf32>
  }
}

// -----

// CHECK-LABEL: module @carried
// CHECK-NOT:   xla.sdy
// SDY:         sdy.sharding_group %arg0 group_id=2
// HLO:         @Sharding(%arg0) {backend_config = "", mhlo.sharding = "{unknown shard_as 2}"}
module @carried attributes {mhlo.frontend_attributes = {xla.sdy.meshes = "{mesh = #sdy.mesh<[\22a\22=2]>}"}} {
  func.func @main(%x: tensor<8xf32> {mhlo.frontend_attributes = {xla.sdy.sharding = "#sdy.sharding<@mesh, [{\22a\22}]>"}}) -> tensor<8xf32> {
    %none = stablehlo.custom_call @xla.sdy.ShardingGroup(%x) {has_side_effect = true,
      mhlo.frontend_attributes = {xla.sdy.sharding_group_id = "2 : i64"}} : (tensor<8xf32>) -> tuple<>
    return %x : tensor<8xf32>
  }
}
