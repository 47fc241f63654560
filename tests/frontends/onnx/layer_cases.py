"""The layers of networks, over the attributes that are easy to get wrong."""

from itertools import product

import numpy as np

from tests.frontends.onnx.cases import (
    HIGHEST,
    Case,
    f32,
    floats,
    i64,
    kind,
    scalar,
    whole,
)


@kind
def pools():
    paddings = [
        {},
        {"pads": [1, 0, 1, 1]},
        *({"auto_pad": p} for p in ("SAME_UPPER", "SAME_LOWER")),
    ]
    for padding, ceil, strides in product(paddings, (0, 1), ([2, 1], [3, 2])):
        x = floats(1, 2, 6, 5)
        shared = {"kernel_shape": [3, 2], "strides": strides, "ceil_mode": ceil, **padding}
        yield Case("MaxPool", [x], shared | {"storage_order": ceil}, outputs=2)
        yield Case("LpPool", [x], shared | {"p": 3})
        for counted in (0, 1):
            yield Case("AveragePool", [x], shared | {"count_include_pad": counted})
        if "auto_pad" not in padding:
            yield Case("MaxPool", [x], shared | {"dilations": [1, 2]})
            yield Case("AveragePool", [x], shared | {"dilations": [2, 1]})
    rois = f32(0, 1, 1, 9, 7, 1, -3, 2.5, 4, 30, 0, 40, 40, 50, 50).reshape(3, 5)
    yield Case(
        "MaxRoiPool", [floats(2, 3, 6, 7), rois], {"pooled_shape": [2, 3], "spatial_scale": 0.6}
    )
    for mode, ratio, opset in product(("avg", "max"), (0, 2), (10, 16)):
        attributes = {"mode": mode, "sampling_ratio": ratio, "output_height": 2, "output_width": 3}
        yield Case("RoiAlign", [floats(2, 3, 6, 7), rois[:, 1:], i64(1, 0, 0)], attributes, opset)


