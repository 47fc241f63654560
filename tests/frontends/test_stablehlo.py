"""JAX programs, exported as StableHLO, against JAX."""

import io
import itertools
import subprocess
import sys

import numpy as np
import pytest

import iree_py
from iree_py.compiler import lower
from iree_py.frontends import import_model
from iree_py.tensor.evaluator import evaluate
from tests.frontends import stablehlo_testdata
from tests.frontends.stablehlo_testdata import mismatch

RANDOM = np.random.default_rng(0)


@pytest.fixture(scope="module", autouse=True)
def jax(missing):
    try:
        import jax
    except ImportError:
        missing("jax is not installed")
    return jax


def normal(*shape):
    return (RANDOM.normal(size=shape) / np.sqrt(shape[0])).astype("f4")


def export(jax, function, *shapes, dtype="f4", **options):
    """A shape is a string such as "batch, 4"."""
    scope = jax.export.SymbolicScope()
    specs = [jax.ShapeDtypeStruct(jax.export.symbolic_shape(s, scope=scope), dtype) for s in shapes]
    return jax.export.export(jax.jit(function), **options)(*specs)


def assert_matches(jax, model, function, *cases):
    with iree_py.Session(iree_py.compile(model), devices=["cpu"]) as session:
        for case in cases:
            wanted = jax.tree.leaves(jax.jit(function)(*case))
            for got, want in zip(session.run(jax.tree.leaves(case)).values(), wanted, strict=True):
                np.testing.assert_allclose(got, want, rtol=1e-3, atol=1e-4, strict=True)


def transformer(jax):
    jnp, width, heads = jax.numpy, 32, 4
    table, places = normal(50, width), normal(16, width)
    layers = [
        [*(normal(width, width) for _ in range(4)), normal(width, 64), normal(64, width)]
        for _ in range(2)
    ]

    def norm(x):
        return (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)

    def forward(tokens):
        batch, length = tokens.shape
        x = jnp.asarray(table)[tokens] + jnp.asarray(places)[:length]
        for *projections, out, up, down in layers:
            q, k, v = ((norm(x) @ w).reshape(batch, length, heads, -1) for w in projections)
            scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / np.sqrt(8)
            weights = jax.nn.softmax(jnp.where(jnp.tri(length, dtype=bool), scores, -1e9))
            x += jnp.einsum("bhqk,bkhd->bqhd", weights, v).reshape(x.shape) @ out
            x += jax.nn.gelu(norm(x) @ up, approximate=False) @ down
        logits = norm(x) @ table.T
        return {"logits": logits, "next": logits[:, -1].argmax(-1)}

    return forward


@pytest.mark.slow
def test_a_transformer_with_a_symbolic_batch(jax):
    forward = transformer(jax)
    cases = [[RANDOM.integers(0, 50, (batch, 12), "i4")] for batch in (1, 5)]
    assert_matches(jax, export(jax, forward, "batch, 12", dtype="i4"), forward, *cases)


def test_a_transformer_gets_the_tuned_ops(jax):
    module = lower(export(jax, transformer(jax), "batch, 12", dtype="i4"), "tensor")
    names = [op.name for op in module.body.walk()]
    assert (names.count("tensor.attention"), names.count("tensor.normalize")) == (2, 5)
    assert module.main["input_names"] == ("tokens",)
    assert module.main["output_names"] == ("logits", "next")


@pytest.mark.slow
def test_a_convolutional_network_with_a_symbolic_image(jax):
    lax, first, depthwise, head = jax.lax, normal(8, 3, 3, 3), normal(8, 1, 3, 3), normal(8, 5)

    def forward(x):
        x = jax.nn.relu(lax.conv(x, first, (2, 2), [(1, 1), (1, 1)]))
        x = lax.reduce_window(x, -np.inf, lax.max, (1, 1, 2, 2), (1, 1, 2, 2), "VALID")
        x = lax.conv_general_dilated(x, depthwise, (1, 1), "SAME", feature_group_count=8)
        return jax.nn.log_softmax(jax.nn.silu(x).mean((2, 3)) @ head)

    cases = [normal(1, 3, 16, 12)], [normal(3, 3, 8, 12)]
    assert_matches(jax, export(jax, forward, "batch, 3, 4 * h, 12"), forward, *cases)


