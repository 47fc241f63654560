// RUN: iree-py opt %s --passes clone-shared-state,assign-lifetimes

!in = !stream.resource<"input", 8>
!r = !stream.resource<"transient", 8>

// State that nothing else can see moves; an input, and a value that is used twice, are copied.
func.func @main(%x: tensor<i64>) {
  %in = stream.import %x : !in
  %own = stream.dispatch %in {executable = "own", dims = []} : !r
  %p, %q, %r = stream.while %in, %own, %in, %in ({
  ^bb0(%first: !r, %second: !r, %fixed: !r):
    %inner = stream.dispatch %first {executable = "inner", dims = []} : !r
    %next = stream.dispatch %inner {executable = "next", dims = []} : !r
    stream.yield %in, %next, %next, %fixed
  }) : (!in, !r, !in, !in) -> (!r, !r, !r)
  stream.read_dim %p {defines = ["k"]}
  %sized = stream.dispatch %q {executable = "sized", dims = []} : !stream.resource<"transient", #dim<"k">>
  %last = stream.dispatch %sized {executable = "last", dims = []} : !r
  %y = stream.export %last : tensor<i64>
  return %y
}
// CHECK:      %[[IN:.*]] = "stream.import"
// CHECK-NEXT: %[[OWN:.*]] = {{.*}} "own"{{.*}} -> !stream.resource<"dynamic", 8>
// CHECK-NEXT: %[[A:.*]] = "stream.clone"(%[[IN]])
// CHECK-NEXT: %[[B:.*]] = "stream.clone"(%[[IN]])
// CHECK-NEXT: "stream.while"(%[[IN]], %[[OWN]], %[[A]], %[[B]])
// CHECK:        "inner"{{.*}} -> !stream.resource<"transient", 8>
// CHECK-NEXT:   %[[NEXT:.*]] = {{.*}} "next"{{.*}} -> !stream.resource<"dynamic", 8>
// CHECK-NEXT:   %[[TWIN:.*]] = "stream.clone"(%[[NEXT]])
// CHECK-NEXT:   "stream.yield"(%[[IN]], %[[NEXT]], %[[TWIN]], %arg3)
// CHECK:      "sized"{{.*}} -> !stream.resource<"dynamic", #dim<"k">>
// CHECK-NEXT: "last"{{.*}} -> !stream.resource<"output", 8>
