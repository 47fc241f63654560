"""Writes JAX's own test harnesses as programs for `stablehlo_testdata.py`, with XLA's answers.

    pip install absl-py
    python -m tests.frontends.stablehlo_harnesses FOLDER [--all REGEX]

As in openxla/stablehlo's testdata, a file is named for its primitive and its operands' types, so
of the harnesses that differ only in attributes just one is kept, unless its name matches `--all`.
"""

import argparse
import re
from pathlib import Path

import jax
import numpy as np

from iree_py.element_types import ElementType
from iree_py.ir.attributes import Dense
from iree_py.ir.printer import print_attribute, print_type


def constant_function(name, arrays):
    constants = [Dense.of(np.asarray(array)) for array in arrays]
    types = ", ".join(print_type(constant.type) for constant in constants)
    lines = [
        f"    %c{i} = stablehlo.constant {print_attribute(c)}\n" for i, c in enumerate(constants)
    ]
    results = ", ".join(f"%c{i}" for i in range(len(constants)))
    body = f"{''.join(lines)}    return {results}{' : ' * bool(types)}{types}"
    return f"  func.func private @{name}() -> ({types}) {{\n{body}\n  }}\n", types


def program(function, inputs):
    lowered = jax.jit(function, keep_unused=True).lower(*inputs)
    outputs = jax.tree.leaves(lowered.compile()(*inputs))
    head, _, tested = lowered.as_text().replace("public @main", "private @tested").partition("{\n")
    given, given_types = constant_function("inputs", inputs)
    expected, types = constant_function("expected", outputs)
    arguments = ", ".join(f"%0#{i}" for i in range(len(inputs)))
    call = f"    %0:{len(inputs)} = call @inputs() : () -> ({given_types})\n" if inputs else ""
    results = ", ".join(f'{type} {{jax.result_info = ""}}' for type in types.split(", "))
    return (
        f"{head}{{\n  func.func public @main() -> ({results}) {{\n{call}"
        f"    %1:{len(outputs)} = call @tested({arguments}) : ({given_types}) -> ({types})\n"
        f"    return {', '.join(f'%1#{i}' for i in range(len(outputs)))} : {types}\n  }}\n"
        f"{given}{expected}{tested}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--all", default="^$", help="keep every harness of these primitives")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    jax.config.update("jax_enable_x64", True)
    from jax._src.internal_test_util.test_harnesses import all_harnesses

    for number, harness in enumerate(all_harnesses):
        if re.search(r"random|rng|fft|complex|float8|int4\b", harness.fullname.lower()):
            continue
        if not harness.filter("cpu"):
            continue
        try:
            inputs = harness.dyn_args_maker(np.random.RandomState(number))
            words = [harness.group_name]
            for array in map(np.asarray, inputs):
                words += [ElementType.of(array.dtype).numpy_name, *map(str, array.shape)]
            if re.search(arguments.all, harness.group_name):
                words.append(f"n{number}")
            path = arguments.folder / f"{'_'.join(words)}.mlir"
            if not path.exists():
                path.write_text(program(harness.dyn_fun, inputs))
        except Exception as error:
            print(f"skipped {harness.fullname[:80]}: {error!r:.100}")


if __name__ == "__main__":
    main()
