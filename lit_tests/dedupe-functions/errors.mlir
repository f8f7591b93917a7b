// RUN: hlopass run %s --passes dedupe-functions --split-input-file --verify-diagnostics

// expected-error @below {{recursive calls, which XLA cannot compile: @main -> @again -> @main}}
func.func @main() {
  call @again() : () -> ()
  return
}
func.func private @again() {
  call @main() : () -> ()
  return
}
