"""Common subexpression elimination."""

from __future__ import annotations

from collections.abc import Hashable

from iree_py.ir.core import Module, Op, Region
from iree_py.ir.dialects import has_effects

_COMMUTATIVE = ("add", "mul", "and", "or", "xor", "eq", "ne")


def cse(module: Module) -> None:
    """Replace each op, and drop each check, that repeats an earlier one."""
    for function in module.functions:
        _deduplicate(function.regions[0], {})


def _deduplicate(region: Region, earlier: dict[Hashable, Op]) -> None:
    added = []
    for op in region.ops:
        for inner in op.regions:
            _deduplicate(inner, earlier)
        if (key := _identity(op)) is None:
            continue
        if key in earlier:
            op.replace_with(earlier[key].results)
        else:
            earlier[key] = op
            added.append(key)
    for key in added:
        del earlier[key]


def _identity(op: Op) -> Hashable | None:
    if op.name == "control.check":
        sides = (op["lhs"], op["rhs"])
        return frozenset(sides) if op["relation"] == "eq" else sides
    if op.regions or op.defined_symbols or has_effects(op):
        return None
    commutes = op.name == "tensor.map" and op["function"] in _COMMUTATIVE
    operands = frozenset(op.operands) if commutes else op.operands
    types = tuple(result.type for result in op.results)
    return op.name, operands, frozenset(op.attributes.items()), types
