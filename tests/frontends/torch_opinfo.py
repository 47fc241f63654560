"""Holds the PyTorch front end to PyTorch, on the samples of PyTorch's own operator tests.

Usage: python -m tests.frontends.torch_opinfo [NAME...] [--samples 4] [--dtype float32]

It needs `pip install expecttest`. The imported graph runs through the tensor passes and the
evaluator. An operator may be refused, but none may be wrong.
"""

import argparse
import random
import sys
import warnings
from collections import defaultdict

import torch
from torch._decomp import core_aten_decompositions
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

from iree_py.errors import CompileError
from iree_py.frontends.torch.graphs import refuse_unsupported
from iree_py.frontends.torch.registry import decompositions
from iree_py.frontends.torch.tensors import to_array, to_tensor
from iree_py.frontends.torch.traces import import_trace
from iree_py.ir.passes import run_passes
from iree_py.tensor.evaluator import evaluate
from iree_py.tensor.pipeline import PASSES

TABLE = decompositions(core_aten_decompositions().materialize())


def check(op, sample):
    """Returns "right", "refused", "wrong" or "untraced", and why."""
    leaves, spec = pytree.tree_flatten(((sample.input, *sample.args), sample.kwargs))
    tensors = [x for x in leaves if isinstance(x, torch.Tensor)]

    def call(*given):
        supply = iter(given)
        filled = [next(supply).clone() if isinstance(x, torch.Tensor) else x for x in leaves]
        arguments, named = pytree.tree_unflatten(filled, spec)
        results = pytree.tree_leaves(op.op(*arguments, **named))
        return [x for x in results if isinstance(x, torch.Tensor)]

    try:
        expected = call(*tensors)
        traced = make_fx(call, TABLE, "fake", _allow_non_fake_inputs=True)(*tensors)
        graph = make_fx(torch.func.functionalize(traced), TABLE, "fake")(*tensors)
        graph.graph.eliminate_dead_code()
    except Exception as error:
        return "untraced", repr(error)
    try:
        refuse_unsupported(graph)
        module = import_trace(graph, {})
        run_passes(module, PASSES)
        actual = [to_tensor(x.copy()) for x in evaluate(module, list(map(to_array, tensors)))]
        if "empty" not in op.name:
            torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4, equal_nan=True)
    except CompileError as error:
        return "refused", str(error)
    except Exception as error:
        return "wrong", f"{error!r} on {sample.summary()}"
    return "right", ""


def main():
    parser = argparse.ArgumentParser(description="Compare with PyTorch on its operator samples.")
    parser.add_argument("names", nargs="*")
    parser.add_argument("--samples", type=int, default=4)
    parser.add_argument("--dtype", type=lambda name: getattr(torch, name), default=torch.float32)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    verdicts = defaultdict(int)
    for op in op_db:
        is_chosen = op.name in options.names or not options.names
        if not is_chosen or not op.supports_dtype(options.dtype, "cpu"):
            continue
        samples = list(op.sample_inputs("cpu", options.dtype))
        chosen = random.Random(0).sample(samples, min(options.samples, len(samples)))
        results = dict(check(op, sample) for sample in chosen)
        worst = next((x for x in ("wrong", "refused", "right") if x in results), "untraced")
        verdicts[worst] += 1
        if worst != "right":
            reason = " ".join(results.get(worst, "").split())[:400]
            print(f"{worst}: {op.name} {op.variant_test_name}: {reason}", flush=True)
    print(dict(verdicts))
    return "wrong" in verdicts


if __name__ == "__main__":
    sys.exit(main())
