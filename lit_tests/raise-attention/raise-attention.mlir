// RUN: hlopass run %s --passes raise-attention --split-input-file --verbose -o %t 2> %t.log
// RUN: filecheck %s < %t.log
// RUN: filecheck %s --check-prefix KERNEL < %t

// KERNEL: tpu_custom_call

// No mask.
// CHECK: raised attention{{$}}
func.func @main(%q: tensor<128x16xf32>, %k: tensor<128x16xf32>, %v: tensor<128x16xf32>) -> tensor<128x16xf32> {
  %s = stablehlo.dot_general %q, %k, contracting_dims = [1] x [1] : (tensor<128x16xf32>, tensor<128x16xf32>) -> tensor<128x128xf32>
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %e = stablehlo.exponential %s : tensor<128x128xf32>
  %sum = stablehlo.reduce(%e init: %zero) applies stablehlo.add across dimensions = [1] : (tensor<128x128xf32>, tensor<f32>) -> tensor<128xf32>
  %sums = stablehlo.broadcast_in_dim %sum, dims = [0] : (tensor<128xf32>) -> tensor<128x128xf32>
  %p = stablehlo.divide %e, %sums : tensor<128x128xf32>
  %o = stablehlo.dot_general %p, %v, contracting_dims = [1] x [0] : (tensor<128x128xf32>, tensor<128x16xf32>) -> tensor<128x16xf32>
  return %o : tensor<128x16xf32>
}

// -----

// A causal mask.
// CHECK: raised attention, causal{{$}}
func.func @main(%q: tensor<128x16xf32>, %k: tensor<128x16xf32>, %v: tensor<128x16xf32>) -> tensor<128x16xf32> {
  %s = stablehlo.dot_general %q, %k, contracting_dims = [1] x [1] : (tensor<128x16xf32>, tensor<128x16xf32>) -> tensor<128x128xf32>
  %row = stablehlo.iota dim = 0 : tensor<128x128xi32>
  %column = stablehlo.iota dim = 1 : tensor<128x128xi32>
  %seen = stablehlo.compare GE, %row, %column : (tensor<128x128xi32>, tensor<128x128xi32>) -> tensor<128x128xi1>
  %low = stablehlo.constant dense<-1.0e+30> : tensor<128x128xf32>
  %l = stablehlo.select %seen, %s, %low : tensor<128x128xi1>, tensor<128x128xf32>
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %e = stablehlo.exponential %l : tensor<128x128xf32>
  %sum = stablehlo.reduce(%e init: %zero) applies stablehlo.add across dimensions = [1] : (tensor<128x128xf32>, tensor<f32>) -> tensor<128xf32>
  %sums = stablehlo.broadcast_in_dim %sum, dims = [0] : (tensor<128xf32>) -> tensor<128x128xf32>
  %p = stablehlo.divide %e, %sums : tensor<128x128xf32>
  %o = stablehlo.dot_general %p, %v, contracting_dims = [1] x [0] : (tensor<128x128xf32>, tensor<128x16xf32>) -> tensor<128x16xf32>
  return %o : tensor<128x16xf32>
}

// -----

// A sliding window.
// CHECK: raised attention, causal, a window of 32
func.func @main(%q: tensor<128x16xf32>, %k: tensor<128x16xf32>, %v: tensor<128x16xf32>) -> tensor<128x16xf32> {
  %s = stablehlo.dot_general %q, %k, contracting_dims = [1] x [1] : (tensor<128x16xf32>, tensor<128x16xf32>) -> tensor<128x128xf32>
  %row = stablehlo.iota dim = 0 : tensor<128x128xi32>
  %column = stablehlo.iota dim = 1 : tensor<128x128xi32>
  %width = stablehlo.constant dense<32> : tensor<128x128xi32>
  %distance = stablehlo.subtract %row, %column : tensor<128x128xi32>
  %is_near = stablehlo.compare LT, %distance, %width : (tensor<128x128xi32>, tensor<128x128xi32>) -> tensor<128x128xi1>
  %is_past = stablehlo.compare GE, %row, %column : (tensor<128x128xi32>, tensor<128x128xi32>) -> tensor<128x128xi1>
  %seen = stablehlo.and %is_near, %is_past : tensor<128x128xi1>
  %low = stablehlo.constant dense<-1.0e+30> : tensor<128x128xf32>
  %l = stablehlo.select %seen, %s, %low : tensor<128x128xi1>, tensor<128x128xf32>
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %e = stablehlo.exponential %l : tensor<128x128xf32>
  %sum = stablehlo.reduce(%e init: %zero) applies stablehlo.add across dimensions = [1] : (tensor<128x128xf32>, tensor<f32>) -> tensor<128xf32>
  %sums = stablehlo.broadcast_in_dim %sum, dims = [0] : (tensor<128xf32>) -> tensor<128x128xf32>
  %p = stablehlo.divide %e, %sums : tensor<128x128xf32>
  %o = stablehlo.dot_general %p, %v, contracting_dims = [1] x [0] : (tensor<128x128xf32>, tensor<128x16xf32>) -> tensor<128x16xf32>
  return %o : tensor<128x16xf32>
}

