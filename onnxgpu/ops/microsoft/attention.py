"""Attention and MultiHeadAttention, as encoders and decoders with a growing cache use them."""

from __future__ import annotations

from collections.abc import Sequence

from onnxgpu.errors import ModelError
from onnxgpu.ir import products, scalar, views
from onnxgpu.ir.build import generate
from onnxgpu.ir.expr import Expr
from onnxgpu.ir.sizes import Dim
from onnxgpu.ir.tensor import Tensor
from onnxgpu.ir.views import elementwise
from onnxgpu.ops.attention import heads
from onnxgpu.ops.context import wants_output
from onnxgpu.ops.microsoft.activations import plus_bias
from onnxgpu.ops.microsoft.domain import INTEGER, microsoft_op, refuse
from onnxgpu.ops.normalization import softmax_over
from onnxgpu.ops.signatures import FLOAT, require_broadcast, require_rank, require_shape


def _unpacked(x: Tensor, what: str, num_heads: int, count: int) -> list[Tensor]:
    """From [batch, position, head, part, feature]."""
    require_shape(x, what, None, None, num_heads, count, None)
    shape = [x.shape[axis] for axis in (0, 2, 1, 4)]
    return [generate(shape, lambda b, h, i, d, part=part: x[b, i, h, part, d]) for part in range(count)]


def _as_heads(query: Tensor, key: Tensor | None, value: Tensor | None, num_heads: int) -> list[Tensor]:
    if key is None:
        return _unpacked(query, "the packed query, key and value", num_heads, 3)
    q = heads.split_heads(query, "the query", num_heads)
    if value is None:
        return [q, *_unpacked(key, "the packed key and value", num_heads, 2)]
    named = (key, "the key"), (value, "the value")
    return [q, *(x if x.rank == 4 else heads.split_heads(x, what, num_heads) for x, what in named)]


def _with_bias(x: Tensor, bias: Tensor, start: Dim) -> Tensor:
    return generate(x.shape, lambda b, h, i, d: x[b, h, i, d] + bias[start + h * x.shape[3] + d])


def _visible_keys(mask: Tensor, scores: Tensor) -> Tensor:
    """A mask holds a flag for each key or each pair, or else each sequence's end and perhaps then each start."""
    batch, _, queries, keys = scores.shape
    require_rank(mask, "the mask", 1, 2, 3)
    if mask.rank > 1:
        require_broadcast(mask, "the mask", (batch, keys) if mask.rank == 2 else (batch, queries, keys))
        flags = elementwise(lambda flag: flag > 0, mask)
        return views.reshape(flags, (mask.shape[0], *[1] * (4 - mask.rank), *mask.shape[1:]))
    if mask.shape[0] not in (batch, 2 * batch, 3 * batch + 2):
        raise ModelError(f"a mask of {mask.shape[0]} positions does not fit a batch of {batch}")
    has_starts = mask.shape[0] == 2 * batch

    def is_visible(b: Expr, _head: Expr, _query: Expr, j: Expr) -> Expr:
        is_before_end = j.cast(mask.dtype) < mask[b]
        return is_before_end & (j.cast(mask.dtype) >= mask[b + batch]) if has_starts else is_before_end

    return generate((batch, 1, 1, keys), is_visible)


@microsoft_op("MultiHeadAttention", *[FLOAT] * 4, INTEGER, *[FLOAT] * 3, INTEGER)
def multi_head_attention(
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    past_sequence_length: Tensor | None = None,
    cache_indirection: Tensor | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    refuse(past_sequence_length=past_sequence_length, cache_indirection=cache_indirection)
    q, k, v = _as_heads(query, key, value, num_heads)
    heads.require_heads_fit(q, k, v)
    require_shape(k, "the key, split into heads,", None, num_heads, None, None)
    if bias is not None:
        hidden = num_heads * q.shape[3]
        require_shape(bias, "the bias", 2 * hidden + num_heads * v.shape[3])
        q = _with_bias(q, bias, 0)
        if key is None or key.rank != 4:  # a key that comes as heads has its bias already
            k, v = _with_bias(k, bias, hidden), _with_bias(v, bias, 2 * hidden)
    k, v = heads.with_past(past_key, past_value, k, v)

    scores = heads.biased(heads.scaled_scores(q, k, scale or None), attention_bias)
    if mask is not None:
        visible = _visible_keys(mask, scores)
        scores = elementwise(lambda score, seen: scalar.where(seen, score, score + mask_filter_value), scores, visible)
    if unidirectional:
        past = 0 if past_key is None else past_key.shape[2]
        scores = heads.changed_scores(scores, lambda s, _b, _h, i, j: scalar.where(j <= i + past, s, s.dtype.lowest))
    return heads.merge_heads(heads.weighted_values(softmax_over(scores, [3]), v)), k, v, views.narrow(scores, q.dtype)


@microsoft_op("Attention", *[FLOAT] * 3, INTEGER, FLOAT, FLOAT, INTEGER)
def attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_sequence_length: Tensor | None = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Sequence[int] = (),
    rotary_embedding_dim: int = 0,  # has no effect without do_rotary
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Tensor, ...]:
    refuse(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    require_rank(x, "its input", 3)
    require_shape(weights, "the weights", x.shape[2], None)
    widths = list(qkv_hidden_sizes) or [int(weights.shape[1]) // 3] * 3
    if len(widths) != 3 or min(widths) < 0 or sum(widths) != weights.shape[1]:
        raise ModelError(f"weights of shape {list(weights.shape)} do not hold projections of the widths {widths}")
    projected = plus_bias(products.matmul(x, weights), bias)
    q, k, v = (views.slice_axis(projected, 2, sum(widths[:part]), widths[part]) for part in range(3))
    past_key = past_value = None
    if past is not None:
        require_shape(past, "the past", 2, *[None] * 4)
        past_key, past_value = (views.reshape(views.slice_axis(past, 0, part, 1), past.shape[1:]) for part in range(2))
    y, k, v, _ = multi_head_attention(
        *(q, k, v, None, mask, attention_bias, past_key, past_value, past_sequence_length),
        num_heads=num_heads,
        mask_filter_value=mask_filter_value,
        scale=scale,
        unidirectional=unidirectional,
    )
    if not wants_output(1):
        return (y,)
    require_shape(v, "the value, to share a tensor with the key,", *k.shape)
    return y, views.concat([views.reshape(part, (1, *part.shape)) for part in (k, v)], 0)
