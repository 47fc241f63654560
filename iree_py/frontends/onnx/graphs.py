"""Questions about the structure of an ONNX graph: what a node reads, and which nodes matter."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import onnx

from iree_py.errors import CompileError


def node_name(node: onnx.NodeProto) -> str:
    """Names are optional, so the first output may have to stand in."""
    return str(node.name or next((name for name in node.output if name), node.op_type))


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    return (attribute.g for attribute in node.attribute if attribute.HasField("g"))


def names_read(node: onnx.NodeProto) -> list[str]:
    """The node's inputs, and what its subgraphs take from the scopes around them."""
    names = [name for name in node.input if name]
    for graph in subgraphs(node):
        own = {item.name for item in (*graph.input, *graph.initializer)}
        own.update(name for inner in graph.node for name in inner.output)
        read = [name for inner in graph.node for name in names_read(inner)]
        names += [name for name in (*read, *(o.name for o in graph.output)) if name not in own]
    return names


def needed_nodes(
    nodes: Sequence[onnx.NodeProto], outputs: Iterable[str]
) -> tuple[list[onnx.NodeProto], set[str]]:
    """The nodes that `outputs` depend on, each after those that it reads, and all names read.

    The order is the file's wherever that is a valid one.
    """
    makers = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    read = set(outputs)
    sources: dict[int, list[int]] = {}
    pending = [makers[name] for name in read if name in makers]
    while pending:
        index = pending.pop()
        if index not in sources:
            names = names_read(nodes[index])
            read.update(names)
            sources[index] = [makers[name] for name in names if name in makers]
            pending += sources[index]

    placed: dict[int, None] = {}
    waiting: set[int] = set()
    pending = sorted(sources, reverse=True)
    while pending:
        index = pending[-1]
        missing = [source for source in sources[index] if source not in placed]
        if not missing:
            placed[pending.pop()] = None
        elif index in waiting:
            raise CompileError(f"node {node_name(nodes[index])!r} depends on its own output")
        else:
            waiting.add(index)
            pending += missing
    return [nodes[index] for index in placed], read
