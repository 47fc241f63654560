"""The OpenCL devices of this machine, and what they can do."""

from __future__ import annotations

import os
from contextlib import suppress

import pyopencl as cl

from iree_py.drivers.opencl.failures import reporting
from iree_py.errors import DeviceError
from iree_py.hal.device import DeviceInfo

_SPIRV = "SPIR-V_1.2"  # what the opencl target emits, with 64-bit addresses
_FEATURES = {"cl_khr_fp16": "f16", "cl_khr_fp64": "f64"}
_FIRST_PROCESS = os.getpid()  # this module is imported when OpenCL is first used


def find_devices() -> list[cl.Device]:
    """Those of every platform, with GPUs first."""
    if os.getpid() != _FIRST_PROCESS:  # the runtime's threads are gone, and work would never end
        raise DeviceError("OpenCL doesn't survive a fork: start processes with the 'spawn' method.")
    platforms, devices = [], []
    with suppress(cl.Error):
        platforms = cl.get_platforms()
    for platform in platforms:
        with suppress(cl.Error):  # a vendor's runtime without its hardware
            devices += [d for d in platform.get_devices() if d.available and d.compiler_available]
    if not devices:
        names = ", ".join(platform.name for platform in platforms)
        cause = f"No device was found by {names}" if names else "No OpenCL runtime is installed"
        raise DeviceError(
            f"{cause}. Install your GPU maker's OpenCL runtime, or PoCL for the CPU "
            "(apt install pocl-opencl-icd), and check OCL_ICD_VENDORS if it is set."
        )
    return sorted(devices, key=lambda device: not _is_gpu(device))


def describe(device: cl.Device, index: int) -> DeviceInfo:
    with reporting(f"describe opencl://{index}"):
        extensions = device.extensions.split()
        return DeviceInfo(
            driver="opencl",
            index=index,
            name=device.name.strip(),
            version=f"{device.platform.name} {device.driver_version}",
            target="opencl",
            formats=("spv", "cl") if _takes_spirv(device) else ("cl",),
            memory=device.global_mem_size,
            largest_allocation=device.max_mem_alloc_size,
            features=frozenset(_FEATURES[name] for name in extensions if name in _FEATURES),
            max_workgroup_size=min(device.max_work_group_size, device.max_work_item_sizes[0]),
            is_gpu=_is_gpu(device),
        )


def _is_gpu(device: cl.Device) -> bool:
    # A simulator claims to be of every type.
    return device.type & (cl.device_type.GPU | cl.device_type.CPU) == cl.device_type.GPU


def _takes_spirv(device: cl.Device) -> bool:
    try:
        return _SPIRV in str(device.il_version).split() and device.address_bits == 64
    except (cl.Error, AttributeError):  # the query came with OpenCL 2.1
        return False
