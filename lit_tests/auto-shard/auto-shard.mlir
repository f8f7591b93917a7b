// RUN: hlopass run %s --passes auto-shard --mesh x=2 | filecheck %s

// The batch is split, and the sharding that was written stays.
// CHECK: func.func @main(%arg0: tensor<4096x4xf32> {{.*}}[{"x"}, {}]>}, %arg1: tensor<4x4xf32> {{.*}}[{}, {}]>}, %arg2
sdy.mesh @mesh = <["x"=2]>
func.func @main(%x: tensor<4096x4xf32>, %w: tensor<4x4xf32> {sdy.sharding = #sdy.sharding<@mesh, [{}, {}]>},
                %v: tensor<4x4xf32>) -> tensor<4096x4xf32> {
  %0 = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (tensor<4096x4xf32>, tensor<4x4xf32>) -> tensor<4096x4xf32>
  %1 = stablehlo.dot_general %0, %v, contracting_dims = [1] x [0] : (tensor<4096x4xf32>, tensor<4x4xf32>) -> tensor<4096x4xf32>
  return %1 : tensor<4096x4xf32>
}
