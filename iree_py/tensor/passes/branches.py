"""Control flow whose course is known at compile time."""

from __future__ import annotations

from collections.abc import Sequence

from iree_py.element_types import I64
from iree_py.ir import dims
from iree_py.ir.core import Op, Value
from iree_py.ir.rewriter import Patterns
from iree_py.tensor.matching import scalar
from iree_py.tensor.rewriting import Rewriter

PATTERNS: Patterns[Rewriter] = Patterns()


@PATTERNS.on("control.if")
def _known_branch(b: Rewriter, op: Op) -> Sequence[Value] | None:
    if (truth := scalar(op.operands[0])) is None:
        return None
    *body, end = op.regions[0 if truth else 1].ops
    for inner in body:
        b.region.insert(inner, op)
    return _as_results(b, op, end.operands)


@PATTERNS.on("control.while")
def _loop_that_never_runs(b: Rewriter, op: Op) -> Sequence[Value] | None:
    return _as_results(b, op, op.operands[1:]) if scalar(op.operands[0]) == 0 else None


def _as_results(b: Rewriter, op: Op, values: Sequence[Value]) -> list[Value]:
    """Later ops still mention the symbols that `op` defined, until `unify_dims` replaces them."""
    pairs = list(zip(values, op.results, strict=True))
    sizes = {
        dims.symbol_name(declared): actual
        for value, result in pairs
        for actual, declared in zip(value.shape, result.shape, strict=True)
    }
    for name in op.defined_symbols:
        b.op("control.read_dim", [b.constant(sizes.get(name, 0), I64)], defines=(name,))
    return [b.reshape(value, result.shape) for value, result in pairs]
