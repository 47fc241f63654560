"""Indices, shapes, numbers and opsets at the edges, where compilers have been wrong."""

from itertools import product

import numpy as np
import onnx

from tests.frontends.onnx.cases import (
    HIGHEST,
    LOWEST,
    SPECIAL,
    Case,
    f32,
    floats,
    i64,
    kind,
    scalar,
    whole,
)


@kind
def slices():
    bounds = [LOWEST, -9, -2, 0, 3, 2**31 - 1, HIGHEST]
    for start, end, step in product(bounds, bounds, [1, 2, -1, -3]):
        x = floats(2, 5)
        # A start that is before the axis is clamped to its first element, unlike in Python.
        want = x[:, max(start, -5) : end : step]
        yield Case("Slice", [x, i64(start), i64(end), i64(-1), i64(step)], expected=[want])
    for step in (LOWEST, HIGHEST, -1, 1):
        for x in (floats(4), floats(0)):
            start, end = (0, HIGHEST) if step > 0 else (-1, LOWEST)
            yield Case("Slice", [x, i64(start), i64(end), None, i64(step)], expected=[x[::step]])
    yield Case("Slice", [floats(4, 5)], {"starts": [-3, 1], "ends": [99, -1]}, opset=9)


@kind
def indices():
    x = floats(3, 4, 2)
    for axis in (0, 1, -1):
        for index in (scalar(-1, "i8"), i64(), i64(-2, 1, 0), i64(1).astype("i4").reshape(1, 1)):
            yield Case("Gather", [x, index], {"axis": axis})
        places = whole(-2, 2, (2, 3, 2))
        yield Case("GatherElements", [x, places], {"axis": axis})
        for reduction in ("add", "mul", "min", "max"):
            attributes = {"axis": axis, "reduction": reduction}
            yield Case("ScatterElements", [x, places, floats(2, 3, 2)], attributes)
        yield Case("Compress", [x, np.array([False, True])], {"axis": axis})
        yield Case("OneHot", [i64(-3, -1, 0, 2, 3, -4), i64(3), f32(2, 7)], {"axis": axis})
        for k, largest in product((0, 2), (0, 1)):
            yield Case("TopK", [x.round(), i64(k)], {"axis": axis, "largest": largest}, outputs=2)
        for last, name in product((0, 1), ("ArgMin", "ArgMax")):
            yield Case(name, [x.round()], {"axis": axis, "select_last_index": last})
        for ordered in (0, 1):
            attributes = {"axis": axis, "sorted": ordered}
            yield Case("Unique", [whole(0, 2, (5, 2, 2)).astype("f4")], attributes, outputs=4)
        for exclusive, reverse in product((0, 1), (0, 1)):
            attributes = {"exclusive": exclusive, "reverse": reverse}
            yield Case("CumSum", [x, scalar(axis, "i4")], attributes)
    yield Case("GatherND", [x, whole(-2, 2, (3, 5, 1))], {"batch_dims": 1})
    yield Case("GatherND", [x, whole(0, 1, (0, 2))])
    yield Case("ScatterND", [x, i64(-1, -4, 0, 2).reshape(2, 2), floats(2, 2)])
    yield Case("Unique", [whole(-3, 3, (4, 5))], {"sorted": 0}, outputs=4)
    yield Case("ReverseSequence", [x, i64(1, 3, 2, 0)])
    for data in (x > 0, x > 9, SPECIAL, floats(0, 3)):
        yield Case("NonZero", [data])
    for k in (-9, -1, 1, 9):
        yield Case("Trilu", [x, scalar(k, "i8")], {"upper": k % 4 // 2})


@kind
def shapes():
    x = floats(2, 3, 4)
    for shape in (i64(0, -1), i64(-1, 0, 2), i64(24), i64(1, -1, 1)):
        yield Case("Reshape", [x, shape])
    yield Case("Reshape", [floats(0, 3), i64(3, 0)], {"allowzero": 1})
    yield Case("Reshape", [floats(0, 6), i64(-1, 2, 3)])
    for shape in (i64(1), i64(3, 1, 1), i64(2, 1, 3), i64(1, 0)):
        yield Case("Expand", [floats(2, 1), shape])
    yield Case("Tile", [x, i64(2, 0, 1)])
    yield Case("Tile", [x, i64(1, 2, 3)])
    yield Case("Split", [x, i64(1, 0, 3)], {"axis": -1}, outputs=3)
    yield Case("Split", [floats(7)], {"num_outputs": 3}, outputs=3)
    yield Case("Concat", [x, floats(2, 0, 4), x], {"axis": -2})
    yield Case("Squeeze", [floats(1, 3, 1), i64(-1)])
    yield Case("Unsqueeze", [x, i64(-1, 0)])
    yield Case("ConstantOfShape", [i64(2, 0)])
    for axis in (0, -1, 3):
        yield Case("Flatten", [x], {"axis": axis})
    for start, end in ((-1, 9), (2, 1), (-9, -1)):
        yield Case("Shape", [x], {"start": start, "end": end})
    for bounds, dtype in product([(1, 8, 3), (8, 1, -3), (1, 8, -1), (-4, -4, 1)], ("i4", "f4")):
        yield Case("Range", [scalar(bound, dtype) for bound in bounds])


@kind
def special_floats():
    names = (
        "Relu Abs Neg Floor Ceil Round Sigmoid Tanh Exp Log Sqrt Erf Reciprocal IsNaN IsInf Sinh "
        "Cosh Asinh Acosh Atanh Atan Asin Acos LeakyRelu Elu Selu Softplus Softsign HardSigmoid"
    )
    for name in names.split():
        yield Case(name, [SPECIAL])
    column = SPECIAL[:, None]
    for name in ["Min", "Max", "Equal", "Less", "GreaterOrEqual", "Div", "Pow"]:
        yield Case(name, [column, SPECIAL])
    yield Case("Mod", [column[:7], SPECIAL[:7]], {"fmod": 1})
    yield Case("Clip", [SPECIAL, scalar(-1), scalar(1)])
    yield Case("Clip", [SPECIAL[1:], scalar(2), scalar(1)])
    yield Case("Where", [column > 0, column, SPECIAL])
    for name, function in (("ReduceMax", np.max), ("ReduceMin", np.min)):
        rows = SPECIAL.reshape(5, 2)
        yield Case(name, [rows, i64(1)], expected=[function(rows, 1, keepdims=True)])
    yield Case("ReduceLogSumExp", [f32(-np.inf, -np.inf, 90, 91).reshape(2, 2), i64(1)])
    types = onnx.TensorProto
    for to in (types.BOOL, types.FLOAT16, types.DOUBLE):
        yield Case("Cast", [SPECIAL], {"to": to})
    for to in (types.BOOL, types.INT8, types.UINT16, types.INT32, types.FLOAT, types.UINT64):
        yield Case("Cast", [i64(LOWEST, HIGHEST, -129, 256, 2**24 + 1, 0)], {"to": to})


@kind
def integers():
    for dtype in ("i1", "i4", "i8"):
        x, y = np.array([[-7], [-6], [0], [7]], dtype), np.array([-3, -1, 2, 9], dtype)
        yield Case("Div", [x, y], expected=[np.trunc(x / y).astype(dtype)])
        yield Case("Mod", [x, y])
        yield Case("Mod", [x, y], {"fmod": 1})
        yield Case("Sign", [x])
    yield Case("Pow", [i64(-2, 3, 0), i64(3, 0, 2).astype("i4")])
    yield Case("Pow", [f32(-2, 3, 0.5), i64(3, -1, 2)])
    large = np.full(3, 2_000_000_000, "i4")
    yield Case("ReduceMean", [large], expected=[large[:1]])
    yield Case("ReduceMean", [i64(-7, 2, 1).astype("i4")])


@kind
def empty_axes():
    x = floats(2, 0, 3)
    names = ["Sum", "Prod", "Min", "Max", "L1", "L2", "SumSquare", "LogSum", "LogSumExp"]
    for name, axis in product(names, (1, -1)):
        yield Case(
            f"Reduce{name}", [x, i64(axis)], {"keepdims": axis > 0}, expected=_over(name, axis)
        )
    for name in ("ReduceSum", "ReduceL1"):
        yield Case(name, [floats(2, 3), i64()], {"noop_with_empty_axes": 1})
    yield Case("MatMul", [floats(2, 0), floats(0, 3)], expected=[np.zeros((2, 3), "f4")])
    yield Case("MatMul", [floats(0, 2, 4), floats(4, 3)])
    yield Case("Gemm", [floats(2, 0), floats(0, 3), floats(3)], {"beta": 2.0})
    yield Case("Softmax", [x], {"axis": 1})
    yield Case("CumSum", [x, scalar(1, "i8")])


def _over(name, axis):
    """What the standard says that a reduction of nothing gives."""
    infinite = {"Min": np.inf, "Max": -np.inf, "LogSum": -np.inf, "LogSumExp": -np.inf}
    fill = infinite.get(name, name == "Prod")
    return [np.full((2, 1, 3) if axis == 1 else (2, 0), fill, np.float32)]


@kind
def old_opsets():
    x = floats(2, 3, 4)
    for name, opset in product(("Softmax", "LogSoftmax", "Hardmax"), (7, 11, 13)):
        yield Case(name, [x], opset=opset)
        yield Case(name, [x], {"axis": 0}, opset)
    for opset in (7, 9):
        yield Case("BatchNormalization", [x, *np.abs(floats(4, 3))], opset=opset)
    yield Case("BatchNormalization", [x, *np.abs(floats(4, 3, 4))], {"spatial": 0}, 7)
    yield Case("Clip", [x], {"min": -0.5}, 7)
    yield Case("ReduceSum", [x], {"axes": [-1, 0]}, 11)
    yield Case("ReduceMax", [x], {"axes": [1], "keepdims": 0}, 13)
    yield Case("Split", [x], {"axis": 2, "split": [3, 1]}, 11, outputs=2)
    yield Case("Unsqueeze", [x], {"axes": [4, 0]}, 7)
    yield Case("TopK", [x], {"k": 2}, 7, outputs=2)
    yield Case("Dropout", [x], {"ratio": 0.3}, 7)
    yield Case("Scatter", [x, whole(0, 2, (1, 3, 4)), floats(1, 3, 4)], opset=9)
    yield Case("PRelu", [x, floats(3, 1)], opset=7)
    yield Case("LRN", [floats(1, 5, 2, 2)], {"size": 3, "alpha": 0.5}, 7)
    yield Case("MeanVarianceNormalization", [floats(2, 3, 2, 2)], opset=9)
    yield Case("GroupNormalization", [floats(2, 4, 3), *floats(2, 2)], {"num_groups": 2}, 18)
    yield Case("GroupNormalization", [floats(2, 4, 3), *floats(2, 4)], {"num_groups": 2}, 21)
    for name in (
        "Elu",
        "Selu",
        "LeakyRelu",
        "HardSigmoid",
        "Softsign",
        "ThresholdedRelu",
        "Shrink",
    ):
        yield Case(name, [x], opset=10)
