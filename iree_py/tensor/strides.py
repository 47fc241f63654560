"""What a chain of reshapes, transposes and broadcasts does, in a form that can be compared."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, NamedTuple, TypeAlias

from iree_py.ir import dims
from iree_py.ir.dims import Dim, Shape

_CACHE_SIZE = 1 << 12


class Run(NamedTuple):
    """`size` elements that lie `stride` apart in the source. A stride of 0 repeats one."""

    size: Dim
    stride: Dim


# The digits of an index along one axis, most significant first. An axis of size 1 has none.
Axis: TypeAlias = tuple[Run, ...]
Strides: TypeAlias = tuple[Axis, ...]


@dataclass(frozen=True)
class View:
    """One view op, apart from its operand."""

    kind: Literal["reshape", "transpose", "broadcast"]
    argument: Shape  # the new shape, or the permutation


@lru_cache(_CACHE_SIZE)
def dense(shape: Shape) -> Strides:
    """The strides of a tensor over itself."""
    return tuple(
        merged([Run(size, dims.product(shape[axis + 1 :]))]) for axis, size in enumerate(shape)
    )


def repeated(size: Dim) -> Axis:
    return merged([Run(size, 0)])


def is_repeated(axis: Axis) -> bool:
    return all(run.stride == 0 for run in axis)


def shape_of(strides: Strides) -> Shape:
    return tuple(dims.product(run.size for run in axis) for axis in strides)


def merged(runs: Iterable[Run]) -> Axis:
    """The normal form: no run has size 1, and none continues its neighbour."""
    axis: list[Run] = []
    for run in runs:
        if axis and axis[-1].stride == run.size * run.stride and run.size != 1:
            axis[-1] = Run(axis[-1].size * run.size, run.stride)
        elif run.size != 1:
            axis.append(run)
    return tuple(axis)


@lru_cache(_CACHE_SIZE)
def through(strides: Strides, views: tuple[View, ...]) -> Strides | None:
    """The strides after `views`, or None if a reshape cuts across the runs."""
    for view in views:
        if view.kind == "transpose":
            strides = tuple(strides[dims.evaluate(axis, {})] for axis in view.argument)
        elif view.kind == "broadcast":
            pairs = zip(strides, view.argument, strict=True)
            strides = tuple(axis or repeated(size) for axis, size in pairs)
        elif (result := reshaped(strides, view.argument)) is not None:
            strides = result
        else:
            return None
    return strides


def reshaped(strides: Strides, shape: Shape) -> Strides | None:
    runs = list(merged(run for axis in strides for run in axis))
    axes: list[Axis] = []
    for missing in reversed(shape):
        axis: list[Run] = []
        while missing != 1:
            if not runs:
                return None
            run = runs.pop()
            if (rest := _exact_quotient(missing, run.size)) is not None:
                axis.insert(0, run)
                missing = rest
            elif (rest := _exact_quotient(run.size, missing)) is not None:
                axis.insert(0, Run(missing, run.stride))
                runs.append(Run(rest, run.stride * missing))
                missing = 1
            else:
                return None
        axes.insert(0, tuple(axis))
    return None if runs else tuple(axes)


@lru_cache(_CACHE_SIZE)
def views_for(strides: Strides, source: Shape) -> tuple[View, ...] | None:
    """A short chain that gives `strides`, or None if they don't cover the source exactly once."""
    runs = [run for axis in strides for run in axis or [Run(1, 0)]]
    order = storage_order(runs)
    if order is None or dims.product(runs[i].size for i in order) != dims.product(source):
        return None
    # Axes that the source lacks get size 1: where it has such axes already, else where they go.
    spare = [position for position, run in enumerate(runs) if run.stride == 0]
    sizes = [size for size in source if size != 1]
    if len(source) == len(runs) and sizes == [runs[i].size for i in order]:
        order = [spare.pop(0) if size == 1 else order.pop(0) for size in source]
    else:
        for position in spare:
            order.insert(position, position)
    narrow = tuple(1 if run.stride == 0 else run.size for run in runs)
    wide = tuple(run.size for run in runs)
    start = tuple(narrow[position] for position in order)
    moving = [position for position in order if narrow[position] != 1]
    if moving == sorted(moving):
        if narrow == wide:
            narrow = wide = shape_of(strides)
        start, order = narrow, sorted(order)
    steps = [
        (start != source, View("reshape", start)),
        (order != sorted(order), View("transpose", inverse(order))),
        (wide != narrow, View("broadcast", wide)),
        (wide != shape_of(strides), View("reshape", shape_of(strides))),
    ]
    return tuple(view for needed, view in steps if needed)


def storage_order(runs: Sequence[Run]) -> list[int] | None:
    """The positions of the runs that move, from the largest stride down, if they leave no gap."""
    waiting = [position for position, run in enumerate(runs) if run.stride != 0]
    order: list[int] = []
    stride: Dim = 1
    while waiting:
        position = next((i for i in waiting if runs[i].stride == stride), None)
        if position is None:
            return None
        waiting.remove(position)
        order.insert(0, position)
        stride = stride * runs[position].size
    return order


def inverse(permutation: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(permutation)), key=permutation.__getitem__))


def _exact_quotient(dividend: Dim, divisor: Dim) -> Dim | None:
    if dividend == 0 or divisor == 0:
        return None
    quotient = dims.floordiv(dividend, divisor)
    return quotient if quotient * divisor == dividend else None
