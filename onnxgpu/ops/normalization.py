"""Softmax and the norms, written as their reductions. Fusion makes each one kernel."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from onnxgpu.errors import ModelError
from onnxgpu.ir import build, views
from onnxgpu.ir.dtypes import FLOAT32, FLOAT64, INT64, DType
from onnxgpu.ir.expr import Expr
from onnxgpu.ir.scalar import apply, where
from onnxgpu.ir.sizes import product
from onnxgpu.ir.tensor import Constant, Index, Tensor
from onnxgpu.ir.views import elementwise
from onnxgpu.ops.context import axis_of, distinct_axes, opset, wants_output
from onnxgpu.ops.indices import as_vector
from onnxgpu.ops.reductions import logarithm, mean, position_of, reduce_axes, sum_of_squares
from onnxgpu.ops.signatures import FLOATS, TypeVariable, require_broadcast, require_choice, require_shape, typed_op


def softmax_axes(x: Tensor, axis: int | None) -> list[int]:
    """Returns the axes that a softmax reduces. Before opset 13, the input is flattened to a matrix at the axis."""
    if opset() >= 13:
        return [axis_of(-1 if axis is None else axis, x.rank)]
    return list(range(axis_of(1 if axis is None else axis, x.rank), x.rank))


def softmax_over(x: Tensor, axes: Sequence[int]) -> Tensor:
    largest = reduce_axes("max", x, axes)
    powers = elementwise(lambda v, top: apply("exp", (v.widen() - top).narrow(x.dtype)), x, largest)
    scale = elementwise(lambda total: 1 / total, reduce_axes("add", powers, axes))
    return elementwise(lambda power, factor: (power.widen() * factor).narrow(x.dtype), powers, scale)


@typed_op("Softmax")
def softmax(x: Tensor, *, axis: int | None = None) -> Tensor:
    return softmax_over(x, softmax_axes(x, axis))


def log_softmax_over(x: Tensor, axes: Sequence[int]) -> Tensor:
    """Returns the log-softmax over these axes, in x's compute type."""
    largest = reduce_axes("max", x, axes)
    total = reduce_axes("add", elementwise(lambda v, top: apply("exp", v.widen() - top), x, largest), axes)
    return elementwise(lambda v, top, log: v.widen() - top - log, x, largest, logarithm(total))


@typed_op("LogSoftmax")
def log_softmax(x: Tensor, *, axis: int | None = None) -> Tensor:
    return views.narrow(log_softmax_over(x, softmax_axes(x, axis)), x.dtype)


@typed_op("Hardmax")
def hardmax(x: Tensor, *, axis: int | None = None) -> Tensor:
    axes = softmax_axes(x, axis)
    first, stop = axes[0], axes[-1] + 1
    rows = views.reshape(x, (*x.shape[:first], product(x.shape[first:stop]), *x.shape[stop:]))
    best = position_of("max", rows, first)

    def is_best(*at: Expr) -> Expr:
        return best[views.broadcast_index(best, at, rows.shape)].eq(at[first].cast(INT64)).cast(x.dtype)

    return views.reshape(build.generate(rows.shape, is_best), x.shape)


