// RUN: hlopass run %s --passes 'tune-for-cpu{strict-library}' | filecheck %s

// CHECK:       hlopass.tuned_for = "cpu"

// CHECK-LABEL: @convolution_as_a_matmul
// CHECK:       stablehlo.gather{{.*}} -> tensor<384x3x16xui16>
// CHECK:       stablehlo.dot_general {{.*}} (tensor<1x128x144xbf16>, tensor<1x32x144xbf16>) -> tensor<1x128x32xf32>
func.func @convolution_as_a_matmul(%x: tensor<2x16x8x8xbf16>, %w: tensor<32x16x3x3xbf16>) -> tensor<2x32x8x8xbf16> {
  %0 = stablehlo.convolution(%x, %w) dim_numbers = [b, f, 0, 1]x[o, i, 0, 1]->[b, f, 0, 1], window = {pad = [[1, 1], [1, 1]]}
      {batch_group_count = 1 : i64, feature_group_count = 1 : i64}
      : (tensor<2x16x8x8xbf16>, tensor<32x16x3x3xbf16>) -> tensor<2x32x8x8xbf16>
  return %0 : tensor<2x32x8x8xbf16>
}

// CHECK-LABEL: @float32_convolution_with_the_channels_last
// CHECK:       stablehlo.convolution{{.*}} [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f]
func.func @float32_convolution_with_the_channels_last(%x: tensor<2x16x8x8xf32>, %w: tensor<32x16x3x3xf32>) -> tensor<2x32x8x8xf32> {
  %0 = stablehlo.convolution(%x, %w) dim_numbers = [b, f, 0, 1]x[o, i, 0, 1]->[b, f, 0, 1], window = {pad = [[1, 1], [1, 1]]}
      {batch_group_count = 1 : i64, feature_group_count = 1 : i64}
      : (tensor<2x16x8x8xf32>, tensor<32x16x3x3xf32>) -> tensor<2x32x8x8xf32>
  return %0 : tensor<2x32x8x8xf32>
}

// CHECK-LABEL: @depthwise_convolution_as_a_loop
// CHECK-NOT:   stablehlo.convolution
// CHECK-COUNT-2: stablehlo.multiply {{.*}} tensor<2x7x16xf32>
func.func @depthwise_convolution_as_a_loop(%x: tensor<2x8x16xf32>, %w: tensor<2x1x16xf32>) -> tensor<2x7x16xf32> {
  %0 = stablehlo.convolution(%x, %w) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f], window = {}
      {batch_group_count = 1 : i64, feature_group_count = 16 : i64}
      : (tensor<2x8x16xf32>, tensor<2x1x16xf32>) -> tensor<2x7x16xf32>
  return %0 : tensor<2x7x16xf32>
}

// CHECK-LABEL: @strided_gradient_without_zeros
// CHECK:       stablehlo.dot_general {{.*}} -> tensor<1x32x48xf32>
// CHECK:       stablehlo.scatter
func.func @strided_gradient_without_zeros(%x: tensor<4x8x16xbf16>, %w: tensor<3x16x16xbf16>) -> tensor<4x17x16xbf16> {
  %0 = stablehlo.convolution(%x, %w) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f], window = {pad = [[2, 2]], lhs_dilate = [2]}
      {batch_group_count = 1 : i64, feature_group_count = 1 : i64}
      : (tensor<4x8x16xbf16>, tensor<3x16x16xbf16>) -> tensor<4x17x16xbf16>
  return %0 : tensor<4x17x16xbf16>
}

// CHECK-LABEL: @transposes_cancel
// CHECK-NEXT:  %0 = stablehlo.tanh %arg0 : tensor<2x3x4xf32>
// CHECK-NEXT:  return %0
func.func @transposes_cancel(%x: tensor<2x3x4xf32>) -> tensor<2x3x4xf32> {
  %0 = stablehlo.transpose %x, dims = [0, 2, 1] : (tensor<2x3x4xf32>) -> tensor<2x4x3xf32>
  %1 = stablehlo.tanh %0 : tensor<2x4x3xf32>
  %2 = stablehlo.transpose %1, dims = [0, 2, 1] : (tensor<2x4x3xf32>) -> tensor<2x3x4xf32>
  return %2 : tensor<2x3x4xf32>
}

// CHECK-LABEL: @pool_as_slices
// CHECK:       stablehlo.slice %arg0 [0:2, 0:7:2, 0:16]
// CHECK:       stablehlo.slice %arg0 [0:2, 1:8:2, 0:16]
// CHECK-NOT:   reduce_window
func.func @pool_as_slices(%x: tensor<2x8x16xf32>, %least: tensor<f32>) -> tensor<2x4x16xf32> {
  %0 = "stablehlo.reduce_window"(%x, %least) <{window_dimensions = array<i64: 1, 2, 1>, window_strides = array<i64: 1, 2, 1>}> ({
  ^bb0(%a: tensor<f32>, %b: tensor<f32>):
    %1 = stablehlo.maximum %a, %b : tensor<f32>
    stablehlo.return %1 : tensor<f32>
  }) : (tensor<2x8x16xf32>, tensor<f32>) -> tensor<2x4x16xf32>
  return %0 : tensor<2x4x16xf32>
}

