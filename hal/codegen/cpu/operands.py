"""Brings the two sides of a product into the form that the register tiles read."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from iree_py.element_types import BF16, BOOL, F16, F32, I8, I16, I32, U8, ElementType
from iree_py.hal.codegen.cpu.elementwise import Read, Sweep, sweep, write_to
from iree_py.hal.codegen.cpu.gemm import RightSide
from iree_py.hal.codegen.cpu.plan import Plan, read_only
from iree_py.hal.codegen.dispatch import computed_as
from iree_py.hal.codegen.elements import Elements, Lanes, place_of
from iree_py.hal.codegen.indexing import linearize, stride_along
from iree_py.hal.codegen.kernel import Buffer, Node
from iree_py.ir import dims
from iree_py.ir.core import Op, Value
from iree_py.ir.dims import Dim, Shape
from iree_py.tensor.ops import VIEWS

Locate = Callable[[Shape], Buffer]  # where the element with an index lies


def in_place(plan: Plan, value: Value, axes: Sequence[int] = (-1,)) -> Locate | None:
    """`value` where it lies, if `axes`, innermost first, are together consecutive in memory."""
    probe = tuple(dims.symbol(f"axis{axis}", size) for axis, size in enumerate(value.shape))
    place = place_of(value, probe)
    if place is None or computed_as(value.element) is not value.element:
        return None
    run: Dim = 1
    for axis in axes:
        if value.shape[axis] != 1 and stride_along(place.offset, probe[axis]) != run:
            return None
        run *= value.shape[axis]

    def locate(index: Shape) -> Buffer:
        found = place_of(value, index)
        assert found is not None
        return plan.dispatch.buffer(found.argument) + found.offset

    return locate


def copied(plan: Plan, like: Value, shape: Shape, read: Read, paired: bool) -> Locate:
    """A dense copy in scratch. If `paired`, two neighbours share each i32, as 16-bit halves."""
    width = plan.machine.lanes(like.element)
    if not paired:
        copy = plan.scratch_array(computed_as(like.element), dims.product(shape))
        sweep(plan, Sweep(shape, width, read, write_to(copy, shape)))
        return lambda index: read_only(copy) + linearize(index, shape)

    def read_half(e: Elements, index: Shape, lanes: Lanes) -> Node:
        return e.k.convert(read(e, index, lanes), I16)

    pairs = (*shape[:-1], dims.ceildiv(shape[-1], 2))
    copy = plan.scratch_array(I32, dims.product(pairs))
    write = write_to(Buffer(copy.memory, I16, 2 * copy.start), (*pairs[:-1], 2 * pairs[-1]))
    sweep(plan, Sweep(shape, 2 * width, read_half, write))
    return lambda index: read_only(copy) + linearize((*index[:-1], index[-1] // 2), pairs)


def narrow_type(weights: Value) -> ElementType | None:
    """The smaller type that float weights were widened from, if they were."""
    if weights.element in (F16, BF16):
        return weights.element
    cast = weights.made_by("tensor.cast") if weights.element is F32 else None
    return (
        cast.operands[0].element if cast and cast.operands[0].element in (F16, BF16, I8) else None
    )


def multiplies_pairs(op: Op) -> bool:
    """True for an i32 product of operands that fit 16 bits: two are multiplied at a time."""
    return op.result.element is I32 and all(map(_fits_16_bits, op.operands))


def _fits_16_bits(value: Value) -> bool:
    if op := value.made_by(*VIEWS, "tensor.concat"):
        return all(map(_fits_16_bits, op.operands))
    cast = value.made_by("tensor.cast")
    return cast is not None and cast.operands[0].element in (BOOL, I8, U8, I16)


def paired_rows(right: RightSide, depth: Dim) -> RightSide:
    """Rows 2i and 2i + 1 as the halves of row i. An odd last row is paired with zeros."""

    def read(e: Elements, batch: Dim, row: Dim, column: Dim, lanes: Lanes) -> Node:
        has_partner = depth % 2 == 0 or e.k.less(2 * row + 1, depth)
        high = e.read_if(
            has_partner,
            lanes,
            lambda active: right.read(e, batch, 2 * row + 1, column, active),
            e.k.constant(0, I32),
        )
        return right.read(e, batch, 2 * row, column, lanes) & 0xFFFF | high << 16

    return RightSide(read, right.is_constant)
