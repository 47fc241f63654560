"""Canonicalisation: local rewrites that are exact, and never make the program slower."""

from __future__ import annotations

from iree_py.ir.core import Module
from iree_py.tensor.passes import algebra, branches, indices, views, windows
from iree_py.tensor.rewriting import rewrite


def canonicalize(module: Module) -> None:
    """Compose views, apply exact identities, trim gathers and windows, inline known branches."""
    rewrite(module, *(each.PATTERNS for each in (views, algebra, indices, windows, branches)))
