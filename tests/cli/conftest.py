from dataclasses import dataclass

import numpy as np
import onnx
import onnx.parser
import pytest

import iree_py
from iree_py.cli.main import main

NASTY_NAME = 'dense "1" </text><script>&\x1b[0m/层'


@dataclass
class Result:
    status: int
    out: str
    err: str


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Runs `iree-py` in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as exit:
            status = exit.code
        return Result(status, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """y = x @ [[1, 2], [3, 4]], and `file` = table[ids]."""
    proto = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        small (float[n, 2] x, int64[k] ids) => (float[n, 2] y, float[k] file)
        <float[2, 2] w = {1, 2, 3, 4}, float[3] table = {10, 20, 30}> {
            y = MatMul(x, w)
            file = Gather(table, ids)
        }
    """)
    proto.graph.node[0].name = NASTY_NAME
    path = tmp_path_factory.mktemp("un modèle") / "small.onnx"
    onnx.save(proto, path)
    return path


@pytest.fixture(scope="session")
def module(model):
    path = model.with_suffix(".irpy")
    iree_py.compile(model).save(path)
    return path


@pytest.fixture
def request_file(tmp_path):
    np.savez(tmp_path / "request.npz", x=np.float32([[1, 1], [2, 0]]), ids=[2, 0])
    return f"@{tmp_path / 'request.npz'}"
