"""Code for processors that this machine may not have."""

import json
import platform
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest

import iree_py
from iree_py.cli.main import main
from tests.drivers import small_models
from tests.random_graphs import random_graph

MAIN_C = Path(__file__).parents[1] / "examples" / "native" / "main.c"

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", ["transformer", "convolutional"])
def test_aarch64_code_is_right_under_emulation(name, missing, tmp_path):
    cc = "cc" if platform.machine() == "aarch64" else "aarch64-linux-gnu-gcc"
    if not (shutil.which(cc) and shutil.which("qemu-aarch64")):
        missing(f"{cc} or qemu-aarch64 is not installed")
    model = getattr(small_models, name)()
    onnx.save(model.proto, tmp_path / "model.onnx")
    options = ["--cpu", "aarch64", "--emit", "c-library", "-o", str(tmp_path / "model")]
    assert main(["compile", str(tmp_path / "model.onnx"), *options]) == 0
    link = [cc, "-static", "-pthread", "-I.", MAIN_C, "model.o", "-o", "run_model"]
    subprocess.run(link, cwd=tmp_path, check=True)

    def run(inputs):
        for input_name, array in inputs.items():
            np.save(tmp_path / input_name, array)
        files = [f"{input_name}.npy" for input_name in inputs]
        command = ["qemu-aarch64", "./run_model", "model.weights", "2", *files]
        printed = subprocess.check_output(command, cwd=tmp_path, text=True)
        shape = json.loads(printed.partition("float32")[2])
        return {"output": np.fromfile(tmp_path / "output0.bin", np.float32).reshape(shape)}

    model.check(run)


@pytest.mark.parametrize("seed", range(100, 102))
def test_kernels_for_every_processor_import_nothing(seed, missing, tmp_path):
    if not shutil.which("readelf"):
        missing("readelf is not installed")
    module = iree_py.compile(random_graph(seed).module, cpus="all")
    assert len(module.code) == 4
    objects = [e.binaries[0].data for code in module.code.values() for e in code.values()]
    for number, data in enumerate(objects):
        (tmp_path / f"{number}.o").write_bytes(data)
    listing = subprocess.check_output(["readelf", "-sW", *tmp_path.iterdir()], text=True)
    assert "FUNC" in listing
    assert [line for line in listing.splitlines() if "UND" in line and "GLOBAL" in line] == []
