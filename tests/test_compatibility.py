"""The two promises: files of format version 1 keep working, and the public interface stays.

The modules in format_1/ were compiled once from `model()`, and must never be made again.
"""

import inspect
from pathlib import Path

import numpy as np
import onnx.parser
import onnxruntime
import pytest

import iree_py

KEPT = Path(__file__).parent / "format_1"
SOURCE = """
<ir_version: 8, opset_import: ["" : 17]>
kept (int64[n] ids, int64 steps, bool negate) => (float[a, 16] rows, int64[2, b] where) {
    [embed] x = Gather (table, ids)
    [dense] y = MatMul (x, weight)
    chosen = If (negate) <
        then_branch = yes () => (float[n, 16] minus) { minus = Neg (y) },
        else_branch = no () => (float[n, 16] same) { same = Identity (y) }
    >
    go = Constant <value = bool {1}> ()
    rows = Loop (steps, go, chosen) <
        body = step (int64 i, bool on, float[k, 16] state) => (bool still, float[l, 16] longer) {
            still = Identity (on)
            longer = Concat <axis = 0> (state, y)
        }
    >
    positive = Relu (rows)
    where = NonZero (positive)
}
"""


def model():
    """It has every kind of step, a fault, and a packed weight. All its sums are exact."""
    proto = onnx.parser.parse_model(SOURCE)
    for name, shape in (("table", (20, 24)), ("weight", (24, 16))):
        numbers = np.arange(np.prod(shape), dtype=np.float32).reshape(shape) % 7 - 3
        proto.graph.initializer.append(onnx.numpy_helper.from_array(numbers, name))
    return proto


def check(name, **options):
    reference = onnxruntime.InferenceSession(model().SerializeToString())
    inputs = {"ids": np.array([3, 19, 0]), "steps": np.array(2), "negate": np.array(True)}
    with iree_py.Session(iree_py.load(KEPT / f"{name}.irpy"), **options) as session:
        got = [output.tolist() for output in session.run(inputs).values()]
        assert got == [output.tolist() for output in reference.run(None, inputs)]
        with pytest.raises(iree_py.InputError, match="'embed'"):
            session.run({**inputs, "ids": [20]})


def test_the_first_cpu_module_runs():
    check("llvm-cpu", devices=["cpu"])


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cuda", "opencl"])
def test_the_first_gpu_modules_run(target, request):
    check(target, devices=[request.getfixturevalue(f"{target}_uri")])


@pytest.mark.slow
def test_the_first_configuration_file_is_read():
    check("llvm-cpu", config=KEPT / "iree-py.toml")


def test_no_public_name_or_parameter_goes_away():
    errors = ["", "Busy", "Cluster", "Compile", "Config", "Deadline", "Device", "Input", "Module"]
    assert set(iree_py.__all__) == {
        *("compile", "load", "devices", "Module", "Session", "DeviceArray", "Cluster"),
        *("onnx_backend", "OutOfMemoryError", *(f"{kind}Error" for kind in errors)),
    }
    session = iree_py.Session
    promised = {
        iree_py.compile: "model * targets cpus dims shapes constants outputs",
        iree_py.load: "source *",
        iree_py.devices: "*",
        iree_py.Module.save: "self path *",
        iree_py.Module.to_bytes: "self *",
        iree_py.DeviceArray.numpy: "self *",
        iree_py.Cluster: "address * replicas stages",
        session: "module * devices cluster config plan_for pins max_pending",
        session.run: "self inputs * keep timeout",
        session.submit: "self inputs * keep timeout",
        session.map: "self many_inputs * keep timeout return_exceptions",
        session.explain: "self inputs *",
        session.profile: "self inputs * refine",
        session.close: "self *",
    }
    for function, spelling in promised.items():
        positional, options = (part.split() for part in spelling.split("*"))
        parameters = inspect.signature(function).parameters
        keywords = {name for name, p in parameters.items() if p.kind is p.KEYWORD_ONLY}
        assert [name for name in parameters if name not in keywords] == positional
        assert keywords >= set(options)
