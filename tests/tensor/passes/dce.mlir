// RUN: iree-py opt %s --split-input-file --passes dce

func.func @symbols(%x: tensor<i64>) {
  %0 = tensor.map %x {function = "neg"}
  control.read_dim %0 {defines = ["unused"]}
  control.read_dim %x {defines = ["sized"]}
  control.read_dim %x {defines = ["checked"]}
  control.check {lhs = #dim<"checked">, relation = "le", rhs = 4, message = "too long"}
  %1 = tensor.iota {size = #dim<"sized">}
  return %1
}
// CHECK-LABEL: "symbols"
// CHECK-NEXT: ^bb0
// CHECK-NEXT: defines = ["sized"]
// CHECK-NEXT: defines = ["checked"]
// CHECK-NEXT: "control.check"
// CHECK-NEXT: "tensor.iota"

// -----
// The history grows in the loop, but nothing reads it.
func.func @state(%go: tensor<i1>, %x: tensor<1xf32>) {
  %0, %1 = control.while %go, %x, %x ({
  ^bb0(%history: tensor<?xf32, ["k"]>, %y: tensor<1xf32>):
    %longer = tensor.concat %history, %y {axis = 0}
    %next = tensor.map %y {function = "exp"}
    control.yield %go, %longer, %next
  }) {defines = ["k"]} : tensor<?xf32, ["k"]>, tensor<1xf32>
  return %1
}
// CHECK-LABEL: "state"
// CHECK:      %0 = "control.while"(%arg0, %arg1) <{defines = []}>
// CHECK-NEXT: ^bb0(%arg2: tensor<1xf32>):
// CHECK-NEXT:   "exp"
// CHECK-NEXT:   "control.yield"
