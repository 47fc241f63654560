"""Puts each dispatch, `if` and `while` of a stream program on a device."""

from __future__ import annotations

from iree_py.errors import CompileError
from iree_py.ir.core import Module
from iree_py.stream.costs import DeviceProfile, Workload
from iree_py.stream.prediction import Placement, Predictor
from iree_py.stream.search import search
from iree_py.stream.transfers import SOURCES, WORK


def place_dispatches(module: Module) -> None:
    """Place the work on the devices that `stream.device` ops describe, for the least latency.

    A session does the same with the devices that it has calibrated.
    """
    described = [dict(op.attributes) for op in module.body.ops if op.name == "stream.device"]
    if not described:
        raise CompileError("place-dispatches needs a stream.device op for each device.")
    capacities = [attributes.pop("memory") for attributes in described]
    profiles = [
        DeviceProfile(**{"cache_bandwidth": each["bandwidth"], "overhead": 0.0, **each})
        for each in described
    ]
    workload = Workload(module, {}, len(profiles))
    everywhere = range(len(profiles))
    allowed = [
        [task.op["device"]] if "device" in task.op.attributes else everywhere
        for task in workload.tasks
    ]
    apply_placement(module, search(Predictor(workload, profiles), allowed, capacities))


def apply_placement(module: Module, placement: Placement) -> None:
    ops = module.main.regions[0].ops
    for op, device in zip((op for op in ops if op.name in WORK), placement, strict=True):
        op.attributes["device"] = device
    # An input that is only returned or read back must not bring in a device of its own.
    for op in ops:
        if op.name in SOURCES and placement:
            op.attributes["device"] = placement[0]
