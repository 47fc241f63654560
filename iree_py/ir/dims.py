"""Integer expressions over named symbols: tensor dims, and the indices inside kernels.

An expression is a polynomial over atoms, kept in one normal form, so `==` proves equality.
Symbols are never negative. Divisors are never negative, and dividing by zero gives zero.
"""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Literal, TypeAlias

Dim: TypeAlias = "int | Expr"
Shape: TypeAlias = "tuple[Dim, ...]"
Monomial: TypeAlias = "tuple[Atom, ...]"
AtomKind = Literal["symbol", "floordiv", "mod", "min", "max"]

_PROOF_DEPTH = 8
_CACHE_SIZE = 1 << 15
_LARGEST_MERGED = 1 << 31  # of two divisors made one; a larger might overflow where neither did


@dataclass(frozen=True, slots=True)
class Atom:
    """A factor that is not a polynomial. A symbol's one optional arg is its exclusive bound."""

    kind: AtomKind
    args: tuple[Dim, ...]
    name: str = ""
    text: str = field(init=False, compare=False)
    symbols: frozenset[str] = field(init=False, compare=False)

    def __post_init__(self) -> None:
        if self.kind == "symbol":
            plain = self.name.isascii() and self.name.isidentifier()
            text = self.name if plain else json.dumps(self.name)
            names = frozenset([self.name])
        else:
            names = symbols(*self.args)
            if self.kind in ("min", "max"):
                text = f"{self.kind}({self.args[0]}, {self.args[1]})"
            else:
                sign = "//" if self.kind == "floordiv" else "%"
                text = f"({_grouped(self.args[0])} {sign} {_grouped(self.args[1])})"
        object.__setattr__(self, "text", text)
        object.__setattr__(self, "symbols", names)

    def __hash__(self) -> int:
        return hash(self.text)


