"""Resize and Upsample.

Coordinates are computed in float32, in the order of the standard's formulas, so that ties in
nearest mode fall as they do in other runtimes.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from iree_py.element_types import F32, I64
from iree_py.frontends import interpolation, layers, selection
from iree_py.frontends.elementary import widen
from iree_py.frontends.onnx.node_builder import Ints, NodeBuilder
from iree_py.frontends.onnx.registry import lowers
from iree_py.ir import dims
from iree_py.ir.core import Value
from iree_py.ir.dialects import require
from iree_py.ir.dims import Dim


@dataclass(frozen=True)
class _Stretch:
    """What happens to one axis."""

    before: Dim
    after: Dim
    scale: Value
    region: tuple[Value, Value] | None  # as fractions of the axis, for "tf_crop_and_resize"


@lowers("Resize", since=11)
def resize(
    b: NodeBuilder,
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    *,
    antialias: int = 0,
    axes: Ints | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Value:
    require(mode in ("nearest", "linear", "cubic"), "the mode must be a known one", mode)
    transformation = coordinate_transformation_mode
    chosen = b.axes(range(x.rank) if axes is None else axes, x.rank)
    crop = roi if transformation == "tf_crop_and_resize" else None
    old = [x.shape[axis] for axis in chosen]
    found = _stretches(b, old, crop, scales, sizes, keep_aspect_ratio_policy)
    stretches = {axis: s for axis, s in zip(chosen, found, strict=True) if not _is_idle(b, s)}

    # Channels go last, as they do round a convolution, so that whole pixels are moved.
    order = (0, *range(2, x.rank), 1) if x.rank > 2 else tuple(range(x.rank))
    result = b.transpose(x, order)
    if mode != "nearest" and stretches:
        result = widen(b, result) if x.element.is_float else b.cast(result, F32)
    outside = []
    for source_axis, stretch in stretches.items():
        axis = order.index(source_axis)
        b.check(dims.minimum(stretch.after, 1), "le", stretch.before, "an empty axis can't grow")
        places = _coordinates(b, transformation, stretch)
        if mode == "nearest":
            result = selection.take(
                b, result, _nearest(b, places, nearest_mode, stretch), axis, "clamp"
            )
        else:
            result = interpolation.interpolate(
                b,
                result,
                axis,
                places,
                interpolation.LINEAR if mode == "linear" else interpolation.cubic(cubic_coeff_a),
                antialias_scale=stretch.scale if antialias else None,
                exclude_outside=bool(exclude_outside),
            )
        if stretch.region is not None:
            beyond = (places < 0) | (places > stretch.before - 1)
            outside.append(layers.along_axis(b, beyond, axis, x.rank))
    for beyond in outside:
        result = b.select(beyond, extrapolation_value, result)
    if result.element.is_float and not x.element.is_float:
        result = b.round(result)
    return b.transpose(b.cast(result, x.element), [order.index(axis) for axis in range(x.rank)])


@lowers("Upsample", since=7)
@lowers("Resize", since=10)
def upsample(
    b: NodeBuilder, x: Value, scales: Value | Sequence[float], *, mode: str = "nearest"
) -> Value:
    factors = scales if isinstance(scales, Value) else b.constant(scales, F32)
    return resize(
        b,
        x,
        scales=factors,
        mode=mode.removeprefix("bi"),
        coordinate_transformation_mode="asymmetric",
        nearest_mode="toward_the_larger_grid",
    )


def _stretches(
    b: NodeBuilder,
    old: Sequence[Dim],
    roi: Value | None,
    scales: Value | None,
    sizes: Value | None,
    policy: str,
) -> list[_Stretch]:
    lengths = [b.constant(size, F32) for size in old]
    if sizes is not None and sizes.tensor.size != 0:
        new = list(b.sizes(sizes))
        factors = [
            b.constant(1, F32) if after == before else after / length
            for before, after, length in zip(old, new, lengths, strict=True)
        ]
        if policy != "stretch":
            common = reduce({"not_larger": b.minimum, "not_smaller": b.maximum}[policy], factors)
            factors = [common] * len(old)
            new = [b.read_dim(b.floor(length * common + 0.5)) for length in lengths]
    else:
        require(scales is not None and scales.tensor.size != 0, "it needs scales or sizes")
        assert scales is not None
        factors = b.unstack(b.conform(scales, (len(old),), "each axis needs a scale"), 0)
        exact = map(operator.mul, lengths, factors)
        new = [b.size(b.read_dim(b.floor(size))) for size in exact]
    bounds = [] if roi is None else b.unstack(b.cast(roi, F32), 0)
    return [
        _Stretch(old[i], new[i], factors[i], (bounds[i], bounds[len(old) + i]) if bounds else None)
        for i in range(len(old))
    ]


def _is_idle(b: NodeBuilder, stretch: _Stretch) -> bool:
    whole = stretch.region is None or all(map(b.holds, stretch.region, (0, 1)))
    return stretch.before == stretch.after and b.holds(stretch.scale, 1) and whole


def _coordinates(b: NodeBuilder, transformation: str, stretch: _Stretch) -> Value:
    """Where each element of the result lies along the source's axis."""
    places, scale = b.cast(b.iota(stretch.after), F32), stretch.scale
    before, after = b.constant(stretch.before, F32), b.constant(stretch.after, F32)
    match transformation:
        case "asymmetric":
            return places / scale
        case "half_pixel":
            return (places + 0.5) / scale - 0.5
        case "tf_half_pixel_for_nn":
            return (places + 0.5) / scale
        case "pytorch_half_pixel":
            return b.select(after > 1, (places + 0.5) / scale - 0.5, 0)
        case "half_pixel_symmetric":
            return before / 2 * (1 - after / (scale * before)) + (places + 0.5) / scale - 0.5
        case "align_corners":
            return places * (before - 1) / b.maximum(after - 1, 1)
    require(transformation == "tf_crop_and_resize", "the mode must be a known one", transformation)
    require(stretch.region, "tf_crop_and_resize needs a roi")
    assert stretch.region is not None
    start, end = stretch.region
    spread = start * (before - 1) + places * (end - start) * (before - 1) / (after - 1)
    return b.select(after > 1, spread, 0.5 * (start + end) * (before - 1))


def _nearest(b: NodeBuilder, places: Value, rounding: str, stretch: _Stretch) -> Value:
    rules = {
        "floor": lambda: b.floor(places),
        "ceil": lambda: b.ceil(places),
        "round_prefer_floor": lambda: b.ceil(places - 0.5),
        "round_prefer_ceil": lambda: b.floor(places + 0.5),
        # What opset 10 and Upsample do, though the standard has no name for it.
        "toward_the_larger_grid": lambda: b.select(
            stretch.scale < 1, b.ceil(places), b.floor(places)
        ),
    }
    return b.cast(rules[rounding](), I64)
