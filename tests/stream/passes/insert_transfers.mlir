// RUN: iree-py opt %s --passes insert-transfers,await-outputs

!in = !stream.resource<"input", 16>
!weight = !stream.resource<"constant", 16>
!r = !stream.resource<"transient", 16>

// A value crosses once, however often it is read. Its timepoint is early, and its transfer late.
// Inputs and weights come from the host, and only to the devices that read them.
func.func @main(%x: tensor<4xf32>) {
  %in = stream.import %x : !in
  %w = stream.constant {key = "w"} : !weight
  %a = stream.dispatch %in {executable = "a", dims = []} : !r
  %b = stream.dispatch %in, %w {executable = "b", dims = [], device = 1} : !r
  %c = stream.dispatch %a, %b {executable = "c", dims = [], device = 1} : !r
  %d = stream.dispatch %a, %c {executable = "d", dims = [], device = 1} : !r
  %y = stream.export %d : tensor<4xf32>
  return %y
}
// CHECK:      "stream.import"(%arg0) :
// CHECK-NEXT: %[[A:.*]] = "stream.dispatch"({{.*}}) {executable = "a"
// CHECK-NEXT: %[[READY:.*]] = "stream.timepoint"(%[[A]])
// CHECK-NEXT: "stream.import"(%arg0) {device = 1}
// CHECK-NEXT: "stream.constant"() {key = "w", device = 1}
// CHECK-NEXT: executable = "b"
// CHECK-NEXT: %[[COPY:.*]] = "stream.transfer"(%[[A]], %[[READY]]) {device = 1}
// CHECK-NEXT: "stream.dispatch"(%[[COPY]], {{.*}}) {executable = "c"
// CHECK-NEXT: %[[D:.*]] = "stream.dispatch"(%[[COPY]], {{.*}}) {executable = "d"
// CHECK-NEXT: %[[DONE:.*]] = "stream.timepoint"(%[[D]])
// CHECK-NEXT: "stream.export"(%[[D]], %[[DONE]])
