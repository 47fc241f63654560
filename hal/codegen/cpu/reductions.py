"""`tensor.reduce`."""

from __future__ import annotations

from collections.abc import Callable

from iree_py.hal.codegen import scalars
from iree_py.hal.codegen.builder import KernelBuilder
from iree_py.hal.codegen.cpu.plan import Plan, share_of
from iree_py.hal.codegen.cpu.vectors import fold_lanes, for_vectors, masked
from iree_py.hal.codegen.dispatch import computed_as, stored_as
from iree_py.hal.codegen.elements import Elements, Lanes
from iree_py.hal.codegen.indexing import delinearize
from iree_py.hal.codegen.kernel import Node, Variable
from iree_py.ir import dims
from iree_py.ir.core import Op
from iree_py.ir.dims import Dim, Shape
from iree_py.tensor.functions import identity

_BLOCK = 1024  # terms that are summed by themselves, so that a long sum stays accurate
_COLUMNS = 256  # that one item takes, where the last axis is kept
_PART, _MOST_PARTS = 1 << 13, 128  # elements; threads share a reduction to one number in such parts


class _Total:
    def __init__(self, k: KernelBuilder, op: Op, lanes: int) -> None:
        element = computed_as(op.result.element)
        self.k, self.combiner = k, op["combiner"]
        self.nothing = identity(self.combiner, element)
        self._variable: Variable = k.variable(k.constant(self.nothing, element, lanes))

    @property
    def value(self) -> Node:
        return self._variable.value

    def add(self, x: Node) -> None:
        x = fold_lanes(self.k, x, self.combiner, self._variable.type.lanes)
        self._variable.value = scalars.apply(self.k, self.combiner, self.value, x)


def schedule_reduce(plan: Plan, op: Op) -> None:
    (source,) = op.operands
    real_axes = [axis for axis, size in enumerate(source.shape) if size != 1]
    if op.result.rank == 0 or not real_axes or real_axes[-1] in op["axes"]:
        _along_last_axis(plan, op, real_axes[-1] if real_axes else None)
    else:
        _across_columns(plan, op)


def _source_index(op: Op, kept: Shape, reduced: Shape) -> Shape:
    parts = iter(kept), iter(reduced)
    return tuple(next(parts[axis in op["axes"]]) for axis in range(op.operands[0].rank))


def _in_blocks(
    k: KernelBuilder, op: Op, count: Dim, lanes: int, add: Callable[[_Total, Dim, Dim], None]
) -> Node:
    """The total of `count` terms. `add(total, first, size)` adds one block of them."""
    total = _Total(k, op, lanes)
    if dims.provably_le(count, _BLOCK):
        add(total, 0, count)
        return total.value
    with k.loop(dims.ceildiv(count, _BLOCK)) as block:
        subtotal = _Total(k, op, lanes)
        add(subtotal, block * _BLOCK, k.let(dims.minimum(count - block * _BLOCK, _BLOCK)))
        total.add(subtotal.value)
    return total.value


def _along_last_axis(plan: Plan, op: Op, axis: int | None) -> None:
    (source,) = op.operands
    width = plan.machine.lanes(source.element)
    length = 1 if axis is None else source.shape[axis]
    others = tuple(1 if a == axis else source.shape[a] for a in op["axes"])
    rows, results = dims.product(others), op.result.tensor.size
    steps = (length + 4 * width) * rows * plan.dispatch.elementwise_cost

    def total_of(e: Elements, kept: Shape, part: Dim, parts: Dim) -> Node:
        k, total = e.k, _Total(e.k, op, width)
        top, height = share_of(k, part, parts, rows) if rows != 1 else (0, 1)
        left, breadth = share_of(k, part, parts, length) if rows == 1 else (0, length)
        with k.loop(height) as row:
            index = _source_index(op, kept, delinearize(top + row, others))

            def add(subtotal: _Total, first: Dim, size: Dim) -> None:
                def one_vector(position: Dim, lanes: Lanes) -> None:
                    column = left + first + position + lanes.id
                    at = [column if a == axis else i for a, i in enumerate(index)]
                    subtotal.add(masked(k, e.read(source, at, lanes), lanes, total.nothing, width))

                for_vectors(k, size, width, one_vector, unroll=4)

            total.add(_in_blocks(k, op, breadth, width, add))
        return fold_lanes(k, total.value, op["combiner"])

    # The parts don't depend on the threads, so neither does the rounding of a sum.
    parts = dims.lesser(source.tensor.size // _PART + 1, _MOST_PARTS) if results == 1 else 1
    if parts == 1:
        with plan.for_each("rows", results, steps) as (e, item):
            kept = delinearize(item, op.result.shape)
            e.finish(total_of(e, kept, 0, 1), kept)
        return
    element = computed_as(source.element)
    only, subtotals = (0,) * op.result.rank, plan.scratch_array(stored_as(element), parts)
    with plan.launch("parts", parts) as (e, part):
        subtotal = total_of(e, only, part, e.k.opaque(parts))
        e.k.store(subtotals, part, scalars.encode(e.k, subtotal, element))
    with plan.launch("total", 1) as (e, _):
        whole = _Total(e.k, op, 1)
        with e.k.loop(parts) as part:
            whole.add(scalars.decode(e.k, e.k.load(subtotals, part), element))
        e.finish(whole.value, only)


def _across_columns(plan: Plan, op: Op) -> None:
    (source,) = op.operands
    width, shape = plan.machine.lanes(source.element), op.result.shape
    axis = max(axis for axis, size in enumerate(shape) if size != 1)
    reduced = tuple(source.shape[a] for a in op["axes"])
    strips = (*shape[:axis], dims.ceildiv(shape[axis], _COLUMNS))
    steps = dims.minimum(shape[axis], _COLUMNS) * dims.product(reduced)
    with plan.for_each("columns", dims.product(strips), steps) as (e, item):
        k = e.k
        *outer, strip = (k.let(at) if at != 0 else 0 for at in delinearize(item, strips))

        def one_vector(position: Dim, lanes: Lanes) -> None:
            column = strip * _COLUMNS + position + lanes.id
            kept = (*outer, column, *(0,) * (len(shape) - axis - 1))

            def add(total: _Total, first: Dim, size: Dim) -> None:
                with k.loop(size) as term:
                    index = _source_index(op, kept, delinearize(first + term, reduced))
                    total.add(e.read(source, index, lanes))

            e.finish(_in_blocks(k, op, dims.product(reduced), lanes.width, add), kept, lanes)

        size = dims.minimum(shape[axis] - strip * _COLUMNS, _COLUMNS)
        for_vectors(k, k.opaque(size), width, one_vector, unroll=4)
