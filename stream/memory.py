"""The memory plan: which resources share space. It is made once, and holds for every shape."""

from __future__ import annotations

import heapq
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping

from iree_py.ir.builder import OpBuilder
from iree_py.ir.core import Module, Op
from iree_py.ir.dims import Dim, evaluate, symbols
from iree_py.stream.liveness import LiveRange, live_ranges
from iree_py.stream.resources import DYNAMIC, OUTPUT, TRANSIENT, lifetime_of, resource, size_of
from iree_py.stream.stacking import aligned, stack

TYPICAL_DIM = 32  # stands for a symbol whose value is not known yet
_SAMPLED_DIMS = (TYPICAL_DIM, 1, 4)  # scratch and weights don't grow with a batch as the rest do


def plan_memory(module: Module, dims: Mapping[str, int] | None = None) -> None:
    """Give each transient a block of its device's arena, and each other written resource a slot.

    The blocks are stacked to suit `dims`. For other dims the same stacking is still right.
    """
    function = module.main
    ranges: dict[tuple[int, str], list[LiveRange]] = defaultdict(list)
    for live in live_ranges(function):
        ranges[live.device, lifetime_of(live.value)].append(live)
    slots = itertools.count()
    for (device, lifetime), group in sorted(ranges.items(), key=lambda item: item[0]):
        if lifetime == TRANSIENT:
            _plan_arena(function, group, dims or {}, device, next(slots))
        elif lifetime == DYNAMIC:
            _share_slots(group, slots)
        elif lifetime == OUTPUT:
            for live in group:
                _assign(live, next(slots))


def leave_arena(module: Module, device: int) -> None:
    """Give each transient on `device` an allocation of its own, for a driver that checks bounds."""
    for live in live_ranges(module.main):
        if live.device == device and lifetime_of(live.value) == TRANSIENT:
            live.value.type = resource(DYNAMIC, size_of(live.value))


def estimate(dim: Dim, known: Mapping[str, int]) -> int:
    """The value of a size or a cost, with a typical value for each symbol that is not known."""
    if isinstance(dim, int):
        return dim
    return max(0, evaluate(dim, {name: known.get(name, TYPICAL_DIM) for name in symbols(dim)}))


def _plan_arena(
    function: Op, ranges: list[LiveRange], dims: Mapping[str, int], device: int, slot: int
) -> None:
    sizes = [size_of(live.value) for live in ranges]
    samples = []
    for typical in _SAMPLED_DIMS:
        values = {name: dims.get(name, typical) for name in symbols(*set(sizes))}
        # A block that is empty for these dims may not be for others, so it too needs a good place.
        numbers = {size: aligned(max(estimate(size, values), 1)) for size in set(sizes)}
        samples.append(tuple(numbers[size] for size in sizes))
    order, below = stack([(live.start, live.end) for live in ranges], list(dict.fromkeys(samples)))
    for block, index in enumerate(order):
        _assign(ranges[index], block)

    body = function.regions[0]
    first = next(op for op in body.ops if op.name not in ("control.check", "stream.arena"))
    stacked = tuple(sizes[index] for index in order)
    OpBuilder(body, first).op("stream.arena", device=device, slot=slot, sizes=stacked, below=below)


def _share_slots(ranges: list[LiveRange], new_slots: Iterator[int]) -> None:
    busy: list[tuple[int, int]] = []  # a heap of (last use, slot)
    for live in ranges:
        slot = heapq.heappop(busy)[1] if busy and busy[0][0] < live.start else next(new_slots)
        heapq.heappush(busy, (live.end, slot))
        _assign(live, slot)


def _assign(live: LiveRange, place: int) -> None:
    value = live.value
    value.type = resource(lifetime_of(value), size_of(value), place)
    if loop := value.made_by("stream.while"):
        loop.regions[0].arguments[loop.results.index(value)].type = value.type
