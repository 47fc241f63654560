"""Runs a folder of programs in the form of openxla/stablehlo's `stablehlo/testdata`.

    python -m tests.frontends.stablehlo_testdata FOLDER [--evaluate] [--match REGEX] [--every N]

Each program's inputs are turned from constants into run-time arguments. Those with complex or
quantised types, an FFT or random numbers are left out. `stablehlo_harnesses.py` can fill a folder.
"""

import argparse
import re
import sys
import tempfile
from collections import Counter
from pathlib import Path

import ml_dtypes
import numpy as np

import iree_py
from iree_py.errors import CompileError
from iree_py.frontends import import_model
from iree_py.tensor.evaluator import evaluate

OUT_OF_SCOPE = re.compile(r"complex<|!quant|stablehlo\.(fft|rng)|threefry|@_?random|@_uniform")


def mismatch(got, want):
    """Why `got` is wrong, or None.

    Integers must be exact. Floats must be within 1e-3 of their value (2 units in the last place
    for 16 bits), plus 2e-6 of the largest magnitude.
    """
    got, want = np.asarray(got), np.asarray(want)
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return f"got {got.dtype}{list(got.shape)}, not {want.dtype}{list(want.shape)}"
    wrong = got != want
    if "float" in want.dtype.name:
        info = ml_dtypes.finfo(want.dtype)
        with np.errstate(all="ignore"):
            x, y = got.astype(np.float64), want.astype(np.float64)
            size = np.where(np.isfinite(y), abs(y), 0)
            unit = 2 ** np.floor(np.log2(np.maximum(size, float(info.tiny)))) * float(info.eps)
            allowed = (2 * unit if info.bits == 16 else 1e-3 * size) + 2e-6 * size.max(initial=0)
            wrong = wrong & ~(abs(x - y) <= allowed) & ~(np.isnan(x) & np.isnan(y))
    if not wrong.any():
        return None
    return f"{wrong.sum()} of {wrong.size} differ, as {got[wrong][0]} for {want[wrong][0]}"


def with_arguments(text):
    """The program with `@inputs` as the arguments of `@main`, and without its checks."""
    text = re.sub(r"(?m)^.*custom_call @check\..*\n", "", text)
    call = re.search(r"(?m)^ *(%\w+)(:\d+)? = (?:func\.)?call @inputs\(\) : \(\) -> (.*)\n", text)
    if call is None:
        return text
    head, tail = text[: call.start()], text[call.end() :]
    body, end, rest = tail.partition("\n  }\n")
    body = re.sub(rf"{call[1]}\b(?:#(\d+))?", lambda use: f"%input{use[1] or 0}", body)
    types = re.findall(r"tensor<[^>]*>", call[3])
    arguments = ", ".join(f"%input{i}: {type}" for i, type in enumerate(types))
    return head.replace("@main()", f"@main({arguments})") + body + end + rest


def constants(text, function, scratch):
    found = re.search(rf"(?ms)^  func.func private @{function}\(.*?^  }}$", text)
    if found is None:
        return []
    scratch.write_text(found[0].replace(f"@{function}", "@main"))
    return evaluate(import_model(scratch), [])


def run_compiled(path, inputs):
    with iree_py.Session(iree_py.compile(path), devices=["cpu"]) as session:
        return list(session.run(inputs).values())


def run_evaluator(path, inputs):
    return evaluate(import_model(path), inputs)


def verdict(text, run, scratch):
    """One of right, refused and wrong, with the reason."""
    try:
        inputs, expected = (constants(text, name, scratch) for name in ("inputs", "expected"))
        scratch.write_text(with_arguments(text))
        outputs = run(scratch, inputs)
    except CompileError as error:
        return "refused", str(error).partition("\n")[0]
    except Exception as error:
        return "wrong", repr(error)
    reasons = [mismatch(*pair) for pair in zip(outputs, expected, strict=True)]
    return next((("wrong", reason) for reason in reasons if reason), ("right", ""))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--evaluate", action="store_true", help="use the evaluator; don't compile")
    parser.add_argument("--match", default="", help="only the files whose names match this")
    parser.add_argument("--every", type=int, default=1, help="only every Nth file")
    arguments = parser.parse_args()
    paths = [
        p for p in sorted(arguments.folder.glob("*.mlir")) if re.search(arguments.match, p.name)
    ]
    run, counts = run_evaluator if arguments.evaluate else run_compiled, Counter()
    with tempfile.TemporaryDirectory() as folder:
        for path in paths[:: arguments.every]:
            text = path.read_text()
            if OUT_OF_SCOPE.search(text) or re.match(r"random_|rng_|prng|fft", path.name):
                continue
            outcome, reason = verdict(text, run, Path(folder, "program.mlir"))
            counts[outcome] += 1
            if reason:
                print(f"{outcome:8} {path.name}: {reason[:200]}", flush=True)
    share = counts["right"] / max(counts.total(), 1)
    totals = ", ".join(f"{counts[outcome]} {outcome}" for outcome in ("right", "refused", "wrong"))
    print(f"{totals}: {share:.1%} right")
    return 0 if share >= 0.9 and not counts["wrong"] else 1


if __name__ == "__main__":
    sys.exit(main())
