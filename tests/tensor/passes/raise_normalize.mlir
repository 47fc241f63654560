// RUN: iree-py opt %s --passes raise-normalize

func.func @main(%x: tensor<2x4xf32>, %scale: tensor<2x4xf32>) {
  %count = tensor.constant {value = dense<4.0> : tensor<2xf32>}
  %epsilon = tensor.constant {value = dense<0.25> : tensor<2xf32>}
  %0 = tensor.map %x, %x {function = "mul"}
  %1 = tensor.reduce %0 {combiner = "add", axes = [1]}
  %2 = tensor.map %1, %count {function = "div"}
  %3 = tensor.map %2, %epsilon {function = "add"}
  %4 = tensor.map %3 {function = "sqrt"}
  %5 = tensor.reshape %4 {shape = [2, 1]}
  %6 = tensor.broadcast %5 {shape = [2, 4]}
  %7 = tensor.map %scale, %6 {function = "div"}
  %8 = tensor.map %x, %7 {function = "mul"}
  return %8
}
// CHECK:      ^bb0
// CHECK-NEXT: %0 = "tensor.normalize"(%arg0) {epsilon = 0.25, center = false}
// CHECK-NEXT: %1 = "tensor.map"(%0, %arg1) {function = "mul"}
// CHECK-NEXT: "func.return"(%1)
