"""Turns the text of numbers, and of `dense<...>` tensors, into arrays."""

from __future__ import annotations

import math
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from iree_py.element_types import BOOL, ElementType

_ELEMENT = re.compile(r"[^\s\[\],]+")
_COMMENT = re.compile(r"//[^\n]*")
_FLOAT = re.compile(r"[-+]?[0-9]+(\.[0-9]*)?([eE][-+]?[0-9]+)?")
_INTEGER = re.compile(r"-?(0x[0-9A-Fa-f]{1,32}|[0-9]{1,40})")
_MOST_AXES = 32
_MOST_ELEMENTS = 1 << 48


def parse_elements(text: str, shape: tuple[int, ...], element: ElementType) -> NDArray[Any]:
    """Nested lists, one value for all, or a string of bytes. Raises ValueError, with the reason.

    One value for all takes no memory, whatever the shape.
    """
    size = math.prod(shape)
    if len(shape) > _MOST_AXES or math.prod(max(dim, 1) for dim in shape) > _MOST_ELEMENTS:
        raise ValueError(f"a constant may have at most {_MOST_AXES} axes and 2^48 elements")
    text = text.strip()
    if text.startswith('"0x') and text.endswith('"'):
        return from_bytes(bytes.fromhex(text[3:-1]), shape, element)
    text = _COMMENT.sub("", text).strip()
    items = _ELEMENT.findall(text)
    if items == [text]:
        return np.broadcast_to(_numbers(items, element).reshape(()), shape)
    if len(items) != size:
        raise ValueError(f"the shape {list(shape)} needs {size} elements; got {len(items)}")
    if size and "".join(_ELEMENT.sub("x", text).split()) != _outline(shape):
        raise ValueError(f"the lists must be nested as the shape {list(shape)} is")
    return _numbers(items, element).reshape(shape)


def from_bytes(data: bytes, shape: tuple[int, ...], element: ElementType) -> NDArray[Any]:
    size = math.prod(shape)
    if element is BOOL:
        bits = np.frombuffer(data, np.uint8)
        if len(data) == (size + 7) // 8:  # older versions of MLIR pack them
            bits = np.unpackbits(bits, count=size, bitorder="little")
        data = (bits != 0).tobytes()
    if len(data) == element.size:
        return np.broadcast_to(np.frombuffer(data, element.dtype).reshape(()), shape)
    if len(data) != size * element.size:
        needed = size * element.size
        raise ValueError(f"the shape {list(shape)} needs {needed} bytes; got {len(data)}")
    return np.frombuffer(data, element.dtype).reshape(shape)


def _outline(shape: tuple[int, ...]) -> str:
    text = "x"
    for size in reversed(shape):
        text = f"[{','.join([text] * size)}]"
    return text


def _numbers(items: list[str], element: ElementType) -> NDArray[Any]:
    if element is BOOL:
        return np.array([_truth(item) for item in items], bool)
    bits = np.dtype(f"u{element.size}")
    if element.is_integer:
        return np.array([_bits(item, element) for item in items], bits).view(element.dtype)
    with np.errstate(over="ignore"):
        array = np.array([_float(item) for item in items], np.float64).astype(element.dtype)
    for index, item in enumerate(items):
        if item.startswith("0x"):
            array.view(bits)[index] = _bits(item, element)
    return array


def _truth(item: str) -> bool:
    if item not in ("true", "false", "0", "1"):
        raise ValueError(f"an i1 must be true or false; got {item[:40]!r}")
    return item in ("true", "1")


def _float(item: str) -> float:
    if item.startswith("0x"):
        return 0.0
    if not _FLOAT.fullmatch(item):
        raise ValueError(f"a float must be decimal, or its bits in hex; got {item[:40]!r}")
    return float(item)


def _bits(item: str, element: ElementType) -> int:
    """MLIR's `i8` has no sign of its own, so 255 and -1 both spell all ones."""
    if not _INTEGER.fullmatch(item):
        raise ValueError(f"expected an integer; got {item[:40]!r}")
    number, limit = int(item, 16 if "x" in item else 10), 1 << (8 * element.size)
    if not (0 if element.is_unsigned else -limit // 2) <= number < limit:
        raise ValueError(f"{item} does not fit in {element}")
    return number % limit
