// RUN: hlopass run %s --passes normalize-shardings --mesh data=2,model=2 --device-ids 3,0,2,1 --split-input-file --verify-diagnostics | filecheck %s

// CHECK:      sdy.mesh @mesh = <["data"=2, "model"=2], device_ids=[3, 0, 2, 1]>
// CHECK-NEXT:   <@mesh, [{"model", "data"}]>
func.func @main(%x: tensor<8xf32> {mhlo.sharding = "{devices=[4]3,2,0,1}"}) { return }

// -----

// expected-note {{check the order of --mesh and --device-ids}}
// expected-error @below {{cannot express the sharding {devices=[4]<=[4]} of arg 0 of @main}}
func.func @main(%x: tensor<8xf32> {mhlo.sharding = "{devices=[4]0,1,2,3}"}) { return }

// -----

// expected-error @below {{the module is for 8 devices, but the mesh data=2,model=2}}
module {
  func.func @main(%x: tensor<8xf32> {mhlo.sharding = "{devices=[8]<=[8]}"}) { return }
}
