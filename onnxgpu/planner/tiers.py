"""Chooses how each product and convolution runs, and brings its operands into the form that kernel wants."""

from __future__ import annotations

import math
from collections.abc import Callable

from onnxgpu.codegen import wgmma
from onnxgpu.codegen.product import ROW_ALIGNMENT, Packing, Product
from onnxgpu.ir.build import generate, stored
from onnxgpu.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from onnxgpu.ir.expr import Expr
from onnxgpu.ir.products import expand_conv, expand_matmul
from onnxgpu.ir.sizes import Dim, current, round_up, unflatten
from onnxgpu.ir.tensor import Conv, Layout, MatMul, Tensor, Window
from onnxgpu.ir.views import move_axis, narrow, padded_load
from onnxgpu.plan.options import Options

FEW = 8  # with fewer columns or less depth, a tile would be mostly padding, and a reduction is quicker
MOST_ROWS = 2**31 - 1024  # tensor maps take 32-bit coordinates


def _tensor_core_element(operand: Tensor, result: Tensor, options: Options) -> DType | None:
    if options.tier != "wgmma" or result.dtype.compute is not FLOAT32:
        return None
    if operand.dtype is FLOAT32:
        return {"tf32": FLOAT32, "fp16": FLOAT16, "fp32": None}[options.precision]
    return operand.dtype if operand.dtype in (FLOAT16, BFLOAT16) else None


def _portable_element(operand: Tensor, options: Options) -> DType:
    return FLOAT16 if operand.dtype is FLOAT32 and options.precision == "fp16" else operand.dtype


def _is_few(size: Dim) -> bool:
    return isinstance(size, int) and size < FEW


