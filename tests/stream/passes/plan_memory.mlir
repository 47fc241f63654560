// RUN: iree-py opt %s --split-input-file --passes assign-lifetimes,plan-memory

!large = !stream.resource<"transient", #dim<"256 * n">>
!small = !stream.resource<"transient", #dim<"64 * n">>

// The first and the third are never live together, so both lie on the floor.
func.func @main(%x: tensor<?xf32, ["n"]>) {
  %in = stream.import %x : !stream.resource<"input", #dim<"4 * n">>
  %a = stream.dispatch %in {executable = "a", dims = []} : !large
  %b = stream.dispatch %a {executable = "b", dims = []} : !small
  %c = stream.dispatch %b {executable = "c", dims = []} : !large
  %d = stream.dispatch %c {executable = "d", dims = []} : !small
  %y = stream.export %d : tensor<?x16xf32, ["n"]>
  return %y
}
// CHECK: "stream.arena"() {{.*}} sizes = [#dim<"256 * n">, #dim<"256 * n">, #dim<"64 * n">]
// CHECK-SAME: below = {{\[\[\], \[\], \[0, 1\]\]}}
// CHECK: "a"{{.*}} -> !stream.resource<"transient", #dim<"256 * n">, 0>
// CHECK: "b"{{.*}} -> !stream.resource<"transient", #dim<"64 * n">, 2>
// CHECK: "c"{{.*}} -> !stream.resource<"transient", #dim<"256 * n">, 1>
// CHECK: "d"{{.*}} -> !stream.resource<"output", #dim<"64 * n">, 0>

// -----

!r = !stream.resource<"transient", 64>

// What a loop reads from outside is live until the loop ends, not until its last reader.
func.func @main(%x: tensor<i1>) {
  %in = stream.import %x : !stream.resource<"input", 1>
  %outer = stream.dispatch %in {executable = "outer", dims = []} : !r
  stream.while %in ({
    %a = stream.dispatch %outer {executable = "a", dims = []} : !r
    %b = stream.dispatch %a {executable = "b", dims = []} : !r
    stream.yield %b
  })
  return %x
}
// CHECK: "stream.arena"() {{.*}} below = {{\[\[\], \[0\], \[0, 1\]\]}}
