"""The header of a module file: the stream program and the executables, as plain data.

Every name that stands in a file is written out here, so the IR can change while old files keep
opening. A reader skips the keys that it doesn't know. docs/format.md describes it all.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from iree_py.element_types import ElementType
from iree_py.hal.binding import Code
from iree_py.hal.compiled import CALLING_CONVENTION, Binary, CompiledExecutable, Launch, Variant
from iree_py.ir.builder import OpBuilder
from iree_py.ir.core import Location, Module, Op, Region, Value
from iree_py.ir.dims import OPERATIONS, Atom, Dim, from_atom, product, symbol
from iree_py.ir.types import TensorType
from iree_py.ir.weights import WeightStore
from iree_py.stream.resources import CONSTANT, INPUT, TRANSIENT, resource, size_of

Record = dict[str, Any]

# For each kind of step: its op, and its fields, each with the kind of its value.
_STEPS = {
    "input": ("stream.import", {}),
    "constant": ("stream.constant", {"key": "text"}),
    "dispatch": (
        "stream.dispatch",
        {
            "executable": "text",
            "dims": "dims",
            "faults": "texts",
            "fused": "texts",
            "in_place": "flag",
        },
    ),
    "read_dim": ("stream.read_dim", {"defines": "texts"}),
    "check": ("control.check", {"lhs": "dim", "relation": "text", "rhs": "dim", "message": "text"}),
    "if": ("stream.if", {"defines": "texts"}),
    "while": ("stream.while", {"defines": "texts", "dims": "dims"}),
    "yield": ("stream.yield", {"dims": "dims"}),
}
_KINDS = {name: kind for kind, (name, _) in _STEPS.items()}
_LIFETIMES = {"input": INPUT, "constant": CONSTANT}


def encode(program: Module, code: Code) -> Record:
    return _Encoder().header(program, code)


def decode(header: Record, weights: WeightStore) -> tuple[Module, Code]:
    """Raises ValueError, or whatever comes of data that has the wrong form."""
    decoder = _Decoder(header["expressions"])
    return decoder.program(header, weights), decoder.code(header)


class _Encoder:
    def __init__(self) -> None:
        self._expressions: list[Any] = []
        self._expression_numbers: dict[Dim, int] = {}
        self._values: dict[Value, int] = {}

    def header(self, program: Module, code: Code) -> Record:
        function = program.main
        body = function.regions[0]
        self._number(body.arguments)
        inputs = list(map(self._tensor, function["input_names"], body.arguments))
        steps = self._steps(body)
        outputs = [
            {**self._tensor(name, value), "value": self._values[value.op.operands[0]]}
            for name, value in zip(function["output_names"], body.terminator.operands, strict=True)
            if value.op is not None
        ]
        executables = list(map(self._executable, program.executables.values()))
        variants = [
            {
                "target": variant.target,
                "name": variant.name,
                "triple": variant.triple,
                "features": variant.features,
                "rank": variant.rank,
                "code": {name: self._compiled(item) for name, item in items.items()},
            }
            for variant, items in code.items()
            if _is_understood(items)  # a newer release would take what is left of it for code
        ]
        return {
            "inputs": inputs,
            "outputs": outputs,
            "steps": steps,
            "executables": executables,
            "variants": variants,
            "expressions": self._expressions,
        }

    def _tensor(self, name: str, value: Value) -> Record:
        return {"name": name, "type": value.element.numpy_name, "dims": self._dims(value.shape)}

    def _steps(self, region: Region) -> list[Record]:
        ops = [op for op in region.ops if op.name not in ("stream.export", "func.return")]
        return [self._step(op) for op in ops]

    def _step(self, op: Op) -> Record:
        kind = _KINDS[op.name]
        step: Record = {"kind": kind, "node": op.location.name}
        step["operands"] = [self._values[value] for value in op.operands]
        for name, form in _STEPS[kind][1].items():
            if name in op.attributes:
                convert = {"dim": self._dim, "dims": self._dims}.get(form)
                step[name] = convert(op[name]) if convert else op[name]  # type: ignore[operator]
        for region in op.regions:
            self._number(region.arguments)
            step.setdefault("regions", []).append(self._steps(region))
        step["results"] = self._dims([size_of(value) for value in op.results])
        self._number(op.results)
        return step

    def _number(self, values: Sequence[Value]) -> None:
        for value in values:
            self._values[value] = len(self._values)

    def _executable(self, op: Op) -> Record:
        costs = {"flops": self._dim(op["flops"]), "bytes": self._dim(op["bytes"])}
        return {"name": op["sym_name"], "symbols": op["symbols"], **costs}

    def _compiled(self, item: CompiledExecutable) -> Record:
        return {
            "convention": item.convention,
            "requires": item.requires,
            "binaries": [{"format": each.format, "data": each.data} for each in item.binaries],
            "launches": list(map(self._launch, item.launches)),
            "pack_launches": list(map(self._launch, item.pack_launches)),
            "packed_bytes": _integer(item.packed_bytes),
            "scratch_bytes": self._dim(item.scratch_bytes),
            "worker_scratch_bytes": self._dim(item.worker_scratch_bytes),
        }

    def _launch(self, launch: Launch) -> Record:
        return {
            "kernel": launch.kernel,
            "bindings": launch.bindings,
            "grid": self._dim(launch.grid),
            "workgroup_size": launch.workgroup_size,
        }

    def _dims(self, dims: Sequence[Dim]) -> list[Any]:
        return [self._dim(dim) for dim in dims]

    def _dim(self, dim: Dim) -> Any:
        if isinstance(dim, int):
            return _integer(dim)
        if dim not in self._expression_numbers:
            terms = [[_integer(factor), *map(self._atom, atoms)] for atoms, factor in dim.terms]
            self._expression_numbers[dim] = len(self._expressions)
            self._expressions.append(terms)
        return [self._expression_numbers[dim]]

    def _atom(self, atom: Atom) -> Any:
        return atom.name if atom.kind == "symbol" else [atom.kind, *self._dims(atom.args)]


def _is_understood(code: Mapping[str, CompiledExecutable]) -> bool:
    return all(item.convention == CALLING_CONVENTION for item in code.values())


def _integer(number: int) -> int:
    """A size beyond 64 bits is refused at run time, and so is the nearest one within."""
    return max(-(1 << 63) + 1, min(int(number), (1 << 63) - 1))


class _Decoder:
    def __init__(self, expressions: list[Any]) -> None:
        self._values: list[Value] = []
        self._expressions: list[Dim] = []
        for terms in expressions:
            products = (int(factor) * product(map(self._atom, atoms)) for factor, *atoms in terms)
            self._expressions.append(sum(products))

    def program(self, header: Record, weights: WeightStore) -> Module:
        module = Module(weights=weights)
        top = OpBuilder(module.body)
        for record in header["executables"]:
            costs = {"flops": self._dim(record["flops"]), "bytes": self._dim(record["bytes"])}
            top.op(
                "stream.executable",
                sym_name=record["name"],
                symbols=tuple(record["symbols"]),
                **costs,
            )
        body = self._region(list(map(self._tensor, header["inputs"])), header["steps"])
        builder = OpBuilder(body)
        outputs = [
            builder.op("stream.export", [self._values[item["value"]]], [self._tensor(item)]).result
            for item in header["outputs"]
        ]
        builder.op("func.return", outputs)
        inputs, results = (
            tuple(item["name"] for item in header[key]) for key in ("inputs", "outputs")
        )
        top.op(
            "func.func", (), (), [body], sym_name="main", input_names=inputs, output_names=results
        )
        for op in body.ops:
            if op.name == "stream.constant" and weights.size(op["key"]) != size_of(op.result):
                raise ValueError("a weight has the wrong size")
        return module

    def code(self, header: Record) -> Code:
        code: dict[Variant, dict[str, CompiledExecutable]] = {}
        names = [item["name"] for item in header["executables"]]
        for v in header["variants"]:
            variant = Variant(v["target"], v["name"], v["triple"], tuple(v["features"]), v["rank"])
            items = {name: self._compiled(v["code"][name]) for name in names}
            # A newer release may write one variant twice, in its own convention and in ours.
            if variant not in code or _is_understood(items):
                code[variant] = items
        return code

    def _tensor(self, record: Record) -> TensorType:
        element = {member.numpy_name: member for member in ElementType}[record["type"]]
        return TensorType(self._dims(record["dims"]), element)

    def _region(self, argument_types: list[Any], steps: list[Record]) -> Region:
        region = Region(argument_types)
        self._values += region.arguments
        for step in steps:
            region.insert(self._step(step))
        return region

    def _step(self, step: Record) -> Op:
        kind = step["kind"]
        name, fields = _STEPS[kind]
        readers: Record = {
            "flag": bool,
            "text": str,
            "texts": tuple,
            "dim": self._dim,
            "dims": self._dims,
        }
        attributes = {key: readers[form](step[key]) for key, form in fields.items() if key in step}
        operands = [self._values[number] for number in step["operands"]]
        lifetime = _LIFETIMES.get(kind, TRANSIENT)
        types = [resource(lifetime, size) for size in self._dims(step["results"])]
        state = types if kind == "while" else []
        regions = [self._region(state, steps) for steps in step.get("regions", ())]
        op = Op(name, operands, types, attributes, regions, Location(step["node"]))
        self._values += op.results
        return op

    def _compiled(self, record: Record) -> CompiledExecutable:
        if record["convention"] != CALLING_CONVENTION:
            return CompiledExecutable((), (), convention=record["convention"])
        return CompiledExecutable(
            binaries=tuple(Binary(item["format"], item["data"]) for item in record["binaries"]),
            launches=tuple(map(self._launch, record["launches"])),
            scratch_bytes=self._dim(record["scratch_bytes"]),
            worker_scratch_bytes=self._dim(record["worker_scratch_bytes"]),
            pack_launches=tuple(map(self._launch, record["pack_launches"])),
            packed_bytes=record["packed_bytes"],
            requires=tuple(record["requires"]),
        )

    def _launch(self, record: Record) -> Launch:
        grid = self._dim(record["grid"])
        return Launch(record["kernel"], tuple(record["bindings"]), grid, record["workgroup_size"])

    def _dims(self, items: list[Any]) -> tuple[Dim, ...]:
        return tuple(map(self._dim, items))

    def _dim(self, item: Any) -> Dim:
        return item if isinstance(item, int) else self._expressions[item[0]]

    def _atom(self, item: Any) -> Dim:
        if isinstance(item, str):
            return symbol(item)
        kind, left, right = item
        if kind not in OPERATIONS:
            raise ValueError(f"{kind!r} is not an operation on dims")
        return from_atom(Atom(kind, (self._dim(left), self._dim(right))))
