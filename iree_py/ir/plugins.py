"""Dialects from other packages. docs/dialects.md is the tutorial.

An entry point in the group `iree_py.dialects` gives a dialect's name and its module. Importing the
module declares the ops and any ONNX operators. Its `PASSES` lower the ops to the tensor dialect.
"""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING

from iree_py.errors import CompileError
from iree_py.ir.core import Module

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

    from iree_py.ir.passes import Pass

GROUP = "iree_py.dialects"


@cache
def installed() -> dict[str, EntryPoint]:
    from importlib.metadata import entry_points  # slow to import, and the runtime never needs it

    return {entry.name: entry for entry in entry_points(group=GROUP)}


def load(dialect: str) -> tuple[Pass, ...]:
    """Import an installed dialect, and return its passes."""
    entry = installed()[dialect]
    try:
        return tuple(entry.load().PASSES)
    except Exception as error:
        package = entry.dist.name if entry.dist else entry.value
        raise CompileError(
            f"The dialect {dialect!r} failed to load from {entry.value}: {error!r}."
            f" Mend or uninstall {package}."
        ) from error


def load_all() -> None:
    for dialect in installed():
        load(dialect)


def passes_for(module: Module) -> list[Pass]:
    """The passes of the installed dialects that `module` uses. They run before all others."""
    used = dict.fromkeys(op.name.partition(".")[0] for op in module.body.walk())
    return [function for dialect in used if dialect in installed() for function in load(dialect)]
