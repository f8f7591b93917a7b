// RUN: hlopass run %s --passes merge-constraints --split-input-file | filecheck %s

sdy.mesh @mesh = <["a"=2]>

// CHECK-LABEL: func.func @repeated
// CHECK-NEXT:    sdy.sharding_constraint %arg0
// CHECK-NEXT:    return %0
func.func @repeated(%x: tensor<8xf32>) -> tensor<8xf32> {
  %a = sdy.sharding_constraint %x <@mesh, [{"a"}]> : tensor<8xf32>
  %y = sdy.sharding_constraint %a <@mesh, [{"a"}]> : tensor<8xf32>
  return %y : tensor<8xf32>
}

// CHECK-LABEL: func.func @as_its_argument
// CHECK-NEXT:    return %arg0
func.func @as_its_argument(%x: tensor<8xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"a"}]>}) -> tensor<8xf32> {
  %y = sdy.sharding_constraint %x <@mesh, [{"a"}]> : tensor<8xf32>
  return %y : tensor<8xf32>
}

// CHECK-LABEL: func.func @side_by_side
// CHECK-NEXT:    sdy.sharding_constraint %arg0
// CHECK-NEXT:    stablehlo.add %0, %0
func.func @side_by_side(%x: tensor<8xf32>) -> tensor<8xf32> {
  %a = sdy.sharding_constraint %x <@mesh, [{"a"}]> : tensor<8xf32>
  %b = sdy.sharding_constraint %x <@mesh, [{"a"}]> : tensor<8xf32>
  %y = stablehlo.add %a, %b : tensor<8xf32>
  return %y : tensor<8xf32>
}

// CHECK-LABEL: func.func @reshard
// CHECK-NEXT:    sdy.sharding_constraint %arg0
// CHECK-NEXT:    sdy.sharding_constraint %0
func.func @reshard(%x: tensor<8xf32>) -> tensor<8xf32> {
  %a = sdy.sharding_constraint %x <@mesh, [{"a"}]> : tensor<8xf32>
  %y = sdy.sharding_constraint %a <@mesh, [{}]> : tensor<8xf32>
  return %y : tensor<8xf32>
}

// CHECK-LABEL: func.func @closes
// CHECK-NEXT:    sdy.sharding_constraint %arg0
// CHECK-NEXT:    sdy.sharding_constraint %0
func.func @closes(%x: tensor<8xf32>) -> tensor<8xf32> {
  %a = sdy.sharding_constraint %x <@mesh, [{"a", ?}]> : tensor<8xf32>
  %y = sdy.sharding_constraint %a <@mesh, [{"a"}]> : tensor<8xf32>
  return %y : tensor<8xf32>
}

// -----

// CHECK-LABEL: func.func @spelled_differently
// CHECK-NEXT:    return %arg0
func.func @spelled_differently(%x: tensor<8xf32> {mhlo.sharding = "{devices=[2]0,1}"}) -> tensor<8xf32> {
  %y = stablehlo.custom_call @Sharding(%x) {mhlo.sharding = "{devices=[2]<=[2]}"} : (tensor<8xf32>) -> tensor<8xf32>
  return %y : tensor<8xf32>
}

// GSPMD reads a manual region's shardings from these.
// CHECK-LABEL: func.func @region
// CHECK-NEXT:    @Sharding(%arg0)
// CHECK-NEXT:    @SPMDFullToShardShape
// CHECK-NEXT:    @Sharding
// CHECK-NEXT:    @SPMDShardToFullShape
func.func @region(%x: tensor<8xf32> {mhlo.sharding = "{devices=[2]0,1}"}) -> tensor<8xf32> {
  %at = stablehlo.custom_call @Sharding(%x) {mhlo.sharding = "{devices=[2]0,1}"} : (tensor<8xf32>) -> tensor<8xf32>
  %a = stablehlo.custom_call @SPMDFullToShardShape(%at) {mhlo.sharding = "{manual}"} : (tensor<8xf32>) -> tensor<4xf32>
  %b = stablehlo.custom_call @Sharding(%a) {mhlo.sharding = "{manual}"} : (tensor<4xf32>) -> tensor<4xf32>
  %y = stablehlo.custom_call @SPMDShardToFullShape(%b) {mhlo.sharding = "{devices=[2]0,1}"} : (tensor<4xf32>) -> tensor<8xf32>
  return %y : tensor<8xf32>
}
