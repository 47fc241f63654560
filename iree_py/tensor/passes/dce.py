"""Dead code elimination."""

from __future__ import annotations

from collections import defaultdict

from iree_py.ir import dims
from iree_py.ir.core import Module, Op, Region, Value
from iree_py.ir.dialects import definition

_CONTROL = ("control.if", "control.while")


def dce(module: Module) -> None:
    """Erase what no output, check or needed symbol depends on, branch and loop results included."""
    for function in module.functions:
        _sweep(function.regions[0], _Liveness(function.regions[0]).live)


class _Liveness:
    def __init__(self, body: Region) -> None:
        self.live: set[Op | Value] = set()
        self._definers: dict[str, list[Op]] = defaultdict(list)
        self._loop_results: dict[Value, Value] = {}  # by the body's argument
        waiting: list[Op | Value] = [body.terminator]
        for op in body.walk():
            for name in op.defined_symbols:
                self._definers[name].append(op)
            if op.name == "control.while":
                self._loop_results.update(zip(op.regions[0].arguments, op.results, strict=True))
            if definition(op.name).has_effects and op.name != "control.yield":
                waiting.append(op)
        while waiting:
            item = waiting.pop()
            if item not in self.live:
                self.live.add(item)
                waiting += self._op_needs(item) if isinstance(item, Op) else self._value_needs(item)

    def _op_needs(self, op: Op) -> list[Op | Value]:
        needs: list[Op | Value] = [op.owner] if op.owner.name != "func.func" else []
        if op.name == "control.while":
            return [*needs, op.operands[0], op.regions[0].terminator.operands[0]]
        if op.name == "control.if":
            return [*needs, *op.operands]
        needs += [region.terminator for region in op.regions]
        return [*needs, *op.operands, *self._definitions(op.used_symbols())]

    def _value_needs(self, value: Value) -> list[Op | Value]:
        op = value.op
        if op is None:
            return [self._loop_results[value]] if value in self._loop_results else []
        if op.name not in _CONTROL:
            return [op]
        from_the_end = op.results.index(value) - len(op.results)
        carriers = [region.terminator for region in op.regions]
        carriers += [op] if op.name == "control.while" else []
        sources = [carrier.operands[from_the_end] for carrier in carriers]
        return [op, *sources, *self._definitions(list(dims.symbols(*value.shape)))]

    def _definitions(self, names: list[str]) -> list[Op | Value]:
        """The ops that define these symbols, and the results whose sizes they are."""
        needs: list[Op | Value] = []
        for name in names:
            for op in self._definers.pop(name, ()):
                needs += [op, *(v for v in op.results if name in map(dims.symbol_name, v.shape))]
        return needs


def _sweep(region: Region, live: set[Op | Value]) -> None:
    for op in region.ops[:-1]:
        if op not in live:
            op.erase()
            continue
        if op.name in _CONTROL:
            _drop_dead_results(op, live)
        for inner in op.regions:
            _sweep(inner, live)


def _drop_dead_results(op: Op, live: set[Op | Value]) -> None:
    kept = [index for index, result in enumerate(op.results) if result in live]
    carriers = [region.terminator for region in op.regions]
    if op.name == "control.while":
        carriers.append(op)
        op.regions[0].arguments = [op.regions[0].arguments[index] for index in kept]
    for carrier in carriers:
        lead = len(carrier.operands) - len(op.results)  # a loop's condition
        carrier.set_operands(carrier.operands[i] for i in (*range(lead), *(lead + k for k in kept)))
    op.results = tuple(op.results[index] for index in kept)
    if op.defined_symbols:
        sizes = {dims.symbol_name(size) for result in op.results for size in result.shape}
        op.attributes["defines"] = tuple(name for name in op.defined_symbols if name in sizes)
