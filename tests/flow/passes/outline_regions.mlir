// RUN: iree-py opt %s --passes form-regions,outline-regions

// Two products that differ only in their weights and in the names of their dims share code.
func.func @main(%x: tensor<?x8xf32, ["m"]>, %y: tensor<?x8xf32, ["n"]>, %ids: tensor<3xi64>) {
  %v = tensor.weight {key = "v", type = tensor<8x16xf32>}
  %w = tensor.weight {key = "w", type = tensor<8x16xf32>}
  %a = tensor.matmul %x, %v
  %b = tensor.matmul %y, %w
  %rows = tensor.gather %b, %ids {mode = "check"} loc("lookup")
  return %a, %rows
}

// CHECK:      "flow.executable"() <{sym_name = "matmul_0", symbols = ["d0"], packable = [1], flops = #dim<"256 * d0">, bytes = #dim<"96 * d0 + 512">}>
// CHECK-NOT:  sym_name = "matmul
// CHECK:      "flow.executable"() <{sym_name = "elementwise_1"
// CHECK:      "func.func"
// CHECK:      "flow.dispatch"{{.*}}executable = "matmul_0", dims = [#dim<"m">]
// CHECK-NEXT: "flow.dispatch"{{.*}}executable = "matmul_0", dims = [#dim<"n">]
// CHECK-NEXT: "flow.dispatch"{{.*}}faults = ["node 'lookup': an index is out of range for a table of n entries"]
