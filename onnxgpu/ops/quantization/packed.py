"""DequantizePacked: the block formats of GGUF files, each as an expression for element j of a block."""

from __future__ import annotations

import functools
import importlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from onnxgpu.errors import ModelError, UnsupportedError
from onnxgpu.ir import build, scalar, views
from onnxgpu.ir.dtypes import FLOAT4E2M1, FLOAT8E4M3FN, FLOAT16, FLOAT32, INDEX, INT8, INT32, UINT4, UINT8, UINT16
from onnxgpu.ir.expr import Expr, Operand
from onnxgpu.ir.scalar import where
from onnxgpu.ir.tensor import Tensor
from onnxgpu.ops.signatures import FLOATS, TypeVariable, element_type, require_shape, typed_op

_NONLINEAR_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


def _bits(x: Expr, first: Operand, count: int) -> Expr:
    return (x >> scalar.to_expr(first).cast(INT32)) & (1 << count) - 1


def _real(x: Expr) -> Expr:
    return x.cast(FLOAT32)


def _centred(code: Expr, zero: int) -> Expr:
    """Returns a code less its zero, in the form in which products keep their weights quantised."""
    return _real(code.cast(UINT8)) - zero


def _as_half(word: Expr) -> Expr:
    return _real(scalar.bitcast(word.cast(UINT16), FLOAT16))


