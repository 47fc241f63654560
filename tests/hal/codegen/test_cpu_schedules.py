"""The tuned CPU schedules, at sizes that cross their tiles and cache blocks.

Each processor's schedule runs here whatever the host is: LLVM splits vectors that are too wide.
"""

from dataclasses import replace

import numpy as np
import pytest

import iree_py
from iree_py.element_types import F32, I32, ElementType
from iree_py.hal.targets import llvm_cpu
from iree_py.ir.core import Module
from iree_py.ir.dims import evaluate as size_of
from iree_py.ir.dims import symbol
from iree_py.ir.types import TensorType
from iree_py.tensor.builder import TensorBuilder
from iree_py.tensor.evaluator import evaluate

m, n = symbol("m"), symbol("n")
SIZES = [{"m": 1, "n": 1}, {"m": 2, "n": 37}, {"m": 4, "n": 0}, {"m": 211, "n": 301}]
IMAGE_SIZES = [{"m": 1, "n": 1}, {"m": 0, "n": 5}, {"m": 2, "n": 30}]


def random(shape, dtype=np.float32):
    rng = np.random.default_rng(shape)
    if np.issubdtype(dtype, np.integer):
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, True)
    return rng.standard_normal(shape).astype(dtype)


def dense_layer(b, x):
    return b.tanh(b.matmul(x, b.transpose(b.constant(random((150, 601)) / 20), [1, 0])) + 1)


def product_with_transpose(b, x, y):
    return b.matmul(x, b.transpose(y, [0, 2, 1]))


def integer_layer(b, x):
    return b.matmul(b.cast(x, I32), b.cast(b.constant(random((531, 70), np.int8)), I32))


def convolution(shape, stride=1, pad=1, dilation=1, groups=1, dtype=np.float32):
    def build(b, x):
        element = F32 if dtype is np.float32 else I32
        if x.shape[-1] != shape[2] * groups:
            x = b.transpose(x, [0, 2, 3, 1])
        operands = [b.cast(y, element) for y in (x, b.constant(random(shape, dtype)))]
        geometry = {"strides": stride, "dilations": dilation, "low": pad, "high": pad}
        pairs = {name: (value, value) for name, value in geometry.items()}
        return b.maximum(b.pure("tensor.conv", operands, groups=groups, **pairs), 0)

    return build


def max_pool(b, x):
    ones, edges = (1, 1, 1, 1), (0, 1, 1, 0)
    geometry = {"window": (1, 3, 3, 1), "strides": (1, 2, 2, 1), "low": edges, "high": edges}
    return b.pure("tensor.window_reduce", [x], combiner="max", dilations=ones, **geometry)


def causal_attention(b, q, k, v):
    shape = (*q.shape[:-1], k.shape[-2])
    bias = b.select(b.positions(shape, -1) < b.positions(shape, -2), 0.0, -np.inf)
    return b.pure("tensor.attention", [q, k, v, bias], scale=0.2, zero_nan=True)


def layer_norm(b, x):
    return b.pure("tensor.normalize", [x + 100], epsilon=1e-5, center=True)


def shuffles(b, x):
    for _ in range(12):
        x = b.reshape(b.transpose(x, [1, 0]), x.shape)
    return x


