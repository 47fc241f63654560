"""The printer and the parser: what goes in comes out, and bad text gets a caret."""

import struct

import numpy as np
import pytest

from iree_py.element_types import BOOL, F32, I64, ElementType
from iree_py.ir import dims
from iree_py.ir.attribute_parser import AttributeParser
from iree_py.ir.attributes import Dense
from iree_py.ir.core import Location
from iree_py.ir.parser import parse_module
from iree_py.ir.printer import print_attribute, print_module
from iree_py.ir.scanner import MAX_NESTING, ParseError, Scanner
from iree_py.ir.types import DialectType, TensorType
from tests.random_graphs import random_graph

ODD_NAMES = [
    "a b",
    'q"uote',
    "back\\slash",
    "new\nline\t\0\x7f",
    "länge/名前",
    "\ud800",
    "//",
    "",
    "x>y",
]
N, M = dims.symbol("n"), dims.symbol("min")
DIMS = [
    N,
    2 * N * M - 3,
    (N - 1) // 2 + 1,
    N % M,
    dims.minimum(N, M + 1),
    -N,
    dims.maximum(5 - N, 0),
]
DIMS += [dims.symbol(name) * 2 for name in ODD_NAMES]


def round_trip(attribute):
    scanner = Scanner(print_attribute(attribute), "test")
    result = AttributeParser(scanner).attribute()
    assert scanner.at_end
    return result


def function(body, arguments="%x: tensor<2xf32>"):
    return f"func.func @main({arguments}) {{\n  {body}\n  return\n}}"


@pytest.mark.parametrize(
    "attribute",
    [
        *(True, False, 0, -7, 2**64, 1.0, 1e-5, 1e300, 5e-324, (), ((1, "a"), (), (2.5, True))),
        *ODD_NAMES,
        *DIMS,
        *ElementType,
        TensorType((), BOOL),
        TensorType((0, 1, *DIMS), F32),
        DialectType("stream.timepoint"),
        DialectType("stream.resource", ("arena", N * 4, TensorType((N,), I64))),
    ],
    ids=ascii,
)
def test_attributes_round_trip(attribute):
    result = round_trip(attribute)
    assert (result, type(result)) == (attribute, type(attribute))


@pytest.mark.parametrize("bits", ["8000000000000000", "7ff8000000000123", "fff0000000000000"])
def test_a_float_keeps_its_bits(bits):
    (number,) = struct.unpack(">d", bytes.fromhex(bits))
    assert struct.pack(">d", round_trip(number)).hex() == bits


@pytest.mark.parametrize("element", ElementType, ids=str)
def test_constants_of_any_bits_round_trip(element):
    random = np.random.default_rng(0)
    for shape in [(), (1,), (0,), (2, 0), (3, 1, 2), (8, 16), (300,)]:
        size = int(np.prod(shape)) * element.size
        data = random.integers(0, 2 if element is BOOL else 256, size, np.uint8).tobytes()
        for dense in (Dense(shape, element, data), Dense(shape, element, b"\x01" * size)):
            assert round_trip(dense) == dense


def test_special_floats_keep_their_bits_in_a_constant():
    dense = Dense.of(np.array([0x80000000, 0, 0x7F800001, 0xFFC00000, 1], "u4").view("f4"))
    assert round_trip(dense) == dense


@pytest.mark.parametrize("name", ODD_NAMES, ids=ascii)
def test_locations_round_trip(name):
    module = parse_module(function("%y = tensor.iota {size = 2}"))
    module.main.regions[0].first.location = location = Location(name, name + ".mlir", 3, 9)
    again = parse_module(print_module(module, positions=True))
    assert again.main.regions[0].first.location == location


@pytest.mark.parametrize("seed", range(10))
def test_random_graphs_round_trip(seed):
    module = random_graph(seed).module
    again = parse_module(print_module(module))
    for old, new in zip(module.body.walk(), again.body.walk(), strict=True):
        assert (old.name, repr(old.attributes)) == (new.name, repr(new.attributes))
        assert [value.type for value in old.results] == [value.type for value in new.results]
    assert print_module(again) == print_module(module)