@dataclass(frozen=True)
class _Block:
    """Reads little-endian fields at byte offsets. Integers come as int32."""

    data: Tensor
    start: Expr

    def byte(self, at: Operand) -> Expr:
        return self.data[self.start + at].cast(INT32)

    def signed(self, at: Operand) -> Expr:
        return _real(self.byte(at).cast(INT8))

    def word(self, at: Expr | int) -> Expr:
        return self.byte(at) | self.byte(at + 1) << 8

    def long(self, at: Expr | int) -> Expr:
        return self.word(at) | self.word(at + 2) << 16

    def half(self, at: int) -> Expr:
        return _as_half(self.word(at))

    def field(self, at: int, j: Expr, bits: int, run: int = 1) -> Expr:
        """Each run of bytes gives the lowest field of all its bytes, then the next field of all, and so on."""
        per_byte = 8 // bits
        return _bits(self.byte(at + j // (run * per_byte) * run + j % run), j // run % per_byte * bits, bits)


def _five_bits(block: _Block, at: int, j: Expr) -> Expr:
    return block.field(at + 4, j, 4, 16) | block.field(at, j, 1) << 4


def _nonlinear(code: Expr) -> Expr:
    return build.constant(np.array(_NONLINEAR_LEVELS, np.float32))[code.cast(INDEX)]


def _doubled_fp4(code: Expr) -> Expr:
    """These formats halve their scale instead, and have no negative zero."""
    return _real(scalar.bitcast(where(code.eq(8), 0, code).cast(UINT4), FLOAT4E2M1)) * 2


def _q2_k(block: _Block, j: Expr) -> Expr:
    scale, minimum = (_real(_bits(block.byte(j // 16), first, 4)) for first in (0, 4))
    return block.half(80) * scale * _real(block.field(16, j, 2, 32)) - block.half(82) * minimum


def _q3_k(block: _Block, j: Expr) -> Expr:
    scale = block.field(96, j // 16, 4, 8) | block.field(104, j // 16, 2, 4) << 4
    return block.half(108) * _real(scale - 32) * _real((block.field(32, j, 2, 32) | block.field(0, j, 1, 32) << 2) - 4)


def _with_six_bit_scales(block: _Block, j: Expr, code: Expr) -> Expr:
    """The first four groups have a byte each. The others share a byte, and the top bits of the first four's."""
    slot = j // 32 % 4

    def six_bits(at: int, nibble: int) -> Expr:
        own = block.byte(at + slot)
        return _real(where(j < 128, own & 63, _bits(block.byte(12 + slot), nibble, 4) | own >> 6 << 4))

    return block.half(0) * six_bits(4, 0) * _real(code) - block.half(2) * six_bits(8, 4)


def _q6_k(block: _Block, j: Expr) -> Expr:
    code = block.field(0, j, 4, 64) | block.field(128, j, 2, 32) << 4
    return block.half(208) * block.signed(192 + j // 16) * _real(code - 32)


def _iq4_xs(block: _Block, j: Expr) -> Expr:
    scale = block.field(4, j // 32, 4) | block.field(2, j // 32, 2) << 4
    return block.half(0) * _real(scale - 32) * _nonlinear(block.field(8, j, 4, 16))


def _tq1_0(block: _Block, j: Expr) -> Expr:
    """Bytes hold base-3 fractions, in runs of 32, 16 and 4."""
    at = where(j < 160, j % 32, where(j < 240, 32 + j % 16, 48 + j % 4))
    digit = where(j < 160, j // 32, where(j < 240, j // 16 - 10, j // 4 - 60))
    shifted = block.byte(at) * scalar.select(digit, [scalar.const(3**k, INT32) for k in range(5)]) & 255
    return block.half(52) * _real((shifted * 3 >> 8) - 1)


def _mxfp4(block: _Block, j: Expr) -> Expr:
    exponent = block.byte(0)
    scale = where(exponent < 2, (exponent + 1) << 21, (exponent - 1) << 23)  # 2 ** (exponent - 128)
    return scalar.bitcast(scale, FLOAT32) * _doubled_fp4(block.field(1, j, 4, 16))


def _nvfp4(block: _Block, j: Expr) -> Expr:
    code = block.byte(j // 16)
    magnitude = _real(scalar.bitcast((code & 127).cast(UINT8), FLOAT8E4M3FN))
    scale = where(code.eq(127), 0, where(code.eq(255), 480, magnitude))
    return scale * 0.5 * _doubled_fp4(block.field(4, j, 4, 8))


@functools.cache
def _codebook(name: str) -> NDArray[np.float32]:
    """The standard defines these tables by their listing, which the onnx package ships."""
    try:
        width, levels, bits, text = importlib.import_module("onnx.reference.ops._gguf_codebooks").CODEBOOKS[name]
    except (ImportError, AttributeError, KeyError):
        raise UnsupportedError(f"the installed onnx package lacks the codebook {name}; install onnx 1.24") from None
    codes = np.frombuffer(bytes.fromhex(text), np.uint8)[:, None] >> np.arange(0, 8, bits) & (1 << bits) - 1
    return np.asarray(np.take(levels, codes).reshape(-1, width), np.float32)


def _entry(name: str, row: Expr, j: Expr) -> Expr:
    table = _codebook(f"{name}_grid")
    return build.constant(table)[row.cast(INDEX), j % table.shape[1]]


def _with_sign(x: Expr, signs: Expr, j: Expr) -> Expr:
    return where(_bits(signs, j % 8, 1).eq(1), -x, x)


def _with_parity(seven: Expr) -> Expr:
    """The eighth sign makes the number of negative ones even."""
    folded = seven ^ seven >> 4
    folded ^= folded >> 2
    return seven | ((folded ^ folded >> 1) & 1) << 7


def _extra_small(block: _Block, j: Expr, shared: Expr, unit: float, entry: Expr) -> Expr:
    """One 32-bit word holds the scale and the signs of 32 elements."""
    scale = block.half(0) * (_real(_bits(shared, 28, 4)) + 0.5) * unit
    return _with_sign(scale * entry, _with_parity(_bits(shared, j // 8 % 4 * 7, 7)), j)


def _iq2_xxs(block: _Block, j: Expr) -> Expr:
    at = 2 + j // 32 * 8
    return _extra_small(block, j, block.long(at + 4), 0.25, _entry("iq2xxs", block.byte(at + j // 8 % 4), j))


def _iq3_xxs(block: _Block, j: Expr) -> Expr:
    return _extra_small(block, j, block.long(66 + j // 32 * 4), 0.5, _entry("iq3xxs", block.byte(2 + j // 4), j))


def _iq2_xs(block: _Block, j: Expr) -> Expr:
    word, scale = block.word(2 + j // 8 * 2), block.half(0) * (_real(block.field(66, j // 16, 4)) + 0.5) * 0.25
    return _with_sign(scale * _entry("iq2xs", word & 511, j), _with_parity(word >> 9), j)


def _iq2_s(block: _Block, j: Expr) -> Expr:
    row = block.byte(2 + j // 8) | block.field(66, j // 8, 2) << 8
    scale = block.half(0) * (_real(block.field(74, j // 16, 4)) + 0.5) * 0.25
    return _with_sign(scale * _entry("iq2s", row, j), block.byte(34 + j // 8), j)


def _iq3_s(block: _Block, j: Expr) -> Expr:
    row = block.byte(2 + j // 4) | block.field(66, j // 4, 1) << 8
    scale = block.half(0) * _real(2 * block.field(106, j // 32, 4) + 1)
    return _with_sign(scale * _entry("iq3s", row, j), block.byte(74 + j // 8), j)


def _one_bit(step: Expr, scale: Expr, row: Expr, is_lowered: Expr, j: Expr) -> Expr:
    return step * _real(2 * scale + 1) * (_entry("iq1s", row, j) + (0.125 - _real(is_lowered) * 0.25))


def _iq1_s(block: _Block, j: Expr) -> Expr:
    shared = block.word(34 + j // 32 * 2)
    row = block.byte(2 + j // 8) | _bits(shared, j // 8 % 4 * 3, 3) << 8
    return _one_bit(block.half(0), _bits(shared, 12, 3), row, shared >> 15, j)


def _iq1_m(block: _Block, j: Expr) -> Expr:
    """The block's step is spread over the top four bits of its four words of scales."""
    step = _as_half(functools.reduce(Expr.__or__, (block.byte(49 + 2 * k) >> 4 << 4 * k for k in range(4))))
    high, scale = block.field(32, j // 8, 4), _bits(block.word(48 + j // 64 * 2), j // 16 % 4 * 3, 3)
    return _one_bit(step, scale, block.byte(j // 8) | (high & 7) << 8, high >> 3, j)


# Name -> a block's elements, its bytes, and its decoder.
FORMATS: dict[str, tuple[int, int, Callable[[_Block, Expr], Expr]]] = {
    "gguf:q1_0": (128, 18, lambda b, j: where(b.field(2, j, 1).eq(1), b.half(0), -b.half(0))),
    "gguf:q2_0": (64, 18, lambda b, j: b.half(0) * _centred(b.field(2, j, 2), 1)),
    "gguf:q4_0": (32, 18, lambda b, j: b.half(0) * _centred(b.field(2, j, 4, 16), 8)),
    "gguf:q4_1": (32, 20, lambda b, j: b.half(0) * _real(b.field(4, j, 4, 16)) + b.half(2)),
    "gguf:q5_0": (32, 22, lambda b, j: b.half(0) * _centred(_five_bits(b, 2, j), 16)),
    "gguf:q5_1": (32, 24, lambda b, j: b.half(0) * _real(_five_bits(b, 4, j)) + b.half(2)),
    "gguf:q8_0": (32, 34, lambda b, j: b.half(0) * b.signed(2 + j)),
    "gguf:q8_1": (32, 36, lambda b, j: b.half(0) * b.signed(4 + j)),
    "gguf:q2_k": (256, 84, _q2_k),
    "gguf:q3_k": (256, 110, _q3_k),
    "gguf:q4_k": (256, 144, lambda b, j: _with_six_bit_scales(b, j, b.field(16, j, 4, 32))),
    "gguf:q5_k": (
        256,
        176,
        lambda b, j: _with_six_bit_scales(b, j, b.field(48, j, 4, 32) | b.field(16, j, 1, 32) << 4),
    ),
    "gguf:q6_k": (256, 210, _q6_k),
    "gguf:q8_k": (256, 292, lambda b, j: scalar.bitcast(b.long(0), FLOAT32) * b.signed(4 + j)),
    "gguf:iq1_s": (256, 50, _iq1_s),
    "gguf:iq1_m": (256, 56, _iq1_m),
    "gguf:iq2_xxs": (256, 66, _iq2_xxs),
    "gguf:iq2_xs": (256, 74, _iq2_xs),
    "gguf:iq2_s": (256, 82, _iq2_s),
    "gguf:iq3_xxs": (256, 98, _iq3_xxs),
    "gguf:iq3_s": (256, 110, _iq3_s),
    "gguf:iq4_nl": (32, 18, lambda b, j: b.half(0) * _nonlinear(b.field(2, j, 4, 16))),
    "gguf:iq4_xs": (256, 136, _iq4_xs),
    "gguf:tq1_0": (256, 54, _tq1_0),
    "gguf:tq2_0": (256, 66, lambda b, j: b.half(64) * _centred(b.field(0, j, 2, 32), 1)),
    "gguf:mxfp4": (32, 17, _mxfp4),
    "gguf:nvfp4": (64, 36, _nvfp4),
}


@typed_op("DequantizePacked", inputs=[TypeVariable("", (UINT8,))])
def dequantize_packed(x: Tensor, *, format: str, shape: Sequence[int], output_dtype: int = 1) -> Tensor:
    if format not in FORMATS:
        raise ModelError(f"the format {format!r} is unknown; these are known: {', '.join(FORMATS)}")
    dtype, (elements, nbytes, decode) = element_type(output_dtype, "output_dtype", FLOATS), FORMATS[format]
    if not shape or min(shape) < 0 or shape[-1] % elements:
        raise ModelError(f"the rows of the shape {list(shape)} are not whole blocks of {elements} elements")
    blocks = math.prod(shape) // elements
    require_shape(x, "its input", blocks * nbytes)
    decoded = build.generate((blocks, elements), lambda block, j: decode(_Block(x, block * nbytes), j).cast(dtype))
    return views.reshape(decoded, shape)
