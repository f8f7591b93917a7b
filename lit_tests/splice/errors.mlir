// RUN: hlopass run %s --passes splice --split-input-file --verify-diagnostics

func.func @main(%x: tensor<8xf32>) -> tensor<8xf32> {
  // expected-error @below {{kernel 'k' takes (tensor<4xf32>), but this call site passes (tensor<8xf32>)}}
  // expected-note @below {{instantiated module @k with (tensor<8xf32>)}}
  %y = stablehlo.custom_call @k(%x) : (tensor<8xf32>) -> tensor<8xf32>
  return %y : tensor<8xf32>
}
module @k {
  func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
    return %x : tensor<4xf32>
  }
}

// -----

func.func @main(%x: tensor<8xf32>) -> tensor<8xf32> {
  // expected-error @below {{kernel 'k' takes (tensor<8xf32>, tensor<i32>), but this call site passes (tensor<8xf32>)}}
  %y = stablehlo.custom_call @k(%x) : (tensor<8xf32>) -> tensor<8xf32>
  return %y : tensor<8xf32>
}
module @k {
  func.func @main(%x: tensor<8xf32>, %n: tensor<i32>) -> tensor<8xf32> {
    return %x : tensor<8xf32>
  }
}

// -----

func.func @main(%x: tensor<8xf32>) -> tensor<8xf32> {
  // expected-error @below {{kernel 'k' returns tensor<8xf16>, but this call site expects tensor<8xf32>}}
  %y = stablehlo.custom_call @k(%x) : (tensor<8xf32>) -> tensor<8xf32>
  return %y : tensor<8xf32>
}
module @k {
  func.func @main(%x: tensor<8xf32>) -> tensor<8xf16> {
    %y = stablehlo.convert %x : (tensor<8xf32>) -> tensor<8xf16>
    return %y : tensor<8xf16>
  }
}

// -----

func.func @main(%x: tensor<8xf32>) -> tensor<8xf32> {
  // expected-error @below {{kernel 'k' has no static argument 'gian'; did you mean 'gain'?}}
  // expected-note @below {{the kernel takes (tensor<8xf32>, gain: tensor<i32>)}}
  %y = stablehlo.custom_call @k(%x) {backend_config = "{\22gian\22: 2}"} : (tensor<8xf32>) -> tensor<8xf32>
  return %y : tensor<8xf32>
}
module @k {
  func.func @main(%x: tensor<8xf32>, %gain: tensor<i32> {hlopass.static = "gain"}) -> tensor<8xf32> {
    return %x : tensor<8xf32>
  }
}

// -----

func.func @main(%x: tensor<8xf32>) -> tensor<8xf32> {
  // expected-error @below {{kernel 'k' needs the static argument 'gain', which this call site does not give}}
  %y = stablehlo.custom_call @k(%x) : (tensor<8xf32>) -> tensor<8xf32>
  return %y : tensor<8xf32>
}
module @k {
  func.func @main(%x: tensor<8xf32>, %gain: tensor<i32> {hlopass.static = "gain"}) -> tensor<8xf32> {
    return %x : tensor<8xf32>
  }
}

// -----

func.func @main(%x: tensor<8xf32>) -> tensor<8xf32> {
  // expected-error @below {{hlopass.static must be a string}}
  %y = stablehlo.custom_call @k(%x) : (tensor<8xf32>) -> tensor<8xf32>
  return %y : tensor<8xf32>
}
module @k {
  func.func @main(%x: tensor<8xf32>, %gain: tensor<i32> {hlopass.static}) -> tensor<8xf32> {
    return %x : tensor<8xf32>
  }
}

// -----

func.func @main(%x: tensor<8xf32>) -> tensor<8xf32> {
  // expected-error @below {{the backend_config of 'k' is not JSON}}
  %y = stablehlo.custom_call @k(%x) {backend_config = "gain=2"} : (tensor<8xf32>) -> tensor<8xf32>
  return %y : tensor<8xf32>
}
module @k {
  func.func @main(%x: tensor<8xf32>) -> tensor<8xf32> {
    return %x : tensor<8xf32>
  }
}

// -----

func.func @main(%x: tensor<8xf32>) -> tensor<8xf32> {
  // expected-error @below {{the backend_config of 'k' must be a JSON object}}
  %y = stablehlo.custom_call @k(%x) {backend_config = "[2]"} : (tensor<8xf32>) -> tensor<8xf32>
  return %y : tensor<8xf32>
}
module @k {
  func.func @main(%x: tensor<8xf32>) -> tensor<8xf32> {
    return %x : tensor<8xf32>
  }
}

// -----

func.func @main(%x: tensor<8xf32>) -> tensor<8xf32> {
  // expected-error @below {{the static argument f32 of 'k' has no Python value}}
  %y = stablehlo.custom_call @k(%x) {api_version = 4 : i32, backend_config = {gain = f32}} : (tensor<8xf32>) -> tensor<8xf32>
  return %y : tensor<8xf32>
}
module @k {
  func.func @main(%x: tensor<8xf32>) -> tensor<8xf32> {
    return %x : tensor<8xf32>
  }
}

// -----

func.func @main(%x: tensor<8xf32>) -> tensor<8xf32> {
  // expected-error @below {{@main has no body}}
  %y = stablehlo.custom_call @k(%x) : (tensor<8xf32>) -> tensor<8xf32>
  return %y : tensor<8xf32>
}
module @k {
  func.func private @main(tensor<8xf32>) -> tensor<8xf32>
}

// -----

sdy.mesh @mesh = <["data"=2]>
func.func @main(%x: tensor<8xf32>) -> tensor<8xf32> {
  // expected-error @below {{kernel 'k' cannot be mapped onto the host's mesh}}
  // expected-note @below {{the kernel's mesh is i=4}}
  // expected-note @below {{the host's mesh is data=2}}
  %y = stablehlo.custom_call @k(%x) : (tensor<8xf32>) -> tensor<8xf32>
  return %y : tensor<8xf32>
}
module @k {
  sdy.mesh @mesh = <["i"=4]>
  func.func @main(%x: tensor<8xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"i"}]>}) -> tensor<8xf32> {
    return %x : tensor<8xf32>
  }
}

// -----

func.func @main(%x: tensor<8xf32>) -> tensor<8xf32> {
  // expected-error @below {{kernel 'k' has a 'stablehlo.send', whose channel would mean nothing to its caller}}
  %y = stablehlo.custom_call @k(%x) : (tensor<8xf32>) -> tensor<8xf32>
  return %y : tensor<8xf32>
}
module @k {
  func.func @main(%x: tensor<8xf32>) -> tensor<8xf32> {
    %token = stablehlo.after_all : !stablehlo.token
    %sent = "stablehlo.send"(%x, %token) {channel_handle = #stablehlo.channel_handle<handle = 1, type = 2>, is_host_transfer = true} : (tensor<8xf32>, !stablehlo.token) -> !stablehlo.token
    return %x : tensor<8xf32>
  }
}

// -----

func.func @main(%x: tensor<8xf32>) -> tensor<8xf32> {
  %y = stablehlo.custom_call @k(%x) : (tensor<8xf32>) -> tensor<8xf32>
  return %y : tensor<8xf32>
}
module @k {
  func.func @main(%x: tensor<8xf32>) -> tensor<8xf32> {
    // expected-error @below {{the kernels form a cycle: k -> k}}
    // expected-note @below {{inside the kernel 'k', called at}}
    %y = stablehlo.custom_call @k(%x) : (tensor<8xf32>) -> tensor<8xf32>
    return %y : tensor<8xf32>
  }
}
