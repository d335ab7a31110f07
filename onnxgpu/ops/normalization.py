"""Softmax and the norms, written as their reductions. Fusion makes each one kernel."""

from __future__ import annotations

from collections.abc import Sequence

from onnxgpu.errors import ModelError, UnsupportedError
from onnxgpu.ir import dtypes, views
from onnxgpu.ir.scalar import apply
from onnxgpu.ir.tensor import Tensor
from onnxgpu.ir.views import elementwise
from onnxgpu.ops.context import axis_of, opset
from onnxgpu.ops.reductions import mean, reduce_axes
from onnxgpu.ops.registry import op


def softmax_axes(x: Tensor, axis: int | None) -> list[int]:
    """Before opset 13, the input is flattened to a matrix at the axis."""
    if opset() >= 13:
        return [axis_of(-1 if axis is None else axis, x.rank)]
    return list(range(axis_of(1 if axis is None else axis, x.rank), x.rank))


def softmax_over(x: Tensor, axes: Sequence[int]) -> Tensor:
    largest = reduce_axes("max", x, axes)
    powers = elementwise(lambda v, top: apply("exp", (v.widen() - top).narrow(x.dtype)), x, largest)
    scale = elementwise(lambda total: 1 / total, reduce_axes("add", powers, axes))
    return elementwise(lambda power, factor: (power.widen() * factor).narrow(x.dtype), powers, scale)


@op("Softmax")
def softmax(x: Tensor, *, axis: int | None = None) -> Tensor:
    return softmax_over(x, softmax_axes(x, axis))


def standardize(x: Tensor, axes: Sequence[int], epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """The standardised values, the mean and the inverse deviation, all in x's compute type."""
    average = mean(x, axes)
    variance = mean(elementwise(lambda v, m: (v.widen() - m) * (v.widen() - m), x, average), axes)
    inverse = elementwise(lambda v: 1 / apply("sqrt", v + epsilon), variance)
    return elementwise(lambda v, m, r: (v.widen() - m) * r, x, average, inverse), average, inverse


def scale_and_shift(x: Tensor, scale: Tensor, shift: Tensor | None) -> Tensor:
    x = elementwise(lambda v, factor: v * factor.narrow(v.dtype).widen(), x, views.widen(scale))
    return x if shift is None else elementwise(lambda v, b: v + b.narrow(v.dtype).widen(), x, views.widen(shift))


@op("LayerNormalization")
def layer_normalization(
    x: Tensor, scale: Tensor, bias: Tensor | None = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Tensor, Tensor, Tensor]:
    standard, average, inverse = standardize(x, range(axis_of(axis, x.rank), x.rank), epsilon)
    stash = dtypes.from_code(stash_type)
    return (
        views.narrow(scale_and_shift(standard, scale, bias), x.dtype),
        views.narrow(average, stash),
        views.narrow(inverse, stash),
    )


def per_channel(values: Tensor, x: Tensor) -> Tensor:
    """Lines parameters up with axis 1 of x."""
    if x.rank > 1 and values.shape != x.shape[1 : 1 + values.rank]:
        raise ModelError(f"parameters of shape {list(values.shape)} do not fit an input of shape {list(x.shape)}")
    return views.reshape(values, (*values.shape, *[1] * (x.rank - 1 - values.rank)))


@op("BatchNormalization")
def batch_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    input_mean: Tensor,
    input_var: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Tensor:
    """Constant statistics fold into one factor and one offset a channel, which end up in the producer's epilogue."""
    if training_mode:
        raise UnsupportedError("training mode is not supported; export the model for inference")
    scale, bias, input_mean, input_var = (
        per_channel(views.cast(v, x.dtype.compute), x) for v in (scale, bias, input_mean, input_var)
    )
    factor = elementwise(lambda s, variance: s / apply("sqrt", variance + epsilon), scale, input_var)
    offset = elementwise(lambda b, m, f: b - m * f, bias, input_mean, factor)
    return elementwise(lambda v, f, b: (v.widen() * f + b).narrow(x.dtype), x, factor, offset)
