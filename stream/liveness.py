"""When each resource holds a value that will still be read."""

from __future__ import annotations

from dataclasses import dataclass

from iree_py.ir.core import Op, Region, Value
from iree_py.stream.ops import device_of, values_read_by
from iree_py.stream.resources import is_resource


@dataclass(slots=True)
class LiveRange:
    """Positions count all of the function's ops in program order. Both ends are included."""

    value: Value
    device: int
    start: int
    end: int


def live_ranges(function: Op) -> list[LiveRange]:
    """The range of every op's results, by start. A loop's arguments live in its results."""
    ranges: dict[Value, LiveRange] = {}
    position = 0

    def use(values: list[Value] | tuple[Value, ...]) -> None:
        for value in values:
            if value in ranges:
                ranges[value].end = position

    def visit(region: Region, outer_device: int | None) -> None:
        nonlocal position
        for op in region.ops:
            position += 1
            device = device_of(op) if outer_device is None else outer_device
            use(op.operands)
            for value in op.results:
                if is_resource(value.type):
                    ranges[value] = LiveRange(value, device, position, position)
            for inner in op.regions:
                visit(inner, device)
            if op.regions:
                use(op.results)
            if op.name == "stream.while":  # the next iteration reads them again
                use([value for inner in op.regions[0].ops for value in _outer_reads(inner, op)])
            elif op.name == "func.return":
                use([value.op.operands[0] for value in op.operands if value.op is not None])

    visit(function.regions[0], None)
    return list(ranges.values())


def _outer_reads(op: Op, loop: Op) -> list[Value]:
    body = loop.regions[0]
    return [v for v in values_read_by(op) if v.op is not None and v.op.parent is not body]
