"""Runs an ONNX model in each of the ways that the tests compare."""

import numpy as np
import onnx

from iree_py.frontends import ImportOptions, import_model
from iree_py.frontends.onnx.node_builder import NeedsConstants
from iree_py.ir.verifier import verify
from iree_py.tensor.evaluator import evaluate


def with_constants(model, constants):
    """A copy of the model in which these inputs are initializers."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    del copy.graph.input[:]
    copy.graph.input.extend(item for item in model.graph.input if item.name not in constants)
    copy.graph.initializer.extend(onnx.numpy_helper.from_array(x, n) for n, x in constants.items())
    return copy


def run_model(model, feeds, device, constants=()):
    """The outputs in order, from a device or from "evaluator". `constants` names some feeds."""
    if constants:
        model = with_constants(model, {name: feeds[name] for name in constants})
        feeds = {name: x for name, x in feeds.items() if name not in constants}
    if device != "evaluator":
        from iree_py import onnx_backend

        return list(onnx_backend.prepare(model, devices=[device]).run(feeds))
    try:
        module = import_model(model, ImportOptions())
    except NeedsConstants as error:
        return run_model(model, feeds, device, error.names)
    verify(module)
    return evaluate(module, [feeds[name] for name in module.main["input_names"]])


def declare(name, array, shape=None):
    code = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    return onnx.helper.make_tensor_value_info(name, code, array.shape if shape is None else shape)


def parse(text, opset=18):
    """A model from a graph in ONNX's text form, which functions may follow."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "local": 1, "com.microsoft": 1]>'
    return onnx.parser.parse_model(header + text)


def run_onnxruntime(model, feeds):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def assert_same(outputs, expected, tolerance=1e-4):
    for got, want in zip(outputs, expected, strict=True):
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        if want.dtype.kind == "f":
            largest = np.abs(want[np.abs(want) < 1e4]).max(initial=0)
            np.testing.assert_allclose(got, want, tolerance, tolerance * largest)
        else:
            np.testing.assert_array_equal(got, want)
