"""Computes only the rows that are read."""

from __future__ import annotations

from dataclasses import dataclass, replace

from iree_py.ir import dims
from iree_py.ir.core import Module, Op, Region, Value
from iree_py.ir.dims import Dim, Shape
from iree_py.tensor.ops import ELEMENTWISE
from iree_py.tensor.rewriting import Rewriter
from iree_py.tensor.strides import inverse

_ROW_WISE = ("tensor.normalize", "tensor.softmax", "tensor.scan", "tensor.argsort")


def hoist_slices(module: Module) -> None:
    """Move a slice above the ops that make its operand, wherever nothing reads the rest.

    A classifier that reads one token then runs its last layer for that token alone.
    """
    with Rewriter(module) as builder:
        for function in module.functions:
            for region in [inner for op in function.walk() for inner in op.regions]:
                _Hoister(builder).run(region)


@dataclass(frozen=True)
class _Range:
    start: Dim
    step: Dim
    size: Dim


@dataclass(frozen=True)
class _Part:
    """A slice of a value, after a reshape to `frame`. An axis that is read whole has None."""

    frame: Shape
    ranges: tuple[_Range | None, ...]

    @staticmethod
    def of(op: Op) -> _Part:
        frame = op.operands[0].shape
        ranges = map(_Range, op["starts"], op["steps"], op["shape"])
        pairs = zip(ranges, frame, strict=True)
        return _Part(frame, tuple(None if x == _Range(0, 1, size) else x for x, size in pairs))

    @property
    def shape(self) -> Shape:
        return tuple(x.size if x else n for x, n in zip(self.ranges, self.frame, strict=True))

    def take(self, b: Rewriter, x: Value) -> Value:
        starts = tuple(x.start if x else 0 for x in self.ranges)
        steps = tuple(x.step if x else 1 for x in self.ranges)
        return b.slice(b.reshape(x, self.frame), starts, self.shape, steps)

    def reframed(self, frame: Shape) -> _Part | None:
        """The same elements as a slice of `frame`, if the sliced axes are axes of it too."""
        axes = {(dims.product(frame[:axis]), size): axis for axis, size in enumerate(frame)}
        ranges: list[_Range | None] = [None] * len(frame)
        for axis, chosen in enumerate(self.ranges):
            if chosen:
                place = axes.pop((dims.product(self.frame[:axis]), self.frame[axis]), None)
                if place is None:
                    return None
                ranges[place] = chosen
        return _Part(frame, tuple(ranges))

    def with_last(self, size: Dim) -> _Part:
        return replace(self, frame=(*self.frame[:-1], size))

    def keeps_rows_of(self, shape: Shape) -> bool:
        return self.frame[-1:] == shape[-1:] and self.ranges[-1] is None


class _Hoister:
    def __init__(self, builder: Rewriter) -> None:
        self.b = builder
        # The ops that read a part of a value, as a slice or as the reshape before one.
        self.readers: dict[Op, tuple[_Part, Op]] = {}

    def run(self, region: Region) -> None:
        for op in reversed(region.ops):
            if op.name == "control.check" or op.defined_symbols:
                self.readers.clear()  # a slice may rely on it, so none moves above it
            elif len(op.results) == 1 and not self._hoist(op) and op.name == "tensor.slice":
                self._note(op)

    def _note(self, op: Op) -> None:
        part = _Part.of(op)
        if any(part.ranges) and all(x.step != 0 for x in part.ranges if x):
            self.readers[op] = (part, op)

    def _hoist(self, op: Op) -> bool:
        users = list(op.result.users)
        if not users or any(user not in self.readers for user in users):
            return False
        part = self.readers[users[0]][0]
        if any(self.readers[user][0] != part for user in users):
            return False
        self.b.move_before(op)
        if (result := self._part_of(op, part)) is None:
            return False
        result = self.b.reshape(result, part.shape)
        for user in users:
            self.readers[user][1].replace_with([result])
            user.erase()
        op.erase()
        return True

    def _read(self, x: Value, part: _Part) -> Value:
        result = part.take(self.b, x)
        if (last := result.made_by("tensor.slice")) and result is not x:
            first = last if last.operands[0] is x else last.operands[0].op
            assert first is not None
            self.readers[first] = (part, last)
        return result

    def _part_of(self, op: Op, part: _Part) -> Value | None:
        """Compute `part` of the result of `op`, up to a reshape."""
        b, operands, shape = self.b, op.operands, op.result.shape
        if op.name == "tensor.reshape":
            return self._read(operands[0], part.reframed(operands[0].shape) or part)
        own = part.reframed(shape)
        if op.name in ELEMENTWISE:
            return b.like(op, [self._read(x, own or part) for x in operands])
        is_dense = op.name == "tensor.matmul" and operands[1].rank == 2
        rows = next((x for x in (own, part) if x and x.keeps_rows_of(shape)), None)
        if rows and (is_dense or op.name in _ROW_WISE):
            lhs = self._read(operands[0], rows.with_last(operands[0].shape[-1]))
            return b.like(op, [lhs, *operands[1:]])
        if own is None:
            return None
        if op.name == "tensor.transpose":
            order = inverse(op["permutation"])
            source = _Part(operands[0].shape, tuple(own.ranges[axis] for axis in order))
            return b.like(op, [self._read(operands[0], source)])
        if op.name == "tensor.attention" and not any((*own.ranges[:-2], own.ranges[-1])):
            query, key, value, *bias = operands
            query, *bias = (self._read(x, own.with_last(x.shape[-1])) for x in (query, *bias))
            return b.like(op, [query, key, value, *bias])
        return None
