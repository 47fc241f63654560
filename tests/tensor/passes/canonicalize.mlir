// RUN: iree-py opt %s --split-input-file --passes canonicalize

// The way that PyTorch's exporter transposes keys is one transpose.
func.func @views(%x: tensor<?x?x2x8xf32, ["b", "s"]>) {
  %0 = tensor.transpose %x {permutation = [0, 2, 1, 3]}
  %1 = tensor.reshape %0 {shape = [#dim<"2 * b">, #dim<"s">, 8]}
  %2 = tensor.transpose %1 {permutation = [0, 2, 1]}
  %3 = tensor.reshape %2 {shape = [#dim<"b">, 2, 8, #dim<"s">]}
  return %3
}
// CHECK-LABEL: "views"
// CHECK-NEXT: ^bb0
// CHECK-NEXT: %0 = "tensor.transpose"(%arg0) {permutation = [0, 2, 3, 1]}
// CHECK-NEXT: "func.return"(%0)

// -----
func.func @slices(%x: tensor<9xf32>, %y: tensor<20xf32>) {
  %0 = tensor.concat %x, %y {axis = 0}
  %1 = tensor.slice %0 {starts = [10], steps = [2], shape = [8]}
  %2 = tensor.slice %1 {starts = [7], steps = [-1], shape = [3]}
  %across = tensor.slice %0 {starts = [8], steps = [1], shape = [2]}
  return %2, %across
}
// CHECK-LABEL: "slices"
// CHECK:      %0 = "tensor.concat"
// CHECK-NEXT: %1 = "tensor.slice"(%arg1) {starts = [15], steps = [-2], shape = [3]}
// CHECK-NEXT: %2 = "tensor.slice"(%0) {starts = [8]

// -----
func.func @before_broadcast(%mask: tensor<?x1x1x9xi1, ["b"]>) {
  %0 = tensor.broadcast %mask {shape = [#dim<"b">, 4, 9, 9]}
  %1 = tensor.cast %0 {to = f32}
  %2 = tensor.map %1 {function = "log"}
  %3 = tensor.reduce %2 {combiner = "add", axes = [3]}
  return %3
}
// CHECK-LABEL: "before_broadcast"
// CHECK:      "tensor.cast"(%arg0) {{.*}} -> tensor<?x1x1x9xf32
// CHECK-NEXT: "log"{{.*}} -> tensor<?x1x1x9xf32
// CHECK-NEXT: "tensor.reduce"{{.*}} -> tensor<?x1x1xf32
// CHECK-NEXT: "tensor.broadcast"

// -----
// x + 0 turns -0 into 0, x * 0 and x - x may be NaN, and x == x is false for NaN.
func.func @exact_algebra(%x: tensor<f32>) {
  %zero = tensor.constant {value = dense<0.0> : tensor<f32>}
  %negative_zero = tensor.constant {value = dense<-0.0> : tensor<f32>}
  %one = tensor.constant {value = dense<1.0> : tensor<f32>}
  %two = tensor.constant {value = dense<2.0> : tensor<f32>}
  %0 = tensor.map %x, %negative_zero {function = "add"}
  %1 = tensor.map %one, %0 {function = "mul"}
  %2 = tensor.map %1, %zero {function = "add"}
  %3 = tensor.map %1, %zero {function = "mul"}
  %4 = tensor.map %1, %1 {function = "sub"}
  %5 = tensor.map %1, %1 {function = "eq"}
  %6 = tensor.map %1, %two {function = "pow"}
  return %2, %3, %4, %5, %6
}
// CHECK-LABEL: "exact_algebra"
// CHECK:      %0 = "tensor.constant"() {value = dense<0.0>
// CHECK-NEXT: (%arg0, %0) {function = "add"}
// CHECK-NEXT: (%arg0, %0) {function = "mul"}
// CHECK-NEXT: (%arg0, %arg0) {function = "sub"}
// CHECK-NEXT: (%arg0, %arg0) {function = "eq"}
// CHECK-NEXT: (%arg0, %arg0) {function = "mul"}

// -----
func.func @casts(%x: tensor<4xf32>) {
  %wide = tensor.cast %x {to = f64}
  %same = tensor.cast %wide {to = f32}
  %narrow = tensor.cast %x {to = f16}
  %rounded = tensor.cast %narrow {to = f32}
  return %same, %rounded
}
// CHECK-LABEL: "casts"
// CHECK:      %0 = "tensor.cast"(%arg0) {to = f16}
// CHECK-NEXT: %1 = "tensor.cast"(%0) {to = f32}
// CHECK-NEXT: "func.return"(%arg0, %1)

// -----
func.func @positions(%table: tensor<512x8xf32>, %x: tensor<?xf32, ["n"]>) {
  %0 = tensor.iota {size = #dim<"n">}
  %1 = tensor.gather %table, %0 {mode = "wrap"}
  %clamped = tensor.gather %table, %0 {mode = "clamp"}
  return %1, %clamped
}
// CHECK-LABEL: "positions"
// CHECK:      "control.check"() {lhs = #dim<"n">, relation = "le", rhs = 512
// CHECK-NEXT: "tensor.slice"(%arg0) {starts = [0, 0], steps = [1, 1], shape = [#dim<"n">, 8]}
// CHECK-NEXT: "tensor.gather"(%arg0, %0) {mode = "clamp"}

// -----
func.func @whole_rows(%table: tensor<50x80xf32>, %rows: tensor<3x1xi64>) {
  %0 = tensor.broadcast %rows {shape = [3, 80]}
  %1 = tensor.iota {size = 80}
  %2 = tensor.reshape %1 {shape = [1, 80]}
  %3 = tensor.broadcast %2 {shape = [3, 80]}
  %4 = tensor.gather %table, %0, %3 {mode = "check"}
  return %4
}
// CHECK-LABEL: "whole_rows"
// CHECK:      %0 = "tensor.reshape"(%arg1) {shape = [3]}
// CHECK-NEXT: %1 = "tensor.gather"(%arg0, %0) {mode = "check"}
// CHECK-NEXT: "func.return"(%1)

// -----
func.func @known_branch(%x: tensor<?xf32, ["n"]>) {
  %no = tensor.constant {value = dense<false> : tensor<i1>}
  %0 = control.if %no ({
    control.yield %x
  }, {
    %twice = tensor.concat %x, %x {axis = 0}
    control.yield %twice
  }) {defines = ["k"]} : tensor<?xf32, ["k"]>
  return %0
}
// CHECK-LABEL: "known_branch"
// CHECK-NOT:  control.if
// CHECK:      "tensor.concat"
// CHECK-NEXT: "tensor.dims"() {values = [#dim<"2 * n">]
// CHECK-NEXT: "control.read_dim"(%1) {defines = ["k"]}
// CHECK-NEXT: "tensor.reshape"(%0) {shape = [#dim<"k">]}

// -----
func.func @huge_window(%x: tensor<7x7xf32>) {
  %0 = tensor.window_reduce %x {combiner = "add", window = [99, 4], strides = [99, 2], dilations = [1, 1], low = [1, 0], high = [91, 1]}
  return %0
}
// CHECK-LABEL: "huge_window"
// CHECK: "tensor.window_reduce"(%arg0) {{.*}}window = [8, 4]{{.*}}high = [0, 1]{{.*}} -> tensor<1x3xf32>
