// RUN: hlopass run %s --passes shard-activations | filecheck %s

sdy.mesh @mesh = <["fsdp"=2]>

// The second matmul has a constraint of its own, and gets no pin.
// CHECK:      stablehlo.dot_general
// CHECK-NEXT: sdy.sharding_constraint {{.*}}[{"fsdp", ?}, {?}]
// CHECK-NEXT: stablehlo.dot_general
// CHECK-NEXT: sdy.sharding_constraint {{.*}}[{}, {}]
func.func @main(%x: tensor<8x4xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"fsdp"}, {}]>},
                %w: tensor<4x4xf32> {sdy.sharding = #sdy.sharding<@mesh, [{}, {"fsdp"}]>}) -> tensor<8x4xf32> {
  %0 = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (tensor<8x4xf32>, tensor<4x4xf32>) -> tensor<8x4xf32>
  %1 = stablehlo.dot_general %0, %w, contracting_dims = [1] x [0] : (tensor<8x4xf32>, tensor<4x4xf32>) -> tensor<8x4xf32>
  %2 = sdy.sharding_constraint %1 <@mesh, [{}, {}]> : tensor<8x4xf32>
  return %2 : tensor<8x4xf32>
}