def _moments(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    average = mean(x, axes)
    return average, mean(elementwise(lambda v, m: (v.widen() - m) * (v.widen() - m), x, average), axes)


def standardize(x: Tensor, axes: Sequence[int], epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """The standardised values, the mean and the inverse deviation, all in x's compute type."""
    average, variance = _moments(x, axes)
    inverse = elementwise(lambda v: 1 / apply("sqrt", v + epsilon), variance)
    return elementwise(lambda v, m, r: (v.widen() - m) * r, x, average, inverse), average, inverse


def divide_by_rms(x: Tensor, axes: Sequence[int], epsilon: float) -> tuple[Tensor, Tensor]:
    """The scaled values and the inverse root mean square, both in x's compute type."""
    mean_square = mean(elementwise(lambda v: v.widen() * v.widen(), x), axes)
    inverse = elementwise(lambda v: 1 / apply("sqrt", v + epsilon), mean_square)
    return elementwise(lambda v, r: v.widen() * r, x, inverse), inverse


def scale_and_shift(x: Tensor, scale: Tensor, shift: Tensor | None) -> Tensor:
    require_broadcast(scale, "the scale", x.shape)
    require_broadcast(shift, "the bias", x.shape)
    x = elementwise(lambda v, factor: v * factor.narrow(v.dtype).widen(), x, views.widen(scale))
    return x if shift is None else elementwise(lambda v, b: v + b.narrow(v.dtype).widen(), x, views.widen(shift))


def _stashed(x: Tensor, stash_type: int) -> tuple[Tensor, DType]:
    """Returns x for computing statistics, and their type. They take float32 at least, so only float64 casts x."""
    stash = next((dtype for dtype in FLOATS if dtype.code == stash_type), FLOAT32)  # exporters also write 0
    return views.cast(x, FLOAT64) if stash is FLOAT64 else x, stash


@typed_op("LayerNormalization", inputs=[TypeVariable("T", FLOATS), TypeVariable("V", FLOATS)])
@typed_op("LayerNormalization", since=17)
def layer_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    **_unchecked: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    """Before opset 17 it is ONNX Runtime's operator, whose result has the scale's type. Both allow any attribute."""
    values, stash = _stashed(x, stash_type)
    standard, average, inverse = standardize(values, range(axis_of(axis, x.rank), x.rank), epsilon)
    return (
        views.narrow(scale_and_shift(standard, scale, bias), scale.dtype),
        views.narrow(average, stash),
        views.narrow(inverse, stash),
    )


def rms_normalization(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1, **_unchecked: Any
) -> tuple[Tensor, Tensor]:
    """Returns the result and the inverse root mean square. This is ONNX Runtime's form, which allows any attribute."""
    values, stash = _stashed(x, stash_type)
    scaled, inverse = divide_by_rms(values, range(axis_of(axis, x.rank), x.rank), epsilon)
    return views.narrow(scale_and_shift(scaled, scale, None), scale.dtype), views.narrow(inverse, stash)


@typed_op("RMSNormalization")
def standard_rms_normalization(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    return rms_normalization(x, scale, axis=axis, epsilon=epsilon, stash_type=stash_type)[0]


def per_channel(values: Tensor, x: Tensor) -> Tensor:
    """Reshapes parameters to broadcast along axis 1 of x."""
    if x.rank > 1 and values.shape != x.shape[1 : 1 + values.rank]:
        raise ModelError(f"parameters of shape {list(values.shape)} do not fit an input of shape {list(x.shape)}")
    return views.reshape(values, (*values.shape, *[1] * (x.rank - 1 - values.rank)))


def _require_channels(x: Tensor) -> None:
    if x.rank < 2:
        raise ModelError(f"its input must have a batch axis and a channel axis, not the shape {list(x.shape)}")


def _unless_all(x: Tensor, value: int) -> Tensor:
    """Returns a parameter, or the number that fills it, as ones and zeros do in an exporter's group norm."""
    is_filled = isinstance(x.primitive, Constant) and bool((x.primitive.array == value).all())
    return build.full(x.shape, value, x.dtype) if is_filled else x


@typed_op("InstanceNormalization")
def instance_normalization(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    _require_channels(x)
    require_shape(scale, "the scale", x.shape[1])
    require_shape(bias, "the bias", x.shape[1])
    standard = standardize(x, range(2, x.rank), epsilon)[0]
    scale, bias = _unless_all(scale, 1), _unless_all(bias, 0)
    return views.narrow(scale_and_shift(standard, per_channel(scale, x), per_channel(bias, x)), x.dtype)


def normalize_groups(
    x: Tensor, scale: Tensor, bias: Tensor, num_groups: int, epsilon: float, stash_type: int = 1, by_group: bool = False
) -> Tensor:
    _require_channels(x)
    if num_groups < 1 or x.shape[1] % num_groups != 0:
        raise ModelError(f"{x.shape[1]} channels cannot be split into {num_groups} groups")
    groups = (num_groups, x.shape[1] // num_groups)
    parameter_shape = groups[:1] if by_group else groups
    require_shape(scale, "the scale", product(parameter_shape))
    require_shape(bias, "the bias", product(parameter_shape))
    grouped = views.reshape(_stashed(x, stash_type)[0], (x.shape[0], *groups, *x.shape[2:]))
    scale, bias = (per_channel(views.reshape(v, parameter_shape), grouped) for v in (scale, bias))
    standard = standardize(grouped, range(2, grouped.rank), epsilon)[0]
    return views.reshape(views.narrow(scale_and_shift(standard, scale, bias), x.dtype), x.shape)


@typed_op("GroupNormalization")
def group_normalization(
    x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    """Lowers GroupNormalization. Before opset 21, the scale and the bias are by group instead of by channel."""
    return normalize_groups(x, as_vector(scale), as_vector(bias), num_groups, epsilon, stash_type, opset() < 21)


def wants_statistics() -> bool:
    """Whether a BatchNormalization has further outputs, which before opset 14 puts it in training mode."""
    return any(map(wants_output, range(1, 5)))


@typed_op("BatchNormalization", since=7)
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
) -> tuple[Tensor, ...]:
    trains = bool(training_mode) or (opset() < 14 and wants_statistics())
    return normalize_batch(x, scale, bias, input_mean, input_var, epsilon, momentum, spatial, trains)


def normalize_batch(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    input_mean: Tensor,
    input_var: Tensor,
    epsilon: float,
    momentum: float,
    spatial: int,
    trains: bool,
) -> tuple[Tensor, ...]:
    """Lowers to one factor and one offset a channel. If constant, they fold and end up in the producer's epilogue."""
    if x.rank == 0:
        raise ModelError("its input must have a batch axis")
    spatial = spatial or scale.rank == 1  # MXNet writes spatial = 0 with parameters for each channel
    parameters = {"the scale": scale, "the bias": bias, "the mean": input_mean, "the variance": input_var}
    for what, values in parameters.items():
        require_shape(values, what, *((x.shape[1:2] if spatial else x.shape[1:]) or (1,)))
    scale, bias, average, variance = (per_channel(views.cast(v, x.dtype.compute), x) for v in parameters.values())
    statistics = []
    if trains:
        stored = average, variance
        average, variance = _moments(x, [axis for axis in range(x.rank) if axis == 0 or (axis > 1 and spatial)])
        for old, new in zip(stored, (average, variance), strict=True):
            blend = elementwise(lambda a, b: (a * momentum + b * (1 - momentum)).narrow(input_mean.dtype), old, new)
            statistics.append(views.reshape(blend, input_mean.shape))
        statistics += [views.reshape(views.narrow(v, x.dtype), input_mean.shape) for v in (average, variance)]
    factor = elementwise(lambda s, v: s / apply("sqrt", v + epsilon), scale, variance)
    offset = elementwise(lambda b, m, f: b - m * f, bias, average, factor)
    return elementwise(lambda v, f, b: (v.widen() * f + b).narrow(x.dtype), x, factor, offset), *statistics


def existing_axes(x: Tensor, axes: Sequence[int]) -> Sequence[int]:
    """Returns the axes of a MeanVarianceNormalization. The default names four, and x may have fewer."""
    return distinct_axes([axis for axis in axes if axis < x.rank], x.rank) if axes else range(x.rank)


@typed_op("MeanVarianceNormalization", since=9)
def mean_variance_normalization(x: Tensor, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9) -> Tensor:
    average, variance = _moments(x, existing_axes(x, axes))
    deviation = elementwise(lambda v: apply("sqrt", v) + epsilon, variance)
    return elementwise(lambda v, m, d: ((v.widen() - m) / d).narrow(x.dtype), x, average, deviation)


@typed_op("LpNormalization")
def lp_normalization(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    """Divides by the L1 or L2 norm; but first by the largest value, so that squares neither overflow nor vanish."""
    require_choice("p", p, 1, 2)
    axes = [axis_of(axis, x.rank)]
    magnitudes = elementwise(lambda v: abs(v.widen()), x)
    largest = reduce_axes("max", magnitudes, axes)
    scaled = elementwise(lambda v, top: v.widen() / where((top > 0) & (top < math.inf), top, 1), x, largest)
    total = reduce_axes("add", elementwise(abs, scaled), axes) if p == 1 else sum_of_squares(scaled, axes)
    norm = elementwise(lambda t: where(t.eq(0), 1, t if p == 1 else apply("sqrt", t)), total)
    return elementwise(lambda v, n: (v / n).narrow(x.dtype), scaled, norm)


@typed_op("LRN")
def local_response_normalization(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    _require_channels(x)
    if size < 1:
        raise ModelError(f"the size must be positive, not {size}")

    def square(at: Index, tap: Index) -> Expr:
        value = views.padded_load(x, views.replaced(at, 1, at[1] + tap[0] - (size - 1) // 2)).widen()
        return value * value

    squares = build.reduce("add", x.shape, [size], square)
    return elementwise(
        lambda v, s: (v.widen() / apply("pow", s * (alpha / size) + bias, beta)).narrow(x.dtype), x, squares
    )
