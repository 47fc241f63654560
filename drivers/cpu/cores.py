"""Keeps the threads that drive different CPU devices off each other's cores."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from iree_py.drivers.cpu.host import libc

_cores_by_thread: dict[int, int] = {}


@contextmanager
def core_of_its_own() -> Iterator[None]:
    """Move to a free core if another such block is running on this one. Nothing stays pinned.

    Linux tends to wake a thread on its waker's core, and may leave both there for milliseconds.
    """
    taken = set(_cores_by_thread.values())
    if libc.sched_getcpu() in taken and (allowed := os.sched_getaffinity(0)) - taken:
        with suppress(OSError):
            os.sched_setaffinity(0, allowed - taken)
            os.sched_setaffinity(0, allowed)
    _cores_by_thread[threading.get_ident()] = libc.sched_getcpu()
    try:
        yield
    finally:
        _cores_by_thread.pop(threading.get_ident(), None)
