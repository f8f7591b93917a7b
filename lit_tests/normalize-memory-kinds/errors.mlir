// RUN: hlopass run %s --passes normalize-memory-kinds --split-input-file --verify-diagnostics

// expected-error @below {{arg 0 of @main: unknown memory kind 'pined_host'; did you mean 'pinned_host'?}}
func.func @main(%x: tensor<8xf32> {mhlo.memory_kind = "pined_host"}) { return }

// -----

// expected-error @below {{arg 0 of @main is in both device and pinned_host memory}}
func.func @main(%x: tensor<8xf32> {mhlo.memory_kind = "device", mhlo.frontend_attributes = {_xla_buffer_placement = "pinned_host"}}) { return }

// -----

func.func @main(%x: tensor<8xf32>) -> tensor<8xf32> {
  // expected-error @below {{unknown memory kind 'disk'}}
  %y = stablehlo.custom_call @annotate_device_placement(%x) {has_side_effect = true,
    mhlo.frontend_attributes = {_xla_buffer_placement = "disk"}} : (tensor<8xf32>) -> tensor<8xf32>
  return %y : tensor<8xf32>
}

// -----

func.func @main(%x: tensor<8xf32>) -> tensor<8xf32> {
  // expected-error @below {{needs one operand, one result and a _xla_buffer_placement}}
  %y = stablehlo.custom_call @annotate_device_placement(%x) : (tensor<8xf32>) -> tensor<8xf32>
  return %y : tensor<8xf32>
}
