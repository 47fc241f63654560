"""Compiles executables on several cores.

Scheduling holds the GIL and llvmlite lets one thread into LLVM at a time, so the other cores get
processes. They run this file, and so work under a script with no `__main__` guard.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import queue
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence

from iree_py.hal.compiled import CompiledExecutable
from iree_py.hal.targets.cpu_objects import Processor, compile_executable
from iree_py.ir.core import Module, Op
from iree_py.ir.parser import parse_module
from iree_py.ir.printer import print_module

_EXECUTABLES_PER_WORKER = 8  # a process takes as long to start as two of them take to compile
_MOST_WORKERS = 7


def compile_all(
    executables: Sequence[Op], processor: Processor, advance: Callable[[], None]
) -> list[CompiledExecutable]:
    """This thread takes its share, and also whatever a worker fails to deliver."""
    waiting: queue.SimpleQueue[Op] = queue.SimpleQueue()
    for executable in executables:
        waiting.put(executable)
    done: dict[Op, CompiledExecutable] = {}
    count = min(len(os.sched_getaffinity(0)) - 1, len(executables) // _EXECUTABLES_PER_WORKER)
    with contextlib.ExitStack() as stack:
        workers = [
            stack.enter_context(contextlib.closing(_Worker(waiting, processor, done)))
            for _ in range(min(count, _MOST_WORKERS))
        ]
        reported = 0
        with contextlib.suppress(queue.Empty):
            while True:
                executable = waiting.get_nowait()
                done[executable] = compile_executable(executable, processor)
                while reported < len(done):
                    advance()
                    reported += 1
        for worker in workers:
            worker.finish()
    return [done.get(op) or compile_executable(op, processor) for op in executables]


class _Worker:
    def __init__(
        self,
        waiting: queue.SimpleQueue[Op],
        processor: Processor,
        done: dict[Op, CompiledExecutable],
    ) -> None:
        self._waiting, self._processor, self._done = waiting, processor, done
        self._is_ready = False
        self._process: subprocess.Popen[bytes] | None = None
        self._thread = threading.Thread(target=self._feed, name="iree-py compile", daemon=True)
        with contextlib.suppress(OSError):
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            )
            self._thread.start()

    def _feed(self) -> None:
        process = self._process
        assert process is not None and process.stdin is not None and process.stdout is not None
        with contextlib.suppress(queue.Empty, OSError, EOFError, ValueError, pickle.PickleError):
            self._is_ready = pickle.load(process.stdout)
            while True:
                executable, module = self._waiting.get_nowait(), Module()
                module.body.insert(executable.clone({}))
                pickle.dump((print_module(module), self._processor), process.stdin)
                process.stdin.flush()
                self._done[executable] = pickle.load(process.stdout)

    def finish(self) -> None:
        if self._is_ready:
            self._thread.join()

    def close(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._thread.join()
            with contextlib.suppress(OSError):
                self._process.communicate()


def _serve() -> None:
    reply: object = True
    # Buffered, whatever PYTHONUNBUFFERED says: a signal can cut a raw write short.
    with open(sys.stdout.fileno(), "wb") as replies:
        while True:
            pickle.dump(reply, replies)
            replies.flush()
            text, processor = pickle.load(sys.stdin.buffer)
            reply = compile_executable(parse_module(text).body.terminator, processor)


if __name__ == "__main__":
    _serve()
