"""Builds a module from a Python function, for tests of the tensor passes."""

from collections import Counter

import numpy as np

from iree_py.element_types import F32
from iree_py.ir import dims
from iree_py.ir.core import Module, Value
from iree_py.ir.passes import run_passes
from iree_py.ir.types import TensorType
from iree_py.tensor.builder import TensorBuilder
from iree_py.tensor.evaluator import evaluate
from iree_py.tensor.pipeline import PASSES

N, M = dims.symbol("n"), dims.symbol("m")
SIZES = {"n": 3, "m": 5}


def build(function, *shapes, element=F32):
    with TensorBuilder(Module()) as b:
        types = [(f"x{i}", TensorType(shape, element)) for i, shape in enumerate(shapes)]
        results = function(b, *b.begin_function(types))
        results = [results] if isinstance(results, Value) else results
        b.end_function([(f"y{i}", result) for i, result in enumerate(results)])
    return b.module


def ops_in(module):
    return Counter(op.name.partition(".")[2] for op in module.main.regions[0].walk())


def optimized(function, *shapes, element=F32, tolerance=1e-5):
    """The module after the tensor stage, which must not have changed its answers."""
    module = build(function, *shapes, element=element)
    numbers = np.random.default_rng(0)
    inputs = [
        numbers.normal(size=[dims.evaluate(size, SIZES) for size in shape]).astype(element.dtype)
        for shape in shapes
    ]
    expected = evaluate(module, inputs)
    run_passes(module, PASSES, verify_each=True)
    for got, want in zip(evaluate(module, inputs), expected, strict=True):
        np.testing.assert_allclose(got, want, 10 * tolerance, tolerance, strict=True)
    return module
