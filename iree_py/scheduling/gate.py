"""Lets many runs go on at once, or one thread change what they all depend on."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_POLL_SECONDS = 0.001


class Gate:
    """A reader-writer lock whose readers take no lock: the GIL makes their two steps atomic."""

    def __init__(self) -> None:
        self._inside: set[int] = set()
        self._is_shut = False
        self._lock = threading.RLock()

    def enter(self) -> None:
        thread = threading.get_ident()
        self._inside.add(thread)
        if self._is_shut:
            self._inside.discard(thread)
            with self._lock:
                self._inside.add(thread)

    def leave(self) -> None:
        self._inside.discard(threading.get_ident())

    @property
    def is_entered(self) -> bool:
        """By this thread."""
        return threading.get_ident() in self._inside

    @contextmanager
    def alone(self) -> Iterator[None]:
        with self._lock:
            was_shut, self._is_shut = self._is_shut, True
            try:
                while self._inside - {threading.get_ident()}:
                    time.sleep(_POLL_SECONDS)
                yield
            finally:
                self._is_shut = was_shut
