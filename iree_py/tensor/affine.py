"""Recognises integer tensors whose elements are a linear function of their position."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from iree_py.element_types import I64
from iree_py.ir import dims
from iree_py.ir.core import Op, Value
from iree_py.ir.dims import Dim, Shape
from iree_py.tensor import strides
from iree_py.tensor.builder import TensorBuilder
from iree_py.tensor.matching import view_of
from iree_py.tensor.strides import Run

_MOST_OPS = 24
# Arithmetic on numbers this small can't wrap, so dim expressions describe it exactly.
_LARGEST_NUMBER = 1 << 31
_LARGEST_TABLE = 1 << 20  # elements that are read to see if they are linear


@dataclass(frozen=True)
class Affine:
    """The element at `index` is `first + sum(index * steps)`. An axis of size 1 has step 0."""

    first: Dim
    steps: Shape

    def plus(self, other: Affine) -> Affine:
        steps = tuple(a + b for a, b in zip(self.steps, other.steps, strict=True))
        return Affine(self.first + other.first, steps)

    def times(self, factor: Dim) -> Affine:
        return Affine(self.first * factor, tuple(step * factor for step in self.steps))

    def bounds(self, shape: Shape) -> tuple[Dim, Dim] | None:
        """The least and the greatest element, if there is any."""
        least = greatest = self.first
        for step, size in zip(self.steps, shape, strict=True):
            if dims.provably_le(0, step):
                greatest += step * (size - 1)
            elif dims.provably_le(step, 0):
                least += step * (size - 1)
            else:
                return None
        return least, greatest


def as_affine(b: TensorBuilder, value: Value) -> Affine | None:
    budget = _MOST_OPS

    def visit(value: Value) -> Affine | None:
        nonlocal budget
        budget -= 1
        if budget < 0 or value.op is None or not value.element.is_integer:
            return None
        if value.made_by("tensor.iota"):
            found: Affine | None = Affine(0, (1,))
        elif value.made_by("tensor.constant", "tensor.weight", "tensor.dims"):
            is_small = dims.evaluate(value.tensor.size, {}) <= _LARGEST_TABLE
            array = b.known(value) if is_small else None
            found = None if array is None else _fit(array)
        else:
            operands = [known for x in value.op.operands if (known := visit(x))]
            is_known = operands and len(operands) == len(value.op.operands)
            found = _combine(value.op, operands) if is_known else None
        if found is None or not _cannot_wrap(found, value):
            return None
        pairs = zip(found.steps, value.shape, strict=True)
        return Affine(found.first, tuple(0 if size == 1 else step for step, size in pairs))

    return visit(value)


def _cannot_wrap(found: Affine, value: Value) -> bool:
    if value.element is I64:
        factors = (factor for x in (found.first, *found.steps) for _, factor in dims.terms_of(x))
        return all(abs(factor) < _LARGEST_NUMBER for factor in factors)
    bounds = found.bounds(value.shape)
    lowest, highest = int(value.element.lowest), int(value.element.highest)
    return bool(
        bounds and dims.provably_le(lowest, bounds[0]) and dims.provably_le(bounds[1], highest)
    )


def _fit(array: NDArray[Any]) -> Affine | None:
    if array.size == 0:
        return None
    if array.dtype != object:
        if max(int(array.max()), -int(array.min())) >= _LARGEST_NUMBER:
            return None
        array = array.astype(np.int64)
    steps = []
    for axis, size in enumerate(array.shape):
        differences = np.diff(array, axis=axis).reshape(-1)
        steps.append(differences.item(0) if size > 1 else 0)
        if (differences != steps[-1]).any():
            return None
    return Affine(array.item(0), tuple(steps))


def _combine(op: Op, operands: list[Affine]) -> Affine | None:
    x = operands[0]
    if view := view_of(op):
        pairs = zip(op.operands[0].shape, x.steps, strict=True)
        found = strides.through(tuple(strides.merged([Run(*pair)]) for pair in pairs), (view,))
        if found is None or any(len(axis) > 1 for axis in found):
            return None
        return Affine(x.first, tuple(axis[0].stride if axis else 0 for axis in found))
    match op.attributes.get("function", op.name):
        case "tensor.cast":
            return x
        case "tensor.slice":
            skipped = sum(a * b for a, b in zip(op["starts"], x.steps, strict=True))
            steps = tuple(a * b for a, b in zip(op["steps"], x.steps, strict=True))
            return Affine(x.first + skipped, steps)
        case "add":
            return x.plus(operands[1])
        case "sub":
            return x.plus(operands[1].times(-1))
        case "neg":
            return x.times(-1)
        case "mul":
            for varying, fixed in (operands, operands[::-1]):
                if not any(fixed.steps):
                    return varying.times(fixed.first)
    return None