def _row_bytes(depth: Dim, element: DType) -> int:
    """The widest step that adds little padding."""
    if not isinstance(depth, int):
        return 128
    nbytes = depth * element.itemsize
    return next((width for width in (128, 64) if -nbytes % width <= nbytes // 3), 32)


def _packed(
    weight: Callable[[Expr, Expr, Expr, Expr, Expr], Expr],
    groups: int,
    taps: int,
    columns: int,
    channels: int,
    element: DType,
    result: DType,
) -> tuple[Tensor, int, Packing]:
    """weight(group, column, tap, channel, mask) in the order that `Packing` describes, and the bytes of a step."""
    row_bytes = _row_bytes(channels, element)
    depth = row_bytes // element.itemsize
    packing = Packing(8 if min(element.itemsize, result.itemsize) == 2 else 4, -(-channels // depth))
    band = 4 * packing.lanes

    def value(step: Expr, place: Expr, k: Expr) -> Expr:
        group, tap, part = unflatten(step, (groups, taps, packing.steps_per_tap))
        pair, thread, half = unflatten(place % band, (packing.lanes // 2, 4, 2))
        column, channel = place // band * band + thread * packing.lanes + pair * 2 + half, part * depth + k
        return weight(group, column, tap, channel, (column < columns) & (channel < channels)).narrow(element)

    shape = (groups * taps * packing.steps_per_tap, round_up(columns, band), depth)
    return stored(generate(shape, value), Layout()), row_bytes, packing


def for_matmul(primitive: MatMul, options: Options, remarks: list[str]) -> Tensor:
    result, a, b = primitive.outputs[0], primitive.a, primitive.b
    (rows, columns), depth = result.shape[-2:], a.shape[-1]
    element = _tensor_core_element(a, result, options)
    if element is not None and (current(rows) > MOST_ROWS or result.rank > 5):
        remarks.append(f"{result.origin}: no tensor cores, as it has too many rows or batch axes for a tensor map")
        element = None
    is_weight = b.is_constant and b.rank == 2
    if _is_few(depth) or _is_few(columns) or (_is_few(rows) and not (element and is_weight)):
        return expand_matmul(result, a, b)
    if element is None:
        product = Product(a, b, None, 1, "portable", _portable_element(a, options))
    elif is_weight:
        packed, row_bytes, packing = _packed(
            lambda _, n, __, k, mask: b.load((k, n), mask), 1, 1, int(columns), int(depth), element, result.dtype
        )
        product = Product(a, packed, None, 1, options.tier, element, row_bytes, packing)
    else:
        product = Product(a, b, None, 1, options.tier, element, 128)
    return Tensor(result.shape, result.dtype, product)


def for_conv(primitive: Conv, options: Options, remarks: list[str]) -> Tensor:
    result, x, weights = primitive.outputs[0], primitive.x, primitive.weights
    window, groups = primitive.window, primitive.groups
    columns, channels, taps = weights.shape[0] // groups, weights.shape[1], math.prod(window.kernel)
    if (_is_few(columns) and (groups > 1 or _is_few(channels))) or _is_few(channels * taps):
        if weights.is_constant and options.allows("layout"):
            weights = stored(weights, Layout(0))
        return expand_conv(result, x, weights, window, groups)

    element = _tensor_core_element(x, result, options)
    if element is not None:
        if weights.is_constant and groups == 1 and channels * element.itemsize < 32 and window.kernel[-1] > 1:
            return _with_taps_as_channels(primitive, element)
        if (obstacle := _obstacle(primitive, element)) is None:

            def weight(group: Expr, column: Expr, tap: Expr, channel: Expr, mask: Expr) -> Expr:
                return weights.load((group * columns + column, channel, *unflatten(tap, window.kernel)), mask)

            packed, row_bytes, packing = _packed(
                weight, groups, taps, int(columns), int(channels), element, result.dtype
            )
            product = Product(x, packed, window, groups, options.tier, element, row_bytes, packing)
            return Tensor(result.shape, result.dtype, product)
        remarks.append(f"{result.origin}: no tensor cores, as {obstacle}")

    element = _portable_element(x, options)
    weights = move_axis(weights, 1, -1)
    if weights.is_constant:
        weights = stored(narrow(weights, element), Layout())
    return Tensor(result.shape, result.dtype, Product(x, weights, window, groups, "portable", element))


def _obstacle(primitive: Conv, element: DType) -> str | None:
    result, channels = primitive.outputs[0], primitive.weights.shape[1]
    if not primitive.weights.is_constant:
        return "its weights are not constant"
    if not wgmma.supports_window(primitive.window) or current(result.size) // current(result.shape[1]) > MOST_ROWS:
        return "a tensor map cannot describe its window"
    if primitive.groups > 1 and channels * element.itemsize % _row_bytes(channels, element):
        return "its groups do not fill whole steps of channels"
    return None


def _with_taps_as_channels(primitive: Conv, element: DType) -> Tensor:
    """With few channels, as in a network's stem, the taps along the last axis become channels too.

    The input is stored once, padded and channels last. Overlapping runs of it are then the new pixels.
    """
    result, x, weights, window = primitive.outputs[0], primitive.x, primitive.weights, primitive.window
    unit, channels = ROW_ALIGNMENT // element.itemsize, int(x.shape[1])
    stride, dilation, span = window.strides[-1], window.dilations[-1], window.span(len(window.kernel) - 1)
    if dilation > 1:  # the runs would have gaps, so each is stored apart
        pitch, run, step = channels, window.kernel[-1] * channels, int(round_up(window.kernel[-1] * channels, unit))
    else:
        pitch = int(round_up(channels, unit // math.gcd(unit, stride)))
        run, step = span * pitch, stride * pitch
    length = round_up((result.shape[-1] - 1) * step + run, unit)

    def source(image: Expr, *at: Expr) -> Expr:
        offset = at[-1] % step if dilation > 1 else at[-1]
        pixel = offset // pitch * dilation + (at[-1] // step * stride if dilation > 1 else 0)
        return padded_load(x, (image, offset % pitch, *at[:-1], pixel - window.pads_before[-1])).narrow(element)

    rows = stored(generate((x.shape[0], *x.shape[2:-1], length), source), Layout())
    runs = generate(
        (x.shape[0], run, *x.shape[2:-1], result.shape[-1]),
        lambda image, channel, *at: rows[(image, *at[:-1], at[-1] * step + channel)],
    )
    merged = generate(
        (weights.shape[0], run, *window.kernel[:-1], 1),
        lambda out, c, *tap: padded_load(weights, (out, c % pitch, *tap[:-1], c // pitch)).narrow(element),
    )
    rest = Window(
        (*window.kernel[:-1], 1),
        (*window.strides[:-1], 1),
        (*window.dilations[:-1], 1),
        (*window.pads_before[:-1], 0),
        (*window.pads_after[:-1], 0),
    )
    return Tensor(result.shape, result.dtype, Conv(runs, merged, rest, 1))
