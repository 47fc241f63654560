"""Shows that large jobs are right, and that time and memory grow in step with them.

python -m benchmarks.large_jobs [batch] [weights] [indices] [--device URI] [--models FOLDER]

It takes some minutes, 7 GB of memory, and 6 GB in the temporary folder.
"""

from __future__ import annotations

import argparse
import math
import multiprocessing
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.parser

import iree_py

GROWTH = 10  # the large job, over the small one
ALLOWED = 1.5 * GROWTH  # for a figure of the large job, over that of the small one
# Less than this is mostly noise. The system's time is not judged: it is spent on fresh pages, whose
# cost depends on what the machine did before.
SMALLEST_JUDGED = {"s": 0.1, "s in the system": math.inf, "MiB": 32}

WIDTH = 8192  # a square of float32 is then 256 MiB
ROWS, COLUMNS = 66_000, 33_000  # 1.014 times 2^31 elements
MARKS = {(0, 1): 3, (40_000, 7): 5, (65_500, 32_000): 9, (ROWS - 1, COLUMNS - 1): 4}

Figures = dict[tuple[str, str], float]  # by the step and the unit


def parse(text: str) -> onnx.ModelProto:
    return onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 18]> {text}')


def targets_for(device: str) -> str:
    return "llvm-cpu" if device.startswith("cpu") else device.partition(":")[0]


def in_own_process(function: Callable[..., Any], *arguments: object) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def mebibytes(field: str) -> float:
    status = Path("/proc/self/status").read_text()
    return int(status.partition(f"{field}:")[2].split()[0]) / 1024


@contextmanager
def measured(figures: Figures, step: str) -> Iterator[None]:
    """Records the CPU time, and how far memory rose above where it started."""
    Path("/proc/self/clear_refs").write_text("5")  # forgets the earlier peak
    memory, start = mebibytes("VmRSS"), os.times()
    yield
    figures[step, "s"] = os.times().user - start.user
    figures[step, "s in the system"] = os.times().system - start.system
    figures[step, "MiB"] = mebibytes("VmHWM") - memory


def grows_in_step(title: str, job: Callable[..., Figures], *arguments: object) -> bool:
    small, large = (in_own_process(job, scale, *arguments) for scale in (1, GROWTH))
    print(title)
    results = []
    for (step, unit), figure in large.items():
        results.append(figure <= ALLOWED * max(small[step, unit], SMALLEST_JUDGED[unit]))
        verdict = "" if results[-1] else "  TOO MUCH"
        print(f"  {step:8} {small[step, unit]:9.2f} -> {figure:9.2f} {unit}{verdict}", flush=True)
    return all(results)


def require_close(got: np.ndarray, wanted: np.ndarray) -> None:
    assert got.shape == wanted.shape and abs(got - wanted).max() <= 1e-3 * abs(wanted).max()


def batch_job(scale: int, folder: Path, device: str) -> Figures:
    """The model's second stored case, `scale` times over."""
    inputs, expected = (
        {name: np.concatenate([array] * scale) for name, array in np.load(folder / file).items()}
        for file in ("case_1.npz", "expected_1.npz")
    )
    figures: Figures = {}
    module = iree_py.compile(folder / "model.onnx", targets=targets_for(device))
    with iree_py.Session(module, devices=[device]) as session, measured(figures, "run"):
        outputs = session.run(inputs)
    for name, wanted in expected.items():
        require_close(outputs[name], wanted)
    return figures


def layers(count: int) -> tuple[onnx.ModelProto, dict[str, int]]:
    """A chain of products. With the model comes the number of rows of each weight."""
    nodes = " ".join(f"x{i + 1} = MatMul (x{i}, w{i})" for i in range(count))
    model = parse(f"g (float[n, {WIDTH}] x0) => (float[n, {WIDTH}] x{count}) {{ {nodes} }}")
    return model, {f"w{i}": WIDTH for i in range(count)}


def one_weight(count: int) -> tuple[onnx.ModelProto, dict[str, int]]:
    """One product, whose weight is as large as all those of the chain."""
    inputs = f"float[n, {count * WIDTH}] x"
    model = parse(f"g ({inputs}) => (float[n, {WIDTH}] y) {{ y = MatMul (x, w) }}")
    return model, {"w": count * WIDTH}


def write_model(make: Callable[[int], Any], scale: int, path: Path) -> tuple[Any, Any]:
    """Write the weights beside it, and return an input with NumPy's answer."""
    (model, heights), random = make(scale), np.random.default_rng(0)
    x = answer = random.standard_normal((3, next(iter(heights.values()))), np.float32)
    with path.with_suffix(".data").open("wb") as file:
        for name, height in heights.items():
            tensor = model.graph.initializer.add(name=name, dims=(height, WIDTH))
            tensor.data_type, tensor.data_location = tensor.FLOAT, tensor.EXTERNAL
            tensor.external_data.add(key="location", value=Path(file.name).name)
            tensor.external_data.add(key="offset", value=str(file.tell()))
            total = np.zeros((3, WIDTH), np.float32)
            for start in range(0, height, 1024):
                rows = (random.random((1024, WIDTH), np.float32) - 0.5) / 26
                total += answer[:, start : start + 1024] @ rows
                file.write(rows.data)
            answer = total
    onnx.save(model, path)
    return x, answer


