"""Starting CUDA, and what its devices can do."""

from __future__ import annotations

from cuda.bindings import driver as cu

from iree_py.drivers.cuda.api import call
from iree_py.errors import DeviceError
from iree_py.hal.device import DeviceInfo

# PTX for one of these runs on every later one.
_ARCHITECTURES = (75, 80, 86, 89, 90, 100, 120)


def list_devices() -> list[DeviceInfo]:
    try:
        call(cu.cuInit, 0)
    except RuntimeError as error:  # how cuda-python reports a library that it can't load
        raise DeviceError(
            "The NVIDIA driver (libcuda) was not found. Install version 580 or later; "
            "a container also needs `--gpus all`."
        ) from error
    return [_describe(index) for index in range(call(cu.cuDeviceGetCount))]


def _describe(index: int) -> DeviceInfo:
    device = call(cu.cuDeviceGet, index)

    def attribute(name: str) -> int:
        which = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(call(cu.cuDeviceGetAttribute, which, device))

    capability = 10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR")
    architectures = [f"sm_{number}" for number in _ARCHITECTURES if number <= capability]
    major, minor = divmod(call(cu.cuDriverGetVersion) // 10, 100)
    memory = call(cu.cuDeviceTotalMem, device)
    return DeviceInfo(
        driver="cuda",
        index=index,
        name=call(cu.cuDeviceGetName, 256, device).partition(b"\0")[0].decode(errors="replace"),
        version=f"CUDA {major}.{minor}",
        target="cuda",
        formats=("ptx",),
        memory=memory,
        largest_allocation=memory,
        features=frozenset(["f16", "f64", *architectures]),
        architecture="nvptx64",
        max_workgroup_size=attribute("MAX_THREADS_PER_BLOCK"),
        is_gpu=True,
    )
