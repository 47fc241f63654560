// RUN: iree-py opt %s --passes reduce-strength

func.func @main(%x: tensor<f32>, %row: tensor<1xf32>) {
  %five = tensor.constant {value = dense<5.0> : tensor<f32>}
  %tiny = tensor.constant {value = dense<1.0e-40> : tensor<f32>}
  %half = tensor.constant {value = dense<0.5> : tensor<f32>}
  %0 = tensor.map %x, %five {function = "div"}
  %1 = tensor.map %x, %five {function = "div"}
  %2 = tensor.map %1 {function = "floor"}
  %3 = tensor.map %x, %tiny {function = "div"}
  %4 = tensor.map %x, %half {function = "pow"}
  %divisors = tensor.constant {value = dense<41.0> : tensor<1xf32>}
  %5 = tensor.map %row, %divisors {function = "div"}
  %6 = tensor.reduce %5 {combiner = "max", axes = [0]}
  %7 = tensor.map %6 {function = "floor"}
  return %0, %2, %3, %4, %7
}
// CHECK:      dense<0.2>
// CHECK-NEXT: "mul"
// A quotient that is rounded must be exact, and the reciprocal of a tiny number is infinite.
// CHECK-NEXT: "div"
// CHECK-NEXT: "floor"
// CHECK-NEXT: "div"
// CHECK:      "sqrt"
// CHECK-NOT:  "pow"
// The rounding may come after any op that passes values on.
// CHECK:      "div"
// CHECK-NEXT: "tensor.reduce"
