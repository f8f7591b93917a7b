// RUN: hlopass run %s --passes cleanup --split-input-file --verify-diagnostics

// Whether the unread call has an effect depends on itself.
// expected-error @below {{recursive calls, which XLA cannot compile: @main -> @main}}
func.func @main(%x: tensor<f32>) -> tensor<f32> {
  %0 = call @main(%x) : (tensor<f32>) -> tensor<f32>
  return %x : tensor<f32>
}
