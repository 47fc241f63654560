"""The Ray actor: an ordinary session on one stage, with the devices that Ray reserved for it."""

from __future__ import annotations

import os
import tempfile
import threading
import time
from dataclasses import replace
from typing import Any, TypeAlias

import ray

import iree_py
from iree_py.cluster.deployment import Arrays, Assignment

# By the stage that it is for: a reference to activations that stay on this node until that stage
# fetches them. Returned directly, small ones would travel by way of the coordinator.
Parcels: TypeAlias = dict[int, Any]


class Worker:
    def __init__(self) -> None:
        # It has no name, so it goes when the process does, however that ends.
        self._file = tempfile.TemporaryFile()  # noqa: SIM115

    def identify(self) -> tuple[str, str, str, int]:
        """Version, node, address and pid. Every release must answer this in the same way."""
        node = ray.get_runtime_context().get_node_id()
        return iree_py.__version__, node, ray.util.get_node_ip_address(), os.getpid()

    def receive(self, chunk: bytes) -> None:
        self._file.write(chunk)

    def open(self, assignment: Assignment) -> None:
        self._assignment = assignment
        os.environ["OMP_NUM_THREADS"] = str(assignment.threads)
        os.environ.pop("IREE_PY_DEVICES", None)
        if not assignment.claim.gpus:  # Ray hides nothing from an actor that asked for none
            os.environ["CUDA_VISIBLE_DEVICES"] = os.environ["ROCR_VISIBLE_DEVICES"] = ""
        self._file.flush()
        self._session = iree_py.Session(
            iree_py.load(f"/proc/self/fd/{self._file.fileno()}"),
            devices=assignment.devices,
            pins=assignment.pins,
            plan_for=assignment.plan_for,
            config=False,
            max_pending=1 << 20,  # the coordinator keeps the bound
        )

    def watch(self) -> None:
        """Never returns, so its caller learns of this worker's death at once."""
        threading.Event().wait()

    @ray.method(num_returns=2)
    def run(self, inputs: Arrays, timeout: float | None, *sent: Parcels) -> tuple[Parcels, Arrays]:
        wiring = self._assignment.wiring
        results = self._session.submit(self._fetch(inputs, sent), timeout=timeout).result()
        parcels = {
            stage: ray.put({name: results[name] for name in names})
            for stage, names in wiring.sends.items()
        }
        return parcels, {name: results[name] for name in wiring.outputs}

    def explain(self, inputs: Arrays | None, *sent: Parcels) -> dict[str, Any]:
        return self._session.explain(None if inputs is None else self._fetch(inputs, sent))

    def profile(self, inputs: Arrays, *sent: Parcels) -> list[Any]:
        """Events on the wall clock, which is the only one that machines share."""
        events = self._session.profile(self._fetch(inputs, sent))
        offset = time.time() - time.monotonic()
        return [replace(event, start=event.start + offset) for event in events]

    def _fetch(self, inputs: Arrays, sent: tuple[Parcels, ...]) -> Arrays:
        for arrays in ray.get([parcels[self._assignment.stage] for parcels in sent]):
            inputs = inputs | arrays
        return inputs
