"""Shows that compile time grows in step with the graph.

Usage: python -m benchmarks.compile_scaling [--nodes 5000] [--kind KIND]

Each kind of graph is compiled with that many nodes and with ten times as many. The times are CPU
seconds, those of the compiler's workers included. It exits non-zero if a ratio is above 12.
"""

from __future__ import annotations

import argparse
import gc
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from itertools import count, cycle

import numpy as np
import onnx
from onnx import helper, numpy_helper

import iree_py

WIDTH = 16
WORST_RATIO = 12


class Graph:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[onnx.TensorProto] = []
        self._random = np.random.default_rng(0)

    def add(self, operator: str, *inputs: str, **attributes: int) -> str:
        name = f"v{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [name], **attributes))
        return name

    def weight(self, *shape: int) -> str:
        data = self._random.standard_normal(shape, np.float32) / WIDTH
        self.weights.append(numpy_helper.from_array(data, f"w{len(self.weights)}"))
        return str(self.weights[-1].name)


def chain(graph: Graph, x: str) -> Iterator[str]:
    """Elementwise operators, all of which could fuse."""
    for operator in cycle(["Add", "Tanh", "Mul", "Relu", "Sub"]):
        operands = [] if operator in ("Tanh", "Relu") else [graph.weight(WIDTH)]
        yield (x := graph.add(operator, x, *operands))


def layers(graph: Graph, x: str) -> Iterator[str]:
    """Residual blocks, with the shape arithmetic that exports carry."""
    for _ in count():
        hidden = graph.add("MatMul", x, graph.weight(WIDTH, WIDTH))
        hidden = graph.add("Relu", graph.add("Add", hidden, graph.weight(WIDTH)))
        hidden = graph.add("Reshape", graph.add("Softmax", hidden), graph.add("Shape", x))
        yield (
            x := graph.add("LayerNormalization", graph.add("Add", x, hidden), graph.weight(WIDTH))
        )


def fan(graph: Graph, x: str) -> Iterator[str]:
    """One value that thousands of branches read."""
    total = x
    for _ in count():
        branch = graph.add("Sigmoid", graph.add("Mul", x, graph.weight(WIDTH)))
        yield (total := graph.add("Add", total, branch))


Kind = Callable[[Graph, str], Iterator[str]]
KINDS: dict[str, Kind] = {"chain": chain, "layers": layers, "fan": fan}


def make_model(kind: Kind, nodes: int) -> onnx.ModelProto:
    graph = Graph()
    output = next(name for name in kind(graph, "x") if len(graph.nodes) >= nodes)
    x, y = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", WIDTH])
        for name in ("x", output)
    )
    body = helper.make_graph(graph.nodes, "scaling", [x], [y], graph.weights)
    return helper.make_model(body, opset_imports=[helper.make_opsetid("", 18)])


def compile_seconds(model: onnx.ModelProto) -> float:
    gc.collect()
    with tempfile.TemporaryDirectory() as empty_cache:
        os.environ["XDG_CACHE_HOME"] = empty_cache
        before = sum(os.times()[:4])
        iree_py.compile(model)
        return sum(os.times()[:4]) - before


def main() -> int:
    parser = argparse.ArgumentParser(description="Time the compiler on growing graphs.")
    parser.add_argument("--nodes", type=int, default=5000, help="in the smaller graph")
    parser.add_argument("--kind", choices=KINDS, action="append")
    args = parser.parse_args()
    compile_seconds(make_model(layers, 1))  # imports are not to count
    worst = 0.0
    for name in args.kind or KINDS:
        small, large = (compile_seconds(make_model(KINDS[name], n * args.nodes)) for n in (1, 10))
        print(f"{name}: {small:.1f} s, then {large:.1f} s: {large / small:.1f} times", flush=True)
        worst = max(worst, large / small)
    return int(worst > WORST_RATIO)


if __name__ == "__main__":
    sys.exit(main())
