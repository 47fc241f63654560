"""Replaces costly scalar functions by cheaper ones."""

from __future__ import annotations

import math

import numpy as np

from iree_py.element_types import F32, F64
from iree_py.ir.core import Module, Op, Value
from iree_py.ir.rewriter import Patterns
from iree_py.tensor.matching import Seen, scalar, see
from iree_py.tensor.ops import ELEMENTWISE, VIEWS
from iree_py.tensor.rewriting import Rewriter, rewrite

PATTERNS: Patterns[Rewriter] = Patterns()

_MOST_CONSUMERS = 24
_LARGEST_DIVISOR = 1 << 12  # elements
_ROUNDING = ("floor", "ceil", "round", "rem")
_APPROXIMATE = ("erf", "tanh", "exp")  # their results may be off in the last place anyway


def reduce_strength(module: Module) -> None:
    """Multiply instead of dividing by a constant, and take square roots instead of powers."""
    rewrite(module, PATTERNS)


@PATTERNS.on("tensor.map")
def _divide_by_constant(b: Rewriter, op: Op) -> Value | None:
    if op["function"] != "div" or op.result.element not in (F32, F64):
        return None
    divisor = see(op.operands[1])
    array = b.known(divisor.value)
    if array is None or array.size > _LARGEST_DIVISOR:
        return None
    tiny = np.finfo(array.dtype).tiny
    if not ((tiny <= abs(array)) & (abs(array) <= 1 / tiny)).all():
        return None
    is_exact = (abs(np.frexp(array)[0]) == 0.5).all()
    if not is_exact and _is_rounded_soon(op.result):
        return None
    return op.operands[0] * b.show(Seen(b.constant(1 / array), divisor.views))


def _is_rounded_soon(value: Value) -> bool:
    """True if an error in the last place could become a whole step, as in `floor(x / 3)`."""
    waiting = [value]
    for _ in range(_MOST_CONSUMERS):
        if not waiting:
            break
        for user in waiting.pop(0).users:
            if user.name not in (*ELEMENTWISE, *VIEWS, "tensor.concat"):
                continue
            if user.attributes.get("function") in _ROUNDING or not user.result.element.is_float:
                return True
            if user.attributes.get("function") not in _APPROXIMATE:
                waiting.append(user.result)
    return False


@PATTERNS.on("tensor.map")
def _half_power(b: Rewriter, op: Op) -> Value | None:
    if op["function"] != "pow" or op.result.element not in (F32, F64):
        return None
    x, exponent = op.operands[0], scalar(op.operands[1])
    if exponent not in (0.5, -0.5):
        return None
    root = b.select(b.eq(x, -math.inf), math.inf, b.abs(b.sqrt(x)))  # as pow has -inf and -0
    return root if exponent == 0.5 else 1.0 / root
