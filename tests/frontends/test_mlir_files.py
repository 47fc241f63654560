"""What all MLIR files share: our own stages as text, calls, and the options."""

import numpy as np
import pytest

import iree_py
from iree_py.compiler import lower
from iree_py.ir.printer import print_module

SOFTMAX = """
func.func @main(%x: tensor<?x4xf32>) -> (tensor<?x4xf32>, tensor<?x1xf32>) {
  %e = tosa.exp %x : (tensor<?x4xf32>) -> tensor<?x4xf32>
  %sum = tosa.reduce_sum %e {axis = 1 : i32} : (tensor<?x4xf32>) -> tensor<?x1xf32>
  %r = tosa.reciprocal %sum : (tensor<?x1xf32>) -> tensor<?x1xf32>
  %y = tosa.mul %e, %r : (tensor<?x4xf32>, tensor<?x1xf32>) -> tensor<?x4xf32>
  return %y, %sum : tensor<?x4xf32>, tensor<?x1xf32>
}
"""


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "model.mlir"
    path.write_text(SOFTMAX)
    return path


def test_the_printed_tensor_stage_compiles(path):
    path.write_text(print_module(lower(path, "tensor")))
    x = np.arange(8, dtype="f4").reshape(2, 4)
    with iree_py.Session(iree_py.compile(path), devices=["cpu"]) as session:
        y = session.run({"x": x})["output0"]
    np.testing.assert_allclose(y, np.exp(x) / np.exp(x).sum(1, keepdims=True), rtol=1e-5)


@pytest.mark.parametrize("printed", [False, True])
def test_options_apply(path, printed):
    if printed:
        path.write_text(print_module(lower(path, "tensor")))
    module = iree_py.compile(path, dims={"x_0": 3}, outputs=["output1"])
    assert [(item.name, item.dims) for item in module.outputs] == [("output1", (3, 1))]


def test_a_later_stage_is_refused(path):
    path.write_text(print_module(lower(path, "flow")))
    with pytest.raises(iree_py.CompileError, match="only the tensor stage"):
        iree_py.compile(path)


def test_text_that_names_weights_is_refused(path):
    path.write_text(
        'func.func @main() { %w = tensor.weight {key = "00", type = tensor<99xf32>}\n return %w }'
    )
    with pytest.raises(iree_py.CompileError, match="text doesn't hold weights"):
        iree_py.compile(path)


@pytest.mark.parametrize(
    ("first_type", "attributes", "message"),
    [
        ("tensor<2xf32>", 'input_names = ["a", "a"]', "no name may be given twice"),
        ("tensor<2xf32>", 'output_names = ["a", "a"]', "no name may be given twice"),
        ('tensor<?xf32, ["2 * n"]>', "", "the whole of some argument's dim; got n"),
    ],
)
def test_a_signature_that_no_request_could_fill_is_refused(path, first_type, attributes, message):
    arguments = f"%x: {first_type}, %y: tensor<2xf32>"
    path.write_text(f"func.func @main({arguments}) attributes {{{attributes}}} {{ return %x, %y }}")
    with pytest.raises(iree_py.CompileError, match=message):
        iree_py.compile(path)


def test_a_comment_does_not_choose_the_front_end(path):
    text = print_module(lower(path, "tensor"))
    path.write_text(f"// jax.result_info, and %0 = stablehlo.abs\n{text}")
    assert print_module(lower(path, "tensor")) == text


@pytest.mark.parametrize(("levels", "calls", "last"), [(3, 1, 0), (200, 1, None), (40, 2, None)])
def test_calls_that_cannot_be_inlined_are_refused(path, levels, calls, last):
    """Recursive ones, very deep ones, and ones that double at each level."""

    def function(number, callee):
        call = f"call @f{callee}(%x) : (tensor<f32>) -> tensor<f32>\n" * calls
        body = f"%y = tosa.exp %x : tensor<f32>\n{'' if callee is None else call}"
        return f"func.func @f{number}(%x: tensor<f32>) {{ {body} return %y }}\n"

    path.write_text("".join(function(i, i + 1) for i in range(levels)) + function(levels, last))
    with pytest.raises(iree_py.CompileError, match="Calls are inlined"):
        iree_py.compile(path)
