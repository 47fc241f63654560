"""Loop-invariant code motion."""

from __future__ import annotations

from iree_py.ir.core import Module, Op
from iree_py.tensor.ops import ELEMENTWISE

# Ops that are valid for any operands of their types, so that they rely on no check.
_ALWAYS_VALID = (
    *ELEMENTWISE,
    "tensor.constant",
    "tensor.weight",
    "tensor.transpose",
    "tensor.concat",
    "tensor.reduce",
    "tensor.matmul",
)


def licm(module: Module) -> None:
    """Move what is the same in every iteration out of its loop."""
    for function in module.functions:
        loops = [op for op in function.walk() if op.name == "control.while"]
        for loop in reversed(loops):  # inner loops first
            _hoist(loop)


def _hoist(loop: Op) -> None:
    assert loop.parent is not None
    body = loop.regions[0]
    varying_values = set(body.arguments)
    varying_symbols = set(loop.defined_symbols)
    is_after_check = False
    for op in body.ops:
        if (
            _can_run_early(op, is_after_check)
            and varying_values.isdisjoint(op.operands)
            and varying_symbols.isdisjoint(op.used_symbols())
        ):
            loop.parent.insert(op, loop)
        else:
            varying_values.update(op.results)
            varying_symbols.update(op.defined_symbols)
            is_after_check = is_after_check or op.name == "control.check"


def _can_run_early(op: Op, is_after_check: bool) -> bool:
    """The loop may not run at all, so an op that can fail must stay in it."""
    if not op.name.startswith("tensor.") or op.attributes.get("mode") in ("check", "wrap"):
        return False
    is_fixed_view = op.name in ("tensor.reshape", "tensor.broadcast") and not op.used_symbols()
    return not is_after_check or is_fixed_view or op.name in _ALWAYS_VALID
