"""Quantised products. Where codes are computed, scales are powers of two, so every implementation gets the same."""

import math

import ml_dtypes
import numpy as np

from tests.fuzz.builder import require
from tests.fuzz.steps.common import code, step, window_for
from tests.fuzz.steps.products import columns_for, epilogue

BYTES = (np.int8, np.uint8)
FLOAT8 = (ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2)


def _bytes(b, shape, dtype, **options):
    return b.fresh(shape, dtype, between=(np.iinfo(dtype).min, np.iinfo(dtype).max), **options)


def _zero_point(b, shape, dtype):
    middle = 128 * (dtype == np.uint8)
    if not shape and b.chance(0.25):  # as after a ReLU
        return b.constant(middle - 128, dtype)
    spread = b.random.choice([0, 20])
    return b.fresh(shape, dtype, between=(middle - spread, middle + spread), is_weight=True)


def _activation(b, ranks):
    """Codes in the shape of some value, with their scale and zero point."""
    x, dtype = b.pick("f", ranks), b.random.choice(BYTES)
    require(b.dtype(x) == np.float32)
    scale, zero = b.constant(1 / 32, np.float32), _zero_point(b, [], dtype)
    if x in b.exact:
        return b.add("QuantizeLinear", x, scale, zero, is_pooled=False), scale, zero
    return _bytes(b, b.shape(x), dtype, is_weight=False), scale, zero


