// RUN: iree-py opt %s --split-input-file --passes form-regions,outline-regions,convert-to-stream

// Tensors become sizes, a reshape vanishes, and a check on the inputs moves to the start.
func.func @main(%x: tensor<?x4xf32, ["n"]>) {
  %e = tensor.map %x {function = "exp"}
  %p = tensor.reduce %e {combiner = "add", axes = [1]}
  control.check {lhs = #dim<"n">, relation = "le", rhs = 8, message = "too long"}
  %flat = tensor.reshape %x {shape = [#dim<"4 * n">]}
  return %p, %flat
}
// CHECK:      "stream.executable"() {sym_name = "[[NAME:[^"]*]]", symbols = {{.*}}, flops = #dim
// CHECK:      ^bb0
// CHECK-NEXT: "control.check"
// CHECK-NEXT: %[[X:.*]] = "stream.import"(%arg0) : {{.*}} -> !stream.resource<"input", #dim<"16 * n">>
// CHECK-NEXT: %[[P:.*]] = "stream.dispatch"(%[[X]]) {executable = "[[NAME]]", dims = [#dim<"n">]}
// CHECK-SAME:   -> !stream.resource<"transient", #dim<"4 * n">>
// CHECK-NEXT: "stream.export"(%[[P]])
// CHECK-NEXT: "stream.export"(%[[X]]) : {{.*}} -> tensor<?xf32, ["4 * n"]>

// -----

// A loop says what its symbol starts as and becomes, since resources have no shapes.
func.func @main(%x: tensor<4xf32>, %go: tensor<i1>) {
  %y = control.while %go, %x ({
  ^bb0(%state: tensor<?xf32, ["k"]>):
    %longer = tensor.concat %state, %x {axis = 0}
    control.yield %go, %longer
  }) {defines = ["k"]} : tensor<?xf32, ["k"]>
  return %y
}
// CHECK: "stream.while"({{.*}}) <{defines = ["k"], dims = [4]}>
// CHECK:   "stream.yield"({{.*}}) {dims = [#dim<"k + 4">]}

// -----

// A size that could be negative is checked before a kernel sees it.
func.func @main(%x: tensor<?xf32, ["n"]>) {
  %part = tensor.slice %x {starts = [3], shape = [#dim<"n - 3">], steps = [1]}
  %y = tensor.map %part {function = "exp"}
  return %y
}
// CHECK: "control.check"() {lhs = 0, relation = "le", rhs = #dim<"n - 3">
// CHECK: "stream.dispatch"
