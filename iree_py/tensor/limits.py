"""How large a program may be, as docs/limits.md says."""

from __future__ import annotations

import math

from iree_py.errors import CompileError
from iree_py.ir import dims
from iree_py.ir.core import Module
from iree_py.ir.types import TensorType

MOST_DIMS = 64  # as in NumPy
MOST_ELEMENTS = 1 << 56  # so that sizes in bytes, and the sum of a few, fit in 64 bits
MOST_UNROLLED = 1 << 16  # items of a list or a sequence that each become ops of their own


def refuse_oversized(module: Module) -> None:
    """Kernels would wrap the indices of a larger tensor, even of one that is never stored."""
    seen: set[TensorType] = set()
    for op in module.main.walk():
        for value in (*op.results, *(value for region in op.regions for value in region.arguments)):
            if isinstance(value.type, TensorType) and value.type not in seen:
                seen.add(value.type)
                place = "An input" if op is module.main else f"A tensor at {op.location}"
                _check(value.type, place)


def _check(type: TensorType, place: str) -> None:
    if len(type.shape) > MOST_DIMS:
        raise CompileError(f"{place} has {len(type.shape)} dims, and the limit is {MOST_DIMS}.")
    ones = dict.fromkeys(dims.symbols(*type.shape), 1)
    if math.prod(max(dims.evaluate(dim, ones), 1) for dim in type.shape) > MOST_ELEMENTS:
        raise CompileError(
            f"{place} has the shape {list(type.shape)}, which is above the limit of 2^56 elements. "
            "Check the sizes that the model asks for."
        )
