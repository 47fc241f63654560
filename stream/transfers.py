"""Brings each resource to the devices that read it, and says when it is ready."""

from __future__ import annotations

from iree_py.ir.builder import OpBuilder
from iree_py.ir.core import Module, Op, Value
from iree_py.stream.ops import device_of, values_read_by
from iree_py.stream.resources import TIMEPOINT, TRANSIENT, resource, size_of

SOURCES = ("stream.import", "stream.constant")  # these come from the host, to any device
WORK = ("stream.dispatch", "stream.if", "stream.while")  # these are what is placed


def insert_transfers(module: Module) -> None:
    """Give each op its operands on its own device, moving each resource at most once to each.

    A transfer stands as late as it can and its timepoint as early, so both devices work while
    the bytes travel. Inputs and weights are not transferred: each device gets them from the host.
    """
    body = module.main.regions[0]
    copies: dict[tuple[Value, int], Value] = {}
    for op in body.ops:
        if op.name not in WORK:
            continue
        device = device_of(op)
        moved: dict[Value, Value] = {}
        for value in values_read_by(op):
            assert value.op is not None
            if device_of(value.op) != device:
                if (value, device) not in copies:
                    copies[value, device] = _bring(value, op)
                moved[value] = copies[value, device]
        for inner in op.walk() if moved else ():
            inner.set_operands([moved.get(value, value) for value in inner.operands])
    erase_unused_sources(module)


def await_outputs(module: Module) -> None:
    """Make each output wait for the timepoint at which it has been written."""
    for op in module.main.regions[0].ops:
        if op.name == "stream.export" and len(op.operands) == 1:
            op.set_operands([op.operands[0], _timepoint(op.operands[0])])


def erase_unused_sources(module: Module) -> None:
    for op in module.main.regions[0].ops:
        if op.name in SOURCES and not op.result.users:
            op.erase()


def _bring(value: Value, reader: Op) -> Value:
    source, device = value.op, device_of(reader)
    assert source is not None and reader.parent is not None
    builder = OpBuilder(reader.parent, reader, source.location)
    if source.name in SOURCES:
        attributes = {**source.attributes, "device": device}
        return builder.op(source.name, source.operands, [value.type], **attributes).result
    type = resource(TRANSIENT, size_of(value))
    return builder.op("stream.transfer", [value, _timepoint(value)], [type], device=device).result


def _timepoint(value: Value) -> Value:
    for user in value.users:
        if user.name == "stream.timepoint":
            return user.result
    source = value.op
    assert source is not None and source.parent is not None
    builder = OpBuilder(source.parent, source.next, source.location)
    return builder.op("stream.timepoint", [value], [TIMEPOINT]).result
