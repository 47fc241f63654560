"""The `opt` command, and a dialect from another package."""

import io
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from iree_py.cli.main import main
from tests import gpu_tools

EXAMPLE = Path(__file__).parents[2] / "examples" / "dialect"
TEXT = """func.func @main(%x: tensor<2xf32>) {
  %unused = tensor.map %x {function = "exp"}
  return %x
}
"""


@pytest.fixture
def opt(monkeypatch, capsys):
    def run(*arguments, text=TEXT, status=0):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
        assert main(["opt", *map(str, arguments)]) == status
        return capsys.readouterr()

    return run


def test_standard_input_goes_to_standard_output(opt):
    assert '"exp"' in opt().out
    assert '"exp"' not in opt("-", "--passes", "dce").out


def test_a_file_as_windows_saves_it(opt, tmp_path):
    (tmp_path / "in.mlir").write_text(TEXT, encoding="utf-16", newline="\r\n")
    opt(tmp_path / "in.mlir", "-o", tmp_path / "out.mlir")
    assert (tmp_path / "out.mlir").read_text() == opt().out


def test_the_ir_is_printed_after_each_pass(opt):
    dumps = re.findall(
        r"IR Dump After (\S+) .*\n\"func", opt("-p", "cse,dce", "--mlir-print-ir-after-all").err
    )
    assert dumps == ["cse", "dce"]


def test_passes_are_timed(opt):
    lines = opt("-p", "cse,dce", "--timing").err.splitlines()
    assert [line.split()[-1] for line in lines] == ["cse", "dce", "total"]


def test_passes_are_listed_with_what_they_do(opt):
    listed = opt("--list-passes").out
    assert re.search(r"(?m)^  dce +\w", listed)
    assert all(f"  {stage}-pipeline " in listed for stage in ("tensor", "flow", "stream"))


def test_an_error_in_a_later_part_has_the_files_line(opt):
    text = f"{TEXT}// -----\n{TEXT.replace('exp', 'expo')}"
    error = opt("--split-input-file", text=text, status=1).err
    assert "<stdin>:7:13: tensor.map: the function must be a known one" in error
    assert error.endswith("\n            ^\n")


def test_tosa_is_imported(opt):
    text = "func.func @f(%x: tensor<f32>) {\n%y = tosa.tanh %x : tensor<f32>\nreturn %y }"
    assert '"tensor.map"(%arg0) {function = "tanh"}' in opt(text=text).out


def test_a_pass_on_the_wrong_stage_is_an_error(opt):
    assert "not an op of the flow stage" in opt("-p", "stream-pipeline", status=1).err


def installed(tmp_path, entry_points):
    """An environment with these entry points, as pip would record them."""
    record = tmp_path / "iree_py_snake-0.1.0.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: iree-py-snake\nVersion: 0.1.0\n")
    sections = (
        f"[{group}]\n" + "".join(f"{name} = {value}\n" for name, value in entries.items())
        for group, entries in entry_points.items()
    )
    (record / "entry_points.txt").write_text("".join(sections))
    paths = [tmp_path, EXAMPLE, os.environ["PYTHONPATH"]]
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))}


@pytest.fixture
def with_example(tmp_path):
    gpu_tools.activate()
    project = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]
    return installed(tmp_path, project["entry-points"])


def python(environment, *arguments, **options):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, **options)


@pytest.mark.slow
def test_the_example_dialects_passes_run_in_opt(with_example):
    path = EXAMPLE / "snake.mlir"
    lowered = python(with_example, "-m", "iree_py", "opt", path, "-p", "simplify-snake,lower-snake")
    checked = python(with_example, "-m", "filecheck", path, input=lowered.stdout)
    assert checked.returncode == 0, lowered.stderr + checked.stderr


@pytest.mark.slow
def test_the_example_operator_runs_on_two_drivers(with_example):
    child = python(with_example, EXAMPLE / "run.py", "cpu", "opencl://0")
    if "DeviceError" in child.stderr:
        gpu_tools.missing("An OpenCL runtime")
    assert child.stdout.count("matches") == 2, child.stderr


@pytest.mark.slow
def test_a_broken_dialect_is_named(tmp_path):
    environment = installed(tmp_path, {"iree_py.dialects": {"snake": "absent"}})
    child = python(environment, "-m", "iree_py", "opt", EXAMPLE / "snake.mlir")
    assert "Mend or uninstall iree-py-snake" in child.stderr
    assert "Traceback" not in child.stderr
