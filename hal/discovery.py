"""Finds devices: all that the machine has, and those that a session should open."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress

from iree_py.errors import DeviceError
from iree_py.hal.binding import Code, best_variant
from iree_py.hal.device import DeviceInfo
from iree_py.hal.registry import DRIVERS
from iree_py.hal.uri import DeviceUri


def devices() -> list[DeviceInfo]:
    """What this machine has. Each entry has a `uri`, a `name` and its `memory` in bytes."""
    return _devices_of(DRIVERS.names())


def choose_devices(names: Sequence[str] | None, code: Code) -> list[DeviceUri]:
    """Those that are named, or else the CPU and every GPU that there is code for."""
    if names is None:
        return _default_devices(code)
    parsed = [DeviceUri.parse(name) for name in names]
    # A wildcard asks for whatever is usable; only a device named outright must be.
    uris = [
        uri
        for pattern in parsed
        for uri in pattern.expand()
        if pattern.index is not None or len(parsed) == 1 or _has_code(uri, code)
    ]
    if not uris:
        raise DeviceError(f"This machine has no device that {', '.join(names)} names.")
    return uris


def targets_for(uris: Iterable[DeviceUri]) -> list[str]:
    """What to compile for these devices. Only a plug-in's must be on this machine."""
    drivers = {uri.driver for uri in uris}
    plug_ins = sorted(drivers.difference(DRIVERS.built_in))
    targets = {"llvm-cpu" if name == "cpu" else name for name in drivers.difference(plug_ins)}
    return sorted(targets | {info.target for info in _devices_of(plug_ins)}) or ["llvm-cpu"]


def _default_devices(code: Code) -> list[DeviceUri]:
    targets = {variant.target for variant in code}
    if targets == {"llvm-cpu"}:  # looking for GPUs is slow
        return [DeviceUri("cpu")]
    drivers = [name for name in DRIVERS.names() if name in targets or name not in DRIVERS.built_in]
    usable = [info for info in _devices_of(["cpu", *drivers]) if best_variant(code, info)]
    chosen = [info for info in usable if info.driver == "cpu" or info.is_gpu]
    # Two drivers may list the same GPU, and its memory must not be counted twice.
    first_driver: dict[str, str] = {}
    chosen = [
        info for info in chosen if first_driver.setdefault(info.name, info.driver) == info.driver
    ]
    return [DeviceUri(info.driver, info.index) for info in chosen or usable[:1]] or [
        DeviceUri("cpu")
    ]


def _has_code(uri: DeviceUri, code: Code) -> bool:
    infos = _devices_of([uri.driver])
    return any(info.index == uri.index and best_variant(code, info) for info in infos)


def _devices_of(drivers: Sequence[str]) -> list[DeviceInfo]:
    found: list[DeviceInfo] = []
    for name in drivers:
        with suppress(DeviceError):
            found += DRIVERS[name].devices()
    return found
