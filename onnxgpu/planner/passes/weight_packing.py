"""Puts constant weights in the order in which tensor cores take them. All plans share the packed copy."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable

from onnxgpu.codegen.packed_weights import FRAGMENT_K, FRAGMENT_N, Encoding, PackedWeights
from onnxgpu.codegen.product import Packing, k_bytes_for
from onnxgpu.ir import scalar
from onnxgpu.ir.build import generate, stored
from onnxgpu.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT32, UINT32, DType
from onnxgpu.ir.expr import ZERO, Expr
from onnxgpu.ir.quantized_weights import OCTET, QuantizedWeights, is_exact_in, unsigned_type
from onnxgpu.ir.sizes import ceil_div, round_up, unflatten
from onnxgpu.ir.tensor import Layout, Tensor
from onnxgpu.ir.views import narrow
from onnxgpu.planner.passes.tied_weights import note_packed, note_packed_codes
from onnxgpu.planner.segment_graph import SegmentGraph

WIDE = 64  # columns, from which writing unaligned rows takes much of a product's time
SHALLOW = 512  # terms of a sum, up to which that holds for half as many
_LONGEST_NARROW_BLOCK = 256  # within which both 16-bit floats hold every position


def as_element(x: Tensor, element: DType) -> Tensor:
    return narrow(x, element) if element.is_float and element.itemsize > 1 else x


def lanes_for(element: DType, result: DType) -> int:
    """Returns how many adjacent columns a thread should finish at once, if it stores them as `result`."""
    if element.itemsize == 1:
        return max(4, 16 // result.itemsize)
    return 8 if min(element.itemsize, result.itemsize) <= 2 else 4


def ragged_lanes(columns: int, depth: int, lanes: int) -> int:
    """Returns the lanes for a convolution whose columns its usual `lanes` do not divide, and so are stored singly."""
    if columns % 4 == 0 and columns > lanes:
        return 4
    return 1 if 2 * columns > WIDE and depth <= SHALLOW else lanes


def _packing(columns: int, channels: int, k_bytes: int, element: DType, lanes: int) -> Packing:
    lanes = 8 if lanes == 16 and columns % 64 else lanes
    lanes = 4 if element.itemsize == 1 and columns % lanes else lanes
    return Packing(1 if columns % lanes and columns > WIDE else lanes, -(-channels * element.itemsize // k_bytes))


def pack_values(
    weight: Callable[[Expr, Expr, Expr, Expr, Expr], Expr],
    groups: int,
    taps: int,
    columns: int,
    channels: int,
    element: DType,
    lanes: int,
) -> tuple[Tensor, int, Packing]:
    """Returns weight(group, column, tap, channel, mask) in packed order, the bytes of a step, and the packing."""
    k_bytes = k_bytes_for(channels, element)
    step_k, packing = k_bytes // element.itemsize, _packing(columns, channels, k_bytes, element, lanes)

    def value(step: Expr, place: Expr, k: Expr) -> Expr:
        group, tap, part = unflatten(step, (groups, taps, packing.steps_per_tap))
        column, channel = packing.column_at(place), part * step_k + k
        return weight(group, column, tap, channel, (column < columns) & (channel < channels))

    shape = (groups * taps * packing.steps_per_tap, round_up(columns, 4 * max(packing.lanes, 2)), step_k)
    return stored(as_element(generate(shape, value), element), Layout()), k_bytes, packing


def pack_matrix(graph: SegmentGraph, b: Tensor, element: DType, lanes: int) -> tuple[PackedWeights, int, Tensor]:
    """Returns a matrix's packed values, the bytes of a step, and the matrix as a view of the packed values."""
    depth, columns = map(int, b.shape)
    packed, k_bytes, packing = pack_values(
        lambda _, n, __, k, mask: b.load((k, n), mask), 1, 1, columns, depth, element, lanes
    )
    step_k = packed.shape[-1]
    unpacked = generate(b.shape, lambda k, column: packed[k // step_k, packing.place_of(column), k % step_k])
    note_packed(graph, b, unpacked)
    return PackedWeights((packed,), packing), k_bytes, unpacked


def _at_place(weights: QuantizedWeights, packing: Packing, x: Expr, k: Expr, place: Expr) -> Expr:
    """Returns a code, a zero or a scale by its place in the packed copy, whose padding repeats the last weights."""
    depth, columns = weights.shape
    return weights.at(x, scalar.minimum(k, depth - 1), scalar.minimum(packing.column_at(place), columns - 1))


def _bias(code_type: DType) -> int:
    """Returns what is added to signed codes and to their zeros, so that they are stored unsigned."""
    return 1 << code_type.bits - 1 if code_type.kind == "int" else 0


def _packed_codes(graph: SegmentGraph, weights: QuantizedWeights, packing: Packing, groups: int) -> Tensor:
    code_type, bits, pairs = weights.code_type, weights.code_type.bits, 16 // weights.code_type.bits
    if code_type.is_float:
        code = scalar.bitcast(weights.code, unsigned_type(code_type))
    else:
        code = weights.code.cast(INT32) + _bias(code_type)

    def shift(slot: Expr | int, half: Expr | int) -> Expr:
        """Returns where a code of a pair lies in its word. Those of a table are in the order of K."""
        return scalar.to_expr((2 * slot + half) * bits if weights.levels else 16 * half + slot * bits).cast(UINT32)

    def word(group: Expr, step: Expr, load: Expr, thread: Expr, within: Expr) -> Expr:
        fields = []
        for slot, half in itertools.product(range(pairs), range(2)):
            part, lower, pair = unflatten((load * 4 + within) * pairs + slot, (2, 2, 4))
            k = step * FRAGMENT_K + part * 32 + thread % 4 * OCTET + pair * 2 + half
            place = group * FRAGMENT_N + lower * 8 + thread // 4
            fields.append(_at_place(weights, packing, code, k, place).cast(UINT32) << shift(slot, half))
        return functools.reduce(Expr.__or__, fields)

    codes = stored(generate((groups, packing.steps_per_tap, ceil_div(bits, 4), 32, min(bits, 4)), word), Layout())

    def unpacked(k: Expr, column: Expr) -> Expr:
        step, part, thread, pair, half = unflatten(k, (packing.steps_per_tap, 2, 4, 4, 2))
        group, lower, row = unflatten(packing.place_of(column), (groups, 2, 8))
        load, within, slot = unflatten(part * 8 + lower * 4 + pair, (codes.shape[2], codes.shape[4], pairs))
        return (codes[group, step, load, row * 4 + thread, within] >> shift(slot, half)) & (1 << bits) - 1

    note_packed_codes(graph, weights, unpacked)
    return codes


def _packed_scales(weights: QuantizedWeights, packing: Packing, groups: int, encoding: Encoding) -> Tensor:
    bias, zero, fields = _bias(weights.code_type), weights.zero, [weights.scale]
    types = [x for x in (FLOAT16, BFLOAT16) if is_exact_in(weights.scale, x) and is_exact_in(zero, x)]
    if encoding.zero is None:
        fields.append(zero + bias if bias else zero)
        types = [x for x in types if not bias or (x is FLOAT16 and is_exact_in(zero, x, whole=True))]
    blocks = ceil_div(packing.steps_per_tap * FRAGMENT_K, encoding.block)
    if encoding.is_staggered:  # a column reaches into one more block, and a last entry says where its first one ends
        blocks, types = blocks + 2, types if encoding.block <= _LONGEST_NARROW_BLOCK else []

    def parameter(group: Expr, block: Expr, row: Expr, which: Expr) -> Expr:
        place = group * FRAGMENT_N + which % 2 * 8 + row
        lead = _at_place(weights, packing, weights.lead, ZERO, place)
        k = scalar.maximum(block * encoding.block - lead, 0)
        value = scalar.select(which // 2, [_at_place(weights, packing, x, k, place) for x in fields])
        if encoding.is_staggered:
            value = scalar.where(block < blocks - 1, value, (encoding.block - lead).cast(FLOAT32))
        return value.narrow(types[0] if types else FLOAT32)

    return stored(generate((groups, blocks, 8, 2 * len(fields)), parameter), Layout())


def pack_codes(graph: SegmentGraph, weights: QuantizedWeights, element: DType, result: DType) -> PackedWeights:
    """Returns codes and scales in the order of kernels/common/packed_weights.cuh."""
    (depth, columns), code_type, zero = weights.shape, weights.code_type, weights.zero
    packing = _packing(columns, depth, FRAGMENT_K * element.itemsize, element, lanes_for(element, result))
    groups = int(round_up(columns, max(4 * packing.lanes, FRAGMENT_N))) // FRAGMENT_N
    is_fixed = zero.is_const and is_exact_in(zero, FLOAT16, whole=True) and not (code_type.is_float and zero.attr)
    encoding = Encoding(
        code_type if code_type.is_float else unsigned_type(code_type),
        packing.steps_per_tap * FRAGMENT_K if weights.block >= depth and not weights.is_staggered else weights.block,
        int(zero.attr) + _bias(code_type) if is_fixed else None,
        weights.levels,
        weights.is_staggered,
    )
    tensors = _packed_codes(graph, weights, packing, groups), _packed_scales(weights, packing, groups, encoding)
    return PackedWeights(tensors, packing, encoding)
