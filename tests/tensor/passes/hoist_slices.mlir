// RUN: iree-py opt %s --split-input-file --passes hoist-slices,canonicalize

// The first token of a last layer, whose product is written on flattened rows.
func.func @layer(%x: tensor<2x9x4xf32>, %w: tensor<4x4xf32>) {
  %0 = tensor.attention %x, %x, %x {scale = 1.0, zero_nan = false}
  %1 = tensor.reshape %0 {shape = [18, 4]}
  %2 = tensor.matmul %1, %w
  %3 = tensor.reshape %2 {shape = [2, 9, 4]}
  %4 = tensor.map %3, %0 {function = "add"}
  %5 = tensor.normalize %4 {epsilon = 0.5, center = true}
  %6 = tensor.slice %5 {starts = [0, 0, 0], steps = [1, 1, 1], shape = [2, 1, 4]}
  return %6
}
// CHECK-LABEL: "layer"
// CHECK:      %0 = "tensor.slice"(%arg0) {{.*}} -> tensor<2x1x4xf32>
// CHECK-NEXT: %1 = "tensor.attention"(%0, %arg0, %arg0)
// CHECK-NEXT: %2 = "tensor.matmul"(%1, %arg1)
// CHECK-NEXT: %3 = "tensor.map"(%2, %1)
// CHECK-NEXT: %4 = "tensor.normalize"(%3) {{.*}} -> tensor<2x1x4xf32>
// CHECK-NEXT: "func.return"(%4)

// -----
func.func @stays(%x: tensor<?x4xf32, ["n"]>) {
  %0 = tensor.map %x {function = "exp"}
  control.check {lhs = 1, relation = "le", rhs = #dim<"n">, message = "empty"}
  %behind_its_check = tensor.slice %0 {starts = [0, 0], steps = [1, 1], shape = [1, 4]}
  %1 = tensor.softmax %x {zero_nan = false}
  %within_rows = tensor.slice %1 {starts = [0, 0], steps = [1, 1], shape = [#dim<"n">, 1]}
  return %behind_its_check, %within_rows
}
// CHECK-LABEL: "stays"
// CHECK: "tensor.map"(%arg0)
// CHECK: "tensor.softmax"(%arg0)
