"""Copies to and from the host. Only pinned memory moves asynchronously, so they pass through it."""

from __future__ import annotations

import ctypes
import threading
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from cuda.bindings import driver as cu

from iree_py.drivers.cuda.api import Context, call
from iree_py.drivers.cuda.streams import CudaFence, Stream
from iree_py.hal.buffers import Bytes
from iree_py.hal.device import Fence

RING_BYTES = 16 << 20
_PIECE_BYTES = 2 << 20  # the host copies one piece while the bus carries another
_PIECE_ALIGNMENT = 256
_MOST_PIECES = 256  # each holds an event


@dataclass(frozen=True)
class _Piece:
    start: int  # bytes that had passed through the ring before it
    fence: CudaFence


class StagingRing:
    """A stream for copies, with a ring of pinned memory. Its methods need a current context."""

    def __init__(self, context: Context) -> None:
        self.stream = Stream(context)
        self._address = context.own(call(cu.cuMemHostAlloc, RING_BYTES, 0), cu.cuMemFreeHost)
        self._memory = np.asarray((ctypes.c_uint8 * RING_BYTES).from_address(self._address))
        self._pieces: deque[_Piece] = deque()
        self._position = 0
        self._lock = threading.Lock()

    def upload(self, source: Bytes, address: int, after: Sequence[Fence]) -> Fence:
        with self._lock:
            self.stream.wait_for(after)
            for done in range(0, len(source), _PIECE_BYTES):
                piece = source[done : done + _PIECE_BYTES]
                offset = self._reserve(len(piece))
                self._memory[offset : offset + len(piece)] = piece
                staged = self._address + offset
                call(cu.cuMemcpyHtoDAsync, address + done, staged, len(piece), self.stream.handle)
                fence = self._commit(len(piece))
        return fence

    def download(self, address: int, destination: Bytes, after: Sequence[Fence]) -> Fence:
        fence = None
        with self._lock:
            self.stream.wait_for(after)
            for done in range(0, len(destination), _PIECE_BYTES):
                piece = destination[done : done + _PIECE_BYTES]
                offset = self._reserve(len(piece))
                staged = self._address + offset
                call(cu.cuMemcpyDtoHAsync, staged, address + done, len(piece), self.stream.handle)
                earlier, fence = fence, self._commit(len(piece))
                fence.then_copy(self._memory[offset : offset + len(piece)], piece, earlier)
        assert fence is not None
        return fence

    def _reserve(self, size: int) -> int:
        """The offset of `size` free bytes, for which it finishes the oldest copies."""
        if self._position % RING_BYTES + size > RING_BYTES:
            self._position += -self._position % RING_BYTES
        overwritten = self._position + size - RING_BYTES
        pieces = self._pieces
        while pieces and (pieces[0].start < overwritten or len(pieces) >= _MOST_PIECES):
            pieces[0].fence.wait()
            pieces.popleft()
        return self._position % RING_BYTES

    def _commit(self, size: int) -> CudaFence:
        fence = self.stream.fence()
        self._pieces.append(_Piece(self._position, fence))
        self._position += size + -size % _PIECE_ALIGNMENT
        return fence

    def finish(self) -> None:
        """Complete every copy, so that no fence needs the pinned memory any more."""
        with self._lock:
            while self._pieces:
                self._pieces.popleft().fence.wait()
