"""The types of SSA values."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from iree_py.element_types import ElementType
from iree_py.ir.dims import Dim, Shape, product


class Type:
    """An immutable, hashable type."""

    def map_dims(self, change: Callable[[Dim], Dim]) -> Self:
        return self


@dataclass(frozen=True, slots=True)
class TensorType(Type):
    """A dense, row-major tensor."""

    shape: Shape
    element: ElementType

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return product(self.shape)

    @property
    def nbytes(self) -> Dim:
        return self.size * self.element.size

    @property
    def is_static(self) -> bool:
        return all(isinstance(dim, int) for dim in self.shape)

    def map_dims(self, change: Callable[[Dim], Dim]) -> TensorType:
        return TensorType(tuple(map(change, self.shape)), self.element)

    def __str__(self) -> str:
        return f"{self.element}[{', '.join(map(str, self.shape))}]"


@dataclass(frozen=True, slots=True)
class DialectType(Type):
    """A type that a dialect defines, such as `!stream.timepoint` or `!stream.resource<...>`.

    Its parameters are attributes.
    """

    name: str
    parameters: tuple[object, ...] = ()

    def map_dims(self, change: Callable[[Dim], Dim]) -> DialectType:
        from iree_py.ir.attributes import map_dims

        return DialectType(self.name, map_dims(self.parameters, change))
