"""Random stream programs with no code behind them, and devices that exist only as numbers."""

import random
from dataclasses import replace

from iree_py.element_types import U8
from iree_py.ir.builder import OpBuilder
from iree_py.ir.core import Module, Region
from iree_py.ir.types import TensorType
from iree_py.stream.costs import DeviceProfile
from iree_py.stream.resources import CONSTANT, INPUT, TRANSIENT, resource, size_of

CPU = DeviceProfile(1e11, 2e10, 8e10, 1e-6, 1e-5, 2e-6, 2e10, host_share=1, is_host=True)
GPU = DeviceProfile(1e13, 5e11, 5e11, 8e-6, 1e-4, 2e-5, 1.2e10)
PLENTY = 1 << 50
# For each device, its profile and the part of the program's needs that it has room for.
MACHINES = {
    "a fast GPU behind a slow link": [(CPU, None), (replace(GPU, link_rate=2e8), None)],
    "a small GPU": [(CPU, None), (GPU, 0.55)],
    "two unequal GPUs": [(CPU, None), (GPU, 0.6), (replace(GPU, flops=3e12, link_rate=4e9), None)],
}


def random_program(seed, count):
    """Mostly a chain, with branches and joins. Costs and sizes vary over orders of magnitude."""
    generator = random.Random(seed)
    module, body = Module(), Region([TensorType((1 << 16,), U8)])
    top, b = OpBuilder(module.body), OpBuilder(body)
    values = [b.op("stream.import", body.arguments, [resource(INPUT, 1 << 16)]).result]
    for index in range(count):
        operands = list(
            dict.fromkeys(generator.choices(values[-3:], k=generator.choice([1, 1, 2])))
        )
        size, flops = int(10 ** generator.uniform(3, 6.7)), int(10 ** generator.uniform(5, 9.5))
        if generator.random() < 0.6:
            weight = resource(CONSTANT, int(10 ** generator.uniform(5, 7.3)))
            operands.append(b.op("stream.constant", (), [weight], key=f"w{index}").result)
        moved = size + sum(map(size_of, operands))
        top.op("stream.executable", sym_name=f"e{index}", symbols=(), flops=flops, bytes=moved)
        result = [resource(TRANSIENT, size)]
        values.append(
            b.op("stream.dispatch", operands, result, executable=f"e{index}", dims=()).result
        )
    ends = [value for value in values if not value.users]
    b.op(
        "func.return",
        [b.op("stream.export", [v], [TensorType((size_of(v),), U8)]).result for v in ends],
    )
    names = tuple(f"y{index}" for index in range(len(ends)))
    top.op("func.func", (), (), [body], sym_name="main", input_names=("x",), output_names=names)
    return module
