"""GroupQueryAttention and RotaryEmbedding, as decoders use them whose sequences each have a length of their own."""

from __future__ import annotations

from onnxgpu.errors import ModelError
from onnxgpu.ir import scalar, views
from onnxgpu.ir.build import full, generate
from onnxgpu.ir.dtypes import INDEX, INT64
from onnxgpu.ir.expr import ZERO, Expr
from onnxgpu.ir.sizes import Dim
from onnxgpu.ir.tensor import Tensor
from onnxgpu.ops.attention import heads
from onnxgpu.ops.attention.rotary import rotated, rows_at
from onnxgpu.ops.context import only_element, sizes
from onnxgpu.ops.lookups import table_row
from onnxgpu.ops.microsoft.domain import ANY_FLOAT, INTEGER, microsoft_op, refuse
from onnxgpu.ops.normalization import rms_normalization, softmax_over
from onnxgpu.ops.signatures import FLOAT, require_rank, require_shape


@microsoft_op("RotaryEmbedding", FLOAT, INTEGER, FLOAT)
def rotary_embedding(
    x: Tensor,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Tensor:
    refuse(is_packed_batching=is_packed_batching, scale=scale != 1)
    require_rank(x, "its input", 3, 4)
    require_rank(cos, "the table of cosines", 2)
    split = x
    if x.rank == 3:
        split = heads.split_heads(x, "its input", num_heads or int(x.shape[2] // max(2 * cos.shape[1], 1)))
    if positions.rank < 2:  # only the first token's
        first = only_element(positions).cast(INT64)
        positions = generate(split.shape[2:3], lambda i: first + i.cast(INT64))
    y = rotated(split, cos, sin, rows_at(positions, split, cos), rotary_embedding_dim or split.shape[3], interleaved)
    return y if x.rank == 4 else heads.merge_heads(y)


def _as_heads(query: Tensor, key: Tensor | None, value: Tensor | None, q_heads: int, kv_heads: int) -> list[Tensor]:
    if min(q_heads, kv_heads) < 1 or (key is None) != (value is None):
        raise ModelError("its head counts must be positive, and the key and the value given together")
    if key is None or value is None:
        packed = heads.split_heads(query, "the packed query, key and value", q_heads + 2 * kv_heads)
        parts = (0, q_heads), (q_heads, kv_heads), (q_heads + kv_heads, kv_heads)
        return [views.slice_axis(packed, 1, start, count) for start, count in parts]
    named = (query, "the query", q_heads), (key, "the key", kv_heads), (value, "the value", kv_heads)
    return [heads.split_heads(*arguments) for arguments in named]


def _appended(past: Tensor | None, new: Tensor, starts: Tensor, total: Dim) -> Tensor:
    """Each sequence's valid past, then its new entries, then zeros."""
    require_shape(past, "the past key or value", *new.shape[:2], None, new.shape[3])

    def element(b: Expr, h: Expr, j: Expr, d: Expr) -> Expr:
        offset = j - _as_position(starts[b], total)
        fresh = new.load((b, h, offset, d), scalar.within(offset, new.shape[2]))
        if past is None:
            return fresh
        return scalar.where(offset < 0, past.load((b, h, j, d), (offset < 0) & (j < past.shape[2])), fresh)

    return generate(views.resized(new.shape, 2, total if past is None else max(total, past.shape[2])), element)


def _as_position(x: Expr, total: Dim) -> Expr:
    """Restores the range of a position that has been through memory, so that indices stay narrow."""
    return scalar.clamp(x, 0, total).cast(INDEX)


def _softmax_with_sink(scores: Tensor, sink: Tensor) -> Tensor:
    """Each head has one more score, which takes its share and has no value."""
    column = generate((*scores.shape[:3], 1), lambda _b, h, _i, _j: sink[h].widen())
    return views.slice_axis(softmax_over(views.concat([scores, column], 3), [3]), 3, 0, scores.shape[3])


@microsoft_op(
    "GroupQueryAttention",
    *(*[FLOAT] * 5, INTEGER, INTEGER, FLOAT, FLOAT, INTEGER, FLOAT, FLOAT, ANY_FLOAT, ANY_FLOAT, FLOAT, FLOAT, INTEGER),
)
def group_query_attention(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    last_positions: Tensor,
    total_length: Tensor,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    position_ids: Tensor | None = None,
    attention_bias: Tensor | None = None,
    head_sink: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    query_seqlens: Tensor | None = None,
    *,
    kv_num_heads: int,
    num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    k_quant_type: str = "NONE",
    local_window_size: int = -1,
    qk_norm_epsilon: float = 1e-6,
    qk_output: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    sliding_window_cache: int = 0,
    smooth_softmax: int = -1,
    softcap: float = 0.0,
    v_quant_type: str = "NONE",
) -> tuple[Tensor, Tensor, Tensor]:
    refuse(k_scale=k_scale, v_scale=v_scale, k_quant_type=k_quant_type != "NONE", v_quant_type=v_quant_type != "NONE")
    refuse(query_seqlens=query_seqlens, qk_output=qk_output, sliding_window_cache=sliding_window_cache)
    q, k, v = _as_heads(query, key, value, num_heads, kv_num_heads)
    heads.require_heads_fit(q, k, v)
    batch, _, count, _ = q.shape
    require_shape(k, "the key, split into heads,", None, None, count, None)
    require_shape(head_sink, "head_sink", num_heads)
    totals = sizes(total_length)
    if len(totals) != 1 or totals[0] < count:
        raise ModelError(f"total_sequence_length must be one number of at least {count}, not {totals}")
    total, last_positions = totals[0], views.reshape(last_positions, (batch,))

    # A first prompt may be padded on the right; later tokens follow each sequence's own past.
    is_first = count == total
    lengths = generate((batch,), lambda b: table_row(last_positions[b], total) + 1)
    starts = generate((batch,), lambda b: ZERO if is_first else table_row(lengths[b] - count, total))

    if q_norm is not None and k_norm is not None:
        q, k = (rms_normalization(x, weight, epsilon=qk_norm_epsilon)[0] for x, weight in ((q, q_norm), (k, k_norm)))
    if do_rotary:
        if cos is None or sin is None:
            raise ModelError("do_rotary needs the tables of cosines and sines")
        row = rows_at(position_ids or generate((batch, count), lambda b, i: starts[b] + i.cast(INT64)), q, cos)
        q, k = (rotated(x, cos, sin, row, 2 * cos.shape[1], rotary_interleaved) for x in (q, k))
    present_key, present_value = _appended(past_key, k, starts, total), _appended(past_value, v, starts, total)

    k, v = (views.slice_axis(x, 2, 0, total) for x in (present_key, present_value))
    scores = heads.soft_capped(heads.scaled_scores(q, k, scale or None), softcap)
    if attention_bias is not None:
        require_rank(attention_bias, "the attention bias", 4)
        attention_bias = views.slice_axis(attention_bias, 3, 0, min(total, attention_bias.shape[3]))
        scores = heads.biased(scores, attention_bias)

    def masked(score: Expr, b: Expr, _head: Expr, i: Expr, j: Expr) -> Expr:
        age, visible = _as_position(starts[b], total) + i - j, j < _as_position(lengths[b], total)
        if causal:
            visible &= age >= 0
        if local_window_size >= 0:
            visible &= age < local_window_size
        return scalar.where(visible, score, score.dtype.lowest)

    scores = heads.changed_scores(scores, masked)
    sink = head_sink or (full((num_heads,), 0, q.dtype) if smooth_softmax == 1 else None)
    weights = softmax_over(scores, [3]) if sink is None else _softmax_with_sink(scores, sink)
    return heads.merge_heads(heads.weighted_values(weights, v)), present_key, present_value
