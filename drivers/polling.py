"""Waiting with a timeout, which neither CUDA nor OpenCL offers."""

from __future__ import annotations

import time
from collections.abc import Callable

_SPIN_SECONDS = 200e-6  # the shortest sleep is some 60 µs, which would show on a short wait
_LONGEST_SLEEP = 1e-3


def poll(is_done: Callable[[], bool], timeout: float) -> bool:
    """Whether `is_done` came true in time. Sleeps grow with the wait, and add little to it."""
    start = time.monotonic()
    while not is_done():
        waited = time.monotonic() - start
        if waited >= timeout:
            return False
        if waited > _SPIN_SECONDS:
            time.sleep(min(waited / 32, _LONGEST_SLEEP))
    return True
