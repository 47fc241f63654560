import itertools
import random

import pytest

from iree_py.ir import dims
from iree_py.ir.dims import symbol

batch, seq, past = symbol("batch"), symbol("seq"), symbol("past")


def test_normal_form_proves_a_reshape():
    assert batch * (past + seq) * 64 == 64 * seq * batch + past * batch * 64
    assert (batch * seq * 384) // (batch * 12 * 32) == seq
    assert (batch * (past + seq)) // (past + seq) == batch
    assert (seq - 1) // 2 + 1 == (seq + 1) // 2
    assert ((seq + 1) // 2 + 1) // 2 == (seq + 3) // 4
    assert seq - seq == 0


def test_min_and_max_use_that_symbols_are_not_negative():
    assert dims.minimum(seq, past + seq) == seq
    assert dims.maximum(seq + 1, 1) == seq + 1
    assert dims.minimum(dims.minimum(512, seq), 600) == dims.minimum(seq, 512)
    assert str(dims.minimum(seq, 512)) == "min(512, seq)"


def test_bounded_indices_split_and_rejoin():
    row, column, lane = symbol("row", batch), symbol("column", past + seq), symbol("lane", 8)
    flat = row * (past + seq) + column
    assert (flat // (past + seq), flat % (past + seq)) == (row, column)
    block = symbol("block", 96)
    assert (8 * block + lane) // 64 == block // 8
    assert (8 * block + lane) % 64 == 8 * (block % 8) + lane
    pixel = symbol("pixel", batch * seq * past)
    parts = pixel // past // seq, pixel // past % seq, pixel % past
    assert dims.recombine((parts[0] * seq + parts[1]) * past + parts[2]) == pixel
    assert dims.provably_le(pixel // (seq * past) + 1, batch)


def random_expression(rng, depth):
    """A dim, and the same expression as a Python function that simplifies nothing."""
    if depth == 0:
        leaf = rng.choice([symbol("a"), symbol("b"), symbol("i", symbol("a")), symbol("j", 4), 0])
        if leaf == 0:
            number = rng.choice([-3, -1, 0, 1, 2, 4, 6, 8])
            return number, lambda values: number
        return leaf, lambda values: values[str(leaf)]
    x, f = random_expression(rng, depth - 1)
    y, g = random_expression(rng, rng.randrange(depth))
    divisor, d = rng.choice(
        [
            (2, lambda v: 2),
            (8, lambda v: 8),
            (symbol("a"), lambda v: v["a"]),
            (4 * symbol("a"), lambda v: 4 * v["a"]),
            (symbol("a") + symbol("b"), lambda v: v["a"] + v["b"]),
        ]
    )
    return rng.choice(
        [
            lambda: (x + y, lambda v: f(v) + g(v)),
            lambda: (x - y, lambda v: f(v) - g(v)),
            lambda: (x * y, lambda v: f(v) * g(v)),
            lambda: (dims.floordiv(x, divisor), lambda v: f(v) // d(v)),
            lambda: (dims.mod(x, divisor), lambda v: f(v) % d(v)),
            lambda: (dims.minimum(x, y), lambda v: min(f(v), g(v))),
            lambda: (dims.maximum(x, y), lambda v: max(f(v), g(v))),
        ]
    )()


@pytest.mark.parametrize("seed", range(4))
def test_simplifying_never_changes_a_value(seed):
    rng = random.Random(seed)
    for _ in range(150):
        dim, reference = random_expression(rng, 4)
        dim = dims.recombine(dim)
        for a, b, j in itertools.product((1, 2, 5), (0, 1, 9), (0, 3)):
            values = {"a": a, "b": b, "i": rng.randrange(a), "j": j}
            assert dims.evaluate(dim, values) == reference(values), (dim, values)
