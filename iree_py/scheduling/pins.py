"""Which devices may run each task: those that have its code, unless the user has pinned it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

from iree_py.errors import ConfigError
from iree_py.hal.uri import DeviceUri
from iree_py.ir.core import Op
from iree_py.spelling import did_you_mean


def pinned_devices(
    tasks: Sequence[Op], pins: Mapping[str, str], uris: Sequence[DeviceUri]
) -> dict[Op, int]:
    """The first pattern that matches a task's node, or one nested in it, decides."""
    names = {task: {op.location.name for op in task.walk()} for task in tasks} if pins else {}
    tasks_by_name: dict[str, list[Op]] = {}
    for task, own in names.items():
        for name in own:
            tasks_by_name.setdefault(name, []).append(task)
    pinned: dict[Op, int] = {}
    for pattern, device in pins.items():
        index = _position(device, uris)
        is_exact = pattern in tasks_by_name and pattern != "*"
        matching = [pattern] if is_exact else [n for n in tasks_by_name if fnmatchcase(n, pattern)]
        if not matching and tasks:
            hint = did_you_mean(pattern, tasks_by_name)
            raise ConfigError(
                f"The pin {pattern!r} matches no node that leads a dispatch; `iree-py explain` "
                f"lists those.{hint if len(hint) < 300 else ''}"
            )
        for name in matching:
            for task in tasks_by_name[name]:
                pinned.setdefault(task, index)
    return pinned


def _position(device: str, uris: Sequence[DeviceUri]) -> int:
    """A pin names a device as the session's list does, without its options, or by position."""
    if device.isdecimal() and len(device) < 9:
        matches = [int(device)] if int(device) < len(uris) else []
    else:
        wanted = DeviceUri.parse(device)
        matches = [index for index, uri in enumerate(uris) if uri == wanted] or [
            index
            for index, uri in enumerate(uris)
            if (uri.driver, uri.index) == (wanted.driver, wanted.index)
            and set(wanted.options) <= set(uri.options)
        ]
    if not matches:
        listed = ", ".join(map(str, uris))
        raise ConfigError(f"A pin names {device!r}, which is not among the devices: {listed}.")
    return matches[0]