def test_a_scan_with_a_symbolic_length(jax):
    w, u = normal(3, 9), normal(9, 9)

    def forward(xs, h):
        return jax.lax.scan(lambda h, x: (jax.numpy.tanh(x @ w + h @ u),) * 2, h, xs)

    cases = [normal(7, 2, 3), normal(2, 9)], [normal(1, 4, 3), normal(4, 9)]
    assert_matches(jax, export(jax, forward, "steps, batch, 3", "batch, 9"), forward, *cases)


SYMBOLIC = {
    "halves": lambda jax, x: (x[::2], x[: x.shape[0] // 2], x[::-1], x[-1]),
    "running": lambda jax, x: (x.cumsum(0), jax.lax.cummax(x, 0, reverse=True)),
    "any body": lambda jax, x: jax.lax.reduce(abs(x), 0.0, jax.numpy.hypot, (0,)),
    "any window body": lambda jax, x: jax.lax.cumlogsumexp(x, 0),
    "order": lambda jax, x: (x.sort(0), x.argsort(0), x.argmin(0), jax.lax.top_k(x.T, 1)),
    "approximate": lambda jax, x: jax.lax.approx_min_k(x, 2),
    "pad": lambda jax, x: jax.lax.pad(x, 2.0, [(x.shape[0], -1, 1), (0, 0, 0)]),
    "window": lambda jax, x: jax.lax.dynamic_slice(x, (1, x.argmax()), (x.shape[0], 2)),
    "flat": lambda jax, x: (x.reshape(-1), jax.numpy.tile(x, (2, 1)), x / x.shape[0]),
    "chlo": lambda jax, x: (jax.lax.lgamma(x), jax.lax.asinh(x), jax.lax.erf(x)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SYMBOLIC)
def test_symbolic_sizes(jax, name):
    def function(x):
        return SYMBOLIC[name](jax, x)

    exported = export(jax, function, "n, 3")
    module = lower(exported, "tensor")
    for x in (normal(1, 3), normal(6, 3)):
        for got, want in zip(evaluate(module, [x]), jax.tree.leaves(exported.call(x)), strict=True):
            assert mismatch(got, want) is None


@pytest.mark.slow
def test_linear_algebra(jax):
    """Exported for a TPU, since for a CPU JAX calls LAPACK."""

    def function(x, y):
        square = x @ x.mT + np.eye(4, dtype="f4")
        flags = ("left_side", "lower", "transpose_a", "unit_diagonal")
        solutions = [
            jax.lax.linalg.triangular_solve(square + x, y, **dict(zip(flags, values, strict=True)))
            for values in itertools.product((False, True), repeat=4)
        ]
        return jax.lax.linalg.cholesky(square), jax.lax.linalg.cholesky(-square), solutions

    case = [normal(2, 4, 4) / 4, normal(2, 4, 4)]
    module = import_model(export(jax, function, "2, 4, 4", "2, 4, 4", platforms=["tpu"]))
    for got, want in zip(evaluate(module, case), jax.tree.leaves(function(*case)), strict=True):
        assert mismatch(got, want) is None


@pytest.mark.slow
def test_a_short_16_bit_window_rounds_as_xla_does(jax):
    x = np.array([256, 1, 1, 1, -256], jax.numpy.bfloat16)
    exported = export(jax, jax.lax.cumsum, "5", dtype=x.dtype)
    assert evaluate(import_model(exported), [x])[0].tolist() == exported.call(x).tolist()


def test_batch_norms(tmp_path):
    path = tmp_path / "model.mlir"
    path.write_text("""!x = tensor<5x2x3xf32>
      !v = tensor<2xf32>
      func.func @main(%x: !x, %scale: !v, %offset: !v) -> (!x, !x) {
        %y:3 = "stablehlo.batch_norm_training"(%x, %scale, %offset)
          {epsilon = 0.5 : f32, feature_index = 1} : (!x, !v, !v) -> (!x, !v, !v)
        %z = "stablehlo.batch_norm_inference"(%x, %scale, %offset, %y#1, %y#2)
          {epsilon = 0.5 : f32, feature_index = 1} : (!x, !v, !v, !v, !v) -> !x
        return %y#0, %z : !x, !x
      }""")
    x, scale, offset = normal(5, 2, 3), normal(2), normal(2)
    standard = (x - x.mean((0, 2), keepdims=True)) / np.sqrt(x.var((0, 2), keepdims=True) + 0.5)
    for got in evaluate(import_model(path), [x, scale, offset]):
        assert mismatch(got, standard * scale[:, None] + offset[:, None]) is None


def test_the_signature_is_in_jaxs_terms(jax):
    def function(params, unused, x):
        return x[: x.shape[0] // 2] * params["w"][0]

    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 3"), "f4")
    arguments = ({"w": [normal(3)]}, normal(2), x)
    module = iree_py.compile(
        jax.export.export(jax.jit(function), platforms=["tpu", "cpu"])(*arguments)
    )
    assert [item.name for item in module.inputs][::2] == ["params.w.0", "x"]
    assert [(item.name, item.dims) for item in module.outputs] == [("output0", ("(n // 2)", 3))]


def test_an_unused_input_keeps_its_place(jax):
    def function(unused, x):
        return -x

    assert_matches(jax, export(jax, function, "2", "3"), function, [normal(2), normal(3)])


def test_a_broken_shape_assertion_is_an_input_error(jax):
    module = import_model(export(jax, lambda x: x.reshape(2, -1), "2 * n"))
    with pytest.raises(iree_py.InputError, match="polymorphic shapes specification"):
        evaluate(module, [normal(5)])


@pytest.mark.parametrize(
    "form",
    [
        "pretty",
        "generic",
        *(pytest.param(f, marks=pytest.mark.slow) for f in ("portable", "bytecode")),
    ],
)
def test_files(jax, tmp_path, form):
    from jax.interpreters import mlir

    def function(x, y):
        return jax.lax.erf(x) + jax.lax.top_k(y, 3)[0] * jax.lax.acos(x / 9)

    exported, buffer = export(jax, function, "n, 3", "n, 5"), io.BytesIO()
    with mlir.make_ir_context():
        op = mlir.ir.Module.parse(exported.mlir_module()).operation
        op.write_bytecode(buffer)
        contents = {
            "pretty": exported.mlir_module().encode("utf-16"),
            "generic": op.get_asm(print_generic_op_form=True).encode(),
            "portable": exported.mlir_module_serialized,
            "bytecode": buffer.getvalue(),
        }
    path = tmp_path / ("model.mlir" if form in ("pretty", "generic") else "model.mlirbc")
    path.write_bytes(contents[form])
    module, case = import_model(path), [normal(2, 3), normal(2, 5)]
    assert mismatch(*evaluate(module, case), exported.call(*case)) is None
    with pytest.raises(iree_py.InputError):
        evaluate(module, [normal(2, 3), normal(3, 5)])


def program(tmp_path, arguments, body, result):
    path = tmp_path / "model.mlir"
    path.write_text(
        f"func.func @main({arguments}) -> {result} {{\n%y = {body}\nreturn %y : {result}\n}}"
    )
    return path


def test_chlo_that_no_export_has_expanded(tmp_path):
    row = "tensor<?xf32>"
    body = f"chlo.erf %x : {row} -> {row}\n%z = chlo.sinh %y : {row} -> {row}"
    path = program(tmp_path, f"%x: {row}", body, row)
    path.write_text(path.read_text().replace("return %y", "return %z"))
    (got,) = evaluate(import_model(path), [np.array([0, 9, -9], "f4")])
    np.testing.assert_allclose(got, np.sinh([0, 1, -1]), rtol=1e-6)


def test_a_sort_by_any_comparator(tmp_path):
    body = """"stablehlo.sort"(%x) ({ ^bb0(%a: tensor<f32>, %b: tensor<f32>):
        %gap = stablehlo.subtract %a, %b : tensor<f32>
        %zero = stablehlo.constant dense<0.0> : tensor<f32>
        %more = stablehlo.compare GT, %gap, %zero : (tensor<f32>, tensor<f32>) -> tensor<i1>
        stablehlo.return %more : tensor<i1>
    }) {dimension = 0 : i64} : (tensor<7x2xf32>) -> tensor<7x2xf32>"""
    x = normal(7, 2).round(1)
    (got,) = evaluate(
        import_model(program(tmp_path, "%x: tensor<7x2xf32>", body, "tensor<7x2xf32>")), [x]
    )
    np.testing.assert_array_equal(got, -np.sort(-x, 0))


@pytest.mark.parametrize(
    ("type", "dtype", "starts"),
    [
        ("ui64", "u8", [2**64 - 1, 2**63, 1]),
        ("ui8", "u1", [255, 0]),
        ("i64", "i8", [-(2**63), 2**63 - 1]),
    ],
)
def test_starts_clamp_in_each_of_two_nested_slices(tmp_path, type, dtype, starts):
    path = tmp_path / "model.mlir"
    path.write_text(f"""!start = tensor<{type}>
      func.func @main(%x: tensor<300xi32>, %i: !start) -> tensor<2xi32> {{
        %y = stablehlo.dynamic_slice %x, %i, sizes = [5]
          : (tensor<300xi32>, !start) -> tensor<5xi32>
        %z = stablehlo.dynamic_slice %y, %i, sizes = [2] : (tensor<5xi32>, !start) -> tensor<2xi32>
        return %z : tensor<2xi32>
      }}""")
    with iree_py.Session(iree_py.compile(path), devices=["cpu"]) as session:
        for start in starts:
            first = min(max(start, 0), 295) + min(max(start, 0), 3)
            (got,) = session.run([np.arange(300), np.array(start, dtype)]).values()
            assert got.tolist() == [first, first + 1]


def test_a_scatter_keeps_the_part_of_a_window_that_is_inside(tmp_path):
    body = """"stablehlo.scatter"(%x, %i, %u) ({ ^bb0(%a: tensor<i32>, %b: tensor<i32>):
        stablehlo.return %b : tensor<i32>
    }) {scatter_dimension_numbers = #stablehlo.scatter<update_window_dims = [1],
        scatter_dims_to_operand_dims = [0], index_vector_dim = 1>}
    : (tensor<4xi32>, tensor<3x1xi64>, tensor<3x2xi32>) -> tensor<4xi32>"""
    arguments = "%x: tensor<4xi32>, %i: tensor<3x1xi64>, %u: tensor<3x2xi32>"
    module = import_model(program(tmp_path, arguments, body, "tensor<4xi32>"))
    updates = np.arange(1, 7, dtype="i4").reshape(3, 2)
    (got,) = evaluate(module, [np.zeros(4, "i4"), np.array([[-1], [3], [2**63 - 1]]), updates])
    assert got.tolist() == [2, 0, 0, 3]


@pytest.mark.parametrize(
    ("type", "body", "message"),
    [
        ("f32", "stablehlo.add %x, %z : T", r"(?s)model.mlir:2:24: use of undeclared.*\n {23}\^"),
        ("f32", "stablehlo.custom_call @magic(%x) : (T) -> T", r"supported: @magic \(.*mlir:2:6\)"),
        ("complex<f32>", "stablehlo.abs %x : T", "model.mlir"),
        ("f8E5M2", "stablehlo.abs %x : T", "a supported element type"),
        ("f32", "stablehlo.constant dense<" + "[" * 100_000, "levels deep"),
    ],
    ids=["syntax", "custom call", "complex", "float8", "nesting"],
)
def test_a_bad_program_is_explained(tmp_path, type, body, message):
    tensor = f"tensor<{type}>"
    with pytest.raises(iree_py.CompileError, match=message):
        import_model(program(tmp_path, f"%x: {tensor}", body.replace("T", tensor), tensor))


@pytest.mark.slow
def test_cut_bytecode_is_refused(jax, tmp_path):
    path = tmp_path / "model.mlirbc"
    path.write_bytes(export(jax, jax.lax.exp, "3").mlir_module_serialized[:-20])
    with pytest.raises(iree_py.CompileError, match="can't be read as StableHLO bytecode"):
        import_model(path)


@pytest.mark.slow
def test_a_missing_jax_is_named_with_its_install_command(tmp_path):
    path = program(tmp_path, "%x: tensor<f32>", "stablehlo.abs %x : tensor<f32>", "tensor<f32>")
    code = "import sys, iree_py; sys.modules['jaxlib'] = None; iree_py.compile(sys.argv[1])"
    child = subprocess.run([sys.executable, "-c", code, path], capture_output=True, text=True)
    assert "CompileError: Reading StableHLO needs jax" in child.stderr
    assert 'pip install ".[jax]"' in child.stderr


def test_the_testdata_runner_tells_right_from_wrong(tmp_path):
    from tests.frontends.stablehlo_harnesses import program

    text = program(lambda x, y: x * y, [normal(2), normal(2)])
    arguments = stablehlo_testdata.run_evaluator, tmp_path / "model.mlir"
    assert "@main(%input0" in stablehlo_testdata.with_arguments(text)
    assert stablehlo_testdata.verdict(text, *arguments)[0] == "right"
    assert stablehlo_testdata.verdict(text.replace("multiply", "add"), *arguments)[0] == "wrong"