// -----

// Padding.
// CHECK: raised attention, padded
func.func @main(%q: tensor<128x16xf32>, %k: tensor<128x16xf32>, %v: tensor<128x16xf32>, %is_real: tensor<128xi1>) -> tensor<128x16xf32> {
  %s = stablehlo.dot_general %q, %k, contracting_dims = [1] x [1] : (tensor<128x16xf32>, tensor<128x16xf32>) -> tensor<128x128xf32>
  %seen = stablehlo.broadcast_in_dim %is_real, dims = [1] : (tensor<128xi1>) -> tensor<128x128xi1>
  %low = stablehlo.constant dense<-1.0e+30> : tensor<128x128xf32>
  %l = stablehlo.select %seen, %s, %low : tensor<128x128xi1>, tensor<128x128xf32>
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %e = stablehlo.exponential %l : tensor<128x128xf32>
  %sum = stablehlo.reduce(%e init: %zero) applies stablehlo.add across dimensions = [1] : (tensor<128x128xf32>, tensor<f32>) -> tensor<128xf32>
  %sums = stablehlo.broadcast_in_dim %sum, dims = [0] : (tensor<128xf32>) -> tensor<128x128xf32>
  %p = stablehlo.divide %e, %sums : tensor<128x128xf32>
  %o = stablehlo.dot_general %p, %v, contracting_dims = [1] x [0] : (tensor<128x128xf32>, tensor<128x16xf32>) -> tensor<128x16xf32>
  return %o : tensor<128x16xf32>
}

// -----

// A logit cap.
// CHECK: raised attention, capped at 30
func.func @main(%q: tensor<128x16xf32>, %k: tensor<128x16xf32>, %v: tensor<128x16xf32>) -> tensor<128x16xf32> {
  %s = stablehlo.dot_general %q, %k, contracting_dims = [1] x [1] : (tensor<128x16xf32>, tensor<128x16xf32>) -> tensor<128x128xf32>
  %cap = stablehlo.constant dense<30.0> : tensor<128x128xf32>
  %small = stablehlo.divide %s, %cap : tensor<128x128xf32>
  %bounded = stablehlo.tanh %small : tensor<128x128xf32>
  %l = stablehlo.multiply %bounded, %cap : tensor<128x128xf32>
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %e = stablehlo.exponential %l : tensor<128x128xf32>
  %sum = stablehlo.reduce(%e init: %zero) applies stablehlo.add across dimensions = [1] : (tensor<128x128xf32>, tensor<f32>) -> tensor<128xf32>
  %sums = stablehlo.broadcast_in_dim %sum, dims = [0] : (tensor<128xf32>) -> tensor<128x128xf32>
  %p = stablehlo.divide %e, %sums : tensor<128x128xf32>
  %o = stablehlo.dot_general %p, %v, contracting_dims = [1] x [0] : (tensor<128x128xf32>, tensor<128x16xf32>) -> tensor<128x16xf32>
  return %o : tensor<128x16xf32>
}

// -----

// A mask that could be anything.
// CHECK: is not provably a band
func.func @main(%q: tensor<128x16xf32>, %k: tensor<128x16xf32>, %v: tensor<128x16xf32>, %seen: tensor<128x128xi1>) -> tensor<128x16xf32> {
  %s = stablehlo.dot_general %q, %k, contracting_dims = [1] x [1] : (tensor<128x16xf32>, tensor<128x16xf32>) -> tensor<128x128xf32>
  %low = stablehlo.constant dense<-1.0e+30> : tensor<128x128xf32>
  %l = stablehlo.select %seen, %s, %low : tensor<128x128xi1>, tensor<128x128xf32>
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %e = stablehlo.exponential %l : tensor<128x128xf32>
  %sum = stablehlo.reduce(%e init: %zero) applies stablehlo.add across dimensions = [1] : (tensor<128x128xf32>, tensor<f32>) -> tensor<128xf32>
  %sums = stablehlo.broadcast_in_dim %sum, dims = [0] : (tensor<128xf32>) -> tensor<128x128xf32>
  %p = stablehlo.divide %e, %sums : tensor<128x128xf32>
  %o = stablehlo.dot_general %p, %v, contracting_dims = [1] x [0] : (tensor<128x128xf32>, tensor<128x16xf32>) -> tensor<128x16xf32>
  return %o : tensor<128x16xf32>
}

// -----