class Expr:
    """A sum of terms, at least one of which has a symbol. Plain numbers stay `int`."""

    __slots__ = ("symbols", "terms", "text")

    def __init__(self, terms: tuple[tuple[Monomial, int], ...]) -> None:
        self.terms = terms
        self.symbols: frozenset[str] = frozenset().union(
            *(atom.symbols for monomial, _ in terms for atom in monomial)
        )
        self.text = _spell(terms)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Expr) and self.terms == other.terms)

    def __hash__(self) -> int:
        return hash(self.text)

    def __repr__(self) -> str:
        return self.text

    def __add__(self, other: Dim) -> Dim:
        if not isinstance(other, int | Expr):
            return NotImplemented
        return self if other == 0 else _polynomial((*self.terms, *terms_of(other)))

    def __mul__(self, other: Dim) -> Dim:
        if not isinstance(other, int | Expr):
            return NotImplemented
        if other == 1:
            return self
        return _polynomial(
            (tuple(sorted(left + right, key=lambda atom: atom.text)), a * b)
            for left, a in self.terms
            for right, b in terms_of(other)
        )

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other if isinstance(other, int | Expr) else NotImplemented

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return floordiv(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return floordiv(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return mod(self, other)

    def __rmod__(self, other: Dim) -> Dim:
        return mod(other, self)


def symbol(name: str, below: Dim | None = None) -> Expr:
    """A value in [0, below). Only kernel indices have a bound; the dims in types have none."""
    return from_atom(Atom("symbol", () if below is None else (below,), name))


def from_atom(atom: Atom) -> Expr:
    return Expr((((atom,), 1),))


def terms_of(dim: Dim) -> tuple[tuple[Monomial, int], ...]:
    if isinstance(dim, Expr):
        return dim.terms
    return (((), dim),) if dim else ()


def as_atom(dim: Dim) -> Atom | None:
    match terms_of(dim):
        case (((atom,), 1),):
            return atom
    return None


def symbol_name(dim: Dim) -> str | None:
    """The name, if `dim` is one bare symbol."""
    atom = as_atom(dim)
    return atom.name if atom is not None and atom.kind == "symbol" else None


def symbols(*dims: Dim) -> frozenset[str]:
    return frozenset().union(*(dim.symbols for dim in dims if isinstance(dim, Expr)))


def product(dims: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for dim in dims:
        result = result * dim
    return result


def complexity(dim: Dim) -> int:
    """How many atoms it takes to write `dim`."""
    return sum(
        1 if atom.kind == "symbol" else 1 + sum(map(complexity, atom.args))
        for monomial, _ in terms_of(dim)
        for atom in monomial
    )


def substitute(dim: Dim, values: Mapping[str, Dim]) -> Dim:
    """Replace symbols by name, all at once, and simplify."""
    if isinstance(dim, int) or dim.symbols.isdisjoint(values):
        return dim

    def replace(atom: Atom) -> Dim:
        if atom.symbols.isdisjoint(values):
            return from_atom(atom)
        if atom.kind == "symbol":
            return values[atom.name]
        return OPERATIONS[atom.kind](*(substitute(arg, values) for arg in atom.args))

    return sum(factor * product(map(replace, monomial)) for monomial, factor in dim.terms)


def evaluate(dim: Dim, values: Mapping[str, int]) -> int:
    """The number that `dim` stands for. Raises KeyError for a symbol with no value."""
    if isinstance(dim, int):
        return dim
    total = 0
    for monomial, factor in dim.terms:
        for atom in monomial:
            if atom.kind == "symbol":
                factor *= values[atom.name]
            else:
                factor *= ON_INTEGERS[atom.kind](*(evaluate(arg, values) for arg in atom.args))
        total += factor
    return total


@lru_cache(_CACHE_SIZE)
def floordiv(dividend: Dim, divisor: Dim) -> Dim:
    if divisor == 0 or (isinstance(dividend, int) and isinstance(divisor, int)):
        return dividend // divisor if divisor else 0
    quotient, rest = _long_division(dividend, divisor)
    if rest == 0 or _in_range(rest, divisor):
        return quotient
    if split := _split_common_factor(rest, divisor):
        factor, multiple, _ = split
        return quotient + floordiv(multiple, floordiv(divisor, factor))
    offset = dict(terms_of(rest)).get((), 0)
    inner = as_atom(rest - offset)
    if inner and inner.kind == "floordiv" and (offset == 0 or isinstance(inner.args[1], int)):
        a, b = inner.args
        if all(abs(factor) <= _LARGEST_MERGED for _, factor in terms_of(b * divisor)):
            return quotient + floordiv(a + offset * b, b * divisor)
    return quotient + from_atom(Atom("floordiv", (rest, divisor)))


@lru_cache(_CACHE_SIZE)
def mod(dividend: Dim, divisor: Dim) -> Dim:
    if divisor == 0 or (isinstance(dividend, int) and isinstance(divisor, int)):
        return dividend % divisor if divisor else 0
    _, rest = _long_division(dividend, divisor)
    if rest == 0 or _in_range(rest, divisor):
        return rest
    if split := _split_common_factor(rest, divisor):
        factor, multiple, small = split
        return factor * mod(multiple, floordiv(divisor, factor)) + small
    return from_atom(Atom("mod", (rest, divisor)))


def ceildiv(dividend: Dim, divisor: Dim) -> Dim:
    return floordiv(dividend + divisor - 1, divisor)


def round_up(dim: Dim, multiple: Dim) -> Dim:
    return ceildiv(dim, multiple) * multiple


def minimum(a: Dim, b: Dim) -> Dim:
    if provably_le(a, b):
        return a
    return b if provably_le(b, a) else lesser(a, b)


def maximum(a: Dim, b: Dim) -> Dim:
    if provably_le(a, b):
        return b
    return a if provably_le(b, a) else greater(a, b)


def lesser(a: Dim, b: Dim) -> Dim:
    """`minimum` without the proofs, which are slow on deeply nested expressions."""
    if isinstance(gap := b - a, int):
        return a if gap >= 0 else b
    return from_atom(Atom("min", tuple(sorted((a, b), key=str))))


def greater(a: Dim, b: Dim) -> Dim:
    """`maximum` without the proofs."""
    if isinstance(gap := b - a, int):
        return b if gap >= 0 else a
    return from_atom(Atom("max", tuple(sorted((a, b), key=str))))


def clamp(dim: Dim, low: Dim, high: Dim) -> Dim:
    return minimum(maximum(dim, low), high)


def is_le(a: Dim, b: Dim) -> Dim:
    """1 where a <= b, else 0."""
    return clamp(b - a + 1, 0, 1)


def provably_le(a: Dim, b: Dim) -> bool:
    """True if a <= b for all values of the symbols. False means only "not proved"."""
    return _nonnegative(b - a, _PROOF_DEPTH)


def recombine(dim: Dim) -> Dim:
    """Turn `b * (a // b) + a % b` back into `a`, wherever that makes `dim` simpler."""
    for monomial, factor in terms_of(dim):
        for position, atom in enumerate(monomial):
            if atom.kind == "mod":
                a, b = atom.args
                others = _polynomial([(monomial[:position] + monomial[position + 1 :], factor)])
                candidate = dim + others * (a - b * floordiv(a, b) - from_atom(atom))
                if complexity(candidate) < complexity(dim):
                    return recombine(candidate)
    return dim


OPERATIONS: Mapping[str, Callable[[Dim, Dim], Dim]] = {
    "floordiv": floordiv,
    "mod": mod,
    "min": minimum,
    "max": maximum,
}
ON_INTEGERS: Mapping[str, Callable[[int, int], int]] = {
    "floordiv": lambda a, b: a // b if b else 0,
    "mod": lambda a, b: a % b if b else 0,
    "min": min,
    "max": max,
}


def _polynomial(terms: Iterable[tuple[Monomial, int]]) -> Dim:
    factors: dict[Monomial, int] = {}
    for monomial, factor in terms:
        factors[monomial] = factors.get(monomial, 0) + factor
    kept = [term for term in factors.items() if term[1]]
    if not any(monomial for monomial, _ in kept):
        return kept[0][1] if kept else 0
    kept.sort(key=lambda term: (-len(term[0]), [atom.text for atom in term[0]]))
    return Expr(tuple(kept))


def _spell(terms: tuple[tuple[Monomial, int], ...]) -> str:
    text = ""
    for monomial, factor in terms:
        parts = [atom.text for atom in monomial]
        if abs(factor) != 1 or not parts:
            parts.insert(0, str(abs(factor)))
        sign = (" - " if factor < 0 else " + ") if text else "-" * (factor < 0)
        text += sign + " * ".join(parts)
    return text


def _grouped(dim: Dim) -> str:
    return str(dim) if isinstance(dim, int) or as_atom(dim) else f"({dim})"


def _without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    rest = list(monomial)
    for atom in factors:
        if atom not in rest:
            return None
        rest.remove(atom)
    return tuple(rest)


def _long_division(dividend: Dim, divisor: Dim) -> tuple[Dim, Dim]:
    """A quotient and a rest, with dividend == quotient * divisor + rest."""
    lead, lead_factor = terms_of(divisor)[0]
    quotient: Dim = 0
    rest = dividend
    for monomial, _ in terms_of(dividend):
        factor = dict(terms_of(rest)).get(monomial, 0)
        others = _without(monomial, lead)
        if others is not None and (factor % lead_factor == 0 or not monomial):
            step = _polynomial([(others, factor // lead_factor)])
            quotient, rest = quotient + step, rest - step * divisor
    return (quotient, rest) if complexity(rest) <= complexity(dividend) else (0, dividend)


def _split_common_factor(dividend: Dim, divisor: Dim) -> tuple[Dim, Dim, Dim] | None:
    """(f, a, r) with dividend == f * a + r, 0 <= r < f, and f a factor of the divisor."""
    content = math.gcd(*(factor for _, factor in terms_of(divisor)))
    numbers = {math.gcd(content, factor) for _, factor in terms_of(dividend)}
    candidates: list[Dim] = [*sorted(numbers - {1}, reverse=True)]
    if isinstance(divisor, Expr) and len(divisor.terms) == 1:
        for monomial, factor in terms_of(dividend):
            if shared := tuple(atom for atom in divisor.terms[0][0] if atom in monomial):
                candidates.insert(0, _polynomial([(shared, math.gcd(content, factor))]))
    for candidate in candidates:
        multiple, small = _long_division(dividend, candidate)
        divides = _long_division(divisor, candidate)[1] == 0
        if divides and multiple != 0 and (small == 0 or _in_range(small, candidate)):
            return candidate, multiple, small
    return None


def _in_range(dim: Dim, limit: Dim) -> bool:
    return provably_le(dim + 1, limit) and provably_le(0, dim)


@lru_cache(_CACHE_SIZE)
def _nonnegative(dim: Dim, depth: int) -> bool:
    if isinstance(dim, int):
        return dim >= 0
    doubtful = {
        atom: None
        for monomial, factor in dim.terms
        for atom in monomial
        if factor < 0 or not _atom_nonnegative(atom)
    }
    if not doubtful and dim.terms[-1][1] > 0:
        return True
    if depth == 0:
        return False
    # Bounds mention simpler atoms, so the most complex ones go first.
    extremes = [atom for monomial, _ in dim.terms for atom in monomial if atom.kind != "symbol"]
    for atom in sorted({**doubtful, **dict.fromkeys(extremes)}, key=lambda a: -len(a.text))[:3]:
        if _holds_without(dim, atom, depth - 1):
            return True
    return False


def _holds_without(dim: Expr, atom: Atom, depth: int) -> bool:
    """Prove `dim >= 0` by putting a bound of `atom` in its place."""
    slope = _polynomial(
        (others, factor)
        for monomial, factor in dim.terms
        if (others := _without(monomial, (atom,))) is not None
    )
    if any(atom in monomial for monomial, _ in terms_of(slope)):
        return False
    rest = dim - slope * from_atom(atom)
    falls = _nonnegative(-slope, min(depth, 1))
    rises = not falls and _nonnegative(slope, min(depth, 1))
    if atom.kind in ("min", "max"):
        any_arg_bounds_it = falls if atom.kind == "min" else rises
        proofs = (_nonnegative(rest + slope * arg, depth) for arg in atom.args)
        return any(proofs) if any_arg_bounds_it else all(proofs)
    if falls and any(_nonnegative(rest + slope * top, depth) for top in _upper_bounds(atom)):
        return True
    if atom.kind == "floordiv" and isinstance(atom.args[1], int) and (falls or rises):
        a, b = atom.args  # a - b < b * (a // b) <= a, and `dim` is a whole number
        return _nonnegative(b * rest + slope * (a if falls else a - b + 1) + b - 1, depth)
    return False


def _upper_bounds(atom: Atom) -> Iterator[Dim]:
    if atom.kind in ("symbol", "mod") and atom.args:
        yield atom.args[-1] - 1
    elif atom.kind == "floordiv":
        top = _greatest(atom.args[0])
        if top != atom.args[0]:
            quotient, rest = _long_division(top + 1, atom.args[1])
            yield quotient - 1 if rest == 0 else floordiv(top, atom.args[1])


def _greatest(dim: Dim) -> Dim:
    """An upper bound of `dim`, from the bounds of the indices in it."""
    total: Dim = 0
    for monomial, factor in terms_of(dim):
        rises = factor > 0 and all(map(_atom_nonnegative, monomial))
        total += factor * product(
            next(_upper_bounds(atom), from_atom(atom)) if rises else from_atom(atom)
            for atom in monomial
        )
    return total


@lru_cache(_CACHE_SIZE)
def _atom_nonnegative(atom: Atom) -> bool:
    if atom.kind in ("symbol", "mod"):
        return True
    if atom.kind == "floordiv":
        return provably_le(0, atom.args[0])
    return (any if atom.kind == "max" else all)(provably_le(0, arg) for arg in atom.args)
