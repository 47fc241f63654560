"""Checks that a module keeps the rules of SSA, of symbols, and of each op's declaration."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from iree_py.ir.attributes import Attribute, symbols_in
from iree_py.ir.core import Module, Op, Region, Value
from iree_py.ir.dialects import InvalidOp, OpDefinition, definition, require
from iree_py.ir.types import Type


class VerificationError(InvalidOp):
    """Says which op is invalid. `op` is there for callers that can point at its source text."""

    op: Op | None = None
    rule = ""


def verify(module: Module) -> None:
    """Raise VerificationError for the first op that breaks a rule."""
    _verify_region(module.body, set(), set())


def _verify_region(region: Region, values: set[Value], symbols: set[str]) -> None:
    defined = list(region.arguments)
    values.update(defined)
    for op in region.ops:
        # A top-level op is a scope of its own, whose arguments bring its symbols.
        known = _own_symbols(op) if region.parent is None else symbols
        known.update(op.defined_symbols)
        try:
            _verify_op(op, values, known)
        except InvalidOp as problem:
            error = VerificationError(f"{op.name} at {op.location}: {problem}")
            error.op, error.rule = op, str(problem)
            raise error from None
        for inner in op.regions:
            _verify_region(inner, values, set(known))
        values.update(op.results)
        defined += op.results
    values.difference_update(defined)


def _own_symbols(op: Op) -> set[str]:
    types = tuple(value.type for region in op.regions for value in region.arguments)
    return {*symbols_in(types), *op.attributes.get("symbols", ())}


def _verify_op(op: Op, values: set[Value], symbols: set[str]) -> None:
    declared = definition(op.name)
    require(all(value in values for value in op.operands), "an operand is not defined before it")
    unknown = [name for name in op.used_symbols() if name not in symbols]
    require(not unknown, "every symbol must be defined before it is used", *unknown)
    require(len(op.regions) == declared.regions, f"it needs {declared.regions} regions")
    require(not declared.is_terminator or op.next is None, "it must end its region")
    if declared.verify is not None:
        with _fitting(declared):
            declared.verify(op, **op.attributes)
    else:
        wanted = infer_result(declared, [value.type for value in op.operands], op.attributes)
        types = [value.type for value in op.results]
        require(types == [wanted], f"the result must be {wanted}", *types)


def infer_result(
    declared: OpDefinition, operands: Sequence[Type], attributes: Mapping[str, Attribute]
) -> Type:
    """The result type of a pure op, given operands and attributes that may not fit it."""
    if declared.infer is None:
        raise InvalidOp("its types must be written out, as in `: (operands) -> results`")
    with _fitting(declared):
        return declared.infer(*operands, **attributes)


@contextmanager
def _fitting(declared: OpDefinition) -> Iterator[None]:
    """Text can hold anything; the rules are written for operands and attributes that fit."""
    try:
        yield
    except (TypeError, AttributeError, LookupError, ValueError, AssertionError, ArithmeticError):
        signature = str(declared.signature).replace("'", "").partition(" -> ")[0]
        raise InvalidOp(f"its operands and attributes must fit {signature}") from None
