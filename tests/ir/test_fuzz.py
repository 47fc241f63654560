"""Mutated text is read, or refused with one of our own errors. For a longer run:

python -m tests.ir.test_fuzz COUNT
"""

import contextlib
import random
import re
import sys
from collections import Counter
from functools import cache
from pathlib import Path

from iree_py.errors import CompileError
from iree_py.frontends import ImportOptions, tosa
from iree_py.frontends.mlir import tensor_text
from iree_py.ir.parser import parse_module
from iree_py.ir.printer import print_module
from iree_py.ir.verifier import verify
from tests.frontends import test_tosa
from tests.random_graphs import random_graph

TOKEN = re.compile(r'[%#!@^]?[\w.]+|"[^"\n]{,20}"|\s+|.')
ODD_TOKENS = [
    *"(){}[]<>,:=?*-\"\\\0\né٣\ud800",
    *("-1", "0", "1e999", "0x", "0xFFFFFFFFFFFFFFFFFF", "9" * 18, "9" * 5000, "1.5", "true", "[]"),
    *("loc(", "loc(#a)", "#a = ", "!t", "->", "{-#", "#-}", "//", "^bb1:", "%0#1", "%0:2", "f32"),
    *('#dim<"n // 0">', '"n"', "dense<>", "array<i64>", "tensor<*xf32>", "tuple<>", "module {"),
]  # fmt: skip


@cache
def samples():
    """Each is a list of tokens. Ours are apart from TOSA's, since the readers differ."""
    files = sorted(Path(__file__).parents[1].glob("**/passes/*.mlir"))
    ours = [part for path in files for part in path.read_text("utf-8").split("// -----")]
    ours = [re.sub(r"(?m)^ *//.*\n", "", text) for text in ours]
    ours += [print_module(random_graph(seed, steps=3).module) for seed in range(8)]
    theirs = [test_tosa.program(*case) for case in test_tosa.CASES]
    return [[TOKEN.findall(text) for text in texts] for texts in (ours, theirs)]


def mutated(generator, corpus):
    tokens = list(generator.choice(corpus))
    for _ in range(generator.choice([1, 1, 1, 2, 5])):
        place, donor = generator.randrange(len(tokens)), generator.choice(corpus)
        start, length = generator.randrange(len(donor)), generator.randrange(1, 12)
        # A token of the same kind often leaves the syntax whole, and so reaches the later checks.
        alike = [t for t in donor if t[0] == tokens[place][0] or (t + tokens[place]).isdigit()]
        span, replacement = generator.choice(
            [
                (1, [generator.choice(alike or donor)]),
                (1, [generator.choice(alike or donor)]),
                (1, [generator.choice(ODD_TOKENS)]),
                (0, [generator.choice(ODD_TOKENS)]),
                (0, donor[start : start + length]),
                (length, [" "]),
            ]
        )
        tokens[place : place + span] = replacement
    return "".join(tokens)


def outcome(seed):
    is_tosa = seed % 2
    text = mutated(random.Random(seed), samples()[is_tosa])
    try:
        if is_tosa:
            module = tosa.import_text(text, "fuzz.mlir", ImportOptions())
        else:
            printed = print_module(parse_module(text))
    except CompileError:
        return "refused"
    if is_tosa:
        verify(module)
        printed = print_module(module)
    assert print_module(parse_module(printed)) == printed
    with contextlib.suppress(CompileError):
        tensor_text.import_text(printed, "fuzz.mlir", ImportOptions())
    return "read"


def test_mutated_text_gets_only_our_own_errors():
    counts = Counter(map(outcome, range(800)))
    assert min(counts["read"], counts["refused"]) > 50


if __name__ == "__main__":
    counts = Counter()
    for seed in range(int(sys.argv[1])):
        try:
            counts[outcome(seed)] += 1
        except Exception as error:
            counts["faults"] += 1
            print(f"seed {seed}: {error!r:.200}", flush=True)
    print(dict(counts))
    sys.exit(bool(counts["faults"]))
