// RUN: iree-py opt %s --passes cse

func.func @main(%x: tensor<?xf32, ["n"]>, %y: tensor<?xf32, ["n"]>, %go: tensor<i1>) {
  control.check {lhs = #dim<"n">, relation = "eq", rhs = 4, message = "first"}
  control.check {lhs = 4, relation = "eq", rhs = #dim<"n">, message = "second"}
  %0 = tensor.map %x, %y {function = "add"}
  %1 = tensor.map %y, %x {function = "add"}
  %2 = control.if %go ({
    %again = tensor.map %x, %y {function = "add"}
    %inner = tensor.map %again, %1 {function = "sub"}
    control.yield %inner
  }, {
    control.yield %x
  }) : tensor<?xf32, ["n"]>
  %outer = tensor.map %0, %0 {function = "sub"}
  return %2, %outer
}
// CHECK:      "first"
// CHECK-NEXT: %0 = "tensor.map"(%arg0, %arg1) {function = "add"}
// CHECK-NEXT: "control.if"
// CHECK-NEXT:   "tensor.map"(%0, %0) {function = "sub"}
// What a branch computes isn't known after it.
// CHECK:      }) :
// CHECK-NEXT: "tensor.map"(%0, %0) {function = "sub"}
