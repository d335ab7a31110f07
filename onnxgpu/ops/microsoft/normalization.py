"""Layer norms with the sums that precede them."""

from __future__ import annotations

from onnxgpu.errors import ModelError
from onnxgpu.ir import views
from onnxgpu.ir.build import full, generate, reduce
from onnxgpu.ir.dtypes import INT32
from onnxgpu.ir.expr import Expr
from onnxgpu.ir.tensor import Tensor
from onnxgpu.ops.lookups import table_row
from onnxgpu.ops.microsoft.activations import plus_bias
from onnxgpu.ops.microsoft.domain import ANY_FLOAT, INTEGER, microsoft_op
from onnxgpu.ops.normalization import layer_normalization, rms_normalization
from onnxgpu.ops.signatures import FLOAT, require_broadcast, require_rank, require_shape, typed_op

# ONNX Runtime defines this one in the default domain, and some exporters put it in the other.
for _domain in ("", "com.microsoft"):
    typed_op("SimplifiedLayerNormalization", domain=_domain, inputs=[ANY_FLOAT])(rms_normalization)


def _with_skip(x: Tensor, skip: Tensor, bias: Tensor | None) -> Tensor:
    require_broadcast(skip, "the skip input", x.shape)
    return plus_bias(views.elementwise(Expr.__add__, x, skip), bias)


@microsoft_op("SkipLayerNormalization", FLOAT)
def skip_layer_normalization(
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Tensor, ...]:
    total = _with_skip(x, skip, bias)
    return *layer_normalization(total, scale, shift, epsilon=epsilon), total


@microsoft_op("SkipSimplifiedLayerNormalization", FLOAT)
def skip_rms_normalization(
    x: Tensor, skip: Tensor, scale: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-12
) -> tuple[Tensor, ...]:
    total = _with_skip(x, skip, bias)
    y, inverse = rms_normalization(total, scale, epsilon=epsilon)
    return y, full(inverse.shape, 0, inverse.dtype), inverse, total


@microsoft_op("EmbedLayerNormalization", INTEGER, INTEGER, *[FLOAT] * 5, INTEGER)
def embed_layer_normalization(
    ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    positions: Tensor,
    segments: Tensor | None,
    scale: Tensor,
    shift: Tensor,
    mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,  # only tells whether the second output is used
) -> tuple[Tensor, Tensor, Tensor]:
    require_rank(ids, "the input ids", 2)
    require_rank(words, "the word embeddings", 2)
    require_shape(positions, "the position embeddings", None, words.shape[1])
    require_shape(segments, "the segment embeddings", None, words.shape[1])
    require_shape(mask, "the mask", *ids.shape)
    if (segments is None) != (segment_ids is None):
        raise ModelError("segment ids and segment embeddings must be given together")
    if position_ids is None and ids.shape[1] > positions.shape[0]:
        raise ModelError(f"{ids.shape[1]} tokens are more than the {positions.shape[0]} position embeddings")
    lookups = [
        (table, views.broadcast_to(rows, ids.shape))
        for table, rows in ((words, ids), (positions, position_ids), (segments, segment_ids))
        if table is not None and rows is not None
    ]

    def element(b: Expr, i: Expr, feature: Expr) -> Expr:
        terms = [table[table_row(rows[b, i], table.shape[0]), feature] for table, rows in lookups]
        if position_ids is None:
            terms.insert(1, positions[i, feature])
        return sum(terms[1:], terms[0])

    total = generate((*ids.shape, words.shape[1]), element)
    lengths = full(ids.shape[:1], 0, INT32)
    if mask is not None:
        lengths = reduce("add", ids.shape[:1], ids.shape[1:], lambda b, i: mask[(*b, *i)].eq(1).cast(INT32))
    return layer_normalization(total, scale, shift, epsilon=epsilon)[0], lengths, total
