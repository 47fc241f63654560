"""Runs the ONNX standard's node tests, and writes docs/operators.md from the results.

Usage: python -m tests.frontends.onnx.node_tests [PATTERN] [--device URI] [--write-docs]

The device "evaluator" runs the front end's output in NumPy, without compiling it.
"""

import argparse
import multiprocessing
import re
import sys
import warnings
from collections import Counter
from dataclasses import dataclass
from functools import cache

import ml_dtypes
import numpy as np
import onnx
from onnx.backend.test.loader import load_node_model_tests

from iree_py.element_types import ElementType
from iree_py.errors import CompileError
from iree_py.frontends.onnx.loading import type_code
from tests import gpu_tools
from tests.frontends.onnx import operator_table
from tests.frontends.onnx.running import run_model

PATIENCE = 120  # seconds for one test
ORDINARY_TYPES = {type_code(element) for element in ElementType}
RANDOM_OR_IMAGES = re.compile(r"test_(bernoulli|image_decoder|training_dropout(?!_zero_ratio))")


@dataclass(frozen=True)
class Outcome:
    """ "refused" is a CompileError, and "failed" any other. "close" misses the test's tolerance,
    but is within two units in the last place of the largest expected value."""

    verdict: str  # "passed", "close", "refused", "wrong" or "failed"
    detail: str = ""


@cache
def cases():
    """The tests that use the default domain and tensors of ordinary types, by name."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = load_node_model_tests()
    return {
        case.name: case
        for case in sorted(found, key=lambda case: case.name)
        if not RANDOM_OR_IMAGES.match(case.name)
        and all(node.domain in ("", "ai.onnx") for node in case.model.graph.node)
        and all(
            item.type.tensor_type.elem_type in ORDINARY_TYPES
            for item in (*case.model.graph.input, *case.model.graph.output)
        )
    }


def _array(item):
    is_proto = isinstance(item, onnx.TensorProto)
    return onnx.numpy_helper.to_array(item) if is_proto else np.asarray(item)


def _compare(got, want, case):
    """The standard runner's rule, with its allowance for bfloat16."""
    assert (got.dtype, got.shape) == (want.dtype, want.shape), f"{got.dtype}{got.shape}"
    if not ElementType.of(want.dtype).is_float:
        np.testing.assert_array_equal(got, want)
    elif want.dtype.name == "bfloat16":
        rtol = max(case.rtol, 2**-6)
        np.testing.assert_allclose(got.astype("f4"), want.astype("f4"), rtol, case.atol)
    else:
        np.testing.assert_allclose(got, want, case.rtol, case.atol)


def _is_close(got, want):
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        return False
    if not ElementType.of(want.dtype).is_float:
        return np.array_equal(got, want)
    unit = float(ml_dtypes.finfo(want.dtype).eps)
    got, want = got.astype("f8"), want.astype("f8")
    largest = np.abs(want[np.isfinite(want)]).max(initial=0)
    return np.allclose(got, want, 0, 2 * unit * largest, equal_nan=True)


def check(case, device, as_constants=False):
    for inputs, expected in case.data_sets:
        names = [item.name for item in case.model.graph.input]
        feeds = dict(zip(names, map(_array, inputs), strict=False))
        try:
            outputs = run_model(case.model, feeds, device, feeds if as_constants else ())
        except CompileError as error:
            return Outcome("refused", str(error))
        except Exception as error:
            return Outcome("failed", repr(error))
        pairs = list(zip(outputs, map(_array, expected), strict=True))
        try:
            for got, want in pairs:
                _compare(got, want, case)
        except AssertionError as error:
            verdict = "close" if all(_is_close(*pair) for pair in pairs) else "wrong"
            return Outcome(verdict, " ".join(str(error).split()))
    return Outcome("passed")


def _check_by_name(name, *arguments):
    return check(cases()[name], *arguments)


def check_apart(names, *arguments):
    """Each name with its outcome, from a child process that is replaced if it dies or hangs."""
    context, pool = multiprocessing.get_context("fork"), None
    for name in names:
        pool = pool or context.Pool(1)
        try:
            yield name, pool.apply_async(_check_by_name, (name, *arguments)).get(PATIENCE)
        except multiprocessing.TimeoutError:
            pool.terminate()
            pool = None
            yield name, Outcome("failed", "it crashed or hung")


def main():
    parser = argparse.ArgumentParser(description="Run the ONNX node tests.")
    parser.add_argument("pattern", nargs="?", default="", help="run the names that match this")
    parser.add_argument("--device", default="cpu://")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="run one test in N")
    parser.add_argument("--constants", action="store_true", help="make every input a constant")
    parser.add_argument("--write-docs", action="store_true", help="rewrite docs/operators.md")
    args = parser.parse_args()
    if args.write_docs and (args.pattern or args.every > 1 or args.constants):
        parser.error("--write-docs needs the results of all the tests, as they stand")
    if args.device.startswith("opencl"):
        gpu_tools.activate()
    names = [name for name in cases() if re.search(args.pattern, name)][:: args.every]
    if not names:
        parser.error(f"no test's name matches {args.pattern!r}")
    verdicts = {}
    for name, outcome in check_apart(names, args.device, args.constants):
        verdicts[name] = outcome.verdict
        if outcome.verdict != "passed":
            print(f"{outcome.verdict}: {name}: {outcome.detail[:300]}", flush=True)
    counts = Counter(verdicts.values())
    print(f"{dict(counts)} of {len(names)}: {counts['passed'] / len(names):.1%} pass")
    if args.write_docs:
        operator_table.write([(cases()[name], verdict) for name, verdict in verdicts.items()])
    return 1 if counts["wrong"] or counts["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
