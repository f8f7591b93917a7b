// RUN: hlopass run %s --passes merge-constraints --split-input-file --verify-diagnostics

func.func @main(%x: tensor<8xf32> {mhlo.sharding = "{devices=[2]0,1}"}) -> tensor<8xf32> {
  // expected-error @below {{device 1 is listed twice}}
  %y = stablehlo.custom_call @Sharding(%x) {mhlo.sharding = "{devices=[2]1,1}"} : (tensor<8xf32>) -> tensor<8xf32>
  return %y : tensor<8xf32>
}

// -----

func.func @main(%x: tensor<8xf32> {mhlo.sharding = "{devices=[2]0,1}"}) -> tensor<4xf32> {
  // expected-error @below {{@Sharding must return the type of its operand}}
  %y = stablehlo.custom_call @Sharding(%x) {mhlo.sharding = "{replicated}"} : (tensor<8xf32>) -> tensor<4xf32>
  return %y : tensor<4xf32>
}
