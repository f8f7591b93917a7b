// A torch_xla export with one call site. Its kernel is the nested module, so no --bind is needed:
//
//     hlopass run --pipeline bridge examples/rmsnorm.mlir
module @model {
  func.func @main(
      %x: tensor<64x512xf32> {mhlo.sharding = "{devices=[2,1,4]0,1,2,3,4,5,6,7 last_tile_dim_replicate}"},
      %gain: tensor<512xf32> {mhlo.sharding = "{replicated}"},
      %w: tensor<512x1024xf32> {mhlo.sharding = "{devices=[1,4,2]0,4,1,5,2,6,3,7 last_tile_dim_replicate}"}
  ) -> tensor<64x1024xf32> {
    %normed = stablehlo.custom_call @jax.rmsnorm(%x, %gain) {api_version = 0 : i32, backend_config = "{\22eps\22: 1e-05}"} : (tensor<64x512xf32>, tensor<512xf32>) -> tensor<64x512xf32>
    %y = stablehlo.dot_general %normed, %w, contracting_dims = [1] x [0] : (tensor<64x512xf32>, tensor<512x1024xf32>) -> tensor<64x1024xf32>
    return %y : tensor<64x1024xf32>
  }

  module @jax.rmsnorm {
    func.func @main(%x: tensor<64x512xf32>, %gain: tensor<512xf32>, %eps: tensor<f32> {hlopass.static = "eps"}) -> tensor<64x512xf32> {
      %zero = stablehlo.constant dense<0.0> : tensor<f32>
      %width = stablehlo.constant dense<512.0> : tensor<64xf32>
      %squares = stablehlo.multiply %x, %x : tensor<64x512xf32>
      %sum = stablehlo.reduce(%squares init: %zero) applies stablehlo.add across dimensions = [1] : (tensor<64x512xf32>, tensor<f32>) -> tensor<64xf32>
      %mean = stablehlo.divide %sum, %width : tensor<64xf32>
      %floor = stablehlo.broadcast_in_dim %eps, dims = [] : (tensor<f32>) -> tensor<64xf32>
      %padded = stablehlo.add %mean, %floor : tensor<64xf32>
      %scale = stablehlo.rsqrt %padded : tensor<64xf32>
      %scales = stablehlo.broadcast_in_dim %scale, dims = [0] : (tensor<64xf32>) -> tensor<64x512xf32>
      %gains = stablehlo.broadcast_in_dim %gain, dims = [1] : (tensor<512xf32>) -> tensor<64x512xf32>
      %unit = stablehlo.multiply %x, %scales : tensor<64x512xf32>
      %y = stablehlo.multiply %unit, %gains : tensor<64x512xf32>
      return %y : tensor<64x512xf32>
    }
  }
}