@kind
def convolutions():
    x = floats(2, 4, 5, 4)
    paddings = [
        {},
        {"pads": [1, 0, 2, 1]},
        *({"auto_pad": p} for p in ("SAME_UPPER", "SAME_LOWER")),
    ]
    for padding, strides, group in product(paddings, ([1, 1], [3, 2]), (1, 2)):
        shared = {"strides": strides, "group": group, **padding}
        dilated = {} if "auto_pad" in padding else {"dilations": [2, 1]}
        yield Case("Conv", [x, floats(6, 4 // group, 3, 2), floats(6)], shared | dilated)
        operands = [x, floats(4, 3, 3, 2), floats(3 * group)]
        yield Case("ConvTranspose", operands, shared)
        extra = {"dilations": [2, 3], "output_padding": [step - 1 for step in strides]}
        yield Case("ConvTranspose", operands, shared | extra)
    for shape in ([14, 7], [15, 9]):
        yield Case(
            "ConvTranspose", [x, floats(4, 1, 3, 2)], {"strides": [3, 2], "output_shape": shape}
        )
    yield Case("ConvTranspose", [floats(1, 2, 5), floats(2, 3, 2)], {"strides": [4]})


@kind
def resizes():
    x = floats(1, 2, 4, 6)
    transformations = [
        "half_pixel",
        "asymmetric",
        "align_corners",
        "pytorch_half_pixel",
        "half_pixel_symmetric",
    ]
    roundings = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
    modes = [{"nearest_mode": rounding} for rounding in roundings]
    modes += [{"mode": "linear"}, {"mode": "cubic"}, {"mode": "cubic", "exclude_outside": 1}]
    targets = [[f32(1, 1, 2, 0.5)], [f32(1, 1, 0.7, 1.3)], [None, i64(1, 2, 1, 9)]]
    for transformation, mode, target in product(transformations, modes, targets):
        attributes = {"coordinate_transformation_mode": transformation, **mode}
        yield Case("Resize", [x, None, *target], attributes)
    for mode in ("nearest", "linear"):
        crop = {"mode": mode, "coordinate_transformation_mode": "tf_crop_and_resize"}
        region = f32(0, 0, 0.2, -0.3, 1, 1, 0.9, 1.2)
        yield Case(
            "Resize", [x, region, None, i64(1, 2, 3, 5)], crop | {"extrapolation_value": 7.0}
        )
        yield Case("Resize", [x, f32(1, 1, 0.6, 1.5)], {"mode": mode}, opset=10)
        yield Case("Upsample", [x], {"mode": mode, "scales": [1.0, 1.0, 2.0, 1.5]}, opset=7)
    for mode, padding, corners in product(
        ("nearest", "linear", "cubic"), ("zeros", "border", "reflection"), (0, 1)
    ):
        attributes = {"mode": mode, "padding_mode": padding, "align_corners": corners}
        yield Case("GridSample", [x, floats(1, 3, 5, 2) * 2], attributes)


@kind
def pads():
    amounts = [i64(1, 2, 2, 0), i64(-1, 1, 0, -2), i64(0, -1, 1, 2), i64(0, 0, 0, 0)]
    for mode, amount in product(("constant", "edge", "reflect", "wrap"), amounts):
        yield Case("Pad", [floats(3, 5), amount, scalar(np.inf)], {"mode": mode})
    for mode in ("edge", "reflect", "wrap"):
        x = floats(2, 3)
        want = np.pad(x, [(0, 0), (7, 4)], mode)
        yield Case("Pad", [x, i64(7, 4), None, i64(-1)], {"mode": mode}, expected=[want])
    yield Case("Pad", [floats(0, 2), i64(1, 0, 1, 1)])
    yield Case("Pad", [floats(2, 2)], {"pads": [0, 1, 2, 0], "value": 3.0}, opset=7)


@kind
def recurrences():
    lengths = i64(4, 1, 2).astype("i4")
    for (name, gates), direction, ragged in product(
        (("RNN", 1), ("GRU", 3), ("LSTM", 4)), ("reverse", "bidirectional"), (False, True)
    ):
        ways = 1 + (direction == "bidirectional")
        operands = [floats(4, 3, 2), floats(ways, gates * 5, 2), floats(ways, gates * 5, 5)]
        operands += [floats(ways, gates * 10), lengths if ragged else None, floats(ways, 3, 5)]
        operands += [floats(ways, 3, 5) * 2, floats(ways, 15)] * (name == "LSTM")
        attributes = {"hidden_size": 5, "direction": direction}
        if ragged:
            special = {"GRU": {"linear_before_reset": 1}, "LSTM": {"input_forget": ways - 1}}
            attributes |= {"clip": 2.0, **special.get(name, {})}
        yield Case(name, operands, attributes, outputs=2 + (name == "LSTM"))
    custom = {"activations": ["HardSigmoid", "LeakyRelu"], "activation_alpha": [0.3, 0.2]}
    custom |= {"activation_beta": [0.4], "hidden_size": 5}
    yield Case("GRU", [floats(4, 3, 2), floats(1, 15, 2), floats(1, 15, 5)], custom, outputs=2)


@kind
def boxes():
    corners = np.abs(floats(2, 30, 4)) * 3
    for centered, limit, bar in product((0, 1), (0, 4, HIGHEST), (None, f32(0.5), f32(9))):
        operands = [corners, floats(2, 3, 30).round(1), i64(limit), f32(0.2), bar]
        yield Case("NonMaxSuppression", operands, {"center_point_box": centered})


@kind
def products():
    shapes = {"ij,jk,kl->li": [(2, 3), (3, 4), (4, 5)], "bii->b": [(2, 3, 3)], "ba": [(2, 3)]}
    shapes |= {
        "...ij,...j->...i": [(2, 1, 3, 4), (1, 5, 4)],
        "i,j": [(2,), (3,)],
        "ij,ij->": [(2, 3)] * 2,
    }
    for equation, operands in shapes.items():
        yield Case("Einsum", [floats(*shape) for shape in operands], {"equation": equation})
    for lhs, rhs in (
        ((3,), (3,)),
        ((3,), (2, 3, 4)),
        ((2, 1, 4, 3), (5, 3, 2)),
        ((4, 3), (2, 3, 1)),
    ):
        yield Case("MatMul", [floats(*lhs), floats(*rhs)])
    yield Case("Det", [floats(2, 4, 4)])
    yield Case("Det", [f32(0, 1, 0, 2).reshape(2, 2)])


@kind
def quantized():
    x, scale = whole(0, 256, (2, 3, 6), "u1"), scalar(0.05)
    weights, zero = whole(-63, 64, (6, 4), "i1"), scalar(131, "u1")
    yield Case("MatMulInteger", [x, weights, zero, whole(-9, 9, (4,), "i1")])
    yield Case("MatMulInteger", [x, weights])
    yield Case(
        "QLinearMatMul", [x, scale, zero, weights, scale, scalar(3, "i1"), scalar(0.31), zero]
    )
    filter, scales = whole(-63, 64, (4, 3, 2), "i1"), np.abs(floats(4)) / 20
    operands = [x, scale, zero, filter, scales, np.zeros(4, "i1"), scalar(0.31), zero]
    yield Case("QLinearConv", [*operands, whole(-99, 99, (4,), "i4")], {"pads": [1, 1]})
    yield Case("ConvInteger", [x, filter.view("u1"), zero, zero], {"pads": [1, 0]})
    yield Case("QuantizeLinear", [f32(0.5, 1.5, 2.5, -0.5, 1e3, -1e3), scalar(1), scalar(1, "i1")])
    yield Case("DequantizeLinear", [x, floats(6), whole(0, 9, (6,), "u1")], {"axis": -1})
    for data in (floats(3, 4), np.abs(floats(5)), -np.abs(floats(5)), np.zeros(3, "f4")):
        yield Case("DynamicQuantizeLinear", [data], outputs=3)


@kind
def masked_attention():
    query, key = floats(1, 2, 3, 4), floats(1, 1, 5, 4)
    visible = floats(3, 5) > 0
    visible[1] = False
    scores = np.where(visible, np.exp(query @ key.swapaxes(2, 3) / 2), 0)
    want = scores / np.maximum(scores.sum(-1, keepdims=True), 1e-30) @ key
    for mask in (visible, np.where(visible, 0, -np.inf).astype("f4")):
        yield Case("Attention", [query, key, key, mask], opset=23, expected=[want])
    yield Case("Softmax", [f32(-np.inf, -np.inf, 0, -np.inf).reshape(2, 2)])


@kind
def fused():
    def case(name, *rest, **named):
        return Case(f"com.microsoft.{name}", *rest, **named)

    x, vectors = floats(2, 3, 8), list(floats(3, 8))
    for name in ("Gelu", "FastGelu", "QuickGelu"):
        yield case(name, [x])
    for name in ("BiasGelu", "FastGelu"):
        yield case(name, [x, vectors[0]])
    yield case("FusedMatMul", [x, floats(2, 5, 3)], {"transA": 1, "transB": 1, "alpha": 0.5})
    yield case(
        "FusedMatMul", [floats(3, 2, 4), floats(4, 2, 5)], {"transBatchA": 1, "transBatchB": 1}
    )
    yield case("SkipLayerNormalization", [x, floats(3, 8), *vectors], {"epsilon": 0.1})
    yield case("SkipSimplifiedLayerNormalization", [x, x * x, *vectors[:2]], {"epsilon": 0.1})
    ids, mask = whole(0, 4, (2, 3), "i4"), np.array([[1, 1, 1], [1, 0, 0]], "i4")
    tables = [floats(4, 8), floats(6, 8), floats(2, 8), *vectors[:2]]
    yield case("EmbedLayerNormalization", [ids, ids % 2, *tables, mask], outputs=3)
    yield case(
        "EmbedLayerNormalization", [ids, None, *tables[:2], None, *tables[3:], mask, ids], outputs=2
    )
    layer = [x, floats(8, 24) / 3, floats(24)]
    masks = [
        None,
        mask,
        mask * 0,
        mask.sum(1, "i4"),
        np.array([3, 2, 1, 0], "i4"),
        whole(0, 2, (2, 3, 3), "i4") | mask[1],
    ]
    for given in masks:
        yield case("Attention", [*layer, given], {"num_heads": 2}, tolerance=2e-3)
    causal = {"num_heads": 2, "unidirectional": 1}
    yield case(
        "Attention", [*layer, np.ones((2, 8), "i4"), floats(2, 2, 2, 5, 4)], causal, outputs=2
    )
    uneven = {"num_heads": 2, "qkv_hidden_sizes": [6, 6, 12], "scale": 0.3}
    yield case("Attention", [*layer, mask, None, floats(1, 2, 3, 3)], uneven)
    yield case("MultiHeadAttention", [x, x * x, -x, floats(24), mask], {"num_heads": 2})
    past = [None, None, None, floats(2, 2, 5, 4), -floats(2, 2, 5, 4)]
    yield case("MultiHeadAttention", [x, x * x, -x, *past], causal, outputs=3)
    weights = [whole(-63, 64, (8, 4), "i1"), np.abs(floats(4)), np.zeros(4, "i1"), floats(4)]
    yield case("DynamicQuantizeMatMul", [x, *weights])
    for bits, zeros in product((4, 8), (False, True)):
        weights = [whole(0, 256, (3, 3, 2 * bits), "u1"), floats(3, 3)]
        weights += [whole(0, 256, (3, 2 if bits == 4 else 3), "u1")] * zeros
        yield case(
            "MatMulNBits",
            [floats(2, 40), *weights],
            {"K": 40, "N": 3, "block_size": 16, "bits": bits},
        )
    angles = [np.cos(floats(9, 8)), np.sin(floats(9, 8))]
    for interleaved, places in product((0, 1), (i64(2), whole(0, 9, (2, 3)))):
        yield case(
            "RotaryEmbedding", [floats(2, 3, 32), places, *angles], {"interleaved": interleaved}
        )
    partly = {"num_heads": 2, "rotary_embedding_dim": 16}
    yield case("RotaryEmbedding", [floats(2, 3, 48), i64(0), *angles], partly)
    extras = [{}, {"do_rotary": 1, "softcap": 2.0}, {"local_window_size": 2, "scale": 0.2}]
    for (rows, length, past), extra in product([(2, 1, 4), (2, 3, 0), (1, 2, 3)], extras):
        new = [floats(rows, length, 64), floats(rows, length, 32), -(floats(rows, length, 32) ** 2)]
        cache = [floats(rows, 2, past, 16), -floats(rows, 2, past, 16)]
        ends = [np.full(rows, past + length - 1, "i4"), scalar(past + length, "i4")]
        operands = [*new, *cache, *ends, *angles * ("do_rotary" in extra)]
        yield case(
            "GroupQueryAttention", operands, {"num_heads": 4, "kv_num_heads": 2, **extra}, outputs=3
        )
