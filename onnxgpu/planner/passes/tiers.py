"""Gives each product and convolution to a back end, and brings its operands into the form that this takes."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence

from onnxgpu.codegen import backends, stencil_tiles
from onnxgpu.codegen.attention import Attention
from onnxgpu.codegen.packed_weights import EncodedProduct
from onnxgpu.codegen.product import ROW_ALIGNMENT, Product
from onnxgpu.ir.build import generate, stored
from onnxgpu.ir.dtypes import FLOAT16, FLOAT32, INT32, DType
from onnxgpu.ir.expr import Expr
from onnxgpu.ir.magnitudes import overflows_float16
from onnxgpu.ir.products import expand_conv, expand_matmul, matmul, product_by_bytes
from onnxgpu.ir.quantized_weights import QuantizedWeights, as_quantized
from onnxgpu.ir.sizes import Dim, is_small, product, round_up, unflatten
from onnxgpu.ir.tensor import Conv, GatedMatMul, Interleaved, Layout, Map, MatMul, Primitive, Tensor, Window
from onnxgpu.ir.views import move_axis, padded_load, reshape
from onnxgpu.plan.options import Options
from onnxgpu.planner.passes.weight_packing import (
    as_element,
    lanes_for,
    pack_codes,
    pack_matrix,
    pack_values,
    ragged_lanes,
)
from onnxgpu.planner.passes.widen_operands import unrounded
from onnxgpu.planner.segment_graph import SegmentGraph

FEW = 8  # with a smaller N or K, a tile would be mostly padding, and a reduction is quicker
MOST_VECTORS = 1  # with so few rows, a reduction that holds its weights before its input is ready is quickest


def choose_tiers(graph: SegmentGraph, options: Options, remarks: list[str]) -> None:
    """Replaces each MatMul and Conv with a Product on one tier, or with a reduction."""

    consumers = graph.consumers()

    def replacement(primitive: MatMul | Conv) -> list[Tensor]:
        nonlocal consumers
        result, kept_as = primitive.outputs[0], primitive.outputs[0].dtype
        if primitive.inputs[0].dtype.itemsize == 1:
            consumers = consumers if result in consumers else graph.consumers()
            kept_as = _type_after_epilogue(graph, consumers, result)
        if isinstance(primitive, MatMul):
            return [for_matmul(graph, primitive, kept_as, options, remarks)]
        return [for_conv(graph, primitive, kept_as, options, remarks)]

    graph.rewrite(MatMul | Conv, replacement)
    graph.rewrite(Attention, lambda attention: _with_unrounded_operands(graph, attention, options))


def _type_after_epilogue(graph: SegmentGraph, consumers: Mapping[Tensor, Sequence[Primitive]], sums: Tensor) -> DType:
    """Returns the type in which a product's result is likely to be stored: that where its chain of maps ends."""
    tensor = sums
    while tensor.dtype.itemsize > 1 and tensor not in graph.roots and consumers.get(tensor):
        if not all(isinstance(user, Map) for user in consumers[tensor]):
            break
        tensor = consumers[tensor][-1].outputs[0]
    return tensor.dtype


def _with_unrounded_operands(graph: SegmentGraph, attention: Attention, options: Options) -> list[Tensor]:
    if backends.named(attention.tier).uses_tensor_cores:
        return []
    operands, result = [unrounded(graph, x, options) for x in attention.operands], attention.outputs[0]
    if all(new is old for new, old in zip(operands, attention.operands, strict=True)):
        return []
    zeroes = attention.zeroes_empty_rows, attention.zeroes_nan
    return [Tensor(result.shape, result.dtype, Attention(operands, attention.others, attention.form, *zeroes))]


def options_for_product(result: Tensor, operands: Sequence[Tensor], options: Options, remarks: list[str]) -> Options:
    """Returns the options for one product: tf32 instead of fp16 if an operand holds weights or fills beyond float16."""
    if options.precision != "fp16" or not any(map(overflows_float16, operands)):
        return options
    remarks.append(f"{result.origin}: tf32 instead of fp16, as an operand holds values too large for float16")
    return dataclasses.replace(options, precision="tf32")


def tensor_core_element(operand: Tensor, result: Tensor, options: Options) -> DType | None:
    """Returns the type in which tensor cores would take the operand, if the precision allows and a back end can."""
    element: DType | None = operand.dtype
    if operand.dtype is FLOAT32:
        element = {"tf32": FLOAT32, "fp16": FLOAT16, "fp32": None}[options.precision]
    is_accumulated = result.dtype.compute is (FLOAT32 if operand.dtype.is_float else INT32)
    is_allowed = is_accumulated and (operand.dtype is not FLOAT32 or result.dtype is FLOAT32)
    return element if is_allowed and backends.candidates(element, options)[0].uses_tensor_cores else None


