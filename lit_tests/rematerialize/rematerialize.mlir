// RUN: hlopass run %s --passes rematerialize | filecheck %s

// The step embeds its ids, applies one residual layer and a head, and takes the gradient by the embeddings.
// CHECK:      %[[HELD:.*]]:3 = stablehlo.optimization_barrier
// CHECK:      %[[AGAIN:.*]] = stablehlo.dot_general %[[HELD]]#1, %[[HELD]]#2
// CHECK-NEXT: stablehlo.cosine %[[AGAIN]]
!T = tensor<4x4xf32>
func.func @main(%ids: tensor<4x4xi32>, %table: !T {hlopass.role = "weight"}, %w: !T, %head: !T) -> !T {
  %numbers = stablehlo.convert %ids : (tensor<4x4xi32>) -> !T
  %x = stablehlo.multiply %numbers, %table : !T
  %h = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (!T, !T) -> !T
  %a = stablehlo.sine %h : !T
  %y = stablehlo.add %x, %a : !T
  %logits = stablehlo.dot_general %y, %head, contracting_dims = [1] x [0] : (!T, !T) -> !T
  %dy = stablehlo.dot_general %logits, %head, contracting_dims = [1] x [1] : (!T, !T) -> !T
  %slope = stablehlo.cosine %h : !T
  %dh = stablehlo.multiply %dy, %slope : !T
  %pulled = stablehlo.dot_general %dh, %w, contracting_dims = [1] x [1] : (!T, !T) -> !T
  %dx = stablehlo.add %dy, %pulled : !T
  return %dx : !T
}
