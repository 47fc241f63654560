"""The interface of a target. Provisional."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Protocol

from iree_py.hal.compiled import CompiledExecutable, Variant
from iree_py.ir.core import Op


class Target(Protocol):
    def variants(self, cpus: Sequence[str]) -> list[Variant]:
        """The variants to build, given the user's `cpus` option. Raises CompileError."""

    def compile(
        self, executables: Sequence[Op], variant: Variant, advance: Callable[[], None]
    ) -> Sequence[CompiledExecutable | None]:
        """Compile each `flow.executable`, calling `advance` as each one is done.

        None stands for the code of the variant that this one extends, which was listed earlier.
        """
