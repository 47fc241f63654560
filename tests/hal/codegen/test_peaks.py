"""The bare loops do all the work that they are credited with."""

from contextlib import closing

import numpy as np

from iree_py.hal.buffers import Span
from iree_py.hal.device import LaunchCommand
from iree_py.hal.targets.llvm_cpu import TARGET
from iree_py.hal.uri import DeviceUri


def steps_counted(loop):
    """On ones, each lane of each sum grows by one in each step."""
    data = np.ones(2 * loop.group_bytes // 4, np.float32)
    with closing(DeviceUri.parse("cpu://?guard=after").open()) as device:
        memory, status = (
            Span.of(device.allocator.allocate(data.nbytes)),
            device.allocator.allocate(4),
        )
        device.write(data.view(np.uint8), memory).wait()
        kernel = device.load(loop.binary.format, loop.binary.data).kernel(loop.kernel)
        device.submit(device.record([LaunchCommand(kernel, (memory,), (), status, 2)])).wait()
        device.read(memory, data.view(np.uint8)).wait()
    return (data.astype(np.int64) - 1).sum() // 2


def test_the_amounts_are_those_that_the_kernels_do():
    computing, reading = TARGET.bare_loops()
    assert computing.amount == 2 * steps_counted(computing)
    assert reading.amount == 4 * steps_counted(reading)
