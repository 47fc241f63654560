"""Reads types and attributes."""

from __future__ import annotations

import re
from typing import Any

from numpy.typing import NDArray

from iree_py.element_types import F64, I64, ElementType
from iree_py.ir import literals
from iree_py.ir.attributes import Attribute, Dense
from iree_py.ir.dim_parser import parse_dim
from iree_py.ir.dims import Dim
from iree_py.ir.scanner import Scanner
from iree_py.ir.types import DialectType, TensorType, Type

ALIAS = re.compile(r"[#!][A-Za-z_][\w$.]*", re.ASCII)

_ELEMENTS = {str(element): element for element in ElementType}
_ELEMENTS |= {f"s{element}": element for element in ElementType if element.is_signed}
_ELEMENTS["index"] = I64
_SIZE = re.compile(r"([0-9]{1,18}|\?)\s*x")
_NUMBER = re.compile(r"-?(?:0x[0-9A-Fa-f]+|[0-9]+(?:\.[0-9]*)?(?:[eE][-+]?[0-9]+)?)")
_ONE_LINE_TENSOR = re.compile(r'tensor<[^<>"#!\n]*(?:"[^"\\\n]*"[, \]]*)*+>')
_MOST_DENSE_BYTES = 1 << 28


class AttributeParser:
    """Reads what `attributes.py` and `types.py` define. `foreign.py` extends it to other tools'."""

    def __init__(self, scanner: Scanner) -> None:
        self.scanner = scanner
        self.aliases: dict[str, Attribute] = {}
        self._tensors: dict[str, Type] = {}  # most of a module's text is a few types, repeated

    def type(self) -> Type:
        scanner = self.scanner
        if spelling := scanner.peek(_ONE_LINE_TENSOR):
            if spelling[0] in self._tensors:
                scanner.move_to(spelling.end())
            else:
                self._tensors[spelling[0]] = self.tensor_type()
            return self._tensors[spelling[0]]
        if scanner.peek_word() == "tensor":
            return self.tensor_type()
        if not scanner.at("!"):
            return self.other_type()
        name = scanner.token(ALIAS, "a type")
        if name in self.aliases:
            aliased: Type = self.aliases[name]
            return aliased
        parameters = scanner.bracketed("<", self.attribute, ">") if scanner.at("<") else []
        return DialectType(name[1:], tuple(parameters))

    def other_type(self) -> Type:
        raise self.scanner.expected("a type, such as tensor<2x3xf32>")

    def tensor_type(self) -> Type:
        scanner = self.scanner
        start = scanner.position
        scanner.expect("tensor")
        scanner.expect("<")
        sizes = []
        while size := scanner.match(_SIZE):
            sizes.append(size[1])
        element = self.element_type()
        named = self.unknown_dims(sizes.count("?"), start)[::-1]
        scanner.expect(">")
        return TensorType(tuple(named.pop() if s == "?" else int(s) for s in sizes), element)

    def unknown_dims(self, count: int, start: int) -> list[Dim]:
        """What each `?` stands for."""
        scanner = self.scanner
        named = scanner.bracketed("[", self._dim, "]") if scanner.accept(",") else []
        if len(named) != count:
            rule = 'each ? needs a dim, as in tensor<?x4xf32, ["batch"]>'
            raise scanner.error(f"{rule}; got {len(named)} for {count}", start)
        return named

    def element_type(self) -> ElementType:
        word = self.scanner.peek_word()
        if word not in _ELEMENTS:
            known = ", ".join(map(str, ElementType))
            raise self.scanner.expected(f"a supported element type ({known})")
        self.scanner.expect(word)
        return _ELEMENTS[word]

    def types(self) -> list[Type]:
        """One type, or any number in parentheses."""
        if self.scanner.at("("):
            return self.scanner.bracketed("(", self.type, ")")
        return [self.type()]

    def dictionary(self) -> dict[str, Attribute]:
        scanner = self.scanner
        entries: dict[str, Attribute] = {}

        def entry() -> None:
            start, name = scanner.position, scanner.name("the name of an attribute")
            if name in entries:
                raise scanner.error(f"the attribute {name!r} is given twice", start)
            entries[name] = self.attribute() if scanner.accept("=") else True

        scanner.bracketed("{", entry, "}")
        return entries

    def attribute(self) -> Attribute:
        scanner = self.scanner
        word = scanner.peek_word()
        if scanner.at('"'):
            return scanner.string()
        if scanner.at("["):
            return tuple(scanner.bracketed("[", self.attribute, "]"))
        if scanner.peek(_NUMBER):
            return self._number()
        if word in ("true", "false"):
            return scanner.word("true or false") == "true"
        if word in _ELEMENTS:
            return self.element_type()
        if word == "tensor" or scanner.at("!"):
            return self.type()
        if word == "dense":
            return self.dense()
        if word == "array":
            return self._array()
        if scanner.accept("@"):
            return scanner.name("a symbol's name")
        if scanner.accept("#dim<"):
            dim = self._dim()
            scanner.expect(">")
            return dim
        if (alias := scanner.peek(ALIAS)) and alias[0] in self.aliases:
            return self.aliases[scanner.token(ALIAS, "an alias")]
        return self.other_attribute()

    def other_attribute(self) -> Attribute:
        raise self.scanner.expected("an attribute")

    def dense(self) -> Attribute:
        start = self.scanner.position
        array = self.dense_array()
        if array.nbytes > _MOST_DENSE_BYTES:
            rule = f"a constant may take at most {_MOST_DENSE_BYTES} bytes; broadcast a small one"
            raise self.scanner.error(rule, start)
        return Dense.of(array)

    def dense_array(self) -> NDArray[Any]:
        scanner = self.scanner
        start = scanner.position
        scanner.expect("dense")
        if not scanner.at("<"):
            raise scanner.expected("'<'")
        text = scanner.group()
        try:
            return literals.parse_elements(text, *self.constant_type())
        except ValueError as problem:
            raise scanner.error(str(problem), start) from None

    def constant_type(self) -> tuple[tuple[int, ...], ElementType]:
        self.scanner.expect(":")
        start, type = self.scanner.position, self.type()
        if not isinstance(type, TensorType) or not type.is_static:
            raise self.scanner.error("a constant must be a tensor with a static shape", start)
        return tuple(size for size in type.shape if isinstance(size, int)), type.element

    def _array(self) -> Attribute:
        scanner = self.scanner
        scanner.expect("array")
        scanner.expect("<")
        self.element_type()
        with scanner.nested():
            items = scanner.separated(self.attribute) if scanner.accept(":") else []
        scanner.expect(">")
        return tuple(items)

    def _number(self) -> int | float:
        scanner = self.scanner
        start, text = scanner.position, scanner.token(_NUMBER, "a number")
        is_float = "x" not in text and not text.lstrip("-").isdigit()
        try:
            if scanner.accept(":"):
                element = self.element_type()
            elif is_float:
                element = F64
            else:
                return int(text, 16 if "x" in text else 10)
            number: int | float = literals.parse_elements(text, (), element).item()
        except ValueError as problem:
            raise scanner.error(str(problem), start) from None
        return number

    def _dim(self) -> Dim:
        start, text = self.scanner.position, self.scanner.string()
        try:
            return parse_dim(text)
        except ValueError as problem:
            raise self.scanner.error(f"this is not a dim expression: {problem}", start) from None
