// RUN: iree-py opt %s --split-input-file --passes form-regions

// A product takes its weight's transpose, its bias and its activation.
func.func @main(%x: tensor<?x8xf32, ["n"]>) {
  %w = tensor.weight {key = "w", type = tensor<16x8xf32>}
  %b = tensor.weight {key = "b", type = tensor<1x16xf32>}
  %wt = tensor.transpose %w {permutation = [1, 0]}
  %product = tensor.matmul %x, %wt
  %bias = tensor.broadcast %b {shape = [#dim<"n">, 16]}
  %sum = tensor.map %product, %bias {function = "add"}
  %curve = tensor.map %sum {function = "tanh"}
  %y = tensor.map %sum, %curve {function = "mul"}
  return %y
}
// CHECK:      "flow.constant"() {key = "w"
// CHECK-NEXT: "flow.constant"() {key = "b"
// CHECK-NEXT: "flow.region"
// CHECK:        "tensor.transpose"
// CHECK-NEXT:   "tensor.matmul"
// CHECK-NEXT:   "tensor.broadcast"
// CHECK-NEXT:   function = "add"
// CHECK-NEXT:   function = "tanh"
// CHECK-NEXT:   function = "mul"
// CHECK-NEXT:   "flow.return"
// CHECK-NEXT: })
// CHECK-NEXT: "func.return"

// -----

// What two products read is stored, and not computed again inside each.
func.func @main(%x: tensor<4x4xf32>) {
  %e = tensor.map %x {function = "exp"}
  %a = tensor.matmul %e, %x
  %b = tensor.matmul %x, %e
  return %a, %b
}
// CHECK:      "func.func"
// CHECK:        function = "exp"
// CHECK-NEXT:   "flow.return"
// CHECK-NOT:    function = "exp"
// CHECK:        "tensor.matmul"
// CHECK-NOT:    function = "exp"
// CHECK:        "tensor.matmul"
// CHECK-NOT:    function = "exp"
// CHECK:      "func.return"

// -----

// An epilogue stops at a value that is needed elsewhere, and a returned reshape copies nothing.
func.func @main(%x: tensor<4x4xf32>) {
  %a = tensor.matmul %x, %x
  %b = tensor.map %a {function = "exp"}
  %flat = tensor.reshape %a {shape = [16]}
  return %b, %flat
}
// CHECK:      "func.func"
// CHECK:      %[[A:.*]] = "flow.region"
// CHECK:        "tensor.matmul"
// CHECK-NEXT:   "flow.return"
// CHECK:      "flow.region"(%[[A]])
// CHECK:      "flow.reshape"(%[[A]])

// -----

// A table that is gathered from stays as it is, also where it is multiplied.
func.func @main(%ids: tensor<3xi64>) {
  %table = tensor.weight {key = "table", type = tensor<100x8xf32>}
  %rows = tensor.gather %table, %ids {mode = "check"}
  %turned = tensor.transpose %table {permutation = [1, 0]}
  %logits = tensor.matmul %rows, %turned
  return %logits
}
// CHECK:      "func.func"
// CHECK-NOT:  packable = [{{[0-9]}}
// CHECK:      "func.return"

// -----

// A loop's body is fused like a function, and what it reads from outside is computed once.
func.func @main(%x: tensor<4xf32>, %go: tensor<i1>) {
  %e = tensor.map %x {function = "exp"}
  %y = control.while %go, %x ({
  ^bb0(%state: tensor<4xf32>):
    %sum = tensor.map %state, %e {function = "add"}
    %next = tensor.map %sum {function = "abs"}
    control.yield %go, %next
  }) : tensor<4xf32>
  return %y
}
// CHECK:      "func.func"
// CHECK:        function = "exp"
// CHECK:      "control.while"
// CHECK:        "flow.region"
// CHECK-NEXT:   ^bb0
// CHECK-NEXT:     function = "add"
// CHECK-NEXT:     function = "abs"

// -----

// Where two long branches meet, neither waits for the other. A short one is fused.
func.func @main(%x: tensor<4x4xf32>, %v: tensor<4x4xf32>, %w: tensor<4x4xf32>) {
  %a1 = tensor.matmul %x, %v
  %a2 = tensor.matmul %a1, %v
  %b1 = tensor.matmul %x, %w
  %b2 = tensor.matmul %b1, %w
  %joined = tensor.map %a2, %b2 {function = "add"}
  %shortcut = tensor.matmul %joined, %v
  %c1 = tensor.matmul %joined, %w
  %c2 = tensor.matmul %c1, %w
  %y = tensor.map %c2, %shortcut {function = "sub"}
  return %y
}
// CHECK:      "func.func"
// CHECK:      ^bb0({{.*}}, {{.*}}, {{.*}}):
// CHECK:        "tensor.map"(%arg{{[0-9]+}}, %arg{{[0-9]+}}) {function = "add"}
// CHECK:        "tensor.map"({{.*}}%{{[0-9]+}}{{.*}}) {function = "sub"}

// -----

// A loop that collects rows updates its table in place, unless something else reads the table.
func.func @main(%rows: tensor<9x4xf32>, %row: tensor<4xf32>, %i: tensor<i64>, %go: tensor<i1>) {
  %a, %b, %c = control.while %go, %rows, %rows, %rows ({
  ^bb0(%own: tensor<9x4xf32>, %shared: tensor<9x4xf32>, %old: tensor<9x4xf32>):
    %next = tensor.scatter %own, %row, %i {combiner = "replace", mode = "drop"}
    %copy = tensor.scatter %shared, %row, %i {combiner = "add", mode = "drop"}
    control.yield %go, %next, %copy, %shared
  }) : tensor<9x4xf32>, tensor<9x4xf32>, tensor<9x4xf32>
  return %a, %b, %c
}
// CHECK:      "func.func"
// CHECK:        in_place = true
// CHECK-NOT:    in_place
// CHECK:      "func.return"
