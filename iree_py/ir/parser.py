"""Reads IR from text: MLIR's generic syntax, and the shorter forms in docs/ir.md."""

from __future__ import annotations

import re
from collections import ChainMap
from collections.abc import Sequence
from dataclasses import dataclass, replace

from iree_py.ir.annotations import check_attributes
from iree_py.ir.attribute_parser import ALIAS, AttributeParser
from iree_py.ir.attributes import Attribute
from iree_py.ir.core import Location, Module, Op, Region, Value
from iree_py.ir.dialects import InvalidOp, definition, require
from iree_py.ir.printer import print_type
from iree_py.ir.scanner import Scanner
from iree_py.ir.types import TensorType, Type
from iree_py.ir.verifier import VerificationError, infer_result, verify

_VALUE = re.compile(r"%[\w$.-]+", re.ASCII)
_USE = re.compile(r"(%[\w$.-]+)(?:#([0-9]{1,9}))?", re.ASCII)
_RESULTS = re.compile(r"(%[\w$.-]+)(?::([1-9][0-9]{0,8}))?", re.ASCII)
_LABEL = re.compile(r"\^[\w$.-]+", re.ASCII)
_LOCATION_ALIAS = re.compile(r"^[ \t]*(#[\w$.]+) *= *(?=loc\()", re.ASCII | re.MULTILINE)
_ALIAS_USE = re.compile(r"loc\((#[\w$.]+)\)", re.ASCII)
_SHORT_NAMES = {
    "module": "builtin.module",
    "func": "func.func",
    "return": "func.return",
    "call": "func.call",
}


def parse_module(text: str, filename: str = "<string>") -> Module:
    """Read and verify a module. Raises ParseError, which points at the place in `text`."""
    scanner = Scanner(text, filename)
    parser = OpParser(AttributeParser(scanner))
    module = parser.module()
    try:
        verify(module)
    except VerificationError as error:
        assert error.op is not None
        raise scanner.error(f"{error.op.name}: {error.rule}", parser.starts[error.op]) from None
    return module


@dataclass(frozen=True)
class Argument:
    """A region's argument, as it is written."""

    name: str
    type: Type
    location: Location
    start: int


