"""The attention operators of ONNX Runtime's own domain."""

from __future__ import annotations

import math
from typing import Any

from iree_py.element_types import I64
from iree_py.frontends import layers
from iree_py.frontends.onnx.node_builder import Ints, NodeBuilder
from iree_py.frontends.onnx.operators.fused import biased, fused
from iree_py.frontends.selection import parts_along
from iree_py.ir import dims
from iree_py.ir.core import Value
from iree_py.ir.dialects import require
from iree_py.ir.dims import Dim


def _split_heads(b: NodeBuilder, x: Value, heads: Dim) -> Value:
    """[batch, length, heads * size] as [batch, heads, length, size]."""
    batch, length, width = x.shape
    return b.transpose(b.reshape(x, (batch, length, heads, width // heads)), (0, 2, 1, 3))


def _join_heads(b: NodeBuilder, x: Value) -> Value:
    batch, heads, length, size = x.shape
    return b.reshape(b.transpose(x, (0, 2, 1, 3)), (batch, length, heads * size))


def _visible_keys(b: NodeBuilder, mask: Value, batch: Dim, total: Dim) -> Value:
    """[batch, 1, 1 or queries, keys], from a mask of bits, of lengths, or of ends then starts."""
    require(1 <= mask.rank <= 3, "the mask must have 1 to 3 axes", mask.type)
    if mask.rank > 1:
        seen = mask > 0
        return b.unsqueeze(b.unsqueeze(seen, 1) if mask.rank == 2 else seen, 1)
    rule = "a mask of one axis must hold each length, or each end and then each start"
    b.check((mask.shape[0] - batch) * (mask.shape[0] - 2 * batch), "eq", 0, rule)
    bounds = b.pad(b.cast(mask, I64), 0, (0,), (2 * batch - mask.shape[0],))
    ends, starts = b.unstack(b.reshape(bounds, (2, batch, 1, 1, 1)), 0)
    return (b.iota(total) < ends) & (b.iota(total) >= starts)


def _attend(
    b: NodeBuilder,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None,
    bias: Value | None,
    *,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    softcap: float = 0.0,
    unidirectional: int = 0,
) -> Value:
    batch, _, length, size = query.shape
    total, element = key.shape[2], query.element
    scores = b.matmul(query, b.move_axis(key, -1, -2))
    scores *= scale or 1 / b.sqrt(b.constant(size, element))
    if softcap:
        scores = softcap * b.tanh(scores / softcap)
    penalty = None
    if mask is not None:
        seen = _visible_keys(b, mask, batch, total)
        penalty = b.select(seen, b.constant(0, element), mask_filter_value)
    if unidirectional:
        ahead = b.positions((length, total), 1) - b.positions((length, total), 0) > total - length
        penalty = b.select(ahead, -math.inf, b.constant(0, element) if penalty is None else penalty)
    if bias is not None:
        penalty = biased(bias, penalty)
    return _join_heads(b, b.matmul(layers.softmax(b, biased(scores, penalty), -1), value))


@fused("Attention")
def attention(
    b: NodeBuilder,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Ints = (),
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
    **attributes: Any,
) -> tuple[Value, ...]:
    require(not do_rotary, "do_rotary is not supported")
    require(not past_present_share_buffer, "past_present_share_buffer is not supported")
    widths = qkv_hidden_sizes or (weights.shape[1] // 3,) * 3
    parts = parts_along(b, biased(b.matmul(x, weights), bias), 2, widths)
    query, *pair = (_split_heads(b, part, num_heads) for part in parts)
    if past is not None:
        pair = [b.concat(both, 2) for both in zip(b.unstack(past, 0), pair, strict=True)]
    result = _attend(b, query, pair[0], pair[1], mask, attention_bias, **attributes)
    return (result, b.stack(pair, 0)) if b.output_count > 1 else (result,)


@fused("MultiHeadAttention")
def multi_head_attention(
    b: NodeBuilder,
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    *,
    num_heads: int,
    **attributes: Any,
) -> tuple[Value, ...]:
    require(key is not None and value is not None, "packed inputs are not supported")
    assert key is not None and value is not None
    width = query.shape[2]
    biases = (
        [] if bias is None else parts_along(b, bias, 0, (width, width, bias.shape[0] - 2 * width))
    )
    # Keys and values that come already split into heads have had their bias.
    query, key, value = (
        x if x.rank == 4 else _split_heads(b, x + biases[i] if biases else x, num_heads)
        for i, x in enumerate((query, key, value))
    )
    if past_key is not None and past_value is not None:
        key, value = b.concat([past_key, key], 2), b.concat([past_value, value], 2)
    return _attend(b, query, key, value, mask, attention_bias, **attributes), key, value


def _rotate(
    b: NodeBuilder, x: Value, positions: Value, cos: Value, sin: Value, interleaved: int
) -> Value:
    """Turn pairs among the first features of [batch, heads, length, size] by their position."""
    half, (*outer, size) = cos.shape[1], x.shape
    cos, sin = (b.unsqueeze(b.gather(table, [positions], "check"), 1) for table in (cos, sin))
    axis, pairs = (-1, (half, 2)) if interleaved else (-2, (2, half))
    turning, rest = parts_along(b, x, -1, (2 * half, size - 2 * half))
    first, second = b.unstack(b.reshape(turning, (*outer, *pairs)), axis)
    turned = b.stack([first * cos - second * sin, first * sin + second * cos], axis)
    turned = b.reshape(turned, turning.shape)
    return turned if rest.shape[-1] == 0 else b.concat([turned, rest], -1)


@fused("RotaryEmbedding")
def rotary_embedding(
    b: NodeBuilder,
    x: Value,
    positions: Value,
    cos: Value,
    sin: Value,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Value:
    heads = x if x.rank == 4 else _split_heads(b, x, num_heads or x.shape[2] // (2 * cos.shape[1]))
    if positions.rank < 2:  # that of the first token
        positions = b.reshape(positions, (1, 1)) + b.iota(heads.shape[2])
    result = _rotate(b, heads, positions, cos, sin, interleaved)
    return result if x.rank == 4 else _join_heads(b, result)


@fused("GroupQueryAttention")
def group_query_attention(
    b: NodeBuilder,
    query: Value,
    key: Value | None,
    value: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    last_places: Value,
    longest: Value,
    cos: Value | None = None,
    sin: Value | None = None,
    positions: Value | None = None,
    attention_bias: Value | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    do_rotary: int = 0,
    local_window_size: int = -1,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    softcap: float = 0.0,
) -> tuple[Value, ...]:
    """Each row's new keys and values are written into its cache, ending at its `last_places`."""
    batch, length, width = query.shape
    counts = (num_heads, kv_num_heads, kv_num_heads)
    if key is None or value is None:
        query, key, value = parts_along(
            b, query, 2, tuple(width // sum(counts) * n for n in counts)
        )
    query, key, value = (
        _split_heads(b, *pair) for pair in zip((query, key, value), counts, strict=True)
    )
    size, (total,) = query.shape[3], b.sizes(longest)
    ends = b.reshape(b.cast(last_places, I64), (batch, 1)) + 1
    places = b.maximum(ends - length, 0) + b.iota(length)  # a first prompt may be padded at its end
    if do_rotary:
        require(cos is not None and sin is not None, "do_rotary needs the cosines and sines")
        assert cos is not None and sin is not None
        where = places if positions is None else positions
        query, key = (_rotate(b, x, where, cos, sin, rotary_interleaved) for x in (query, key))

    def written(past: Value | None, new: Value) -> Value:
        past = b.slice_axis(new, 2, 0, 0) if past is None else past
        room = b.pad(past, 0, (0,) * 4, (0, 0, dims.maximum(total - past.shape[2], 0), 0))
        room = b.conform(room, (*new.shape[:2], room.shape[2], size), "the cache must fit")
        rows = [
            b.positions(new.shape[:3], 0),
            b.positions(new.shape[:3], 1),
            b.unsqueeze(places, 1),
        ]
        return b.scatter(room, new, rows, "replace", "check")

    key, value = written(past_key, key), written(past_value, value)
    slots, own = b.iota(key.shape[2]), b.reshape(places, (batch, 1, length, 1))
    seen = slots <= own
    if local_window_size > 0:
        seen &= slots > own - local_window_size
    penalty = b.select(seen, b.constant(0, query.element), -math.inf)
    if attention_bias is not None:
        penalty += b.pad(
            attention_bias, 0, (0,) * 4, (0, 0, 0, key.shape[2] - attention_bias.shape[3])
        )

    def shared(x: Value) -> Value:
        repeated = b.broadcast(
            b.unsqueeze(x, 2), (batch, kv_num_heads, num_heads // kv_num_heads, *x.shape[2:])
        )
        return b.reshape(repeated, (batch, num_heads, *x.shape[2:]))

    result = _attend(
        b, query, shared(key), shared(value), None, penalty, scale=scale, softcap=softcap
    )
    return result, key, value
