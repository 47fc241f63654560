"""The state of a random graph as it grows: its values, and the inputs of each case."""

import random

import numpy as np

from iree_py.element_types import BOOL, F32, I64
from iree_py.ir import dims
from iree_py.ir.core import Location, Module, Value
from iree_py.ir.types import TensorType
from iree_py.tensor.builder import TensorBuilder
from iree_py.tensor.passes.dce import dce

SYMBOLS = ("n", "m")
SMALL_SIZES = (1, 2, 3, 4, 5, 7)
TILE_SIZES = (8, 13, 16, 17, 31, 33, 48, 65)
LARGEST = 12_000  # elements in a value that is used again
SPECIAL_FLOATS = (np.nan, np.inf, -np.inf, -0.0, 0.0, 0.5, -2.5, 100.0, -100.0)

_EXACT_FUNCTIONS = ("min", "max", "neg", "abs", "floor", "ceil", "round", "select")
_ARITHMETIC = ("matmul", "conv", "softmax", "normalize", "attention")
# Functions that turn ordinary numbers into infinities or NaN.
_PARTIAL_FUNCTIONS = ("div", "rem", "pow", "sqrt", "exp", "expm1", "log", "log1p")


def rounds(op):
    """True if right implementations of `op` may differ in the last places."""
    if not op.name.startswith("tensor.") or not op.result.element.is_float:
        return False
    if op.name == "tensor.map":
        return op["function"] not in _EXACT_FUNCTIONS
    is_sum = op.attributes.get("combiner") in ("add", "mul")
    return is_sum or op.name.removeprefix("tensor.") in _ARITHMETIC


