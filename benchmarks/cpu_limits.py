"""How near the CPU kernels come to the machine's limits: peak flops, two cores, and memory.

python -m benchmarks.cpu_limits [models/vit]

Each ratio is the median over rounds in which its two sides take turns.
"""

from __future__ import annotations

import ctypes
import statistics
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import iree_py
from benchmarks.overheads import chain, median_seconds
from iree_py.compiler import lower
from iree_py.drivers.cpu.linker import Linker
from iree_py.element_types import F32
from iree_py.hal.codegen.cpu.plan import Plan
from iree_py.hal.codegen.dispatch import Dispatch
from iree_py.hal.targets import cpu_objects, llvm_cpu
from iree_py.ir.core import Module
from iree_py.ir.dims import symbol
from iree_py.ir.types import TensorType
from iree_py.tensor.builder import TensorBuilder

THREADS = 2
SUMS, STEPS = 12, 1 << 22  # independent chains of multiply-adds, and their length
SIDE = 1536  # of the large matrices


def ratio(first: Callable[[], object], second: Callable[[], object], rounds: int) -> float:
    return statistics.median(
        median_seconds(first, 1) / median_seconds(second, 1) for _ in range(rounds)
    )


def attention() -> Module:
    b = TensorBuilder(Module())
    type = TensorType((4, symbol("n"), 64), F32)
    inputs = b.begin_function([(name, type) for name in "qkv"])
    b.end_function([("y", b.pure("tensor.attention", inputs, scale=0.125, zero_nan=False))])
    return b.module


def multiply_add_loop() -> tuple[Callable[[], None], int]:
    """A kernel that only multiplies and adds in registers, and its flops."""
    processor = llvm_cpu.PROCESSORS[llvm_cpu.TARGET.variants(["host"])[0].name]
    plan = Plan(Dispatch.of(lower(attention(), "flow").body.ops[0]), processor.machine)
    width = processor.machine.lanes(F32)
    with plan.launch("peak", 1) as (e, _):
        k, memory = e.k, plan.worker_array(F32, (SUMS + 1) * width)
        factor, *first = (k.load(memory, i * width, width) for i in range(SUMS + 1))
        sums = [k.variable(x) for x in first]
        with k.loop(STEPS):
            for total in sums:
                total.value = k.fma(total.value, factor, factor)
        for i, total in enumerate(sums):
            k.store(memory, i * width, total.value)
    code = cpu_objects.target_machine(processor).emit_object(
        cpu_objects.optimized_module(plan, processor)
    )
    linked = Linker().link(code)

    def run() -> None:
        kernel = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 5)(linked.kernel(plan.kernels[0].name))
        zeros = np.zeros((SUMS + 1) * width, np.float32)
        kernel(zeros.ctypes.data, zeros.ctypes.data, 0, 0, 1)

    return run, 2 * SUMS * STEPS * width


def share_of_peak() -> None:
    loop, loop_flops = multiply_add_loop()
    inputs = [np.ones((SIDE, SIDE), np.float32)]
    session = iree_py.Session(chain(1, SIDE), devices=[f"cpu://?threads={THREADS}"])
    with session, ThreadPoolExecutor(THREADS) as threads:

        def loops() -> None:
            list(threads.map(lambda _: loop(), range(THREADS)))

        share = ratio(loops, lambda: session.run(inputs), 9) * 2 * SIDE**3 / (THREADS * loop_flops)
        peak = THREADS * loop_flops / median_seconds(loops, 9) / 1e9
    print(f"a product of side {SIDE} reaches {share:.0%} of the peak, which is {peak:.0f} GFLOP/s")


def attention_memory() -> None:
    module = iree_py.compile(attention())
    for length in (1024, 2048, 4096):
        with iree_py.Session(module, devices=[f"cpu://?threads={THREADS}"]) as session:
            inputs = [np.ones((4, length, 64), np.float32)] * 3
            session.run(inputs)
            (device,) = session.explain(inputs)["devices"]
        print(f"attention over {length} keys holds {device['peak_allocated_bytes'] / 1e6:.1f} MB")


def two_cores(folder: Path) -> None:
    module, inputs = iree_py.compile(folder / "model.onnx"), dict(np.load(folder / "case_0.npz"))
    one, two = (iree_py.Session(module, devices=[f"cpu://?threads={n}"]) for n in (1, 2))
    with one, two:
        gain = ratio(lambda: one.run(inputs), lambda: two.run(inputs), 5)
    print(f"{folder.name} is {gain:.2f} times as fast on two threads as on one")


if __name__ == "__main__":
    share_of_peak()
    attention_memory()
    for model in sys.argv[1:]:
        two_cores(Path(model))