CASES = {
    "shuffles": (shuffles, [(6, 35)]),
    "packed weights": (dense_layer, [(m, 601)]),
    "two inputs": (lambda b, x, y: b.matmul(x, y), [(m, n), (n, 75)]),
    "transposed right side": (product_with_transpose, [(2, m, 530), (2, n, 530)]),
    "8-bit product": (integer_layer, [(m, 531)], np.uint8),
    "8-bit convolution": (convolution((3, 3, 6, 20), dtype=np.int8), [(m, n, 9, 6)], np.uint8),
    "first layer": (convolution((7, 7, 3, 24), stride=2, pad=3), [(m, 3, n, 29)]),
    "strided": (convolution((3, 3, 100, 40), stride=2), [(m, n, 9, 100)]),
    "grouped and dilated": (convolution((2, 3, 5, 18), dilation=2, groups=3), [(m, n, 11, 15)]),
    "depthwise": (convolution((3, 3, 1, 21), groups=21), [(m, n, 23, 21)]),
    "large winograd": (convolution((3, 3, 35, 41)), [(m, n, 17, 35)]),
    "small winograd": (convolution((3, 3, 32, 64)), [(m, n, 11, 32)]),
    "pooling": (max_pool, [(m, n, 33, 19)]),
    "attention": (causal_attention, [(2, m, 26), (2, n, 26), (2, n, 72)]),
    "softmax": (lambda b, x: b.pure("tensor.softmax", [x], zero_nan=False), [(m, n)]),
    "layer norm": (layer_norm, [(m, 77)]),
    "long sums": (lambda b, x: b.sum(b.reshape(x, [m * n]), 0), [(m, n)]),
    "column sums": (lambda b, x: b.sum(b.reshape(x, [7 * m, n]), 0), [(m, 7, n)]),
    "transpose": (lambda b, x: b.transpose(x, [1, 0]), [(m, n)]),
}


@pytest.fixture(
    params=[
        pytest.param(name, marks=[] if name == "x86-64-v4" else [pytest.mark.slow])
        for name in llvm_cpu.PROCESSORS
    ]
)
def schedule_of(request, monkeypatch):
    (host,) = llvm_cpu.TARGET.variants(["host"])
    machine = llvm_cpu.PROCESSORS[request.param].machine
    processor = replace(llvm_cpu.PROCESSORS[host.name], machine=machine)
    monkeypatch.setitem(llvm_cpu.PROCESSORS, host.name, processor)


@pytest.mark.parametrize("name", CASES)
def test_schedule_agrees_with_the_evaluator(name, schedule_of):
    build, shapes, dtype = (*CASES[name], np.float32)[:3]
    module = Module()
    with TensorBuilder(module) as b:
        types = [TensorType(shape, ElementType.of(dtype)) for shape in shapes]
        inputs = b.begin_function([(f"x{i}", type) for i, type in enumerate(types)])
        b.end_function([("y", build(b, *inputs))])
    devices = ["cpu://?threads=2&guard=after"]
    with iree_py.Session(iree_py.compile(module), devices=devices) as session:
        for sizes in IMAGE_SIZES if len(shapes[0]) == 4 else SIZES:
            arrays = [random([size_of(dim, sizes) for dim in shape], dtype) for shape in shapes]
            (want,), got = evaluate(module, arrays), session.run(arrays)["y"]
            tolerance = 5e-5 * abs(want).max(initial=0) if dtype is np.float32 else 0
            np.testing.assert_allclose(got, want, 0, tolerance, err_msg=str(sizes), strict=True)


def test_skipping_hidden_keys_changes_no_answer():
    module = Module()
    with TensorBuilder(module) as b:
        shapes = [(6, 8), (90, 8), (90, 8), (6, 90)]
        inputs = b.begin_function([(f"x{i}", TensorType(s, F32)) for i, s in enumerate(shapes)])
        b.end_function([("y", b.pure("tensor.attention", inputs, scale=1.0, zero_nan=False))])
    q, k, v, _ = map(random, shapes)
    lowest = np.finfo(np.float32).min
    padded = np.where(np.arange(90) < [[1], [5], [9], [17], [40], [41]], 0, lowest).astype("f")
    one_row_wholly_hidden = np.where(np.arange(6)[:, None] == 2, lowest, padded)
    last_is_nan = np.where(np.arange(90)[:, None] == 89, np.nan, v)
    with iree_py.Session(iree_py.compile(module), devices=["cpu://?guard=before"]) as session:
        for arrays in (
            [q, k, v, padded],
            [q, k, v, one_row_wholly_hidden],
            [q, k, last_is_nan, padded],
            [q, last_is_nan, v, padded],
        ):
            (want,) = evaluate(module, arrays)
            np.testing.assert_allclose(session.run(arrays)["y"], want, atol=1e-5)
