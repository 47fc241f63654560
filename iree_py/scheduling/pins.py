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
    """The first pattern that matches a task's node, or one nested in it, decides.

    Fused nodes count only for a pattern that matches no leading one. Otherwise a pattern for one
    layer would also take the next one's first dispatch, if that began with its last reshape.
    """
    leading: dict[str, list[Op]] = {}
    fused: dict[str, list[Op]] = {}
    for task in tasks if pins else ():
        for op in task.walk():
            leading.setdefault(op.location.name, []).append(task)
            for name in op.attributes.get("fused", ()):
                fused.setdefault(name, []).append(task)
    pinned: dict[Op, int] = {}
    for pattern, device in pins.items():
        index = _position(device, uris)
        matching = _matching(pattern, leading) or _matching(pattern, fused)
        if not matching and tasks:
            hint = did_you_mean(pattern, {**leading, **fused})
            raise ConfigError(
                f"The pin {pattern!r} matches no node that is computed at run time; "
                f"`iree-py explain --json` names each dispatch.{hint if len(hint) < 300 else ''}"
            )
        for task in matching:
            pinned.setdefault(task, index)
    return pinned


def _matching(pattern: str, tasks_by_name: Mapping[str, list[Op]]) -> list[Op]:
    if pattern in tasks_by_name and pattern != "*":
        return tasks_by_name[pattern]
    names = (name for name in tasks_by_name if fnmatchcase(name, pattern))
    return [task for name in names for task in tasks_by_name[name]]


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