def _weights(b, shape, axis):
    dtype, channels = b.random.choice(BYTES), b.random.choice([[], [shape[axis]]])
    bits = 6 + (math.prod(shape) // shape[axis]).bit_length() // 2
    scales = np.reshape([2.0 ** -(bits + b.random.randint(0, 2)) for _ in range(math.prod(channels))], channels)
    return _bytes(b, shape, dtype, is_weight=True), b.constant(scales, np.float32), _zero_point(b, channels, dtype)


def _requantise(b, y):
    """What a static quantiser puts after a product, often once more after an activation."""
    target = b.constant(1 / 16, np.float32), _zero_point(b, [], b.random.choice(BYTES))
    for activation in b.random.choice([[], [], ["Relu"], ["Abs"]]):
        y = b.add("DequantizeLinear", b.add("QuantizeLinear", y, *target, is_pooled=False), *target, is_pooled=False)
        y = b.add(activation, y, is_pooled=False)
    b.exact.add(b.add("DequantizeLinear", b.add("QuantizeLinear", y, *target, is_pooled=False), *target))


def _multiply(b, op_type, x, weights, axis, **attributes):
    match b.random.choice(["dequantised", "dequantised", "integer", "requantised"]):
        case "dequantised":
            left = b.add("DequantizeLinear", *x, is_pooled=b.chance(0.2))
            right, is_requantised = b.add("DequantizeLinear", *weights, axis=axis, is_pooled=False), b.chance(0.5)
            y = b.add(op_type, left, right, is_pooled=not is_requantised, **attributes)
            if is_requantised:
                _requantise(b, y)
        case "integer":
            total = b.add(f"{op_type}Integer", x[0], weights[0], x[2], weights[2], is_pooled=False, **attributes)
            b.add("Mul", b.add("Cast", total, to=code(np.float32), is_pooled=False), b.constant(2**-14, np.float32))
        case "requantised":
            result = b.constant(1 / 16, np.float32), _zero_point(b, [], b.dtype(x[0]))
            codes = b.add(f"QLinear{op_type}", *x, *weights, *result, is_pooled=False, **attributes)
            b.add("DequantizeLinear", codes, *result)
    epilogue(b)


@step("quantised", 2)
def matrix_product(b):
    x = _activation(b, range(2, 5))
    depth = b.shape(x[0])[-1]
    require(isinstance(depth, int))
    _multiply(b, "MatMul", x, _weights(b, [depth, columns_for(b, x[0])], 1), 1)


@step("quantised", 2)
def convolution(b):
    x = _activation(b, range(3, 5))
    channels, window = b.shape(x[0])[1], window_for(b, x[0])
    require(isinstance(channels, int))
    groups = b.random.choice([size for size in (1, 1, 1, 2, channels) if channels % size == 0])
    columns = 1 if groups > 2 else columns_for(b, x[0], math.prod(window["kernel_shape"]))
    weights = _weights(b, [groups * columns, channels // groups, *window["kernel_shape"]], 0)
    _multiply(b, "Conv", x, weights, 0, group=groups, **window)


@step("quantised", 2)
def requantised_value(b):
    """After views and Concats, past which a quantiser moves. It may undo the dequantiser before it."""
    x = b.pick("f", range(1, 5))
    require(x in b.exact and b.dtype(x) == np.float32)
    _requantise(b, x)


@step("quantised")
def float8_product(b):
    """Both operands are quantised in the graph, as ModelOpt writes it, and K takes several runs of wgmma's sums."""
    depth = b.random.choice([40, 136, 330])
    x = b.fresh([b.random.choice([9, 70, 130]), depth], np.float32, is_weight=False)
    operands = []
    for value in x, b.fresh([depth, columns_for(b, x)], np.float32, scale=depth**-0.5, is_weight=True):
        target = b.constant(1 / 64, np.float32), b.constant(0, b.random.choice(FLOAT8))
        codes = b.add("QuantizeLinear", value, *target, is_pooled=False)
        operands.append(b.add("DequantizeLinear", codes, *target, is_pooled=False))
    b.add("MatMul", *operands)
    epilogue(b)


def _linear_layers(b, x):
    """A function that multiplies by new weights, always of one shape and one form: plain, or quantised in some way."""
    depth, columns, dtype = b.shape(x)[-1], columns_for(b, x), b.dtype(x)
    require(isinstance(depth, int))
    bits, block, has_zeros = b.random.choice([2, 4, 4, 8]), b.random.choice([16, 32, 128]), b.chance(0.5)
    blocks, byte, is_blocked = -(-depth // block), b.random.choice(BYTES), b.chance(0.5)
    quant_type = b.random.randint(0, 1)

    def plain(x):
        return b.add("MatMul", x, b.fresh([depth, columns], dtype, scale=depth**-0.5, is_weight=True))

    def in_bits(x):
        codes = _bytes(b, [columns, blocks, block * bits // 8], np.uint8, is_weight=True)
        scales = b.fresh([columns, blocks], dtype, scale=depth**-0.5 * 4 / 2**bits, is_weight=True)
        zeros = [_bytes(b, [columns, -(-blocks * bits // 8)], np.uint8, is_weight=True)] if has_zeros else []
        sizes = {"K": depth, "N": columns, "bits": bits, "block_size": block}
        return b.add("MatMulNBits", x, codes, scales, *zeros, domain="com.microsoft", **sizes)

    def in_levels(x):
        codes = _bytes(b, [(columns * depth + 1) // 2], np.uint8, is_weight=True)
        scales = b.fresh([-(-columns * depth // block)], dtype, scale=2 * depth**-0.5, is_weight=True)
        sizes = {"K": depth, "N": columns, "quant_type": quant_type, "block_size": block}
        return b.add("MatMulBnb4", x, codes, scales, domain="com.microsoft", **sizes)

    def dequantised(x):
        shape, where = ([columns, blocks], {"axis": 1, "block_size": block}) if is_blocked else ([columns], {"axis": 0})
        codes, scales = _bytes(b, [columns, depth], byte, is_weight=True), depth**-0.5 / 100
        parameters = b.fresh(shape, dtype, scale=scales, is_weight=True), _zero_point(b, shape, byte)
        weights = b.add("DequantizeLinear", codes, *parameters, is_pooled=False, **where)
        return b.add("MatMul", x, b.add("Transpose", weights, is_pooled=False))

    return b.random.choice([plain, in_bits, in_bits, in_levels, dequantised])


@step("quantised", 2)
def packed_weights(b):
    x = b.pick("f", range(2, 5))
    _linear_layers(b, x)(x)
    epilogue(b)


@step("quantised", 2)
def gated_layer(b):
    """A norm and two products whose results meet, mostly of so few rows that all is one launch."""
    x = b.pick("f", range(2, 5))
    if b.chance(0.7):
        x = b.fresh(
            [b.random.choice([1, 1, 2, 4, 11]), b.random.choice([24, 50, 64, 136])], b.dtype(x), is_weight=False
        )
    linear, gain = _linear_layers(b, x), b.fresh(b.shape(x)[-1:], b.dtype(x), is_weight=b.chance(0.9))
    if b.chance(0.8):
        x = b.add(
            b.random.choice(["LayerNormalization", "SimplifiedLayerNormalization"]), x, gain, is_pooled=b.chance(0.3)
        )
    gate, up = linear(x), linear(x)
    b.add("Mul", b.add("Mul", gate, b.add("Sigmoid", gate)), up)
    epilogue(b)
