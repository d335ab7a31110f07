"""Turns a product of two dequantised tensors into one of their 8-bit codes, with the scales in its epilogue."""

from __future__ import annotations

from dataclasses import dataclass

from onnxgpu.codegen import backends
from onnxgpu.ir import products, scalar, views
from onnxgpu.ir.build import generate
from onnxgpu.ir.dtypes import FLOAT32, INT32, DType
from onnxgpu.ir.expr import TRUE, Expr
from onnxgpu.ir.quantized_weights import looked_through
from onnxgpu.ir.quantizers import as_dequantizer
from onnxgpu.ir.sizes import product
from onnxgpu.ir.tensor import Constant, Conv, Map, MatMul, Tensor
from onnxgpu.ir.traverse import substitute
from onnxgpu.ops.normalization import per_channel
from onnxgpu.ops.quantization.products import MatrixProduct, integer_conv
from onnxgpu.plan.options import Options
from onnxgpu.planner.segment_graph import SegmentGraph

MOST_DEPTH = int(INT32.highest) // 255**2  # the longest sum of centred bytes' products that is sure to fit
FEWEST_FLOAT8_CHANNELS = 32  # which one instruction takes


@dataclass(frozen=True)
class _Dequantized:
    """(codes - zero_point) * scale. The parameters are scalars, or vectors with a value for each output channel."""

    codes: Tensor
    zero_point: Tensor
    scale: Tensor
    absorbed: list[Tensor]


def _byte_under(x: Expr, dtype: DType) -> Expr | None:
    """The byte that a float32 was converted from. A constant counts as one if the type can hold it."""
    if x.op == "cast" and x.args[0].dtype is dtype:
        return x.args[0]
    return byte if x.is_const and (byte := x.cast(dtype)).attr == x.attr else None


def _is_zero(x: Expr) -> bool:
    x = looked_through(x)
    x = looked_through(x.args[0]) if x.op == "cast" else x
    is_constant = x.op == "load" and isinstance(x.attr.primitive, Constant)
    return not x.attr.primitive.array.any() if is_constant else x.is_const and x.attr == 0


def _before_casts(x: Expr, dtype: DType) -> Expr:
    """ModelOpt dequantises to float32 in a float16 model, and then casts. That rounding need not be repeated."""
    while x.op in ("cast", "relabel") and {x.dtype, x.args[0].dtype} <= {dtype, FLOAT32}:
        x = x.args[0]
    return x


def _before_copies(graph: SegmentGraph, x: Expr) -> Expr:
    """Codes whose quantiser has moved are a view now. A product reads those in place only if it has one of its own."""
    while x.op == "load" and x.args[0] is TRUE and x.attr in graph.redefined:
        x = graph.redefined[x.attr][x.args[1:]]
    return x


def _match(graph: SegmentGraph, operand: Tensor, channel_axis: int | None) -> _Dequantized | None:
    value, absorbed = operand.plain_load(operand.variables), []
    while value.op == "load" and value.args[0] is TRUE and not graph.is_given(value.attr):
        source = graph.definition(value.attr)
        if not isinstance(source, Map):
            return None
        absorbed.append(value.attr)
        value = _before_casts(substitute(source.value, value.attr.variables, value.args[1:]), operand.dtype)
    if (found := as_dequantizer(value)) is None:
        return None
    codes, zero, scale = _before_copies(graph, found.code), found.zero, found.scale
    if codes.dtype.is_float:
        zero_point = scalar.const(0, codes.dtype) if _is_zero(zero) else None
    else:
        zero_point = _byte_under(zero, codes.dtype)
    channel = () if channel_axis is None else (operand.variables[channel_axis],)
    if zero_point is None or not scale.variables | zero_point.variables <= set(channel):
        return None

    def parameter(x: Expr) -> Tensor:
        if channel_axis is None or not x.variables:
            return generate((), lambda: x)
        return generate((operand.shape[channel_axis],), lambda at: substitute(x, channel, (at,)))

    return _Dequantized(generate(operand.shape, lambda *_: codes), parameter(zero_point), parameter(scale), absorbed)


def _float8_sums(primitive: MatMul | Conv, x: Tensor, w: Tensor, options: Options) -> Tensor | None:
    """Returns the product of float8 codes if tensor cores take it. Otherwise that of the wider values is quicker."""
    if options.precision == "fp32" or not backends.candidates(x.dtype, options)[0].uses_tensor_cores:
        return None
    if isinstance(primitive, MatMul):
        return products.matmul(x, w, FLOAT32) if w.shape[-2] >= FEWEST_FLOAT8_CHANNELS else None
    is_dense = primitive.groups == 1 and w.shape[1] >= FEWEST_FLOAT8_CHANNELS
    return products.conv(x, w, primitive.window, 1, FLOAT32) if is_dense else None


def _rewrite(graph: SegmentGraph, primitive: MatMul | Conv, options: Options, remarks: list[str]) -> None:
    result = primitive.outputs[0]
    if isinstance(primitive, MatMul):
        operand, weights, channel_axis, depth = primitive.a, primitive.b, -1, primitive.b.shape[-2]
    else:
        operand, weights, channel_axis, depth = primitive.x, primitive.weights, 0, product(primitive.weights.shape[1:])
    if not weights.is_constant or result.dtype.compute is not FLOAT32:
        return
    x, w = _match(graph, operand, None), _match(graph, weights, channel_axis)
    if x is None or w is None or x.codes.dtype.is_float != w.codes.dtype.is_float:
        return
    if x.codes.dtype.is_float:
        total = _float8_sums(primitive, x.codes, w.codes, options)
    elif depth > MOST_DEPTH:
        remarks.append(f"{result.origin}: no integer product, as a sum of {depth} terms could overflow int32")
        total = None
    elif isinstance(primitive, MatMul):
        total = MatrixProduct(x.codes, w.codes, x.zero_point, w.zero_point).total
    else:
        total = integer_conv(x.codes, w.codes, x.zero_point, w.zero_point, primitive.window, primitive.groups)
    if total is None:
        return
    factor = views.elementwise(Expr.__mul__, x.scale, w.scale)
    factor = per_channel(factor, total) if isinstance(primitive, Conv) and factor.rank else factor
    scaled = views.elementwise(lambda t, f: (t.cast(FLOAT32) * f).narrow(result.dtype), total, factor)
    graph.redefine(result, scaled, (*x.absorbed, *w.absorbed))


def multiply_codes(graph: SegmentGraph, options: Options, remarks: list[str]) -> None:
    """The activation must have one scale, and the weights be constant with one, or one for each output channel."""
    if not options.allows("fusion"):
        return
    for primitive in graph.primitives():
        if isinstance(primitive, MatMul | Conv):
            _rewrite(graph, primitive, options, remarks)
