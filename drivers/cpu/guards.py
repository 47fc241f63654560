"""Memory with an unmapped page on each side, so that a stray access ends the process at once."""

from __future__ import annotations

import ctypes
import mmap

import numpy as np

from iree_py.drivers.cpu.host import libc
from iree_py.errors import OutOfMemoryError
from iree_py.hal.buffers import Bytes
from iree_py.hal.host_memory import address_of

SIDES = ("after", "before")
_POISON = 0xFF  # a NaN in every float type, so reading what was never written shows too


def allocate_guarded(size: int, side: str, count: int = 1) -> tuple[Bytes, int]:
    """`count` pieces of `size` bytes, each touching a guard on `side`, and their stride."""
    stride = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE + mmap.PAGESIZE
    try:
        pages = mmap.mmap(-1, count * stride + mmap.PAGESIZE, flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError):
        raise OutOfMemoryError(f"The system refused {size:,} more bytes of memory.") from None
    memory = np.frombuffer(pages, np.uint8)
    memory[:] = _POISON
    for piece in range(count + 1):
        guard = ctypes.c_void_p(address_of(memory) + piece * stride)
        if libc.mprotect(guard, ctypes.c_size_t(mmap.PAGESIZE), 0):
            raise OutOfMemoryError("The system refused to set up another guard page.")
    start = stride - size if side == "after" else mmap.PAGESIZE
    return memory[start : start + (count - 1) * stride + size], stride