// A learned bias.
// CHECK: it adds a bias
func.func @main(%q: tensor<128x16xf32>, %k: tensor<128x16xf32>, %v: tensor<128x16xf32>, %bias: tensor<128x128xf32>) -> tensor<128x16xf32> {
  %s = stablehlo.dot_general %q, %k, contracting_dims = [1] x [1] : (tensor<128x16xf32>, tensor<128x16xf32>) -> tensor<128x128xf32>
  %l = stablehlo.add %s, %bias : tensor<128x128xf32>
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %e = stablehlo.exponential %l : tensor<128x128xf32>
  %sum = stablehlo.reduce(%e init: %zero) applies stablehlo.add across dimensions = [1] : (tensor<128x128xf32>, tensor<f32>) -> tensor<128xf32>
  %sums = stablehlo.broadcast_in_dim %sum, dims = [0] : (tensor<128xf32>) -> tensor<128x128xf32>
  %p = stablehlo.divide %e, %sums : tensor<128x128xf32>
  %o = stablehlo.dot_general %p, %v, contracting_dims = [1] x [0] : (tensor<128x128xf32>, tensor<128x16xf32>) -> tensor<128x16xf32>
  return %o : tensor<128x16xf32>
}

// -----

// Dropout.
// CHECK: changed after the softmax
func.func @main(%q: tensor<128x16xf32>, %k: tensor<128x16xf32>, %v: tensor<128x16xf32>, %other: tensor<128x128xf32>) -> tensor<128x16xf32> {
  %s = stablehlo.dot_general %q, %k, contracting_dims = [1] x [1] : (tensor<128x16xf32>, tensor<128x16xf32>) -> tensor<128x128xf32>
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %e = stablehlo.exponential %s : tensor<128x128xf32>
  %sum = stablehlo.reduce(%e init: %zero) applies stablehlo.add across dimensions = [1] : (tensor<128x128xf32>, tensor<f32>) -> tensor<128xf32>
  %sums = stablehlo.broadcast_in_dim %sum, dims = [0] : (tensor<128xf32>) -> tensor<128x128xf32>
  %p = stablehlo.divide %e, %sums : tensor<128x128xf32>
  %dropped = stablehlo.multiply %p, %other : tensor<128x128xf32>
  %o = stablehlo.dot_general %dropped, %v, contracting_dims = [1] x [0] : (tensor<128x128xf32>, tensor<128x16xf32>) -> tensor<128x16xf32>
  return %o : tensor<128x16xf32>
}

// -----

// The weights are returned.
// CHECK: used elsewhere, by the 'func.return'
func.func @main(%q: tensor<128x16xf32>, %k: tensor<128x16xf32>, %v: tensor<128x16xf32>) -> (tensor<128x16xf32>, tensor<128x128xf32>) {
  %s = stablehlo.dot_general %q, %k, contracting_dims = [1] x [1] : (tensor<128x16xf32>, tensor<128x16xf32>) -> tensor<128x128xf32>
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %e = stablehlo.exponential %s : tensor<128x128xf32>
  %sum = stablehlo.reduce(%e init: %zero) applies stablehlo.add across dimensions = [1] : (tensor<128x128xf32>, tensor<f32>) -> tensor<128xf32>
  %sums = stablehlo.broadcast_in_dim %sum, dims = [0] : (tensor<128xf32>) -> tensor<128x128xf32>
  %p = stablehlo.divide %e, %sums : tensor<128x128xf32>
  %o = stablehlo.dot_general %p, %v, contracting_dims = [1] x [0] : (tensor<128x128xf32>, tensor<128x16xf32>) -> tensor<128x16xf32>
  return %o, %p : tensor<128x16xf32>, tensor<128x128xf32>
}

// -----

// A step of decoding.
// CHECK: too few for the kernel
func.func @main(%q: tensor<1x16xf32>, %k: tensor<128x16xf32>, %v: tensor<128x16xf32>) -> tensor<1x16xf32> {
  %s = stablehlo.dot_general %q, %k, contracting_dims = [1] x [1] : (tensor<1x16xf32>, tensor<128x16xf32>) -> tensor<1x128xf32>
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %e = stablehlo.exponential %s : tensor<1x128xf32>
  %sum = stablehlo.reduce(%e init: %zero) applies stablehlo.add across dimensions = [1] : (tensor<1x128xf32>, tensor<f32>) -> tensor<1xf32>
  %sums = stablehlo.broadcast_in_dim %sum, dims = [0] : (tensor<1xf32>) -> tensor<1x128xf32>
  %p = stablehlo.divide %e, %sums : tensor<1x128xf32>
  %o = stablehlo.dot_general %p, %v, contracting_dims = [1] x [0] : (tensor<1x128xf32>, tensor<128x16xf32>) -> tensor<1x16xf32>
  return %o : tensor<1x16xf32>
}