class OpParser:
    def __init__(self, attributes: AttributeParser) -> None:
        self.attributes = attributes
        self.scanner = attributes.scanner
        self.starts: dict[Op, int] = {}
        self.arguments: dict[Value, Argument] = {}
        self._values: ChainMap[str, Sequence[Value]] = ChainMap()
        # These are defined after their uses.
        matches = _LOCATION_ALIAS.finditer(self.scanner.text)
        self._location_aliases = {match[1]: match.end() for match in matches}

    def module(self) -> Module:
        module, scanner = Module(), self.scanner
        while not scanner.at_end:
            if scanner.at("{-#"):
                scanner.group()
            elif alias := scanner.match(ALIAS):
                self._alias(alias[0])
            else:
                self._op(module.body)
        return module

    def complete(self, op: Op, is_untyped: bool) -> None:
        """Hold `op` to its declaration. One that is untyped has a result whose type is left out."""
        declared = definition(op.name)
        check_attributes(declared, op.attributes)
        if is_untyped:
            type = infer_result(declared, [value.type for value in op.operands], op.attributes)
            sizes = type.shape if isinstance(type, TensorType) else ()
            fits = all(0 <= size < 10**18 for size in sizes if isinstance(size, int))
            require(fits, "a size must be from 0 to 10^18", type)
            op.results = (Value(type, op),)

    def function(self, op: Op, declared: list[Type] | None) -> None:
        """Complete a `func.func`. `declared` is what follows its arrow, if it has one."""
        last = op.regions[0].last
        returned = [value.type for value in last.operands] if last else []
        if last and last.name == "func.return" and declared not in (None, returned):
            types = ", ".join(map(print_type, returned))
            message = f"the function must return the types that it declares; got ({types})"
            raise self.scanner.error(message, self.starts[last])
        names = tuple(self.arguments[value].name[1:] for value in op.regions[0].arguments)
        op.attributes.setdefault("input_names", names)
        op.attributes.setdefault("output_names", tuple(f"output{i}" for i in range(len(returned))))

    def _alias(self, name: str) -> None:
        self.scanner.expect("=")
        if self.scanner.peek_word() == "loc":
            self._location(Location())
        else:
            read = self.attributes.type if name.startswith("!") else self.attributes.attribute
            self.attributes.aliases[name] = read()

    def _op(self, region: Region) -> None:
        scanner = self.scanner
        first = scanner.position
        names = scanner.separated(self._result_name) if scanner.at("%") else []
        if names:
            scanner.expect("=")
        start, is_generic = scanner.position, scanner.at('"')
        name = scanner.name("an op")
        name = _SHORT_NAMES.get(name, name)
        is_untyped = False
        if name == "func.func" and not is_generic:
            op = self._function()
        elif name == "builtin.module" and not is_generic:
            op = self._short_module()
        else:
            op, is_untyped = self._ordinary_op(name, is_generic, bool(names))
        op.location = self._location(scanner.location(start))
        self.starts[op] = start
        if name == "builtin.module" and len(op.regions) == 1 and not names:
            for inner in op.regions[0].ops:
                region.insert(inner)
            return
        try:
            self.complete(op, is_untyped)
        except InvalidOp as problem:
            raise scanner.error(f"{name}: {problem}", start) from None
        named = sum(count for _, count in names)
        if names and named != len(op.results):
            raise scanner.error(f"{name} has {len(op.results)} results, but {named} names", first)
        taken = 0
        for result, count in names:
            self._define(result, op.results[taken : taken + count], first)
            taken += count
        region.insert(op)

    def _ordinary_op(self, name: str, is_generic: bool, has_results: bool) -> tuple[Op, bool]:
        """The op, and whether it has a result whose type is left out."""
        scanner = self.scanner
        attributes: dict[str, Attribute] = {}
        if not is_generic and scanner.at("@"):
            attributes["callee"] = self.attributes.attribute()
        if is_generic or attributes:
            operands = scanner.bracketed("(", self._use, ")")
        else:
            listed = scanner.at("%") and scanner.on_same_line
            operands = scanner.separated(self._use) if listed else []
        if scanner.accept("<"):
            attributes |= self.attributes.dictionary()
            scanner.expect(">")
        regions = scanner.bracketed("(", self._region, ")") if scanner.at("(") else []
        if scanner.at("{") and not scanner.at("{-#"):
            attributes |= self.attributes.dictionary()
        is_typed = scanner.accept(":")
        types = self._signature(operands, has_results) if is_typed else []
        return Op(name, operands, types, attributes, regions), has_results and not is_typed

    def _signature(self, operands: list[Value], has_results: bool) -> list[Type]:
        """`(operands) -> results`, or a bare list: of results if there are any, else operands."""
        scanner = self.scanner
        start = scanner.position
        if scanner.at("("):
            stated = self.attributes.types()
            scanner.expect("->")
            results = self.attributes.types()
        elif has_results:
            return scanner.separated(self.attributes.type)
        else:
            stated, results = scanner.separated(self.attributes.type), []
        actual = [value.type for value in operands]
        if stated != actual:
            types = ", ".join(map(print_type, actual))
            raise scanner.error(f"these must be the types of the operands: ({types})", start)
        return results

    def _short_module(self) -> Op:
        if self.scanner.at("@"):
            self.attributes.attribute()
        if self.scanner.accept_word("attributes"):
            self.attributes.dictionary()
        return Op("builtin.module", regions=[self._region()])

    def _function(self) -> Op:
        scanner = self.scanner
        attributes: dict[str, Attribute] = {}
        if scanner.peek_word() in ("public", "private", "nested"):
            scanner.word("a visibility")
        scanner.expect("@")
        attributes["sym_name"] = scanner.name("the function's name")
        arguments = scanner.bracketed("(", self._argument, ")")
        declared = None
        if scanner.accept("->"):
            listed = scanner.at("(")
            declared = (
                scanner.bracketed("(", self._annotated_type, ")")
                if listed
                else [self.attributes.type()]
            )
        if scanner.accept_word("attributes"):
            attributes |= self.attributes.dictionary()
        op = Op("func.func", attributes=attributes, regions=[self._region(arguments)])
        self.function(op, declared)
        return op

    def _region(self, arguments: Sequence[Argument] = ()) -> Region:
        scanner = self.scanner
        with scanner.nested():
            scanner.expect("{")
            if not arguments and scanner.match(_LABEL):
                arguments = scanner.bracketed("(", self._argument, ")") if scanner.at("(") else []
                scanner.expect(":")
            region = Region(argument.type for argument in arguments)
            self._values = self._values.new_child()
            for argument, value in zip(arguments, region.arguments, strict=True):
                self._define(argument.name, [value], argument.start)
                self.arguments[value] = argument
            while not scanner.accept("}"):
                if scanner.at("^"):
                    raise scanner.error("a region must have only one block")
                self._op(region)
            self._values = self._values.parents
        return region

    def _argument(self) -> Argument:
        start, name = self.scanner.position, self.scanner.token(_VALUE, "an argument, such as %x")
        self.scanner.expect(":")
        return Argument(name, self._annotated_type(), self._location(Location()), start)

    def _annotated_type(self) -> Type:
        type = self.attributes.type()
        if self.scanner.at("{"):
            self.scanner.group()
        return type

    def _result_name(self) -> tuple[str, int]:
        found = self.scanner.match(_RESULTS)
        if found is None:
            raise self.scanner.expected("a result, such as %0")
        return found[1], int(found[2] or 1)

    def _define(self, name: str, values: Sequence[Value], start: int) -> None:
        if name in self._values.maps[0]:
            raise self.scanner.error(f"{name} is defined twice", start)
        self._values[name] = values

    def _use(self) -> Value:
        start, found = self.scanner.position, self.scanner.match(_USE)
        if found is None:
            raise self.scanner.expected("an operand, such as %0")
        values, index = self._values.get(found[1], ()), int(found[2] or 0)
        if index >= len(values):
            raise self.scanner.error(f"{found[0]} is not defined before this use", start)
        return values[index]

    def _location(self, default: Location) -> Location:
        """The name and the position in a `loc(...)`. Its call sites and fusions are left out."""
        scanner = self.scanner
        if not scanner.at("loc("):
            return default
        start = scanner.position
        alias = scanner.peek(_ALIAS_USE)
        scanner.expect("loc")
        scanner.group()
        end = scanner.position
        scanner.move_to((self._location_aliases.get(alias[1], start) if alias else start) + 4)
        location = default
        if scanner.at('"'):
            text = scanner.string()
            if not scanner.at(":"):
                location = replace(default, name=text)
                text = scanner.string() if scanner.accept("(") and scanner.at('"') else ""
            if scanner.accept(":"):
                line = scanner.integer()
                column = scanner.integer() if scanner.accept(":") else 0
                location = Location(location.name, text, line, column)
        scanner.move_to(end)
        return location
