// RUN: iree-py opt %s --split-input-file --passes fold-constants

func.func @small() {
  %0 = tensor.constant {value = dense<[4.0, 9.0]> : tensor<2xf32>}
  %1 = tensor.map %0 {function = "sqrt"}
  return %1
}
// CHECK-LABEL: "small"
// CHECK-NEXT: %0 = "tensor.constant"() {value = dense<[2.0, 3.0]>
// CHECK-NEXT: "func.return"(%0)

// -----
// A large broadcast, a weight whose bytes aren't here, and an index that is an error.
func.func @left_alone() {
  %0 = tensor.constant {value = dense<[4.0]> : tensor<1xf32>}
  %1 = tensor.broadcast %0 {shape = [1000000]}
  %2 = tensor.map %1 {function = "sqrt"}
  %3 = tensor.weight {key = "absent", type = tensor<100xf32>}
  %4 = tensor.map %3 {function = "neg"}
  %5 = tensor.constant {value = dense<7> : tensor<i64>}
  %6 = tensor.gather %0, %5 {mode = "check"}
  return %2, %4, %6
}
// CHECK-LABEL: "left_alone"
// CHECK: "sqrt"
// CHECK: "neg"
// CHECK: "tensor.gather"
