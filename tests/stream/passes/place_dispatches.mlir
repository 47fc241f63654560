// RUN: iree-py opt %s --split-input-file --passes place-dispatches

!r = !stream.resource<"transient", 4096>
stream.device {memory = 1000000, flops = 1.0e9, bandwidth = 1.0e10, launch = 0.0, link_latency = 0.0, link_rate = 1.0e10}
stream.device {memory = 1000000, flops = 1.0e9, bandwidth = 1.0e10, launch = 0.0, link_latency = 0.0, link_rate = 1.0e10}
stream.executable {sym_name = "heavy", symbols = [], flops = 1000000000, bytes = 8192}
stream.executable {sym_name = "light", symbols = [], flops = 1000, bytes = 8192}

// Independent branches go to different devices, and a dispatch that is placed stays where it is.
func.func @main(%x: tensor<1024xf32>) {
  %in = stream.import %x : !stream.resource<"input", 4096>
  %a = stream.dispatch %in {executable = "heavy", dims = [], device = 1} : !r
  %b = stream.dispatch %a {executable = "heavy", dims = []} : !r
  %c = stream.dispatch %in {executable = "heavy", dims = []} : !r
  %d = stream.dispatch %c {executable = "heavy", dims = []} : !r
  %e = stream.dispatch %b, %d {executable = "light", dims = []} : !r
  %y = stream.export %e : tensor<1024xf32>
  return %y
}
// CHECK:      "stream.dispatch"{{.*}} device = 1}
// CHECK-NEXT: "stream.dispatch"{{.*}} device = 1}
// CHECK-NEXT: "stream.dispatch"{{.*}} device = 0}
// CHECK-NEXT: "stream.dispatch"{{.*}} device = 0}

// -----

!r = !stream.resource<"transient", 4096>
!weight = !stream.resource<"constant", 600000>
stream.device {memory = 10000000, flops = 1.0e9, bandwidth = 1.0e10, launch = 0.0, link_latency = 0.0, link_rate = 1.0e10}
stream.device {memory = 1000000, flops = 1.0e12, bandwidth = 1.0e11, launch = 0.0, link_latency = 1.0e-5, link_rate = 1.0e9}
stream.executable {sym_name = "heavy", symbols = [], flops = 1000000000, bytes = 608192}
stream.executable {sym_name = "medium", symbols = [], flops = 100000000, bytes = 608192}

// The fast device has room for one weight, and takes the one that saves the most.
func.func @main(%x: tensor<1024xf32>) {
  %in = stream.import %x : !stream.resource<"input", 4096>
  %u = stream.constant {key = "u"} : !weight
  %v = stream.constant {key = "v"} : !weight
  %w = stream.constant {key = "w"} : !weight
  %a = stream.dispatch %in, %u {executable = "medium", dims = []} : !r
  %b = stream.dispatch %a, %v {executable = "heavy", dims = []} : !r
  %c = stream.dispatch %b, %w {executable = "medium", dims = []} : !r
  %y = stream.export %c : tensor<1024xf32>
  return %y
}
// CHECK:      "medium", dims = [], device = 0}
// CHECK-NEXT: "heavy", dims = [], device = 1}
// CHECK-NEXT: "medium", dims = [], device = 0}
