"""What this machine offers this process."""

from __future__ import annotations

import ctypes
import math
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from iree_py.errors import DeviceError
from iree_py.hal import host_processor
from iree_py.hal.device import DeviceInfo
from iree_py.systems import require_supported_system

libc: Any = ctypes.CDLL(None) if sys.platform == "linux" else None
_CGROUPS = Path("/sys/fs/cgroup")


@cache
def describe_host() -> DeviceInfo:
    require_supported_system(DeviceError)
    import llvmlite.binding as llvm

    memory = _memory()
    return DeviceInfo(
        driver="cpu",
        index=0,
        name=_model_name() or str(llvm.get_host_cpu_name()),
        version=str(llvm.get_host_cpu_name()),
        target="llvm-cpu",
        formats=("o",),
        memory=memory,
        largest_allocation=memory,
        features=host_processor.features() | {"f16", "f64"},
        architecture=platform.machine(),
    )


def usable_cores() -> int:
    """The logical cores that affinity and the control group's quota leave to this process."""
    cores = len(os.sched_getaffinity(0))
    quotas = [text.split() for text in _limits("cpu.max")]
    quotas += map(
        list, zip(_limits("cpu/cpu.cfs_quota_us"), _limits("cpu/cpu.cfs_period_us"), strict=False)
    )
    for quota, period in quotas:
        if quota.isdigit():
            cores = min(cores, max(1, math.floor(int(quota) / int(period) + 0.5)))
    return cores


def default_threads() -> int:
    """One for each real core: two threads on a core share its arithmetic units, and gain little."""
    requested = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if requested.isdecimal() and int(requested) > 0:
        return min(int(requested), usable_cores())
    cores = {
        _read(Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")) or str(cpu)
        for cpu in os.sched_getaffinity(0)
    }
    # A small virtual machine often has both threads of one core, and the second is worth having.
    return min(max(len(cores), 2), usable_cores())


def _memory() -> int:
    limits = [*_limits("memory.max"), *_limits("memory/memory.limit_in_bytes")]
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical, *(int(limit) for limit in limits if limit.isdigit())])


def _limits(name: str) -> Iterator[str]:
    """A setting of this process's control group, and of each one above it."""
    lines = _read(Path("/proc/self/cgroup")).splitlines()
    group = Path(next((line[3:] for line in lines if line.startswith("0::")), "/").lstrip("/"))
    for folder in (group, *group.parents):
        if text := _read(_CGROUPS / folder / name):
            yield text


def _model_name() -> str:
    with suppress(OSError), open("/proc/cpuinfo", errors="replace") as lines:
        for line in lines:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return ""


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
