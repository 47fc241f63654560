// RUN: iree-py opt %s --passes licm

func.func @main(%go: tensor<i1>, %x: tensor<?xf32, ["n"]>, %i: tensor<2xi64>, %y: tensor<2xf32>) {
  %0 = control.while %go, %y ({
  ^bb0(%state: tensor<2xf32>):
    %invariant = tensor.map %x {function = "exp"}
    %may_fail = tensor.gather %invariant, %i {mode = "check"}
    control.check {lhs = 2, relation = "le", rhs = #dim<"n">, message = "too short"}
    %needs_the_check = tensor.slice %x {starts = [0], steps = [1], shape = [2]}
    %also_invariant = tensor.map %y {function = "neg"}
    %varies = tensor.map %state, %also_invariant {function = "add"}
    control.yield %go, %varies
  }) : tensor<2xf32>
  return %0
}
// CHECK:      "exp"
// CHECK-NEXT: "neg"
// CHECK-NEXT: "control.while"
// CHECK-NEXT: ^bb0
// CHECK-NEXT: "tensor.gather"
// CHECK-NEXT: "control.check"
// CHECK-NEXT: "tensor.slice"
// CHECK-NEXT: "add"
