"""Classification losses."""

from __future__ import annotations

from onnxgpu.errors import ModelError
from onnxgpu.ir import scalar, views
from onnxgpu.ir.build import generate
from onnxgpu.ir.dtypes import INT64
from onnxgpu.ir.expr import TRUE, Expr
from onnxgpu.ir.tensor import Index, Tensor
from onnxgpu.ops.lookups import table_row
from onnxgpu.ops.normalization import log_softmax_over
from onnxgpu.ops.reductions import reduce_axes
from onnxgpu.ops.signatures import require_choice, require_shape, typed_op


def _require_classes(x: Tensor) -> None:
    if x.rank < 2:
        raise ModelError(f"its input must have a batch axis and a class axis, not the shape {list(x.shape)}")


@typed_op("NegativeLogLikelihoodLoss")
def negative_log_likelihood(
    x: Tensor,
    labels: Tensor,
    weights: Tensor | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> Tensor:
    _require_classes(x)
    require_choice("the reduction", reduction, "none", "sum", "mean")
    require_shape(labels, "the labels", x.shape[0], *x.shape[2:])
    require_shape(weights, "the weights", x.shape[1])

    def label(at: Index) -> tuple[Expr, Expr]:
        counts = TRUE if ignore_index is None else labels[at].cast(INT64).ne(ignore_index)
        return table_row(labels[at], x.shape[1], counts), counts

    def weight(*at: Expr) -> Expr:
        row, counts = label(at)
        return counts.cast(x.dtype.compute) if weights is None else weights.load((row,), counts).widen()

    def loss(*at: Expr) -> Expr:
        row, counts = label(at)
        return scalar.where(counts, -x[(at[0], row, *at[1:])].widen() * weight(*at), 0)

    result, axes = generate(labels.shape, loss), range(labels.rank)
    if reduction != "none":
        result = reduce_axes("add", result, axes)
        if reduction == "mean":
            result = views.elementwise(
                Expr.__truediv__, result, reduce_axes("add", generate(labels.shape, weight), axes)
            )
        result = views.reshape(result, ())
    return views.narrow(result, x.dtype)


@typed_op("SoftmaxCrossEntropyLoss")
def softmax_cross_entropy(
    scores: Tensor,
    labels: Tensor,
    weights: Tensor | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> tuple[Tensor, Tensor]:
    _require_classes(scores)
    logs = log_softmax_over(scores, [1])
    loss = negative_log_likelihood(logs, labels, weights, ignore_index=ignore_index, reduction=reduction)
    return views.narrow(loss, scores.dtype), views.narrow(logs, scores.dtype)
