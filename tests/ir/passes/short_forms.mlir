// RUN: iree-py opt %s

// The short forms that tests are written in come out in the generic form.
!rows = tensor<?x4xf32, ["batch"]>

func.func @main(%x: !rows, %go: tensor<i1>) {
  %c = tensor.constant {value = dense<[[1.0, -0.0, 2.5, 0x7FC00001]]> : tensor<1x4xf32>}
  %b = tensor.broadcast %c {shape = [#dim<"batch">, 4]}
  %sum = tensor.map %x, %b {function = "add"} loc("layer/add")
  %joined = tensor.concat %sum, %x {axis = 0}
  %chosen = control.if %go ({
    control.yield %x
  }, {
    control.yield %sum
  }) : !rows
  return %joined, %chosen
}

// CHECK:      "func.func"() <{sym_name = "main", input_names = ["x", "go"], output_names = ["output0", "output1"]}> ({
// CHECK-NEXT: ^bb0(%arg0: tensor<?x4xf32, ["batch"]>, %arg1: tensor<i1>):
// CHECK-NEXT:   %0 = "tensor.constant"() {value = dense<{{\[\[}}1.0, -0.0, 2.5, 0x7FC00001]]> : tensor<1x4xf32>}
// CHECK-NEXT:   %1 = "tensor.broadcast"(%0) {shape = [#dim<"batch">, 4]}
// CHECK-NEXT:   %2 = "tensor.map"(%arg0, %1) {function = "add"} {{.*}} loc("layer/add")
// CHECK-NEXT:   %3 = "tensor.concat"(%2, %arg0) {{.*}} -> tensor<?x4xf32, ["2 * batch"]>
// CHECK-NEXT:   %4 = "control.if"(%arg1) ({
// CHECK-NEXT:     "control.yield"(%arg0)
// CHECK-NEXT:   }, {
// CHECK-NEXT:     "control.yield"(%2)
// CHECK-NEXT:   }) : (tensor<i1>) -> tensor<?x4xf32, ["batch"]>
// CHECK-NEXT:   "func.return"(%3, %4)
