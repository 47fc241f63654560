"""One engine in a process of its own, which is frozen whenever it is not its turn."""

from __future__ import annotations

import importlib
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Self

from benchmarks.engines import ENGINES, Setup

CHECKOUT = Path(__file__).parent.parent


class Forfeit(Exception):
    """The engine failed, crashed, or took too long."""


class Contestant:
    """Calls the methods of a `Runner` in a child process."""

    def __init__(self, engine: str, setup: Setup, timeout: float) -> None:
        self._timeout = timeout
        self._pipe, theirs = multiprocessing.Pipe()
        environment = os.environ | {
            "ORT_DISABLE_TELEMETRY": "1",
            "PYTHONDONTWRITEBYTECODE": "",  # an installed peer starts from bytecode; so must we
            "OPENBLAS_NUM_THREADS": "1",  # NumPy's idle threads spin when they start
        }
        self._process = subprocess.Popen(
            [sys.executable, "-m", "benchmarks.contestant", str(theirs.fileno())],
            pass_fds=[theirs.fileno()],
            cwd=CHECKOUT,
            env=environment,
            process_group=0,  # so that a compiler that it started ends with it
        )
        theirs.close()
        self._pipe.send((engine, setup))

    def call(self, method: str, *arguments: Any) -> Any:
        self._process.send_signal(signal.SIGCONT)
        try:
            self._pipe.send((method, arguments))
            if not self._pipe.poll(self._timeout):
                raise Forfeit(f"{method} took over {self._timeout:.0f} s")
            failure, result = self._pipe.recv()
        except (EOFError, OSError):
            raise Forfeit(f"crashed in {method}, with status {self._process.wait()}") from None
        # Thread pools spin for a while after their work, and would slow the next in turn.
        self._process.send_signal(signal.SIGSTOP)
        if failure:
            raise Forfeit(f"{method} failed: {failure}")
        return result

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._pipe.close()


class Runner:
    """The child's side. Times are in seconds."""

    def __init__(self, engine: str, setup: Setup) -> None:
        self.engine, self.setup = ENGINES[engine], setup
        self.cases: dict[Path, Mapping[str, Any]] = {}

    def compile(self, model: Path, artifact: Path) -> float:
        assert self.engine.compile is not None
        with tempfile.TemporaryDirectory() as empty_cache:
            os.environ["XDG_CACHE_HOME"] = empty_cache
            start = time.perf_counter()
            self.engine.compile(model, artifact, self.setup)
            return time.perf_counter() - start

    def start(self, artifact: Path, case: Path) -> float:
        """Import, load and answer once. Reading the inputs doesn't count."""
        start = time.perf_counter()
        self.run = self.engine.load(artifact, self.setup)
        loading = time.perf_counter() - start
        inputs = self._inputs(case)
        start = time.perf_counter()
        self.run(inputs)
        return loading + time.perf_counter() - start

    def answer(self, case: Path) -> list[Any]:
        return self.run(self._inputs(case))

    def time(self, case: Path, seconds: float) -> list[float]:
        """Latencies of at least two runs, after one that wakes the threads and fills the caches."""
        inputs = self._inputs(case)
        self.run(inputs)
        latencies: list[float] = []
        end = time.perf_counter() + seconds
        while (start := time.perf_counter()) < end or len(latencies) < 2:
            self.run(inputs)
            latencies.append(time.perf_counter() - start)
        return latencies

    def peak_bytes(self) -> int:
        # getrusage would report the parent's peak, where that is higher: it survives exec.
        status = Path("/proc/self/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) * 1024

    def version(self) -> str:
        return str(getattr(importlib.import_module(self.engine.package), "__version__", ""))

    def _inputs(self, case: Path) -> Mapping[str, Any]:
        import numpy as np

        if case not in self.cases:
            self.cases[case] = dict(np.load(case))
        return self.cases[case]


def serve(pipe: Connection) -> None:
    runner = Runner(*pipe.recv())
    while True:
        method, arguments = pipe.recv()
        try:
            pipe.send((None, getattr(runner, method)(*arguments)))
        except Exception as error:
            pipe.send((f"{type(error).__name__}: {' '.join(str(error).split())[:300]}", None))


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
