"""The reference pages say what the product does: their examples run, and they miss no name."""

import re
import shlex
import tomllib
from pathlib import Path

import numpy as np
import onnx
import pytest

import iree_py
from examples.demo import classifier
from iree_py.cli.main import SUBCOMMANDS
from iree_py.configuration import read_file

DOCS = Path(__file__).parents[2] / "docs"


def page(name):
    return (DOCS / name).read_text(encoding="utf-8")


def blocks(name, language):
    return re.findall(rf"```{language}\n(.*?)```", page(name), re.DOTALL)


@pytest.fixture
def example_model(command):
    onnx.save(classifier(np.random.default_rng(0)), "model.onnx")
    np.save("images.npy", np.ones((1, 3, 32, 32), np.float32))


@pytest.mark.slow
def test_the_commands_run(command, example_model):
    lines = "".join(blocks("commands.md", "sh")).splitlines()
    assert len(lines) >= len(SUBCOMMANDS)
    for line in lines:
        result = command(*shlex.split(line)[1:])
        assert result.status == 0, (line, result.err)


def test_the_api_example_runs(example_model, capsys):
    exec(*blocks("api.md", "python"), {})
    assert capsys.readouterr().out == "(1, 10)\n(2, 10)\n"


def test_the_configuration_example_is_read(tmp_path):
    (text,) = blocks("configuration.md", "toml")
    (tmp_path / "example.toml").write_text(text)
    assert vars(read_file(tmp_path / "example.toml").cluster) == tomllib.loads(text)["cluster"]


@pytest.mark.parametrize("name", [module.__name__.rpartition(".")[2] for module in SUBCOMMANDS])
def test_every_option_is_described(command, name):
    usage = command(name, "--help").out.partition("\n\n")[0]
    options = set(re.findall(r"--[\w-]+", usage))
    assert options
    assert options <= set(re.findall(r"--[\w-]+", page("commands.md")))


def test_every_public_name_is_described():
    assert [name for name in iree_py.__all__ if f"`{name}`" not in page("api.md")] == []
