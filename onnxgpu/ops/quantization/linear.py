"""Linear quantisation: real = (quantised - zero point) * scale, for a tensor, each slice of an axis, or each block."""

from __future__ import annotations

import math
from collections.abc import Callable

from onnxgpu.errors import ModelError
from onnxgpu.ir import build, dtypes, scalar, views
from onnxgpu.ir.dtypes import FLOAT32, INT8, INT32, INT64, UINT8, DType
from onnxgpu.ir.expr import Expr
from onnxgpu.ir.quantizers import integer_code
from onnxgpu.ir.sizes import ceil_div
from onnxgpu.ir.tensor import Map, Tensor
from onnxgpu.ir.views import elementwise
from onnxgpu.ops.casts import converted
from onnxgpu.ops.context import axis_of
from onnxgpu.ops.signatures import FLOATS, element_type, require_shape, typed_op

_QUANTIZED_TYPES = [
    dtype
    for dtype in dtypes.ONNX_TYPES
    if (dtype.is_integer and dtype.bits <= 16)
    or (dtype.is_float and dtype.bits <= 8 and dtype is not dtypes.FLOAT8E8M0)
]


def spread(parameter: Tensor, what: str, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """Returns a scale or a zero point as a view that broadcasts against x."""
    if block_size < 0:
        raise ModelError(f"block_size must not be negative, but is {block_size}")
    if parameter.size == 1:
        return views.reshape(parameter, ())
    axis = axis_of(axis, x.rank)
    if not block_size:
        require_shape(parameter, what, x.shape[axis])
        return views.reshape(parameter, (*parameter.shape, *[1] * (x.rank - 1 - axis)))
    require_shape(parameter, what, *views.resized(x.shape, axis, ceil_div(x.shape[axis], block_size)))
    return build.generate(x.shape, lambda *at: parameter[views.replaced(at, axis, at[axis] // block_size)])


def quantized(scaled: Expr, zero_point: Expr, saturate: bool = True) -> Expr:
    """Rounds a float32 to nearest even, shifts it and saturates it. As an integer, NaN becomes the least value."""
    dtype, offset = zero_point.dtype, zero_point.cast(FLOAT32)
    if dtype.is_float:
        return converted(scalar.where(offset.eq(0), scaled, scaled + offset), dtype, saturate)
    return integer_code(scaled, offset, dtype)


class _Flipped(Map):
    """Bytes whose zero point is -128 or 128. `codes` are the same reals in the other type, with a zero point of 0.

    Readers take those instead, so that a convolution's padding is zero and its sums need no correction.
    """

    def __init__(self, value: Expr, codes: Tensor) -> None:
        super().__init__(value)
        self.codes = codes


def _flipped_type(zero_point: Tensor) -> DType | None:
    """Returns the type of byte in which this one zero point would be 0, if that is not its own."""
    flips = {scalar.const(-128, INT8): UINT8, scalar.const(128, UINT8): INT8}
    return flips.get(zero_point.elements[0]) if zero_point.elements and len(zero_point.elements) == 1 else None


def to_codes(quantise: Callable[[Tensor], Tensor], zero_point: Tensor) -> Tensor:
    """Returns `quantise(zero_point)`, by way of codes that need no zero point if there are such."""
    if (dtype := _flipped_type(zero_point)) is None or (codes := quantise(build.full((), 0, dtype))).is_constant:
        return quantise(zero_point)
    flipped = codes[codes.variables].cast(zero_point.dtype) ^ scalar.const(128, zero_point.dtype)
    return Tensor(codes.shape, zero_point.dtype, _Flipped(flipped, codes))


def unflipped(x: Tensor, zero_point: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Returns codes and a zero point that stand for the same reals as these, with none for a zero point if it can."""
    if isinstance(x.primitive, _Flipped) and zero_point and _flipped_type(zero_point) is x.primitive.codes.dtype:
        return x.primitive.codes, None
    return x, zero_point


def _zero_point_for(zero_point: Tensor | None, dtype: DType, x: Tensor, axis: int, block_size: int) -> Tensor:
    return build.full((), 0, dtype) if zero_point is None else spread(zero_point, "the zero point", x, axis, block_size)


@typed_op("QuantizeLinear")
def quantize_linear(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    """Quantises x. As in ONNX Runtime, the division is in float32 unless `precision` names a type."""
    allowed = _QUANTIZED_TYPES if zero_point is None else [zero_point.dtype]
    dtype = element_type(output_dtype, "output_dtype", allowed) if output_dtype else UINT8
    working = element_type(precision, "the precision", FLOATS) if precision else FLOAT32

    def element(value: Expr, step: Expr, zero: Expr) -> Expr:
        quotient = (value.cast(working).widen() / step.cast(working).widen()).cast(working)
        return quantized(quotient.cast(FLOAT32), zero, bool(saturate))

    steps = spread(scale, "the scale", x, axis, block_size)
    zero_point = _zero_point_for(zero_point, dtype, x, axis, block_size)
    return to_codes(lambda zero: elementwise(element, x, steps, zero), zero_point)


@typed_op("DequantizeLinear")
def dequantize_linear(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    dtype = element_type(output_dtype or scale.dtype.code, "the output type", FLOATS)
    x, zero_point = unflipped(x, zero_point)
    exact = FLOAT32 if x.dtype.is_float or x.dtype.bits < 32 else INT32 if zero_point is None else INT64

    def element(value: Expr, step: Expr, zero: Expr) -> Expr:
        return ((value.cast(exact) - zero.cast(exact)).cast(FLOAT32) * step.cast(FLOAT32)).narrow(dtype)

    steps = spread(scale, "the scale", x, axis, block_size)
    return elementwise(element, x, steps, _zero_point_for(zero_point, x.dtype, x, axis, block_size))


@typed_op("DynamicQuantizeLinear")
def dynamic_quantize_linear(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns x as uint8, with its scale and zero point. The range takes in zero, so that padding stays exact."""
    extremes = build.combiner(
        [scalar.const(math.inf, FLOAT32), scalar.const(-math.inf, FLOAT32)],
        lambda a, b: [scalar.minimum(a[0], b[0]), scalar.maximum(a[1], b[1])],
    )
    least, most = build.reduce_tuples((), x.shape, lambda _, point: [x[point].cast(FLOAT32)] * 2, extremes)
    low, high = scalar.minimum(least[()], 0), scalar.maximum(most[()], 0)
    step = scalar.where(low.eq(high), 1, (high - low) / 255)
    scale = build.generate((), lambda: step)
    zero_point = build.generate((), lambda: quantized(-low / step, scalar.const(0, UINT8)))
    return quantize_linear(x, scale, zero_point), scale, zero_point
