"""Whatever a model calls its nodes, values and dims stays text, and never becomes code."""

import json
import re
from pathlib import Path
from xml.etree import ElementTree

import onnx
import pytest

import iree_py
from tests.frontends.onnx.running import parse

ODD = "a\"b'\\c/../层 🙂 */ ]]></svg> ${x} %s\n\x1b[2J\u202e"
MODEL = "mon modèle 层.onnx"


def model_named(name):
    model = parse("g (int64[n] x) => (float[n] y) <float[2] t = {10, 20}> { y = Gather (t, x) }")
    (node,), (x,), (y,) = model.graph.node, model.graph.input, model.graph.output
    node.name = x.name = node.input[1] = x.type.tensor_type.shape.dim[0].dim_param = name
    y.name = node.output[0] = f"{name}!"
    return model


@pytest.mark.parametrize("name", [ODD, "workers"], ids=["odd", "reserved"])
def test_a_name_stays_text_in_every_output(command, name):
    onnx.save(model_named(name), MODEL)
    for stage in ("hal", "stream", "flow", "tensor"):
        command("compile", MODEL, "--compile-to", stage, "-o", "é.mlir")
        assert command("opt", "é.mlir").out == Path("é.mlir").read_text(encoding="utf-8")
    assert command("compile", "é.mlir", "-o", "m é.irpy").status == 0
    (spec,) = iree_py.load("m é.irpy").inputs
    assert (spec.name, spec.dims) == (name, (name,))

    run = ["run", "m é.irpy", "--input"]
    results = [
        command(*run, f"{name}=1xi64=1", "--trace", "t.json"),
        command("explain", "m é.irpy", "-o", "p.svg"),
        command("inspect", "m é.irpy"),
        command(*run, "1xi64=2"),
        command(*run, "1x1xi64=0"),
    ]
    assert [result.status for result in results] == [0, 0, 0, 1, 1]
    assert results[0].out.endswith("!: 1xf32=20\n")
    assert all((it.out + it.err).replace("\n", "").isprintable() for it in results)
    assert json.loads(Path("t.json").read_bytes())["traceEvents"][-1]["name"] == name
    assert any(name[:10] in (it.text or "") for it in ElementTree.parse("p.svg").iter())


@pytest.mark.slow
def test_no_name_reaches_the_code_of_any_target_or_a_dumped_file(command):
    dumps = []
    for folder, name in (("plain", "x"), ("odd é", ODD)):
        iree_py.compile(model_named(name), targets="all").save("m.irpy")
        assert command("inspect", "m.irpy", "--dump", folder).status == 0
        dumps.append({path.name: path.read_bytes() for path in Path(folder).iterdir()})
    assert dumps[0] == dumps[1]
    assert {re.fullmatch(r"[\w-]+\.(\w+)", name)[1] for name in dumps[1]} == {
        "o",
        "ptx",
        "spv",
        "cl",
    }


def test_a_name_that_an_archive_would_cut_short_is_refused(command):
    onnx.save(model_named("a\0b"), MODEL)
    result = command("run", MODEL, "--input", "1xi64=1", "--output", "@out.npz")
    assert "can't hold the name" in result.err and not Path("out.npz").exists()
