"""Turns the conditions under which a trace is valid into checks at run time.

PyTorch records them as Python text, such as `L['x'].size()[0] % 2 == 0`.
"""

from __future__ import annotations

import ast
import re
import warnings
from collections.abc import Iterable, Mapping
from functools import reduce

from iree_py.frontends.torch.node_builder import NodeBuilder, Number
from iree_py.frontends.torch.operators.control import assertion
from iree_py.frontends.torch.operators.numbers import apply_to_numbers, item
from iree_py.ir.core import Location, Value

_OPERATORS: dict[type, str] = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Pow: "pow", ast.USub: "neg"},
    **{ast.Div: "truediv", ast.FloorDiv: "floordiv", ast.Mod: "mod"},
    **{ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge"},
    **{ast.And: "and_", ast.Or: "or_", ast.Not: "not_"},
}
_FUNCTIONS = {"min": "sym_min", "max": "sym_max", "float": "sym_float", "int": "sym_int"}
_ABOUT_LAYOUT = re.compile(r"\.stride\(|\.storage_offset\(")  # which is ours to choose
# Every trace leaves out the size 1. Any formula of sizes that mustn't be 1 is a real condition.
_SIZE_IS_NOT_ONE = re.compile(r"L(\[[^\]]*\]|\.\w+)+\.size\(\)\[\d+\] != 1")


def check_guards(b: NodeBuilder, guards: Iterable[str], inputs: Mapping[str, Value]) -> None:
    b.location = Location("export")
    for guard in guards:
        if _ABOUT_LAYOUT.search(guard) or _SIZE_IS_NOT_ONE.fullmatch(guard):
            continue
        text = re.sub(r"L\['(\w+)'\]", r"\1", guard).replace(".size()", ".shape")
        try:
            holds = _evaluate(b, ast.parse(guard, mode="eval").body, inputs)
        except (LookupError, SyntaxError):
            warnings.warn(f"The export assumes {text}, which won't be checked.", stacklevel=1)
        else:
            assertion(b, holds, f"the model was exported for inputs with {text}")


def _evaluate(b: NodeBuilder, node: ast.expr, inputs: Mapping[str, Value]) -> Number:
    def apply(name: str, *operands: ast.expr) -> Number:
        return apply_to_numbers(b, name, *(_evaluate(b, x, inputs) for x in operands))

    match node:
        case ast.Constant(int() | float() as number):
            return number
        case ast.Subscript(ast.Call(ast.Attribute(source, "size")), ast.Constant(int() as axis)):
            return _input(source, inputs).shape[axis]
        case ast.UnaryOp(operator, operand):
            return apply(_OPERATORS[type(operator)], operand)
        case ast.BinOp(left, operation, right):
            return apply(_OPERATORS[type(operation)], left, right)
        case ast.Compare(left, [relation], [right]):
            return apply(_OPERATORS[type(relation)], left, right)
        case ast.BoolOp(connective, operands):
            parts = (_evaluate(b, x, inputs) for x in operands)
            return reduce(
                lambda x, y: apply_to_numbers(b, _OPERATORS[type(connective)], x, y), parts
            )
        case ast.Call(ast.Name(name) | ast.Attribute(_, name), operands):
            return apply(_FUNCTIONS.get(name, name), *operands)
    return item(b, _input(node, inputs))


def _input(source: ast.expr, inputs: Mapping[str, Value]) -> Value:
    """An input is named after its path, so `L['pair'][0]` is `pair_0`."""
    path = re.findall(r"[^\W_]+", ast.unparse(source).lower())[1:]
    by_words = {tuple(re.findall(r"[^\W_]+", name)): value for name, value in inputs.items()}
    if path[:2] == ["flat", "args"]:
        return list(inputs.values())[int(path[2])]
    return by_words.get(tuple(path)) or by_words[tuple(path[1:])]  # without the name of **kwargs
