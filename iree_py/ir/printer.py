"""Writes IR in MLIR's generic syntax. docs/ir.md describes the text."""

from __future__ import annotations

import itertools
import math
import struct
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from iree_py.element_types import BOOL, ElementType
from iree_py.ir.attributes import Attribute, Dense
from iree_py.ir.core import Location, Module, Op, Region, Value
from iree_py.ir.dims import Expr
from iree_py.ir.types import DialectType, TensorType, Type

_MOST_LISTED_ELEMENTS = 128  # a larger constant is written as its bytes


def print_module(module: Module, *, positions: bool = False) -> str:
    """The text of `module`. With `positions`, locations also give their file, line and column."""
    return "".join(print_op(op, positions=positions) for op in module.body.ops)


def print_op(op: Op, *, positions: bool = False) -> str:
    return "".join(f"{line}\n" for line in _Printer(positions).op(op, ""))


def print_type(type: Type) -> str:
    if isinstance(type, TensorType):
        sizes = "".join("?x" if isinstance(dim, Expr) else f"{dim}x" for dim in type.shape)
        named = [print_string(dim.text) for dim in type.shape if isinstance(dim, Expr)]
        encoding = f", [{', '.join(named)}]" if named else ""
        return f"tensor<{sizes}{type.element}{encoding}>"
    assert isinstance(type, DialectType), type
    parameters = ", ".join(map(print_attribute, type.parameters))
    return f"!{type.name}<{parameters}>" if type.parameters else f"!{type.name}"


def print_attribute(attribute: Attribute) -> str:
    match attribute:
        case bool():
            return "true" if attribute else "false"
        case int() | ElementType():
            return str(attribute)
        case float() if math.isfinite(attribute):
            return _decimal(repr(float(attribute)))
        case float():
            return f"0x{struct.pack('>d', attribute).hex().upper()} : f64"
        case str():
            return print_string(attribute)
        case Expr():
            return f"#dim<{print_string(attribute.text)}>"
        case Type():
            return print_type(attribute)
        case Dense():
            return f"dense<{_elements(attribute)}> : {print_type(attribute.type)}"
        case tuple():
            return f"[{', '.join(map(print_attribute, attribute))}]"
    raise TypeError(f"{attribute!r} is a {type(attribute).__name__}, which is not an attribute")


def print_string(text: str) -> str:
    escaped = text.replace("\\", "\\\\").replace('"', '\\"')
    if not escaped.isprintable():
        escaped = "".join(c if c.isprintable() else _as_bytes(c) for c in escaped)
    return f'"{escaped}"'


class _Printer:
    """Names the values of one top-level op."""

    def __init__(self, positions: bool) -> None:
        self._positions = positions
        self._names: dict[Value, str] = {}
        self._results = (f"%{number}" for number in itertools.count())
        self._arguments = (f"%arg{number}" for number in itertools.count())

    def op(self, op: Op, indent: str) -> Iterator[str]:
        # A broken pass may leave an operand undefined, and that is when its IR most needs printing.
        operands = ", ".join(self._names.get(value, "%undefined") for value in op.operands)
        self._names.update(zip(op.results, self._results, strict=False))
        results = ", ".join(self._names[value] for value in op.results)
        head = f"{indent}{results}{' = ' if results else ''}{print_string(op.name)}({operands})"
        attributes = ", ".join(
            f"{name if name.isascii() and name.isidentifier() else print_string(name)} = "
            + print_attribute(attribute)
            for name, attribute in op.attributes.items()
        )
        tail = f" : {_signature(op)}{self._location(op.location)}"
        if not op.regions:
            yield f"{head} {{{attributes}}}{tail}" if attributes else head + tail
            return
        # Written as properties, the attributes come before the regions that they describe.
        yield f"{head} <{{{attributes}}}> ({{" if attributes else f"{head} ({{"
        for position, region in enumerate(op.regions):
            if position:
                yield f"{indent}}}, {{"
            yield from self._region(region, indent)
        yield f"{indent}}}){tail}"

    def _region(self, region: Region, indent: str) -> Iterator[str]:
        if region.arguments:
            self._names.update(zip(region.arguments, self._arguments, strict=False))
            listed = (f"{self._names[v]}: {print_type(v.type)}" for v in region.arguments)
            yield f"{indent}^bb0({', '.join(listed)}):"
        for op in region.ops:
            yield from self.op(op, indent + "  ")

    def _location(self, location: Location) -> str:
        text = ""
        if self._positions and location.line:
            text = f"{print_string(location.file)}:{location.line}:{location.column}"
        if location.name:
            text = print_string(location.name) + (f"({text})" if text else "")
        return f" loc({text})" if text else ""


def _signature(op: Op) -> str:
    results = _types(op.results)
    return f"({_types(op.operands)}) -> {results if len(op.results) == 1 else f'({results})'}"


def _types(values: Iterable[Value]) -> str:
    return ", ".join(print_type(value.type) for value in values)


def _as_bytes(character: str) -> str:
    return "".join(f"\\{byte:02X}" for byte in character.encode("utf-8", "surrogatepass"))


def _decimal(number: str) -> str:
    """MLIR takes a literal for a float only if it has a point."""
    return (
        number if "." in number else number.replace("e", ".0e") if "e" in number else number + ".0"
    )


def _elements(dense: Dense) -> str:
    array, first = dense.array, dense.data[: dense.element.size]
    if dense.data == first * array.size:
        return _nested(array.reshape(-1)[:1].reshape(()), dense.element) if array.size else ""
    # MLIR's versions disagree on how the bytes of an i1 tensor are packed.
    if array.size > _MOST_LISTED_ELEMENTS and dense.element is not BOOL:
        return f'"0x{dense.data.hex().upper()}"'
    return _nested(array, dense.element)


def _nested(array: NDArray[Any], element: ElementType) -> str:
    if array.ndim:
        return f"[{', '.join(_nested(array[i, ...], element) for i in range(len(array)))}]"
    if not element.is_float:
        return print_attribute(array.item())
    with np.errstate(invalid="ignore"):
        if np.isfinite(array):
            text = _decimal(str(array[()]))
            if np.array(float(text), element.dtype).tobytes() == array.tobytes():
                return text
    return f"0x{array.tobytes()[::-1].hex().upper()}"
