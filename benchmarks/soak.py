"""Shows that memory, threads and open files stay flat under load, and that answers stay right.

python -m benchmarks.soak [--device URI]
"""

from __future__ import annotations

import argparse
import gc
import os
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import iree_py
from tests import programs

ALLOWED_GROWTH = 16 << 20  # bytes, over the last four fifths of a trial


def usage() -> tuple[int, int, int]:
    gc.collect()
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return resident, len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd"))


def stays_flat(name: str, count: int, work: Callable[[range], object]) -> bool:
    work(range(count // 5))
    before = usage()
    work(range(count // 5, count))
    memory, threads, files = (now - then for now, then in zip(usage(), before, strict=True))
    print(f"{count:,} {name}: {memory / 2**20:+.1f} MiB, {threads:+} threads, {files:+} files")
    return memory <= ALLOWED_GROWTH and threads <= 0 and files <= 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    targets = ["llvm-cpu"] if device.startswith("cpu") else ["all"]
    layers, step = (programs.compiled(p, *targets) for p in (programs.layers, programs.cache_step))
    cases = [programs.rows(count, seed=count) for count in (1, 7, 64, 0, 33, 400)]
    answers = list(map(programs.layers_in_numpy, cases))

    def check(session: iree_py.Session, number: int) -> None:
        case = number % len(cases)
        assert np.allclose(session.run([cases[case]])["y"], answers[case], atol=1e-4)

    results = []
    with iree_py.Session(layers, devices=[device]) as shared, ThreadPoolExecutor(8) as threads:

        def share(numbers: range) -> None:
            list(threads.map(lambda number: check(shared, number), numbers))

        results.append(stays_flat("runs on eight threads", 10_000, share))

    with iree_py.Session(step, devices=[device]) as session:

        def vary(sizes: range) -> None:
            for size in sizes:
                assert session.run([np.ones(size), [2.0], np.ones(size + 1)])["total"] == size + 2

        results.append(stays_flat("shapes", 10_000, vary))

    with tempfile.TemporaryDirectory() as folder:
        layers.save(path := Path(folder, "m.irpy"))

        def reopen(numbers: range) -> None:
            for number in numbers:
                with iree_py.Session(iree_py.load(path), devices=[device]) as session:
                    check(session, number)

        results.append(stays_flat("sessions", 200, reopen))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
