"""How an index into one tensor maps to an index into another."""

from __future__ import annotations

from iree_py.ir import dims
from iree_py.ir.dims import Dim, Shape


def linearize(index: Shape, shape: Shape) -> Dim:
    offset: Dim = 0
    for position, size in zip(index, shape, strict=True):
        offset = offset * size + position
    return dims.recombine(offset)


def delinearize(offset: Dim, shape: Shape) -> Shape:
    index: list[Dim] = []
    for axis, size in enumerate(shape):
        if size == 1:
            index.append(0)
            continue
        position = dims.floordiv(offset, dims.product(shape[axis + 1 :]))
        is_outermost = all(outer == 1 for outer in shape[:axis])
        index.append(position if is_outermost else dims.mod(position, size))
    return tuple(index)


def reshaped(index: Shape, old: Shape, new: Shape) -> Shape:
    """The same element's index under another shape. Axes that don't mix are kept apart."""
    if not old or not new:
        return (0,) * len(new)
    cuts = {dims.product(new[axis:]): axis for axis in range(1, len(new))}
    for axis in range(len(old) - 1, 0, -1):
        if cut := cuts.get(dims.product(old[axis:])):
            inner = delinearize(linearize(index[axis:], old[axis:]), new[cut:])
            return reshaped(index[:axis], old[:axis], new[:cut]) + inner
    return delinearize(linearize(index, old), new)


def stride_along(offset: Dim, counter: Dim) -> Dim | None:
    """How much `offset` grows with each step of the symbol `counter`; None if that varies."""
    atom = dims.as_atom(counter)
    assert atom is not None
    for monomial, _ in dims.terms_of(offset):
        moving = [factor for factor in monomial if atom.name in factor.symbols]
        if moving not in ([], [atom]):
            return None
    return dims.substitute(offset, {atom.name: 1}) - dims.substitute(offset, {atom.name: 0})
