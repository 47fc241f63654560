"""The scalar functions that `tensor.map` applies, and the ways that reductions combine.

The operands of a function share one type, but for the condition of `select`. Integers wrap.
16-bit floats are computed in float32 and rounded after each function.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from iree_py.element_types import BOOL, ElementType

Domain = Literal["any", "number", "float", "integer", "bits"]


@dataclass(frozen=True)
class ScalarFunction:
    arity: int
    domain: Domain
    gives_bool: bool = False
    cost: int = 1  # roughly, in multiply-adds

    def accepts(self, element: ElementType) -> bool:
        return {
            "any": True,
            "number": element is not BOOL,
            "float": element.is_float,
            "integer": element.is_integer,
            "bits": not element.is_float,
        }[self.domain]


FUNCTIONS = {
    "add": ScalarFunction(2, "number"),
    "sub": ScalarFunction(2, "number"),
    "mul": ScalarFunction(2, "number"),
    "div": ScalarFunction(2, "number", cost=4),  # integers: toward zero, and x / 0 is 0
    "rem": ScalarFunction(2, "number", cost=8),  # has the dividend's sign; integer x % 0 is 0
    "pow": ScalarFunction(2, "number", cost=40),  # integers: x ** -n is 0 unless x is 1 or -1
    "min": ScalarFunction(2, "any"),  # NaN if either is
    "max": ScalarFunction(2, "any"),
    "neg": ScalarFunction(1, "number"),
    "abs": ScalarFunction(1, "number"),
    "floor": ScalarFunction(1, "float"),
    "ceil": ScalarFunction(1, "float"),
    "round": ScalarFunction(1, "float"),  # ties to even
    "sqrt": ScalarFunction(1, "float", cost=4),
    "exp": ScalarFunction(1, "float", cost=12),
    "expm1": ScalarFunction(1, "float", cost=16),
    "log": ScalarFunction(1, "float", cost=16),
    "log1p": ScalarFunction(1, "float", cost=20),
    "tanh": ScalarFunction(1, "float", cost=16),
    "erf": ScalarFunction(1, "float", cost=16),
    "sin": ScalarFunction(1, "float", cost=24),
    "cos": ScalarFunction(1, "float", cost=24),
    "atan2": ScalarFunction(2, "float", cost=30),
    "and": ScalarFunction(2, "bits"),
    "or": ScalarFunction(2, "bits"),
    "xor": ScalarFunction(2, "bits"),
    "not": ScalarFunction(1, "bits"),
    # A count that is negative or at least the width shifts every bit out.
    "shl": ScalarFunction(2, "integer"),
    "shr": ScalarFunction(2, "integer"),  # arithmetic on signed types
    "eq": ScalarFunction(2, "any", gives_bool=True),
    "ne": ScalarFunction(2, "any", gives_bool=True),
    "lt": ScalarFunction(2, "any", gives_bool=True),
    "le": ScalarFunction(2, "any", gives_bool=True),
    "select": ScalarFunction(3, "any"),
}

COMBINERS = ("add", "mul", "min", "max")


def identity(combiner: str, element: ElementType) -> int | float:
    """What a reduction of nothing gives."""
    return {"add": 0, "mul": 1, "min": element.highest, "max": element.lowest}[combiner]