// CHECK-LABEL: @weight_gradient_sums_along_rows
// CHECK:       stablehlo.transpose %arg0, dims = [1, 0]
// CHECK:       contracting_dims = [2] x [1] : (tensor<1x24x64xbf16>, tensor<1x64x32xbf16>) -> tensor<1x24x32xf32>
func.func @weight_gradient_sums_along_rows(%dy: tensor<64x24xbf16>, %x: tensor<64x32xbf16>) -> tensor<24x32xbf16> {
  %0 = stablehlo.dot_general %dy, %x, contracting_dims = [0] x [0] : (tensor<64x24xbf16>, tensor<64x32xbf16>) -> tensor<24x32xbf16>
  return %0 : tensor<24x32xbf16>
}

// CHECK-LABEL: @matrix_times_vector
// CHECK-NOT:   dot_general
// CHECK:       applies stablehlo.add across dimensions = [3] : (tensor<1x512x1x128xf32>, tensor<f32>)
func.func @matrix_times_vector(%x: tensor<1x128xbf16>, %w: tensor<512x128xbf16>) -> tensor<1x512xbf16> {
  %0 = stablehlo.dot_general %x, %w, contracting_dims = [1] x [1] : (tensor<1x128xbf16>, tensor<512x128xbf16>) -> tensor<1x512xbf16>
  return %0 : tensor<1x512xbf16>
}

// CHECK-LABEL: @column_sum_in_stages
// CHECK:       applies stablehlo.add across dimensions = [1] : (tensor<64x16x32xf32>, tensor<f32>)
// CHECK:       stablehlo.dot_general {{.*}} (tensor<64xf32>, tensor<64x32xf32>) -> tensor<32xf32>
func.func @column_sum_in_stages(%x: tensor<1024x32xf32>, %zero: tensor<f32>) -> tensor<32xf32> {
  %0 = stablehlo.reduce(%x init: %zero) applies stablehlo.add across dimensions = [0] : (tensor<1024x32xf32>, tensor<f32>) -> tensor<32xf32>
  return %0 : tensor<32xf32>
}

// CHECK-LABEL: @short_rows_are_flattened
// CHECK:       stablehlo.sqrt {{.*}} : tensor<36864xf32>
func.func @short_rows_are_flattened(%x: tensor<64x64x3x3xf32>) -> tensor<64x64x3x3xf32> {
  %0 = stablehlo.sqrt %x : tensor<64x64x3x3xf32>
  return %0 : tensor<64x64x3x3xf32>
}

// CHECK-LABEL: @short_rows_are_summed_as_vectors
// CHECK:       applies stablehlo.add across dimensions = [1] : (tensor<512x4x8xf32>, tensor<f32>) -> tensor<512x8xf32>
// CHECK:       applies stablehlo.add across dimensions = [1] : (tensor<512x8xf32>, tensor<f32>) -> tensor<512xf32>
func.func @short_rows_are_summed_as_vectors(%x: tensor<512x32xf32>, %zero: tensor<f32>) -> tensor<512xf32> {
  %0 = stablehlo.reduce(%x init: %zero) applies stablehlo.add across dimensions = [1] : (tensor<512x32xf32>, tensor<f32>) -> tensor<512xf32>
  return %0 : tensor<512xf32>
}

// CHECK-LABEL: @padded_halves_are_joined
// CHECK:       stablehlo.concatenate %arg1, %arg0, dim = 1
// CHECK-NOT:   stablehlo.add
func.func @padded_halves_are_joined(%right: tensor<4x32xf32>, %left: tensor<4x32xf32>) -> tensor<4x64xf32> {
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %0 = stablehlo.pad %right, %zero, low = [0, 32], high = [0, 0], interior = [0, 0] : (tensor<4x32xf32>, tensor<f32>) -> tensor<4x64xf32>
  %1 = stablehlo.pad %left, %zero, low = [0, 0], high = [0, 32], interior = [0, 0] : (tensor<4x32xf32>, tensor<f32>) -> tensor<4x64xf32>
  %2 = stablehlo.add %0, %1 : tensor<4x64xf32>
  return %2 : tensor<4x64xf32>
}

// CHECK-LABEL: @relu_in_float32
// CHECK:       stablehlo.maximum {{.*}} : tensor<4x32xf32>
func.func @relu_in_float32(%x: tensor<4x32xbf16>) -> tensor<4x32xbf16> {
  %zero = stablehlo.constant dense<0.0> : tensor<4x32xbf16>
  %0 = stablehlo.maximum %x, %zero : tensor<4x32xbf16>
  return %0 : tensor<4x32xbf16>
}

// CHECK-LABEL: @columns_are_gathered_as_rows
// CHECK:       stablehlo.gather{{.*}} (tensor<4x32xf32>, tensor<8x1xi32>) -> tensor<8x32xf32>
func.func @columns_are_gathered_as_rows(%x: tensor<32x4xf32>, %columns: tensor<8x1xi32>) -> tensor<32x8xf32> {
  %0 = "stablehlo.gather"(%x, %columns) <{slice_sizes = array<i64: 32, 1>, dimension_numbers =
      #stablehlo.gather<offset_dims = [0], collapsed_slice_dims = [1], start_index_map = [1], index_vector_dim = 1>}>
      : (tensor<32x4xf32>, tensor<8x1xi32>) -> tensor<32x8xf32>
  return %0 : tensor<32x8xf32>
}
