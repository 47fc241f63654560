"""Ends every process that a Ray has started, however deep it lies and whoever its parent is."""

from __future__ import annotations

import ctypes
import os
import signal
import time
from contextlib import suppress
from pathlib import Path

_PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    """Become the parent of descendants that lose theirs: a container's init may never reap them."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def reap_children() -> None:
    give_up = time.monotonic() + 5
    with suppress(ChildProcessError):
        while time.monotonic() < give_up:
            if os.waitpid(-1, os.WNOHANG)[0] == 0:
                time.sleep(0.01)


def kill_session(leader: int) -> None:
    """Kill all that a child in a new POSIX session has started, and that child, unless it is us.

    Ray's processes make process groups of their own, but stay in the session.
    """
    give_up = time.monotonic() + 10
    while (members := _members(leader)) and time.monotonic() < give_up:
        for pid in members:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.02)


def _members(session: int) -> list[int]:
    found = []
    for pid in (int(name) for name in os.listdir("/proc") if name.isdecimal()):
        with suppress(OSError):
            if pid != os.getpid() and os.getsid(pid) == session:
                state = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0]
                found += [pid] * (state != b"Z")
    return found