def test_mlir_reads_our_text_and_we_read_what_it_prints(missing):
    try:
        from jaxlib.mlir import ir
    except ImportError:
        missing("jax is not installed")
    with ir.Context() as context:
        context.allow_unregistered_dialects = True
        for seed in range(10):
            module = random_graph(seed).module
            theirs = ir.Module.parse(print_module(module).replace('"func.', '"our_func.'))
            text = theirs.operation.get_asm(print_generic_op_form=True)
            again = parse_module(text.replace('"our_func.', '"func.'))
            for old, new in zip(module.body.walk(), again.body.walk(), strict=True):
                assert (old.name, old.attributes) == (new.name, new.attributes)


def test_an_error_has_the_file_line_column_and_a_caret():
    with pytest.raises(ParseError) as raised:
        parse_module(function('%y = tensor.map %x, %z {function = "add"}'), "a.mlir")
    assert str(raised.value).splitlines() == [
        "a.mlir:2:23: %z is not defined before this use",
        '  %y = tensor.map %x, %z {function = "add"}',
        "                      ^",
    ]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("%y = tensor.iotta {size = 2}", "Did you mean 'tensor.iota'"),
        ("%y = toy.add %x", "no installed package has a dialect named 'toy'"),
        ("%y = tensor.iota {sise = 2}", "Did you mean 'size'"),
        ("%y = tensor.iota", "needs the attribute 'size'"),
        ("%y = tensor.iota {size = 2.0}", "size must be of type Dim; got 2.0"),
        ("%y = tensor.iota {size = -2}", "a size must be from 0"),
        ("%y = tensor.iota {size = 2, size = 2}", "given twice"),
        ('%y = tensor.iota {size = #dim<"n +">}', "not a dim expression"),
        ('%y = tensor.iota {size = #dim<"n">}', "2:8: tensor.iota: every symbol must be defined"),
        ("%y = tensor.iota {size = 2} : tensor<3xi64>", r"the result must be i64\[2\]"),
        ("%y = tensor.iota {size = 2} : tensor<?xi64>", r"each \? needs a dim"),
        ("%y = tensor.iota {size = 2} : tensor<2xi7>", "a supported element type"),
        ("%x = tensor.iota {size = 2}", "%x is defined twice"),
        ("%y:2 = tensor.iota {size = 2}", "1 results, but 2 names"),
        ("%y = tensor.cast %x {to = i8} : (tensor<f32>) -> tensor<i8>", "types of the operands"),
        ("%y = tensor.constant {value = dense<[1, 2]> : tensor<3xi8>}", "needs 3 elements"),
        ("%y = tensor.constant {value = dense<[[1], 2]> : tensor<2xi8>}", "must be nested as"),
        ("%y = tensor.constant {value = dense<256> : tensor<i8>}", "does not fit in i8"),
        ("%y = tensor.constant {value = dense<0> : tensor<999999x999999xi8>}", "at most"),
        ('%y = tensor.iota {size = 2} loc("\\q")', "an escape must be"),
        ("return\n^bb1:", "only one block"),
    ],
)
def test_bad_text_is_explained(body, message):
    with pytest.raises(ParseError, match=message):
        parse_module(function(body))


@pytest.mark.parametrize(
    ("before", "opening"),
    [
        ("", "module {"),
        ("", '"control.if"() ({'),
        ("#a = ", "["),
        ("#a = dense<", "["),
        ("!a = ", "!b.c<"),
        ("#a = ", "array<i8: "),
        ("#a = ", "loc("),
    ],
)
def test_deep_nesting_is_refused(before, opening):
    with pytest.raises(ParseError, match=f"at most {MAX_NESTING} levels"):
        parse_module(before + opening * 100_000)


@pytest.mark.parametrize(
    ("dim", "message"),
    [
        ("(" * 100 + "n" + ")" * 100, "levels"),
        (" * ".join(f"(a{i} + 1)" for i in range(40)), "terms"),
    ],
)
def test_a_monstrous_dim_is_refused(dim, message):
    with pytest.raises(ParseError, match=message):
        parse_module(f'#a = #dim<"{dim}">')


def test_nesting_within_the_limit_works():
    body = "control.yield"
    for _ in range(MAX_NESTING // 2 - 2):
        body = f"control.if %go ({{ {body} }}, {{ control.yield }})\ncontrol.yield"
    text = print_module(
        parse_module(function(body.removesuffix("control.yield"), "%go: tensor<i1>"))
    )
    assert print_module(parse_module(text)) == text
