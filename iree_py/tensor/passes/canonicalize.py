"""Canonicalisation: local rewrites that are exact, and never make the program slower."""

from __future__ import annotations

from iree_py.ir.core import Module
from iree_py.tensor.passes import algebra, branches, indices, views
from iree_py.tensor.rewriting import rewrite


def canonicalize(module: Module) -> None:
    """Compose views, apply exact identities, simplify gathers, and inline known branches."""
    rewrite(module, views.PATTERNS, algebra.PATTERNS, indices.PATTERNS, branches.PATTERNS)