def plain_element(operands: Sequence[Tensor], options: Options) -> DType:
    """Returns the type in which operands stand in memory for a back end without tensor cores."""
    if any(x.dtype is FLOAT32 for x in operands):
        return FLOAT16 if options.precision == "fp16" else FLOAT32
    return operands[0].dtype


def is_few(size: Dim) -> bool:
    return isinstance(size, int) and size < FEW


def matmul_element(primitive: MatMul, options: Options) -> DType | None:
    a, b = primitive.operands
    return tensor_core_element(a, primitive.outputs[0], options) if b.dtype.itemsize == a.dtype.itemsize else None


def matrix_lanes(product: MatMul, element: DType, result: DType, options: Options) -> int:
    """Returns the lanes to pack a product's weights for. A rotary embedding stores two runs, so it takes more."""
    lanes, order = lanes_for(element, result), product.b.primitive
    is_turned = isinstance(order, Interleaved) and not isinstance(product, GatedMatMul) and order.distance % lanes == 0
    return min(2 * lanes, backends.candidates(element, options)[0].most_lanes) if is_turned and lanes == 8 else lanes


def _with_quantized_weights(
    graph: SegmentGraph, primitive: MatMul, weights: QuantizedWeights, options: Options, remarks: list[str]
) -> Tensor:
    """Returns a product that decodes its weights as it reads them. Only tensor cores need them reordered."""
    result, a, element = primitive.outputs[0], primitive.a, matmul_element(primitive, options)
    rank = backends.choose(primitive, element, options, remarks).rank
    candidates = (x for x in backends.candidates(element, options) if x.rank <= rank)
    backend = next(x for x in candidates if x.encoded_gemm or not x.uses_tensor_cores)
    if element is not None and backend.encoded_gemm:
        product = EncodedProduct(a, pack_codes(graph, weights, element, result.dtype), backend.operand_form(element))
        return Tensor(result.shape, result.dtype, product)
    a = unrounded(graph, a, options)
    if a.shape[0] <= FEW:
        per_byte = 8 // weights.code_type.bits
        return product_by_bytes(a, weights.shape[1], lambda n, k: weights.element(k, n), per_byte, result.dtype)
    form, weight = backend.operand_form(plain_element((a,), options)), weights.element(*primitive.b.variables)
    return Tensor(result.shape, result.dtype, Product((a,), None, 1, form, others=(weight,)))


def for_matmul(graph: SegmentGraph, primitive: MatMul, kept_as: DType, options: Options, remarks: list[str]) -> Tensor:
    result, a, b = primitive.outputs[0], primitive.a, primitive.b
    options = options_for_product(result, (a, b), options, remarks)
    (rows, columns), k_size = result.shape[-2:], a.shape[-1]
    if not result.is_constant and (quantized := as_quantized(b)):
        return _with_quantized_weights(graph, primitive, quantized, options, remarks)
    element, is_weight = matmul_element(primitive, options), b.is_constant and b.rank == 2
    if is_few(k_size) or is_few(columns) or (is_few(rows) and not (element and is_weight)):
        return expand_matmul(result, unrounded(graph, a, options), unrounded(graph, b, options))
    backend = backends.choose(primitive, element, options, remarks)
    if element is None or not backend.uses_tensor_cores:
        a, b = unrounded(graph, a, options), unrounded(graph, b, options)
        form = backend.operand_form(plain_element((a, b), options))
        return Tensor(result.shape, result.dtype, Product((a, b), None, 1, form))
    form = backend.operand_form(element)
    if not is_weight:
        return Tensor(result.shape, result.dtype, Product((a, b), None, 1, form, 128))
    lanes = min(matrix_lanes(primitive, element, kept_as, options), backend.most_lanes)
    weights, k_bytes, unpacked = pack_matrix(graph, b, element, lanes)
    if element.is_float and is_small(rows, MOST_VECTORS):
        return expand_matmul(result, unrounded(graph, a, options), unpacked)
    return Tensor(result.shape, result.dtype, Product((a, *weights.tensors), None, 1, form, k_bytes, weights.packing))


