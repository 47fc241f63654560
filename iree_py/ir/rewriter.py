"""Applies local rewrite patterns until none matches."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from typing import Generic, TypeAlias, TypeVar

from iree_py.ir.builder import OpBuilder
from iree_py.ir.core import Op, Region, Value
from iree_py.ir.dialects import has_effects

B = TypeVar("B", bound=OpBuilder)
Replacement: TypeAlias = "Value | Sequence[Value] | None"


class Patterns(Generic[B]):
    """A set of rewrites.

    A pattern gets a builder that inserts before the op, and returns what replaces the op's
    results. If it doesn't match it returns None, and any ops that it made are erased as unused.
    """

    def __init__(self) -> None:
        self._by_name: dict[str, list[Callable[[B, Op], Replacement]]] = defaultdict(list)

    def on(
        self, *names: str
    ) -> Callable[[Callable[[B, Op], Replacement]], Callable[[B, Op], Replacement]]:
        """Register a pattern for the ops with these names. Earlier patterns are tried first."""

        def register(pattern: Callable[[B, Op], Replacement]) -> Callable[[B, Op], Replacement]:
            for name in names:
                self._by_name[name].append(pattern)
            return pattern

        return register

    @staticmethod
    def union(sets: Iterable[Patterns[B]]) -> Patterns[B]:
        joined: Patterns[B] = Patterns()
        for patterns in sets:
            for name, listed in patterns._by_name.items():
                joined._by_name[name] += listed
        return joined

    def apply(self, region: Region, builder: B) -> None:
        """Rewrite `region` and all that is nested in it, in program order, erasing unused ops."""
        work = _Worklist(region.walk())
        while op := work.pop():
            if _is_unused(op):
                sources = _erase(op)
                work.push(sources)
                # An op that has lost a user may have become the only one that is left.
                work.push(user for source in sources for user in _only_user(source))
            else:
                self._rewrite(op, builder, work)

    def _rewrite(self, op: Op, builder: B, work: _Worklist) -> None:
        for pattern in self._by_name.get(op.name, ()):
            builder.move_before(op)
            boundary = op.previous
            replacement = pattern(builder, op)
            made = _between(boundary, op)
            if replacement is None:
                for extra in reversed(made):
                    extra.erase()
                continue
            values = [replacement] if isinstance(replacement, Value) else replacement
            users = [user for result in op.results for user in result.users]
            for result, value in zip(op.results, values, strict=True):
                result.replace_with(value)
            sources = _erase(op)
            work.push([*(inner for new in made for inner in new.walk()), *sources, *users])
            return


class _Worklist:
    def __init__(self, ops: Iterable[Op]) -> None:
        self._queue = deque(ops)
        self._waiting = set(self._queue)

    def push(self, ops: Iterable[Op | None]) -> None:
        fresh = [op for op in dict.fromkeys(ops) if op is not None and op not in self._waiting]
        self._waiting.update(fresh)
        self._queue.extendleft(reversed(fresh))

    def pop(self) -> Op | None:
        while self._queue:
            op = self._queue.popleft()
            self._waiting.remove(op)
            if op.parent is not None:
                return op
        return None


def _erase(op: Op) -> list[Op | None]:
    """Erase `op` and what is nested in it, and return the ops that they used."""
    nested = list(op.walk())
    sources = [value.op for inner in nested for value in inner.operands]
    for inner in reversed(nested):
        inner.erase()  # which detaches it, so that the worklist skips it
    return sources


def _between(boundary: Op | None, end: Op) -> list[Op]:
    ops, op = [], end.previous
    while op is not None and op is not boundary:
        ops.append(op)
        op = op.previous
    return ops[::-1]


def _only_user(op: Op | None) -> list[Op]:
    results = op.results if op is not None else ()
    return [next(iter(result.users)) for result in results if len(result.users) == 1]


def _is_unused(op: Op) -> bool:
    used = any(result.users for result in op.results)
    return not (used or op.defined_symbols or has_effects(op))
