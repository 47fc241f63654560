"""A kernel written by hand in PTX and in OpenCL C: `add(source, destination, amount)`, on int32."""

import numpy as np

from iree_py.hal.buffers import Span
from iree_py.hal.device import LaunchCommand

THREADS = 64

PTX = b"""
.version 6.3
.target sm_75
.address_size 64
.visible .entry add(
    .param .u64 source, .param .u64 source_offset, .param .u64 target, .param .u64 target_offset,
    .param .u64 amount, .param .u64 status
)
{
    .reg .b32 %r<7>;
    .reg .b64 %rd<6>;
    mov.u32 %r1, %ctaid.x;
    mov.u32 %r2, %ntid.x;
    mov.u32 %r3, %tid.x;
    mad.lo.u32 %r4, %r1, %r2, %r3;
    ld.param.u64 %rd1, [source];
    ld.param.u64 %rd2, [source_offset];
    ld.param.u64 %rd3, [target];
    ld.param.u64 %rd4, [target_offset];
    ld.param.u32 %r5, [amount];
    add.u64 %rd1, %rd1, %rd2;
    add.u64 %rd3, %rd3, %rd4;
    mad.wide.u32 %rd1, %r4, 4, %rd1;
    mad.wide.u32 %rd3, %r4, 4, %rd3;
    ld.global.u32 %r6, [%rd1];
    add.u32 %r6, %r6, %r5;
    st.global.u32 [%rd3], %r6;
    ret;
}
"""
OPENCL_C = b"""
kernel void add(global int *source, long source_offset, global int *target, long target_offset,
                long amount, global int *status) {
    size_t i = get_global_id(0);
    target[target_offset / 4 + i] = source[source_offset / 4 + i] + amount;
}
"""


def add_launch(device, source, destination, amount):
    format = device.info.formats[-1]
    kernel = device.load(format, {"ptx": PTX, "cl": OPENCL_C}[format]).kernel("add")
    status, grid = device.allocator.allocate(4), source.size // 4 // THREADS
    return LaunchCommand(kernel, (source, destination), (amount,), status, grid, THREADS)


def upload(device, array):
    span = Span.of(device.allocator.allocate(array.nbytes))
    device.write(array.view(np.uint8), span).wait()
    return span


def download(device, span, *after):
    result = np.empty(span.size, np.uint8)
    device.read(span, result, after).wait()
    return result.view(np.int32)
