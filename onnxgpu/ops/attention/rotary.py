"""Rotary position embeddings."""

from __future__ import annotations

from collections.abc import Callable

from onnxgpu.errors import ModelError
from onnxgpu.ir import scalar, views
from onnxgpu.ir.build import generate
from onnxgpu.ir.expr import Expr
from onnxgpu.ir.sizes import Dim
from onnxgpu.ir.tensor import Index, Tensor
from onnxgpu.ops.attention.heads import merge_heads, split_heads
from onnxgpu.ops.lookups import table_row
from onnxgpu.ops.signatures import require_broadcast, require_rank, require_shape, typed_op


def rotated(
    x: Tensor, cos: Tensor, sin: Tensor, row: Callable[[Expr, Expr], Index], width: Dim, interleaved: int
) -> Tensor:
    """Turns pairs of each head's first `width` features. row(batch, position) indexes the tables' leading axes."""
    half = width // 2
    require_shape(sin, "the table of sines", *cos.shape)
    if width % 2 != 0 or not 0 <= width <= x.shape[3] or cos.shape[-1] < half:
        raise ModelError(f"tables of shape {list(cos.shape)} cannot turn {width} of a head's {x.shape[3]} features")
    if half == 0:
        return x

    def element(b: Expr, h: Expr, i: Expr, feature: Expr) -> Expr:
        if interleaved:
            pair, side = feature // 2, feature % 2
            partner = pair * 2 + 1 - side
        else:
            pair, side = feature % half, feature // half % 2
            partner = (1 - side) * half + pair
        is_turned = feature < width
        own, other = x[b, h, i, feature], x.load((b, h, i, partner), is_turned)
        cosine, sine = (table.load((*row(b, i), pair), is_turned) for table in (cos, sin))
        return scalar.where(is_turned, own * cosine + scalar.where(side.eq(0), -other, other) * sine, own)

    return generate(x.shape, element)


def rows_at(positions: Tensor, x: Tensor, table: Tensor) -> Callable[[Expr, Expr], Index]:
    """The rows of a table that position ids of shape [batch, position] choose."""
    tokens = (x.shape[0], x.shape[2])
    require_rank(table, "the table of cosines", 2)
    require_broadcast(positions, "the position ids", tokens)
    return lambda *at: (table_row(positions[views.broadcast_index(positions, at, tokens)], table.shape[0]),)


@typed_op("RotaryEmbedding")
def rotary_embedding(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int | None = None,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    require_rank(x, "its input", 3, 4)
    heads = x if x.rank == 4 else split_heads(x, "its input", num_heads)
    width = rotary_embedding_dim or heads.shape[3]
    require_shape(cos, "the table of cosines", *[None] * (2 if positions is None else 1), width // 2)
    if positions is None:
        shape = (heads.shape[0], heads.shape[2], width // 2)
        y = rotated(
            heads, views.broadcast_to(cos, shape), views.broadcast_to(sin, shape), lambda *at: at, width, interleaved
        )
    else:
        y = rotated(heads, cos, sin, rows_at(positions, heads, cos), width, interleaved)
    return y if x.rank == 4 else merge_heads(y)
