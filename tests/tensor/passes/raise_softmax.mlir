// RUN: iree-py opt %s --passes raise-softmax,canonicalize

// Along the first axis, with the guard that exporters put after it.
func.func @main(%x: tensor<?x3xf32, ["n"]>) {
  %0 = tensor.reduce %x {combiner = "max", axes = [0]}
  %1 = tensor.reshape %0 {shape = [1, 3]}
  %2 = tensor.broadcast %1 {shape = [#dim<"n">, 3]}
  %3 = tensor.map %x, %2 {function = "sub"}
  %4 = tensor.map %3 {function = "exp"}
  %5 = tensor.reduce %4 {combiner = "add", axes = [0]}
  %6 = tensor.reshape %5 {shape = [1, 3]}
  %7 = tensor.broadcast %6 {shape = [#dim<"n">, 3]}
  %p = tensor.map %4, %7 {function = "div"}
  %nan = tensor.map %p, %p {function = "ne"}
  %zero = tensor.constant {value = dense<0.0> : tensor<1x1xf32>}
  %zeros = tensor.broadcast %zero {shape = [#dim<"n">, 3]}
  %8 = tensor.map %nan, %zeros, %p {function = "select"}
  return %8
}
// CHECK:      ^bb0
// CHECK-NEXT: %0 = "tensor.transpose"(%arg0) {permutation = [1, 0]}
// CHECK-NEXT: %1 = "tensor.softmax"(%0) {zero_nan = true}
// CHECK-NEXT: %2 = "tensor.transpose"(%1) {permutation = [1, 0]}
// CHECK-NEXT: "func.return"(%2)
