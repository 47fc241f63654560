"""Reads the ATen graphs that `torch.compile` hands to a backend."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import GraphModule

from iree_py.frontends.options import ImportOptions
from iree_py.frontends.torch.graphs import emit_graph
from iree_py.frontends.torch.inputs import Inputs, expression_of
from iree_py.frontends.torch.node_builder import NodeBuilder
from iree_py.ir.core import Module


def import_trace(graph: GraphModule, weights: Mapping[int, torch.Tensor]) -> Module:
    """`weights` become constants. Each input and output is named by its position in the graph.

    A size among the inputs is no input of the module if a tensor has it, and a result that is
    None is no output. Dynamo's own guards see to whatever else the trace assumed.
    """
    examples = dict(enumerate(x.meta["val"] for x in graph.graph.find_nodes(op="placeholder")))
    tensors = [x for i, x in examples.items() if isinstance(x, torch.Tensor) and i not in weights]
    sizes = {expression_of(size) for tensor in tensors for size in tensor.shape}

    def is_size(example: Any) -> bool:
        return isinstance(example, torch.SymInt) and expression_of(example) in sizes

    def is_fixed(example: Any) -> bool:
        is_integer = isinstance(example, torch.SymInt) and expression_of(example).is_Integer
        return is_integer or isinstance(example, int | float)

    def argument(index: int, example: Any) -> Any:
        if index in weights:
            return b.tensor(weights[index])
        if is_fixed(example):
            return int(example) if isinstance(example, torch.SymInt) else example
        return (
            inputs.sizes[expression_of(example)] if is_size(example) else inputs.values[str(index)]
        )

    given = {
        str(index): example
        for index, example in examples.items()
        if not (index in weights or is_fixed(example) or is_size(example))
    }
    with NodeBuilder(Module()) as b:
        inputs = Inputs(b, given, ImportOptions())
        results = emit_graph(b, graph, [argument(*pair) for pair in examples.items()])
        b.end_function([(str(i), b.as_tensor(x)) for i, x in enumerate(results) if x is not None])
    return b.module
