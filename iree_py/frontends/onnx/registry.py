"""How the meaning of an ONNX operator is declared, and the registry of those meanings."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import onnx

Lowering = Callable[..., Any]
_Function = TypeVar("_Function", bound=Lowering)

LOWERINGS: dict[tuple[str, str], dict[int, Lowering]] = {}  # (domain, name) -> since -> lowering


@dataclass(frozen=True)
class Subgraph:
    """A graph attribute. Calling it emits the graph's nodes, and gives its outputs."""

    graph: onnx.GraphProto
    emit: Callable[[Sequence[Any]], list[Any]]

    def __call__(self, *inputs: Any) -> list[Any]:
        return self.emit(inputs)


def lowers(*names: str, since: int = 1, domain: str = "") -> Callable[[_Function], _Function]:
    """Declare what operators mean from opset `since` until a later declaration.

    The function takes a `NodeBuilder`, then the node's inputs by position (None for one that is
    left out) and its attributes by name. It returns a value, or a tuple of one for each output.
    """

    def register(function: _Function) -> _Function:
        for name in names:
            LOWERINGS.setdefault((domain, name), {})[since] = function
        return function

    return register


def find_lowering(domain: str, name: str, opset: int) -> Lowering | None:
    versions = LOWERINGS.get((domain, name), {})
    since = max((version for version in versions if version <= opset), default=None)
    return None if since is None else versions[since]
