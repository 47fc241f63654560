"""Runs every `tests/**/passes/*.mlir` file, in this process.

    // RUN: iree-py opt %s --passes a,b
    // RUN: not iree-py opt %s --passes c | filecheck %s --check-prefix ERROR

The output goes to `filecheck` even where the line doesn't say so. After `not`, the command must
fail, and its error is what is checked.
"""

import argparse
import contextlib
import io
import re
import shlex
from pathlib import Path

import pytest
from filecheck.matcher import Matcher
from filecheck.options import parse_argv_options

from iree_py.cli import opt
from iree_py.errors import Error
from iree_py.ir.parser import parse_module
from iree_py.ir.printer import print_module

TESTS = Path(__file__).parent
FILES = sorted(TESTS.glob("**/passes/*.mlir"))


def run_opt(words):
    parser = argparse.ArgumentParser()
    opt.add_arguments(parser)
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert opt.run(parser.parse_args(words)) == 0
    return output.getvalue()


def output_of(command):
    must_fail = command[0] == "not"
    assert command[must_fail : must_fail + 2] == ["iree-py", "opt"], command
    if must_fail:
        with pytest.raises(Error) as raised:
            run_opt(command[3:])
        return f"{raised.value}\n"
    output = run_opt(command[2:])
    for part in output.split("// -----\n"):
        assert print_module(parse_module(part), positions="--print-positions" in command) == part
    return output


def check(path, scratch):
    lines = re.findall(r"(?m)^// RUN:(.*)$", path.read_text(encoding="utf-8"))
    assert lines, "the file has no RUN line"
    for line in lines:
        command, _, checker = line.replace("%s", shlex.quote(str(path))).partition("|")
        output = output_of(shlex.split(command))
        scratch.write_text(output, encoding="utf-8")
        words = shlex.split(checker) or ["filecheck", str(path)]
        matcher = Matcher.from_opts(parse_argv_options([*words, "--input-file", str(scratch)]))
        matcher.stderr = io.StringIO()
        if matcher.run():
            pytest.fail(f"{matcher.stderr.getvalue()}\nThe output:\n{output}", pytrace=False)


@pytest.mark.parametrize("path", FILES, ids=lambda path: str(path.relative_to(TESTS)))
def test_pass(path, tmp_path):
    check(path, tmp_path / "output.mlir")


def test_a_check_that_does_not_match_fails(tmp_path):
    path = tmp_path / "wrong.mlir"
    path.write_text("// RUN: iree-py opt %s\nfunc.func @main() { return }\n// CHECK: absent\n")
    with pytest.raises(pytest.fail.Exception, match="absent"):
        check(path, tmp_path / "output.mlir")
