"""What the GPU targets add to a compile: its time, and the size of the file.

python -m benchmarks.all_targets models/minilm/model.onnx models/resnet50/model.onnx
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def compile_once(model: str, target: str) -> tuple[float, float]:
    """The seconds and the megabytes, in a new process with an empty cache."""
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder) / "model.irpy"
        command = ["-m", "iree_py", "compile", model, "--target", target, "-o", str(output)]
        start = time.perf_counter()
        subprocess.run(
            [sys.executable, *command],
            env=os.environ | {"XDG_CACHE_HOME": folder},
            stdout=subprocess.DEVNULL,
            check=True,
        )
        return time.perf_counter() - start, output.stat().st_size / 1e6


def main(models: list[str]) -> None:
    print("| model | CPU, s | all, s | ratio | CPU, MB | all, MB |", "|---" * 6 + "|", sep="\n")
    for model in models:
        (cpu, cpu_size), (every, size) = (compile_once(model, t) for t in ("llvm-cpu", "all"))
        figures = f"{cpu:.1f} | {every:.1f} | {every / cpu:.2f} | {cpu_size:.1f} | {size:.1f}"
        print(f"| {model} | {figures} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or sys.exit(__doc__))
