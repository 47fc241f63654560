"""Canonical forms of views: short chains, with any broadcast at the end."""

from __future__ import annotations

from iree_py.ir import dims
from iree_py.ir.core import Op, Value
from iree_py.ir.dims import Dim, Shape
from iree_py.ir.rewriter import Patterns
from iree_py.tensor import evaluator, strides
from iree_py.tensor.matching import before_broadcast, see
from iree_py.tensor.ops import ELEMENTWISE
from iree_py.tensor.rewriting import Rewriter
from iree_py.tensor.strides import View

PATTERNS: Patterns[Rewriter] = Patterns()

_KEPT_WHEN_EMPTY = ("tensor.constant", "tensor.broadcast", "tensor.scatter")


@PATTERNS.on(*(name for name in evaluator.RULES if name not in _KEPT_WHEN_EMPTY))
def _empty_result(b: Rewriter, op: Op) -> Value | None:
    return b.full(op.result.shape, 0, op.result.element) if 0 in op.result.shape else None


@PATTERNS.on("tensor.reshape", "tensor.broadcast")
def _same_shape(b: Rewriter, op: Op) -> Value | None:
    source = op.operands[0]
    if source.shape == op.result.shape:
        return source
    inner = source.made_by(op.name)
    return b.like(op, inner.operands) if inner else None


@PATTERNS.on("tensor.transpose")
def _transpose_twice(b: Rewriter, op: Op) -> Value | None:
    if inner := op.operands[0].made_by(op.name):
        order = [inner["permutation"][axis] for axis in op["permutation"]]
        return b.transpose(inner.operands[0], order)
    moving = [axis for axis in op["permutation"] if op.operands[0].shape[axis] != 1]
    return b.reshape(op.operands[0], op.result.shape) if moving == sorted(moving) else None


@PATTERNS.on("tensor.reshape", "tensor.transpose", "tensor.broadcast")
def _shorten_chain(b: Rewriter, op: Op) -> Value | None:
    def cost(views: tuple[View, ...]) -> int:
        # A broadcast that isn't last hides from elementwise ops that they repeat their work.
        return 2 * len(views) + 3 * sum(view.kind == "broadcast" for view in views[:-1])

    seen = see(op.result)
    for start in range(len(seen.views) - 1):
        source = op.result
        for _ in seen.views[start:]:
            assert source.op is not None
            source = source.op.operands[0]
        found = strides.through(strides.dense(source.shape), seen.views[start:])
        views = None if found is None else strides.views_for(found, source.shape)
        if views is not None and cost(views) < cost(seen.views[start:]):
            return b.view(source, views)
    return None


@PATTERNS.on(*ELEMENTWISE)
def _compute_before_broadcast(b: Rewriter, op: Op) -> Value | None:
    """An axis along which every operand repeats is computed once."""
    if not any(operand.made_by("tensor.broadcast") for operand in op.operands):
        return None
    sources = [before_broadcast(operand) for operand in op.operands]
    shape = b.broadcast_shape(*(source.shape for source in sources))
    if shape == op.result.shape:
        return None
    return b.broadcast(b.like(op, [b.broadcast(x, shape) for x in sources]), op.result.shape)


@PATTERNS.on("tensor.reduce")
def _reduce_before_broadcast(b: Rewriter, op: Op) -> Value | None:
    """Results that would be equal are computed once."""
    wide, source = op.operands[0], before_broadcast(op.operands[0])
    shape = [(wide if axis in op["axes"] else source).shape[axis] for axis in range(wide.rank)]
    if tuple(shape) == wide.shape:
        return None
    return b.broadcast(b.like(op, [b.broadcast(source, shape)]), op.result.shape)


@PATTERNS.on("tensor.slice")
def _whole_slice(b: Rewriter, op: Op) -> Value | None:
    source = op.operands[0]
    is_whole = op["shape"] == source.shape and all(
        size == 1 or (start, step) == (0, 1)
        for start, step, size in zip(op["starts"], op["steps"], op["shape"], strict=True)
    )
    return source if is_whole else None


@PATTERNS.on("tensor.slice")
def _slice_twice(b: Rewriter, op: Op) -> Value | None:
    if not (inner := op.operands[0].made_by("tensor.slice")):
        return None
    axes = list(zip(inner["starts"], inner["steps"], op["starts"], op["steps"], strict=True))
    starts = tuple(first + stride * start for first, stride, start, _ in axes)
    steps = tuple(stride * step for _, stride, _, step in axes)
    return b.slice(inner.operands[0], starts, op["shape"], steps)


@PATTERNS.on("tensor.slice")
def _slice_of_broadcast(b: Rewriter, op: Op) -> Value | None:
    if not op.operands[0].made_by("tensor.broadcast"):
        return None
    source = before_broadcast(op.operands[0])

    def unless_repeated(items: Shape, neutral: int) -> Shape:
        pairs = zip(source.shape, items, strict=True)
        return tuple(neutral if size == 1 else item for size, item in pairs)

    starts, steps = unless_repeated(op["starts"], 0), unless_repeated(op["steps"], 1)
    part = b.slice(source, starts, unless_repeated(op["shape"], 1), steps)
    return b.broadcast(part, op["shape"])


@PATTERNS.on("tensor.slice")
def _slice_of_concat(b: Rewriter, op: Op) -> Value | None:
    if not (concat := op.operands[0].made_by("tensor.concat")):
        return None
    axis = concat["axis"]
    first = op["starts"][axis]
    ends = (first, first + (op["shape"][axis] - 1) * op["steps"][axis])
    offset: Dim = 0
    for part in concat.operands:
        limit = offset + part.shape[axis]
        if all(dims.provably_le(offset, end) and dims.provably_le(end + 1, limit) for end in ends):
            starts = (*op["starts"][:axis], first - offset, *op["starts"][axis + 1 :])
            return b.slice(part, starts, op["shape"], op["steps"])
        offset = limit
    return None


@PATTERNS.on("tensor.concat")
def _concat_without_empty_parts(b: Rewriter, op: Op) -> Value | None:
    parts = [part for part in op.operands if part.shape[op["axis"]] != 0]
    if len(parts) == 1:
        return parts[0]
    return b.like(op, parts) if 0 < len(parts) < len(op.operands) else None


@PATTERNS.on("tensor.concat")
def _concat_of_neighbours(b: Rewriter, op: Op) -> Value | None:
    """Slices that follow each other in one source are one slice."""
    if not (first := op.operands[0].made_by("tensor.slice")):
        return None
    axis, starts = op["axis"], list(first["starts"])
    for part in op.operands:
        piece = part.made_by("tensor.slice")
        if not piece or piece.operands != first.operands:
            return None
        if piece["starts"] != tuple(starts) or piece["steps"] != first["steps"]:
            return None
        starts[axis] += part.shape[axis] * first["steps"][axis]
    return b.slice(first.operands[0], first["starts"], op.result.shape, first["steps"])


@PATTERNS.on("tensor.pad")
def _pad_that_adds_nothing(b: Rewriter, op: Op) -> Value | None:
    if any(op["interior"]) or not all(dims.provably_le(x, 0) for x in op["low"] + op["high"]):
        return None
    return b.slice(op.operands[0], tuple(-low for low in op["low"]), op.result.shape)
