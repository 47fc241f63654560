// RUN: iree-py opt %s --split-input-file --passes unify-dims

func.func @symbol(%a: tensor<?x?xf32, ["past", "new"]>, %mask: tensor<?xf32, ["total"]>) {
  %0 = tensor.map %mask {function = "neg"}
  control.check {lhs = #dim<"total">, relation = "eq", rhs = #dim<"past + new">, message = "m"}
  control.check {lhs = #dim<"total - new">, relation = "eq", rhs = #dim<"past">, message = "same"}
  return %0
}
// CHECK-LABEL: "symbol"
// CHECK-NEXT: %arg1: tensor<?xf32, ["total"]>
// CHECK-NEXT: "control.check"() {lhs = #dim<"total">
// CHECK-NEXT: %0 = "tensor.reshape"(%arg1) {shape = [#dim<"new + past">]}
// CHECK-NEXT: %1 = "tensor.map"(%0) {{.*}} -> tensor<?xf32, ["new + past"]>
// CHECK-NEXT: "func.return"(%1)

// -----
func.func @bound(%x: tensor<?xf32, ["n"]>) {
  %0 = tensor.iota {size = #dim<"min(n, 512)">}
  control.check {lhs = #dim<"n">, relation = "le", rhs = 512, message = "too long"}
  return %0
}
// CHECK-LABEL: "bound"
// CHECK:      "control.check"
// CHECK-NEXT: "tensor.iota"() {size = #dim<"n">}

// -----
// A check stays behind the definition of its symbol.
func.func @defined(%x: tensor<?xf32, ["n"]>, %count: tensor<i64>) {
  control.read_dim %count {defines = ["k"]}
  %0 = tensor.iota {size = #dim<"k">}
  control.check {lhs = #dim<"n">, relation = "eq", rhs = #dim<"k">, message = "m"}
  return %0
}
// CHECK-LABEL: "defined"
// CHECK:      "control.read_dim"
// CHECK-NEXT: "control.check"
// CHECK-NEXT: "tensor.iota"() {size = #dim<"n">}

// -----
// What both sides share cancels.
func.func @sums(%a: tensor<?x?xf32, ["keys", "new"]>, %b: tensor<?xf32, ["values"]>) {
  control.check {lhs = #dim<"2 * keys + new">, relation = "eq", rhs = #dim<"2 * values + new">, message = "m"}
  %0 = tensor.iota {size = #dim<"values">}
  return %0
}
// CHECK-LABEL: "sums"
// CHECK:      "control.check"
// CHECK-NEXT: "tensor.iota"() {size = #dim<"keys">}
