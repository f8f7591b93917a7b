// RUN: hlopass run %s --passes 'assign-roles{weights=0 data=1}' | filecheck %s
// RUN: not hlopass run %s --passes 'assign-roles{data=images}' 2>&1 | filecheck %s --check-prefix ERROR

// CHECK: %arg0: tensor<8x8xf32> {hlopass.role = "weight"}
// CHECK-SAME: %arg1: tensor<8x8xf32> {hlopass.role = "data"}
// ERROR: 'images' matches no argument
func.func @main(%w: tensor<8x8xf32>, %x: tensor<8x8xf32>) -> tensor<8x8xf32> {
  %y = stablehlo.dot_general %w, %x, contracting_dims = [1] x [0] : (tensor<8x8xf32>, tensor<8x8xf32>) -> tensor<8x8xf32>
  return %y : tensor<8x8xf32>
}
