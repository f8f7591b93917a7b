// RUN: hlopass run --pipeline bridge %S/../../examples/rmsnorm.mlir -o %t.mlir
// RUN: filecheck %s < %t.mlir
// RUN: %golden < %t.mlir
// RUN: hlopass run --pipeline bridge %t.mlir | diff - %t.mlir

// CHECK:      sdy.mesh @mesh = <["axis0"=2, "axis1"=4]>
// CHECK:      call @kernel_rmsnorm(%arg0, %arg1)
// CHECK:      func.func private @kernel_rmsnorm
// CHECK-NEXT:   dense<9.99999974E-6>
// CHECK-NOT:  module
