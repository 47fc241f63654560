"""Throughput on a private Ray, against plain local processes; then a simulation of larger ones.

    python -m benchmarks.cluster [MODEL] [--seconds 5]

Every worker and process has one thread. The simulation takes its costs from the measurement.
"""

from __future__ import annotations

import argparse
import itertools
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import psutil

import iree_py
from benchmarks.cluster_simulation import Costs, simulate
from benchmarks.contestant import CHECKOUT, Contestant
from benchmarks.engines import OURS, Setup
from benchmarks.race import check_answer, describe_machine, find_model
from benchmarks.results import table

WORKERS = 2


def plain_throughput(module: Path, case: Path, seconds: float) -> float:
    with ExitStack() as stack:
        processes = [stack.enter_context(Contestant(OURS, Setup(1), 600)) for _ in range(WORKERS)]
        for process in processes:
            process.call("start", module, case)
        with ThreadPoolExecutor(WORKERS) as pool:
            runs = pool.map(lambda process: process.call("time", case, seconds), processes)
            return sum(len(latencies) / sum(latencies) for latencies in runs)


def cluster_costs(module: Path, case: Path, stages: int, seconds: float) -> tuple[float, Costs]:
    """The throughput, and what a request costs each process."""
    inputs = dict(np.load(case))
    cluster = iree_py.Cluster("local", replicas=WORKERS // stages, stages=stages)
    with iree_py.Session(
        iree_py.load(module), devices=["cpu://?threads=1"], cluster=cluster
    ) as session:
        outputs = session.run(inputs)
        check_answer(list(outputs.values()), case, quantised="int8" in case.parent.name)
        workers = [psutil.Process(worker["pid"]) for worker in session.explain(inputs)["workers"]]
        processes = [psutil.Process(), *psutil.Process().children(), *workers]
        answers = session.map(itertools.repeat(inputs))
        for _ in itertools.islice(answers, 8):  # until the pipeline is full
            pass
        before, start, count = cpu_seconds(processes), time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start) < seconds:
            next(answers)
            count += 1
        client, coordinator, *each = (cpu_seconds(processes) - before) / count
    sent, received = (sum(x.nbytes for x in arrays.values()) for arrays in (inputs, outputs))
    per_stage = each if stages > 1 else [sum(each)]
    return count / elapsed, Costs(client, coordinator, tuple(per_stage), max(sent, received))


def cpu_seconds(processes: list[psutil.Process]) -> np.ndarray:
    return np.array([sum(process.cpu_times()[:2]) for process in processes])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", nargs="?", default="distilbert")
    parser.add_argument("--models-dir", type=Path, default=CHECKOUT / "models")
    parser.add_argument("--seconds", type=float, default=10, help="for each measurement")
    options = parser.parse_args()
    folder = find_model(options.model, options.models_dir)
    case = folder / "case_0.npz"
    with tempfile.TemporaryDirectory() as scratch:
        module = Path(scratch, "model.irpy")
        iree_py.compile(folder / "model.onnx").save(module)
        plain = plain_throughput(module, case, options.seconds)
        layouts = {
            "replicas": cluster_costs(module, case, 1, options.seconds),
            "stages": cluster_costs(module, case, WORKERS, options.seconds),
        }

    print(f"{folder.name} on {describe_machine()}\n")
    rows = [[f"{WORKERS} plain processes", f"{plain:.2f}", "100%", "-", "-", "-"]]
    for name, (rate, costs) in layouts.items():
        times = [f"{costs.client * 1e3:.2f}", f"{costs.coordinator * 1e3:.2f}"]
        stages = " + ".join(f"{seconds * 1e3:.1f}" for seconds in costs.stages)
        rows.append([f"{WORKERS} {name}", f"{rate:.2f}", f"{rate / plain:.0%}", *times, stages])
    header = [
        "measured",
        "requests a second",
        "share",
        "client, ms",
        "coordinator, ms",
        "worker, ms",
    ]
    print(table(header, rows), end="\n\n")

    rows = []
    for (_, costs), workers in itertools.product(layouts.values(), (WORKERS, 8, 64, 512)):
        rate, busiest = simulate(costs, workers)
        rows.append([str(workers), str(len(costs.stages)), f"{rate:.1f}", busiest])
    print(table(["simulated workers", "stages", "requests a second", "bottleneck"], rows))


if __name__ == "__main__":
    main()
