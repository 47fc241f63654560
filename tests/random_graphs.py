"""Seeded random modules in the tensor dialect, with inputs and the evaluator's answers.

    graph = random_graph(seed)
    session = iree_py.Session(iree_py.compile(graph.module))
    for case in graph.cases:
        case.check(session.run(case.inputs))

The cases of a graph give its symbols small odd sizes, sizes that cross register tiles, and ones
and zeros. Integers must match exactly. How far a float may be off is measured, by evaluating
the graph again with a little noise after each op that rounds.
"""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

from iree_py.element_types import ElementType
from iree_py.ir.core import Module
from iree_py.ir.verifier import verify
from iree_py.tensor import evaluator
from tests.random_ops import RECIPES
from tests.random_values import Generator, rounds

NOISY_RUNS = 3
MARGIN = 12  # times the largest change that the noise made
SUMS = ("reduce", "scan", "matmul", "conv", "window_reduce", "scatter", "attention")


@dataclass(frozen=True)
class Case:
    label: str
    inputs: dict  # arrays by name, in the order of the signature
    expected: dict
    tolerances: dict  # for each float output, by element; infinite where noise made it overflow

    def check(self, outputs):
        """`outputs` is a dict by name, or a list in the order of the signature."""
        actual = list(outputs.values()) if isinstance(outputs, dict) else outputs
        for (name, want), got in zip(self.expected.items(), actual, strict=True):
            where = f"{self.label}, output {name}"
            assert (got.shape, got.dtype) == (want.shape, want.dtype), (where, got, want)
            agrees = got == want
            if name in self.tolerances:
                got, want, allowed = got.astype(float), want.astype(float), self.tolerances[name]
                with np.errstate(invalid="ignore"):
                    agrees = agrees | (abs(got - want) <= allowed) | np.isinf(allowed)
                agrees = agrees | (np.isnan(got) & np.isnan(want))
            if not np.all(agrees):
                place = tuple(np.argwhere(~np.asarray(agrees))[0].tolist())
                raise AssertionError(
                    f"{where}: {np.size(agrees) - np.count_nonzero(agrees)} of {want.shape} "
                    f"differ; at {place}, got {got[place]} and wanted {want[place]}"
                )


@dataclass(frozen=True)
class Graph:
    module: Module
    cases: list


def random_graph(seed, *, steps=8, elements=tuple(ElementType), control_flow=True, only=None):
    """A graph of `steps` recipes, chosen among those named in `only` if that is given.

    Indices are i64 and masks are bool, whatever `elements` says.
    """
    names = only or [name for name, recipe in RECIPES.items() for _ in range(recipe.weight)]
    recipes = [RECIPES[name] for name in names if control_flow or not RECIPES[name].is_control]
    generator = Generator(seed, elements, recipes)
    module = generator.build(steps)
    verify(module)
    cases = [
        make_case(f"seed {seed} with {sizes}", module, inputs)
        for sizes, inputs in zip(generator.sizes, generator.inputs, strict=True)
    ]
    return Graph(module, cases)


def make_case(label, module, inputs):
    arrays = list(inputs.values())
    expected = dict(
        zip(module.main["output_names"], evaluator.evaluate(module, arrays), strict=True)
    )
    noise = np.random.default_rng(0)
    noisy = [
        _NoisyInterpreter(module, noise).run(module.main.regions[0], arrays)
        for _ in range(NOISY_RUNS)
    ]
    tolerances = {
        name: _tolerance(want, [run[index] for run in noisy])
        for index, (name, want) in enumerate(expected.items())
        if ElementType.of(want.dtype).is_float
    }
    return Case(label, inputs, expected, tolerances)


def _tolerance(want, noisy):
    want, noisy = want.astype(float), np.array(noisy).astype(float)
    with np.errstate(all="ignore"):
        changes = np.where(np.isfinite(noisy) & np.isfinite(want), abs(noisy - want), 0)
        # An element may have been lucky with its noise, so it gets at least a share of the rest's.
        moderate = changes[:, abs(want) < 1e4]
        allowed = MARGIN * np.maximum(changes.max(0), moderate.max(initial=0) / 4)
        large = np.isfinite(want) & (abs(want) >= 1e4)
        relative = (changes.max(0)[large] / abs(want[large])).max(initial=0)
        allowed = allowed + np.where(large, MARGIN * relative * abs(want), 0)
    is_stable = (np.isfinite(noisy) == np.isfinite(want)) & (np.isnan(noisy) == np.isnan(want))
    return np.where(is_stable.all(0), allowed, np.inf)


class _NoisyInterpreter(evaluator.Interpreter):
    def __init__(self, module, noise):
        super().__init__(module)
        self.noise = noise

    def step(self, op, operands):
        results = super().step(op, operands)
        if not rounds(op):
            return results
        (result,) = results
        with np.errstate(all="ignore"):
            wide = result.astype(float)
            size = np.where(np.isfinite(wide), abs(wide), 0)
            if op.name.removeprefix("tensor.") in SUMS and op.attributes.get("combiner") != "mul":
                terms = np.prod([_largest(x) for x in operands[:2] if x.dtype == result.dtype])
                size = size + max(terms, _largest(operands[0]), _largest(wide))
            elif op.attributes.get("combiner") == "mul":
                size = size * np.sqrt(max(operands[0].shape, default=1))
            info = ml_dtypes.finfo(result.dtype)
            # Targets may flush what is too small for float32 to zero.
            error = 2 * float(info.eps) * size + 1e-37 * (size != 0)
            shift = self.noise.choice([-1, 1], wide.shape) * self.noise.uniform(0.5, 1, wide.shape)
            return [np.asarray(wide + shift * error).astype(result.dtype)]


def _largest(array):
    wide = abs(array.astype(float))
    return wide[np.isfinite(wide)].max(initial=0)