def weights_job(scale: int, make: Callable[[int], Any], device: str) -> Figures:
    figures: Figures = {}
    with tempfile.TemporaryDirectory() as folder:
        source, saved = Path(folder, "model.onnx"), Path(folder, "model.irpy")
        x, answer = write_model(make, scale, source)
        with measured(figures, "compile"):
            module = iree_py.compile(source, targets=targets_for(device))
        with measured(figures, "save"):
            module.save(saved)
        source.with_suffix(".data").unlink()
        with measured(figures, "load"):
            module = iree_py.load(saved)
        with measured(figures, "open"):
            session = iree_py.Session(module, devices=[device])
        with session, measured(figures, "run"):
            (output,) = session.run([x]).values()
    require_close(output, answer)
    return figures


# For each, the nodes, and where the marked element (i, j) of `x` must show in `y`. All else is 0.
PLACES: dict[str, tuple[str, Callable[[int, int], tuple[int, ...] | None]]] = {
    "elementwise": ("y = Max (x, x0)", lambda i, j: (i, j)),
    "transpose": ("y = Transpose (x)", lambda i, j: (j, i)),
    "pad": ("y = Pad (x, pads)", lambda i, j: (i + 1, j + 2)),
    "concat": ("t = Slice (x, one, two) y = Concat <axis = 0> (t, x)", lambda i, j: (i + 1, j)),
    "slice": ("y = Slice (x, far, end)", lambda i, j: (i - 65_400, j) if i >= 65_400 else None),
    "gather": ("y = Gather (x, rows)", lambda i, j: (0, j) if i == 65_500 else None),
    "flat gather": (
        "f = Reshape (x, all) y = Gather (f, last)",
        lambda i, j: (0,) if i == ROWS - 1 else None,
    ),
    "scatter": ("y = ScatterND (x, place, x0)", lambda i, j: None if i == 65_500 else (i, j)),
    "row maxima": ("y = ReduceMax <keepdims = 0> (x, one)", lambda i, j: (i,)),
    "column maxima": ("y = ReduceMax <keepdims = 0> (x, zero)", lambda i, j: (j,)),
    "maximum": ("y = ReduceMax (x)", lambda i, j: (0, 0) if i == 65_500 else None),
    "pooling": (
        "t = Unsqueeze (x, front) y = MaxPool <kernel_shape = [4, 4], strides = [4, 4]> (t)",
        lambda i, j: (0, 0, i // 4, j // 4),
    ),
    "product": (
        "t = ConstantOfShape <value = uint8[1] {1}> (column) y = MatMulInteger (x, t)",
        lambda i, j: (i, 0),
    ),
}
CONSTANTS = f"""
    int64[1] zero = {{0}}, int64[1] one = {{1}}, int64[1] two = {{2}}, int64[1] all = {{-1}},
    int64[1] far = {{65400}}, int64[1] end = {{{ROWS}}}, int64[1] rows = {{65500}},
    int64[1] last = {{{ROWS * COLUMNS - 1}}}, int64[1, 2] place = {{65500, 32000}},
    int64[4] pads = {{1, 2, 0, 0}}, int64[2] front = {{0, 1}}, int64[2] column = {{{COLUMNS}, 1}},
    uint8[1] x0 = {{0}}
"""


def indices_job(name: str, shape: str, device: str) -> bool:
    nodes, place_of = PLACES[name]
    x = np.zeros((ROWS, COLUMNS), np.uint8)  # its untouched pages cost no memory
    for index, value in MARKS.items():
        x[index] = value
    model = parse(f"g (uint8[{shape}] x) => (uint8[] y) <{CONSTANTS}> {{ {nodes} }}")
    module = iree_py.compile(model, targets=targets_for(device))
    with iree_py.Session(module, devices=[device]) as session:
        y = session.run([x])["y"]
    wanted = {place: value for index, value in MARKS.items() if (place := place_of(*index))}
    return np.count_nonzero(y) == len(wanted) and all(y[at] == n for at, n in wanted.items())


def indices_are_right(device: str) -> bool:
    print(f"indices into {ROWS * COLUMNS:,} elements, with named dims and with fixed ones")
    results = []
    for name in PLACES:
        pair = [
            in_own_process(indices_job, name, s, device) for s in ("n, m", f"{ROWS}, {COLUMNS}")
        ]
        print(f"  {name:14}", *("right" if each else "WRONG" for each in pair), flush=True)
        results += pair
    return all(results)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["batch", "weights", "indices"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--models", type=Path, default=Path("models"))
    options = parser.parse_args()
    if unknown := set(options.parts) - {"batch", "weights", "indices"}:
        parser.error(f"there is no part named {min(unknown)!r}")
    device, results = options.device, []
    for name in ("minilm", "resnet50") if "batch" in options.parts else ():
        if not (folder := options.models / name).is_dir():
            parser.error(f"build {name} first: python -m benchmarks.make_models {options.models}")
        results.append(
            grows_in_step(f"{name}, {GROWTH} times the batch", batch_job, folder, device)
        )
    for make in (layers, one_weight) if "weights" in options.parts else ():
        title = f"{make.__name__.replace('_', ' ')}: from 256 MiB to 2.5 GiB"
        results.append(grows_in_step(title, weights_job, make, device))
    if "indices" in options.parts:
        results.append(indices_are_right(device))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
