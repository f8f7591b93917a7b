// RUN: hlopass run %s --passes simplify-transfers --split-input-file --verify-diagnostics

func.func @main(%x: tensor<8xf32> {mhlo.memory_kind = "pinned_host"}) -> tensor<8xf32> {
  // expected-note {{transfer the value to device memory first}}
  // expected-error @below {{'stablehlo.sine' computes with a value in host memory, and result 0 of @main is in device memory}}
  %y = stablehlo.sine %x : tensor<8xf32>
  return %y : tensor<8xf32>
}

// -----

func.func @main(%x: tensor<8xf32> {mhlo.memory_kind = "pinned_host"}) -> tensor<8xf32> {
  // expected-error @below {{the function returns a value in host memory}}
  return %x : tensor<8xf32>
}

// -----

func.func @main(%x: tensor<8xf32>) -> tensor<8xf32> {
  %a = stablehlo.custom_call @annotate_device_placement(%x) {has_side_effect = true,
    mhlo.frontend_attributes = {_xla_buffer_placement = "pinned_host"}} : (tensor<8xf32>) -> tensor<8xf32>
  %y = call @f(%a) : (tensor<8xf32>) -> tensor<8xf32>
  return %y : tensor<8xf32>
}
func.func private @f(%x: tensor<8xf32>) -> tensor<8xf32> {
  // expected-error @below {{'stablehlo.negate' computes with a value in host memory}}
  %y = stablehlo.negate %x : tensor<8xf32>
  return %y : tensor<8xf32>
}

// -----

func.func @main(%x: tensor<8xf32> {mhlo.memory_kind = "unpinned_host"}) -> tensor<8xf32> {
  // expected-note {{pass --default-memory-kind unpinned_host}}
  %a = stablehlo.custom_call @annotate_device_placement(%x) {has_side_effect = true,
    mhlo.frontend_attributes = {_xla_buffer_placement = "unpinned_host"}} : (tensor<8xf32>) -> tensor<8xf32>
  // expected-error @below {{computes with a value in host memory}}
  %y = stablehlo.sine %a : tensor<8xf32>
  return %y : tensor<8xf32>
}
