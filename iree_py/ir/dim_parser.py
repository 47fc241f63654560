"""Reads a dim expression as `dims.Expr` spells it: `(past + seq) // 3`, `min(n, "odd name")`."""

from __future__ import annotations

import json
import re
from collections import deque
from functools import lru_cache

from iree_py.ir import dims
from iree_py.ir.dims import Dim
from iree_py.ir.scanner import MAX_NESTING, TOO_DEEP

_TOKEN = re.compile(r'[0-9]{1,40}|[A-Za-z_]\w*|"(?:[^"\\]|\\.)*+"|//|\S', re.ASCII)
# Multiplying out, and proving one dim less than another, take more than linear time.
_MOST_TOKENS = 2000
_MOST_TERMS = 256


@lru_cache(1 << 12)
def parse_dim(text: str) -> Dim:
    """Raises ValueError, with the reason."""
    tokens = deque(_TOKEN.findall(text))
    if len(tokens) > _MOST_TOKENS:
        raise ValueError(f"it has more than {_MOST_TOKENS} tokens")
    tokens.append("")
    dim = _sum(tokens, 0)
    _expect(tokens, "")
    return dim


def _sum(tokens: deque[str], depth: int) -> Dim:
    total = _product(tokens, depth)
    while tokens[0] in ("+", "-"):
        sign = 1 if tokens.popleft() == "+" else -1
        total = total + sign * _product(tokens, depth)
    return total


def _product(tokens: deque[str], depth: int) -> Dim:
    left = _factor(tokens, depth)
    while tokens[0] in ("*", "//", "%"):
        operator = tokens.popleft()
        depth += operator != "*"  # each division wraps all that stands before it
        right = _factor(tokens, depth)
        if operator == "*":
            if len(dims.terms_of(left)) * len(dims.terms_of(right)) > _MOST_TERMS:
                raise ValueError(f"it multiplies out to more than {_MOST_TERMS} terms")
            left = left * right
        elif isinstance(right, int) and right < 0:
            raise ValueError("a divisor must not be negative")
        else:
            left = dims.floordiv(left, right) if operator == "//" else dims.mod(left, right)
    return left


def _factor(tokens: deque[str], depth: int) -> Dim:
    if depth >= MAX_NESTING:
        raise ValueError(TOO_DEEP)
    token = tokens.popleft()
    if token == "-":
        return -_factor(tokens, depth + 1)
    if token == "(":
        inner = _sum(tokens, depth + 1)
        _expect(tokens, ")")
        return inner
    if token in ("min", "max") and tokens[0] == "(":
        tokens.popleft()
        first = _sum(tokens, depth + 1)
        _expect(tokens, ",")
        second = _sum(tokens, depth + 1)
        _expect(tokens, ")")
        return dims.OPERATIONS[token](first, second)
    if token.isascii() and token.isdigit():
        return int(token)
    if token.isascii() and token.isidentifier():
        return dims.symbol(token)
    if token.startswith('"'):
        return dims.symbol(json.loads(token))
    raise ValueError(f"expected a number, a name or '('; got {_shown(token)}")


def _expect(tokens: deque[str], wanted: str) -> None:
    if (token := tokens.popleft()) != wanted:
        raise ValueError(f"expected {_shown(wanted)}; got {_shown(token)}")


def _shown(token: str) -> str:
    return repr(token) if token else "the end"