def for_conv(graph: SegmentGraph, primitive: Conv, kept_as: DType, options: Options, remarks: list[str]) -> Tensor:
    result, x, weights = primitive.outputs[0], primitive.x, primitive.weights
    options = options_for_product(result, (x, weights), options, remarks)
    window, groups = primitive.window, primitive.groups
    columns, channels, taps = weights.shape[0] // groups, weights.shape[1], math.prod(window.kernel)
    element = tensor_core_element(x, result, options) if weights.dtype.itemsize == x.dtype.itemsize else None
    is_aligned = element is None or groups == 1 or channels * element.itemsize % ROW_ALIGNMENT == 0
    is_small = channels <= FEW and columns <= FEW if element and is_aligned else channels <= 2 * FEW
    is_stencil = groups > 1 and is_small and channels * taps <= stencil_tiles.MOST_POINTS
    if is_stencil or (is_few(columns) and (groups > 1 or is_few(channels))) or is_few(channels * taps):
        if weights.is_constant and options.allows("layout"):
            weights = stored(weights, Layout(0))
        return expand_conv(result, unrounded(graph, x, options), unrounded(graph, weights, options), window, groups)

    if not is_aligned:
        remarks.append(f"{result.origin}: no tensor cores, as its groups do not start on 16-byte boundaries")
        element = None
    if element and groups == 1 and channels * element.itemsize < 32 and window.kernel[-1] > 1:
        is_patchwise = all(size <= stride for size, stride in zip(window.kernel, window.strides, strict=True))
        return _as_patch_product(primitive) if is_patchwise else _with_taps_as_channels(primitive, element)

    backend = backends.choose(primitive, element, options, remarks)
    if element is None or not backend.uses_tensor_cores:
        x, weights = unrounded(graph, x, options), move_axis(unrounded(graph, weights, options), 1, -1)
        form = backend.operand_form(plain_element((x, weights), options))
        if weights.is_constant:
            weights = stored(as_element(weights, form.element), Layout())
        return Tensor(result.shape, result.dtype, Product((x, weights), window, groups, form))

    def weight(group: Expr, column: Expr, tap: Expr, channel: Expr, mask: Expr) -> Expr:
        return weights.load((group * columns + column, channel, *unflatten(tap, window.kernel)), mask)

    lanes = min(lanes_for(element, kept_as), backend.most_lanes)
    if element.itemsize > 1 and columns % lanes:
        lanes = ragged_lanes(int(columns), int(channels) * taps, lanes)
    packed, k_bytes, packing = pack_values(weight, groups, taps, int(columns), int(channels), element, lanes)
    form = backend.operand_form(element)
    return Tensor(result.shape, result.dtype, Product((x, packed), window, groups, form, k_bytes, packing))


def _as_patch_product(primitive: Conv) -> Tensor:
    """Returns a convolution whose windows do not overlap, as in a vision transformer, as a plain product."""
    result, x, weights, window = primitive.outputs[0], primitive.x, primitive.weights, primitive.window
    k_size = product(weights.shape[1:])

    def element(image: Expr, *at: Expr) -> Expr:
        channel, *tap = unflatten(at[-1], weights.shape[1:])
        return padded_load(x, (image, channel, *window.source(at[:-1], tap)))

    patches = generate((x.shape[0], *result.shape[2:], k_size), element)
    return move_axis(
        matmul(patches, move_axis(reshape(weights, (weights.shape[0], k_size)), 0, 1), result.dtype), -1, 1
    )


def _with_taps_as_channels(primitive: Conv, element: DType) -> Tensor:
    """Returns a convolution of few channels, as in a network's stem, with the last axis's taps as channels too.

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
        return padded_load(x, (image, offset % pitch, *at[:-1], pixel - window.pads_before[-1]))

    rows = stored(as_element(generate((x.shape[0], *x.shape[2:-1], length), source), element), Layout())
    runs = generate(
        (x.shape[0], run, *x.shape[2:-1], result.shape[-1]),
        lambda image, channel, *at: rows[(image, *at[:-1], at[-1] * step + channel)],
    )
    merged = generate(
        (weights.shape[0], run, *window.kernel[:-1], 1),
        lambda out, c, *tap: padded_load(weights, (out, c % pitch, *tap[:-1], c // pitch)),
    )
    rest = Window(
        (*window.kernel[:-1], 1),
        (*window.strides[:-1], 1),
        (*window.dilations[:-1], 1),
        (*window.pads_before[:-1], 0),
        (*window.pads_after[:-1], 0),
    )
    return Tensor(result.shape, result.dtype, Conv(runs, as_element(merged, element), rest, 1))
