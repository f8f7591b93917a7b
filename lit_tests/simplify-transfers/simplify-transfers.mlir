// RUN: hlopass run %s --passes simplify-transfers --split-input-file | filecheck %s

// CHECK-LABEL: func.func @already_on_the_device
// CHECK-NEXT:    return %arg0
func.func @already_on_the_device(%x: tensor<8xf32>) -> tensor<8xf32> {
  %y = stablehlo.custom_call @annotate_device_placement(%x) {has_side_effect = true,
    mhlo.frontend_attributes = {_xla_buffer_placement = "device"}} : (tensor<8xf32>) -> tensor<8xf32>
  return %y : tensor<8xf32>
}

// -----

// CHECK-LABEL: func.func @already_on_the_host
// CHECK-NEXT:    return %arg0
func.func @already_on_the_host(%x: tensor<8xf32> {mhlo.memory_kind = "pinned_host"}) -> (tensor<8xf32> {mhlo.memory_kind = "pinned_host"}) {
  %y = stablehlo.custom_call @annotate_device_placement(%x) {has_side_effect = true,
    mhlo.frontend_attributes = {_xla_buffer_placement = "pinned_host"}} : (tensor<8xf32>) -> tensor<8xf32>
  return %y : tensor<8xf32>
}

// -----

// The round trip stays, with its sharding, and only the repeats go.
// CHECK-LABEL: func.func @offload
// CHECK-NEXT:    (%arg0) {{.*}} "pinned_host"}, mhlo.sharding = "{devices=[2]<=[2]}"}
// CHECK-NEXT:    (%0) {{.*}} "device"}, mhlo.sharding = "{devices=[2]<=[2]}"}
// CHECK-NEXT:    return %1
func.func @offload(%x: tensor<8xf32> {mhlo.sharding = "{devices=[2]<=[2]}"}) -> tensor<8xf32> {
  %a = stablehlo.custom_call @annotate_device_placement(%x) {has_side_effect = true,
    mhlo.frontend_attributes = {_xla_buffer_placement = "pinned_host"}} : (tensor<8xf32>) -> tensor<8xf32>
  %b = stablehlo.custom_call @annotate_device_placement(%a) {has_side_effect = true,
    mhlo.frontend_attributes = {_xla_buffer_placement = "pinned_host"}} : (tensor<8xf32>) -> tensor<8xf32>
  %c = stablehlo.custom_call @annotate_device_placement(%b) {has_side_effect = true,
    mhlo.frontend_attributes = {_xla_buffer_placement = "device"}} : (tensor<8xf32>) -> tensor<8xf32>
  %y = stablehlo.custom_call @annotate_device_placement(%c) {has_side_effect = true,
    mhlo.frontend_attributes = {_xla_buffer_placement = "device"}} : (tensor<8xf32>) -> tensor<8xf32>
  return %y : tensor<8xf32>
}

// -----

sdy.mesh @mesh = <["a"=2]>
// CHECK-LABEL: func.func @shardy
// CHECK-NEXT:    "device"}, sdy.sharding = #sdy.sharding_per_value<[<@mesh, [{"a"}]>]>
func.func @shardy(%x: tensor<8xf32> {mhlo.memory_kind = "pinned_host", sdy.sharding = #sdy.sharding<@mesh, [{"a"}]>}) -> tensor<8xf32> {
  %y = stablehlo.custom_call @annotate_device_placement(%x) {has_side_effect = true,
    mhlo.frontend_attributes = {_xla_buffer_placement = "device"}} : (tensor<8xf32>) -> tensor<8xf32>
  return %y : tensor<8xf32>
}

// -----

// CHECK-LABEL: func.func @reshards
// CHECK-NEXT:    @annotate_device_placement
func.func @reshards(%x: tensor<8xf32>) -> tensor<8xf32> {
  %y = stablehlo.custom_call @annotate_device_placement(%x) {has_side_effect = true, mhlo.sharding = "{devices=[2]<=[2]}",
    mhlo.frontend_attributes = {_xla_buffer_placement = "device"}} : (tensor<8xf32>) -> tensor<8xf32>
  return %y : tensor<8xf32>
}

// -----

// CHECK-LABEL: func.func @from_the_host_through_a_call
// CHECK-NEXT:    call @id
// CHECK-NEXT:    @annotate_device_placement
func.func @from_the_host_through_a_call(%x: tensor<8xf32> {mhlo.memory_kind = "pinned_host"}) -> tensor<8xf32> {
  %a = call @id(%x) : (tensor<8xf32>) -> tensor<8xf32>
  %y = stablehlo.custom_call @annotate_device_placement(%a) {has_side_effect = true,
    mhlo.frontend_attributes = {_xla_buffer_placement = "device"}} : (tensor<8xf32>) -> tensor<8xf32>
  return %y : tensor<8xf32>
}
func.func private @id(%x: tensor<8xf32>) -> tensor<8xf32> { return %x : tensor<8xf32> }

// -----

// CHECK-LABEL: func.func @computed_on_the_host
// CHECK-NEXT:    stablehlo.sine
// CHECK-NEXT:    @annotate_device_placement
func.func @computed_on_the_host(%x: tensor<8xf32>) -> tensor<8xf32> {
  %a = stablehlo.sine %x {mhlo.frontend_attributes = {_xla_compute_type = "host"}} : tensor<8xf32>
  %y = stablehlo.custom_call @annotate_device_placement(%a) {has_side_effect = true,
    mhlo.frontend_attributes = {_xla_buffer_placement = "device"}} : (tensor<8xf32>) -> tensor<8xf32>
  return %y : tensor<8xf32>
}

// -----

// It takes the sharding that the host value should have, so that the reshard runs on the devices.
// CHECK-LABEL: func.func @resharded_result
// CHECK-NEXT:    "pinned_host"}, mhlo.sharding = "{replicated}"}
// CHECK-NEXT:    return %0
func.func @resharded_result(%x: tensor<8xf32> {mhlo.sharding = "{devices=[2]<=[2]}"})
    -> (tensor<8xf32> {mhlo.memory_kind = "pinned_host", mhlo.sharding = "{replicated}"}) {
  %a = stablehlo.custom_call @annotate_device_placement(%x) {has_side_effect = true,
    mhlo.frontend_attributes = {_xla_buffer_placement = "pinned_host"}} : (tensor<8xf32>) -> tensor<8xf32>
  %y = stablehlo.custom_call @annotate_device_placement(%a) {has_side_effect = true,
    mhlo.frontend_attributes = {_xla_buffer_placement = "pinned_host"}} : (tensor<8xf32>) -> tensor<8xf32>
  return %y : tensor<8xf32>
}
