"""The backend that `torch.compile(net, backend="iree_py")` finds through its entry point."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._decomp import core_aten_decompositions
from torch._dynamo.backends.common import aot_autograd
from torch.fx import GraphModule

from iree_py.compiler import compile
from iree_py.configuration import resolve
from iree_py.errors import ConfigError
from iree_py.frontends.torch.graphs import refuse_unsupported
from iree_py.frontends.torch.registry import decompositions
from iree_py.frontends.torch.tensors import to_array, to_tensor
from iree_py.frontends.torch.traces import import_trace
from iree_py.hal.discovery import targets_for
from iree_py.hal.uri import DeviceUri
from iree_py.session import Session
from iree_py.spelling import did_you_mean

_OPTIONS = ("targets", "devices")
# These tune Inductor. They are accepted, so that only `backend=` has to change, and do nothing.
_MODES = ("default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
# Dynamo uses one graph for all modules of a class, so each layer of a model may bring its own.
_MOST_WEIGHT_SETS = 128
_SAMPLED_BYTES = 16


def backend(
    graph: GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str = "default",
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """Compile one graph of Dynamo's, for inference: its results carry no gradient."""
    if mode not in _MODES:
        raise ConfigError(f"The backend has no mode {mode!r}.{did_you_mean(str(mode), _MODES)}")
    options = options or {}
    for name in options:
        if name not in _OPTIONS:
            raise ConfigError(f"The backend has no option {name!r}.{did_you_mean(name, _OPTIONS)}")
    with torch.no_grad():
        run: Callable[..., Any] = aot_autograd(
            fw_compiler=lambda aten_graph, _: _CompiledGraph(aten_graph, options),
            decompositions=decompositions(core_aten_decompositions().materialize()),
        )(graph, example_inputs)
    return run


class _Weights:
    """Parameters and buffers as they were when they were compiled in."""

    def __init__(self, tensors: Mapping[int, torch.Tensor]) -> None:
        self.tensors = tensors  # held, so that no other tensor takes their addresses
        self._samples = [
            to_array(x).reshape(-1).view("u1")[:_SAMPLED_BYTES].data
            for x in tensors.values()
            if x.is_cpu and x.is_contiguous()
        ]
        self._state = self._read_state()

    def have_changed(self) -> bool:
        return self._read_state() != self._state

    def _read_state(self) -> tuple[list[Any], bytes]:
        """A write through `.data` leaves the version as it was, so the first bytes count too."""
        versions = [(x.data_ptr(), x.is_inference() or x._version) for x in self.tensors.values()]
        return versions, b"".join(self._samples)


class _CompiledGraph:
    """Compiles at the first call with each set of weights, so that they can be packed."""

    _boxed_call = True  # to PyTorch: pass the arguments as one list

    def __init__(self, graph: GraphModule, options: Mapping[str, Any]) -> None:
        refuse_unsupported(graph)
        self._graph, self._options = graph, options
        metadata = torch._guards.TracingContext.get().fw_metadata
        assert metadata is not None
        inputs = metadata.input_info
        self._weight_places = [
            i for i in metadata.static_input_indices if not inputs[i].mutates_data
        ]
        results: Any = graph.graph.output_node().args[0]
        self._examples = [x.meta["val"] if isinstance(x, torch.fx.Node) else x for x in results]
        self._sessions: dict[tuple[int, ...], tuple[_Weights, Session, list[int]]] = {}
        self._lock = threading.Lock()

    def __call__(self, arguments: list[Any]) -> list[Any]:
        session, places = self._session_for(arguments)
        given = (arguments[place] for place in places)
        outputs = session.run([to_array(x) if isinstance(x, torch.Tensor) else x for x in given])
        return [_result(outputs.get(str(i)), example) for i, example in enumerate(self._examples)]

    def _session_for(self, arguments: list[Any]) -> tuple[Session, list[int]]:
        """A session with these weights, and the places of the arguments that it takes."""
        key = tuple([id(arguments[place]) for place in self._weight_places])
        with self._lock:
            entry = self._sessions.pop(key, None)
            if entry is None or entry[0].have_changed():
                weights = _Weights({place: arguments[place] for place in self._weight_places})
                devices = resolve(devices=self._options.get("devices")).devices
                suitable = targets_for(map(DeviceUri.parse, devices or ()))
                targets = self._options.get("targets", suitable)
                module = compile(import_trace(self._graph, weights.tensors), targets=targets)
                # A file's pins and cluster are for a whole model, not for each of Dynamo's graphs.
                session = Session(module, devices=devices, config=False)
                entry = weights, session, [int(spec.name) for spec in module.inputs]
            self._sessions[key] = entry
            if len(self._sessions) > _MOST_WEIGHT_SETS:
                del self._sessions[next(iter(self._sessions))]
        return entry[1:]


def _result(array: Any, example: Any) -> Any:
    if isinstance(example, torch.Tensor):
        return to_tensor(array).to(example.device)
    if isinstance(example, torch.SymBool):
        return bool(array)
    return None if array is None else array.item()
