"""How well placement does: its predictions, its choices, and the time that it takes.

python -m benchmarks.scheduling predictions models/mlp models/minilm ...
python -m benchmarks.scheduling choice models/minilm --device opencl://0
python -m benchmarks.scheduling split models/resnet50 --device opencl://0
python -m benchmarks.scheduling branches
python -m benchmarks.scheduling search
"""

from __future__ import annotations

import argparse
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import numpy as np

import iree_py
from iree_py.element_types import F32
from iree_py.hal.uri import DeviceUri
from iree_py.ir.core import Module
from iree_py.ir.types import TensorType
from iree_py.stream.costs import Workload
from iree_py.stream.prediction import Predictor, memory_needed
from iree_py.stream.search import search
from iree_py.tensor.builder import TensorBuilder
from tests.stream.simulated import MACHINES, PLENTY, random_program


def latencies(module: iree_py.Module, inputs: object, *device_lists: list[str]) -> list[float]:
    """The median on each list of devices. They take turns, so that all meet the same noise."""
    with ExitStack() as stack:
        sessions = [stack.enter_context(iree_py.Session(module, devices=d)) for d in device_lists]
        times: list[list[float]] = [[] for _ in sessions]
        for _ in range(3):
            for session, own in zip(sessions, times, strict=True):
                session.run(inputs)
                end = time.perf_counter() + 0.2
                while (start := time.perf_counter()) < end:
                    session.run(inputs)
                    own.append(time.perf_counter() - start)
    return list(map(median, times))


def predictions(folders: list[Path]) -> None:
    for folder in folders:
        module = iree_py.compile(folder / "model.onnx")
        for case in sorted(folder.glob("case_*.npz")):
            inputs = dict(np.load(case))
            with iree_py.Session(module, devices=["cpu"]) as session:
                predicted = session.explain(inputs)["predicted_seconds"]
            (measured,) = latencies(module, inputs, ["cpu"])
            ratio = predicted / measured
            print(
                f"{folder.name} {case.stem}: {measured * 1e3:.3f} ms, predicted {ratio:.2f} of it"
            )


def choice(folders: list[Path], device: str) -> None:
    for folder in folders:
        targets = ["llvm-cpu", DeviceUri.parse(device).driver]
        module = iree_py.compile(folder / "model.onnx", targets=targets)
        lists = ["cpu"], [device], ["cpu", device], [device, "cpu"]
        times = latencies(module, dict(np.load(folder / "case_0.npz")), *lists)
        for devices, seconds in zip(lists, times, strict=True):
            print(f"{folder.name} on {devices}: {seconds / min(times[:2]):.2f} of the better alone")


def split(folders: list[Path], device: str) -> None:
    """Each device is capped at 65% of what the model needs on it alone."""
    for folder in folders:
        targets = ["llvm-cpu", DeviceUri.parse(device).driver]
        module = iree_py.compile(folder / "model.onnx", targets=targets)
        inputs, capped = dict(np.load(folder / "case_0.npz")), []
        for uri in ("cpu://0", device):
            with iree_py.Session(module, devices=[uri]) as session:
                (alone,) = session.explain(inputs)["devices"]
            cap = (alone["weight_bytes"] + alone["transient_bytes"]) * 65 // 100
            capped.append(f"{uri}{'&' if '?' in uri else '?'}memory={cap}")
        with iree_py.Session(module, devices=capped) as session:
            outputs, plan = session.run(inputs), session.explain(inputs)
        for name, expected in np.load(folder / "expected_0.npz").items():
            error = abs(outputs[name] - expected).max() / abs(expected).max()
            print(
                f"{folder.name}: {name} is off by {error:.1e}, with {plan['transfers']} transfers"
            )
        for each in plan["devices"]:
            used = each["peak_allocated_bytes"] / each["capacity_bytes"]
            print(f"  {each['uri']}: {each['dispatches']} dispatches, peak {used:.1%} of its cap")


def branches() -> None:
    generator = np.random.default_rng(0)
    with TensorBuilder(Module()) as b:
        (x,) = b.begin_function([("x", TensorType((256, 512), F32))])
        ends = [x, x]
        for _ in range(8):
            for side in (0, 1):
                weight = b.constant(generator.standard_normal((512, 512), np.float32) / 23)
                ends[side] = b.map("tanh", [b.matmul(ends[side], weight)])
        b.end_function([("y", ends[0] + ends[1])])
    core = ["cpu://?threads=1"]
    inputs = [np.ones((256, 512), np.float32)]
    one, two = latencies(iree_py.compile(b.module), inputs, core, 2 * core)
    print(f"two branches: {one * 1e3:.1f} ms on one core, and {two / one:.2f} of that on two")


def search_time(count: int = 5000) -> None:
    program = random_program(0, count)
    for name, machine in MACHINES.items():
        whole = memory_needed(Workload(program, {}, 1), [0] * count, 1)[0]
        capacities = [PLENTY if part is None else int(part * whole) for _, part in machine]
        start = time.perf_counter()
        predictor = Predictor(Workload(program, {}, len(machine)), [each for each, _ in machine])
        search(predictor, [range(len(machine))] * count, capacities)
        print(f"{count} dispatches on {name}: {time.perf_counter() - start:.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["predictions", "choice", "split", "branches", "search"])
    parser.add_argument("folders", nargs="*", type=Path, help="made by benchmarks.make_models")
    parser.add_argument("--device", default="opencl://0")
    arguments = parser.parse_args()
    {
        "predictions": lambda: predictions(arguments.folders),
        "choice": lambda: choice(arguments.folders, arguments.device),
        "split": lambda: split(arguments.folders, arguments.device),
        "branches": branches,
        "search": search_time,
    }[arguments.what]()


if __name__ == "__main__":
    main()
