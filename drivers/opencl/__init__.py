"""Any OpenCL device, through pyopencl. It runs SPIR-V where it can, and OpenCL C elsewhere."""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Mapping
from dataclasses import replace

from iree_py.errors import ConfigError, DeviceError
from iree_py.hal.device import Device, DeviceInfo, Driver


class OpenClDriver(Driver):
    options = ("format",)

    def devices(self) -> list[DeviceInfo]:
        if not sys.modules.get("pyopencl"):
            _import_pyopencl()
        from iree_py.drivers.opencl.discovery import describe, find_devices

        return [describe(device, index) for index, device in enumerate(find_devices())]

    def open(self, index: int, options: Mapping[str, str]) -> Device:
        info = self.devices()[index]
        if wanted := options.get("format", "").lower():
            if wanted not in info.formats:
                raise ConfigError(
                    f"The format for {info.uri} ({info.name}) must be "
                    f"{' or '.join(info.formats)}; got {wanted!r}."
                )
            info = replace(info, formats=(wanted,))
        from iree_py.drivers.opencl.device import OpenClDevice

        return OpenClDevice(info)


def _import_pyopencl() -> None:
    """Without its own caches, which raise where they can't be written. Programs are in ours."""
    was_set = "PYOPENCL_NO_CACHE" in os.environ
    os.environ.setdefault("PYOPENCL_NO_CACHE", "1")
    try:
        importlib.import_module("pyopencl")
    except ImportError as error:
        raise DeviceError(
            f"The opencl driver needs pyopencl ({error}). Install it with: pip install pyopencl"
        ) from error
    finally:
        if not was_set:
            os.environ.pop("PYOPENCL_NO_CACHE", None)


DRIVER = OpenClDriver()
