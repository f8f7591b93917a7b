// RUN: hlopass run %s --passes 'resize-mesh{sizes=data=8}' --split-input-file --verify-diagnostics

sdy.mesh @mesh = <["data"=2]>
func.func @main(%x: tensor<8xf32>) -> tensor<8xf32> {
  // expected-error @below {{this manual region was traced with data=2}}
  %0 = sdy.manual_computation(%x) in_shardings=[<@mesh, [{"data"}]>] out_shardings=[<@mesh, [{"data"}]>] manual_axes={"data"} (%a: tensor<4xf32>) {
    sdy.return %a : tensor<4xf32>
  } : (tensor<8xf32>) -> tensor<8xf32>
  return %0 : tensor<8xf32>
}

// -----

sdy.mesh @mesh = <["data"=2]>
func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  // expected-error @below {{8 devices cannot share a dimension of 4 equally}}
  %0 = sdy.sharding_constraint %x <@mesh, [{"data"}]> : tensor<4xf32>
  return %0 : tensor<4xf32>
}

// -----

sdy.mesh @mesh = <["data"=4]>
func.func @main(%x: tensor<8xf32>) -> tensor<8xf32> {
  // expected-error @below {{depends on the sizes of its axes}}
  %0 = sdy.sharding_constraint %x <@mesh, [{"data":(1)2}]> : tensor<8xf32>
  return %0 : tensor<8xf32>
}