class Generator:
    """A value is exact if no rounding led to it, and tame if it is finite and of moderate size.

    Only exact values go into functions with jumps, and only tame ones into products.
    """

    def __init__(self, seed, elements, recipes):
        self.random = random.Random(seed)
        self.numbers = np.random.default_rng(seed)
        self.elements = list(elements)
        self.recipes = recipes
        self.b = TensorBuilder(Module())
        self.pool = []
        self.known_traits = {}
        choice = self.random.choice
        self.sizes = [
            {"n": choice((2, 3, 5)), "m": choice((3, 4, 7))},
            dict(
                zip(SYMBOLS, self.shuffled([choice(TILE_SIZES), choice((2, 9, 19))]), strict=True)
            ),
            dict(zip(SYMBOLS, self.shuffled([choice((0, 1)), choice((0, 1, 6))]), strict=True)),
        ]
        self.inputs = [{} for _ in self.sizes]
        self.limits = {}  # the greatest size of each symbol that depends on data

    def build(self, steps):
        with self.b as b:
            b.begin_function([])
            self.function = b.region.parent
            self.pool.append(self.input(tuple(map(dims.symbol, SYMBOLS)), self.element()))
            made = [value for _ in range(steps) for value in self.step()]
            outputs = [x for x in made if not x.users or self.chance(0.1)] or self.pool[:1]
            b.end_function([(f"y{index}", x) for index, x in enumerate(outputs)])
        dce(b.module)
        return b.module

    def step(self, recipes=None):
        """Run one recipe. Small results join the pool."""
        recipe = self.random.choice(recipes or self.recipes)
        self.b.location = Location(f"{recipe.make.__name__}_{len(self.pool)}")
        made = recipe.make(self, self.b)
        made = [made] if isinstance(made, Value) else made
        self.pool += [x for x in made if self.most(x.tensor.size) <= LARGEST and x.rank <= 5]
        return made

    # Choices

    def chance(self, probability):
        return self.random.random() < probability

    def shuffled(self, items):
        return self.random.sample(list(items), len(items))

    def element(self, accepts=lambda element: True):
        """Mostly float32. If no element of the graph's will do, float32 or i64 does."""
        fitting = [x for x in self.elements if accepts(x)] or [F32 if accepts(F32) else I64]
        return F32 if F32 in fitting and self.chance(0.45) else self.random.choice(fitting)

    def size(self, symbolic=True):
        kind = self.random.random()
        if kind < 0.35 and symbolic:
            return dims.symbol(self.random.choice(SYMBOLS))
        if kind > 0.985:
            return 0
        return self.random.choice(TILE_SIZES if kind > 0.8 else SMALL_SIZES)

    def shape(self, rank, most=LARGEST // 4):
        while True:
            shape = tuple(self.size() for _ in range(rank))
            if self.most(dims.product(shape)) <= most:
                return shape

    def most(self, size):
        return max(dims.evaluate(size, {**sizes, **self.limits}) for sizes in self.sizes)

    def pick(self, accepts=lambda element: True, *, ranks=range(6), exact=False, tame=False):
        """A value of the pool, most often a recent one, or else a new one."""
        fitting = [
            x
            for x in self.pool
            if accepts(x.element) and x.rank in ranks and self.is_(x, exact, tame)
        ]
        if fitting and self.chance(0.85):
            return fitting[-1] if self.chance(0.6) else self.random.choice(fitting)
        rank = self.random.choice([rank for rank in ranks if rank <= 4])
        return self.fresh(self.shape(rank), self.element(accepts), tame=tame)

    def like(self, shape, element, *, exact=False, tame=False):
        """A value of this type: from the pool, a broadcast, or a new one."""
        type = TensorType(tuple(shape), element)
        fitting = [x for x in self.pool if x.type == type and self.is_(x, exact, tame)]
        if fitting and self.chance(0.6):
            return self.random.choice(fitting)
        narrow = [1 if self.chance(0.6) else size for size in shape] if self.chance(0.4) else shape
        return self.b.broadcast(self.fresh(narrow, element, tame=tame), shape)

    # Leaves

    def fresh(self, shape, element, *, tame=False):
        is_wild = not tame and self.chance(0.25)
        value = self.leaf(shape, element, lambda shape: self.data(shape, element, is_wild))
        self.known_traits[value] = (True, not (is_wild and element.is_float))
        return value

    def indices(self, shape, low, high):
        return self.leaf(shape, I64, lambda shape: self.numbers.integers(low, high, shape))

    def leaf(self, shape, element, make):
        """A constant or an input whose elements `make(shape)` gives."""
        shape, b = tuple(shape), self.b
        if not dims.symbols(*shape) and self.chance(0.6):
            return b.constant(make(shape), element)
        if all(isinstance(size, int) or dims.symbol_name(size) in SYMBOLS for size in shape):
            return self.input(shape, element, make)
        places = b.rem(b.iota(dims.product(shape)) * 7, 23)
        return b.reshape(b.gather(b.constant(make((23,)), element), [places], "clamp"), shape)

    def input(self, shape, element, make=None):
        make = make or (lambda shape: self.data(shape, element, False))
        name = f"x{len(self.inputs[0])}"
        for sizes, inputs in zip(self.sizes, self.inputs, strict=True):
            array = make(tuple(dims.evaluate(size, sizes) for size in shape))
            inputs[name] = np.asarray(array).astype(element.dtype)
        self.function.attributes["input_names"] += (name,)
        self.function.regions[0].arguments.append(Value(TensorType(shape, element)))
        return self.function.regions[0].arguments[-1]

    def data(self, shape, element, is_wild):
        if element is BOOL:
            return self.numbers.random(shape) < 0.6
        if element.is_float:
            usual, special = self.numbers.normal(size=shape), np.array(SPECIAL_FLOATS)
            usual = np.round(usual * 2) / 2 if self.chance(0.2) else usual  # so that some tie
        else:
            usual = self.numbers.integers(-9 * element.is_signed, 10, shape).astype(element.dtype)
            special = np.array([element.lowest, element.highest, 0, 1, 64], element.dtype)
        is_special = self.numbers.random(shape) < (0.15 if is_wild else 0)
        return np.where(is_special, self.numbers.choice(special, shape), usual)

    # What is known of a value

    def is_(self, value, exact=False, tame=False):
        is_exact, is_tame = self.traits(value)
        return (is_exact or not exact) and (is_tame or not tame)

    def traits(self, value):
        """Whether `value` is exact, and whether it is tame."""
        if value not in self.known_traits:
            op = value.op if value.element.is_float else None
            traits = [self.traits(x) for x in op.operands] if op else []
            self.known_traits[value] = (
                all(exact for exact, _ in traits) and not (op and rounds(op)),
                all(tame for _, tame in traits) and not (op and _may_leave_range(op)),
            )
        return self.known_traits[value]

    def distrust(self, values):
        """Take floats that came through a region to be neither exact nor tame."""
        self.known_traits.update({x: (False, False) for x in values if x.element.is_float})
        return values


def _may_leave_range(op):
    from_integers = (
        op.name in ("tensor.cast", "tensor.bitcast") and op.operands[0].element.is_integer
    )
    has_extreme_identity = op.attributes.get("combiner") in ("mul", "min", "max")
    return (
        from_integers or has_extreme_identity or op.attributes.get("function") in _PARTIAL_FUNCTIONS
    )
