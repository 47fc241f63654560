"""Identities of scalar functions that hold for every value, NaN, infinities and -0 included."""

from __future__ import annotations

import math
from collections.abc import Callable

from iree_py.element_types import BF16, BOOL, F16, SIGNIFICANT_BITS, ElementType
from iree_py.ir.core import Op, Value
from iree_py.ir.rewriter import Patterns
from iree_py.tensor.matching import made_by_function, scalar, see
from iree_py.tensor.rewriting import Rewriter

PATTERNS: Patterns[Rewriter] = Patterns()

_COMMUTATIVE = ("add", "mul", "min", "max", "and", "or", "xor")


def _is_zero(number: float, element: ElementType, sign: int) -> bool:
    return number == 0 and (not element.is_float or math.copysign(1, number) == sign)


def _all_ones(element: ElementType) -> float:
    return -1 if element.is_signed else element.highest


# f(x, c) is x.
_NEUTRAL: dict[str, Callable[[float, ElementType], bool]] = {
    "add": lambda c, element: _is_zero(c, element, -1),
    "sub": lambda c, element: _is_zero(c, element, +1),
    "mul": lambda c, element: c == 1,
    "div": lambda c, element: c == 1,
    "pow": lambda c, element: c == 1,
    "min": lambda c, element: c == element.highest,
    "max": lambda c, element: c == element.lowest,
    "and": lambda c, element: c == _all_ones(element),
    "or": lambda c, element: c == 0,
    "xor": lambda c, element: c == 0,
    "shl": lambda c, element: c == 0,
    "shr": lambda c, element: c == 0,
}
# f(x, c) is c.
_ABSORBING: dict[str, Callable[[float, ElementType], bool]] = {
    "mul": lambda c, element: c == 0 and not element.is_float,
    "and": lambda c, element: c == 0,
    "or": lambda c, element: c == _all_ones(element),
}


@PATTERNS.on("tensor.map")
def _neutral_or_absorbing(b: Rewriter, op: Op) -> Value | None:
    function, element = op["function"], op.result.element
    if function not in _NEUTRAL:
        return None
    for x, other in [op.operands, op.operands[::-1]][: 1 + (function in _COMMUTATIVE)]:
        if (number := scalar(other)) is None:
            continue
        if _NEUTRAL[function](number, element):
            return x
        if function in _ABSORBING and _ABSORBING[function](number, element):
            return other
    return None


@PATTERNS.on("tensor.map")
def _repeated_operand(b: Rewriter, op: Op) -> Value | None:
    function, x = op["function"], op.operands[-1]
    if function in ("neg", "not") and (inner := made_by_function(x, function)):
        return inner.operands[0]
    if len(op.operands) < 2 or op.operands[-2] is not x:
        return None
    if function in ("min", "max", "and", "or", "select"):
        return x
    if function in ("eq", "ne", "lt", "le") and not x.element.is_float:
        return b.full(x.shape, function in ("eq", "le"), BOOL)
    return None


@PATTERNS.on("tensor.map")
def _select(b: Rewriter, op: Op) -> Value | None:
    if op["function"] != "select":
        return None
    condition, chosen, other = op.operands
    if (truth := scalar(condition)) is not None:
        return chosen if truth else other
    negation = made_by_function(condition, "not")
    return b.select(negation.operands[0], other, chosen) if negation else None


@PATTERNS.on("tensor.map")
def _small_power(b: Rewriter, op: Op) -> Value | None:
    if op["function"] != "pow":
        return None
    x, exponent = op.operands[0], scalar(op.operands[1])
    if exponent == 2:
        return x * x
    if x.element in (F16, BF16):
        return None  # each product would be rounded
    if exponent == 3:
        return x * x * x
    if exponent == 4:
        square = x * x
        return square * square
    return 1.0 / x if exponent == -1 and x.element.is_float else None


@PATTERNS.on("tensor.attention")
def _bias_of_zeros(b: Rewriter, op: Op) -> Value | None:
    bias = b.known(see(op.operands[3]).value) if len(op.operands) == 4 else None
    return None if bias is None or bias.any() else b.like(op, op.operands[:3])


@PATTERNS.on("tensor.cast", "tensor.bitcast")
def _cast_twice(b: Rewriter, op: Op) -> Value | None:
    x = op.operands[0]
    if x.element is op["to"]:
        return x
    if not (inner := x.made_by(op.name)):
        return None
    source = inner.operands[0]
    if op.name == "tensor.bitcast":
        return b.bitcast(source, op["to"])
    # Narrowing saturates from a float, but wraps from an integer.
    changes_rule = source.element.is_integer and x.element.is_float and op["to"].is_integer
    if changes_rule and not _holds(op["to"], source.element):
        return None
    return b.cast(source, op["to"]) if _holds(x.element, source.element) else None


def _holds(wide: ElementType, narrow: ElementType) -> bool:
    """True if every value of `narrow` is one of `wide`."""
    if narrow is BOOL or narrow is wide:
        return True
    if narrow.is_float:
        return wide.is_float and wide.size > narrow.size
    if wide.is_float:
        return 8 * narrow.size <= SIGNIFICANT_BITS[wide]
    return wide.lowest <= narrow.lowest and narrow.highest <= wide.highest
