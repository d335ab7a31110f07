"""Rewrites quantisers into the few instructions that give the same codes. They are most of a byte product's work."""

from __future__ import annotations

import functools
import math
from dataclasses import replace

import numpy as np

from onnxgpu.ir import scalar
from onnxgpu.ir.dtypes import FLOAT16, FLOAT32, INDEX, INT32, DType
from onnxgpu.ir.expr import Expr
from onnxgpu.ir.quantizers import Quantizer, as_dequantizer, as_quantizer, constant_operand
from onnxgpu.ir.traverse import rebuild, walk

_EXTREME_SCALE = 2.0**60  # within it and its reciprocal, no step of a quotient near a code over- or underflows
_TWO_PART_ERROR = 2.0**-44  # bounds the relative error of a product with a reciprocal in two parts, before its rounding


class CheapConversions:
    """Rewrites expressions. One instance shares its work among those it is applied to."""

    def __init__(self) -> None:
        self._done: dict[Expr, Expr] = {}

    def __call__(self, x: Expr) -> Expr:
        if not x.args or x.op in ("var", "held") or x.is_uniform or (x.dtype is INDEX and not x.reads):
            return x
        result = self._done.get(x)
        if result is None:
            result = self._done[x] = self._rewritten(x)
        return result

    def _rewritten(self, x: Expr) -> Expr:
        if quantizer := as_quantizer(x):
            return self._code(_simplified(quantizer))
        is_widened = x.op == "cast" and x.dtype is FLOAT32 and x.args[0].dtype.is_integer
        if is_widened and (quantizer := as_quantizer(x.args[0])):
            return self._code_as_float(_simplified(quantizer))
        if constant_operand(x, "sub") == 0 and math.copysign(1, x.args[1].attr) > 0:
            return self(x.args[0])
        return rebuild(x, tuple(map(self, x.args)))

    def _scaled(self, quantizer: Quantizer) -> Expr:
        scale = constant_operand(quantizer.scaled, "div")
        if scale is None or (parts := _reciprocal_parts(scale, quantizer.dtype)) is None:
            return self(quantizer.scaled)
        value, (large, small) = self(quantizer.scaled.args[0]), parts
        return scalar.apply("fma", value, large, value * small) if small else value * large

    def _code(self, quantizer: Quantizer) -> Expr:
        value, dtype, zero = self._scaled(quantizer), quantizer.dtype, self(quantizer.zero)
        is_whole_type = (quantizer.low, quantizer.high) == (dtype.lowest, dtype.highest)
        if not zero.is_const or zero.attr != 0:
            value = scalar.apply("rint_plus", value, zero)
        elif is_whole_type and dtype.is_integer and value.op == "cast" and value.args[0].dtype is dtype:
            return value.args[0]
        # The conversion saturates, but makes 0 of NaN.
        if dtype.is_integer and (quantizer.low != dtype.lowest or (dtype.lowest and not _is_number(quantizer.scaled))):
            value = scalar.apply("fmax", value, quantizer.low)
        if quantizer.high != dtype.highest:
            value = scalar.minimum(value, quantizer.high)
        return scalar.saturate(value, dtype)

    def _code_as_float(self, quantizer: Quantizer) -> Expr:
        """Returns a code that is dequantised at once. It need not become an integer on the way."""
        value = scalar.apply("rint_plus", self._scaled(quantizer), self(quantizer.zero))
        return scalar.minimum(scalar.apply("fmax", value, quantizer.low), quantizer.high)


def _simplified(quantizer: Quantizer) -> Quantizer:
    """Drops the clamps that saturation repeats, and a dequantiser that this quantiser undoes."""
    scale = constant_operand(quantizer.scaled, "div")
    if quantizer.dtype.is_float or not quantizer.zero.is_const or scale is None or not _is_ordinary(scale) or scale < 0:
        return quantizer
    value, low, high = quantizer.scaled.args[0], quantizer.low, quantizer.high
    source, is_rounded = (
        (value.args[0], True) if value.op == "cast" and value.args[0].dtype is FLOAT16 else (value, False)
    )
    if constant_operand(value, "max") == 0 and (quantizer.zero.attr <= low or _is_number(value)):
        least = min(max(quantizer.zero.attr, low), high)
        return _simplified(replace(quantizer, scaled=value.args[0] / scale, low=least))

    # Only a dequantised integer is sure to be no NaN, which a clamp would pass on and saturation does not.
    while source.op in ("min", "max") and (bound := constant_operand(source, source.op)) is not None:
        if math.isnan(bound) or (is_rounded and float(np.float16(bound)) != bound):
            return quantizer
        with np.errstate(over="ignore"):
            code = min(max(float(np.rint(np.float32(bound) / np.float32(scale))) + quantizer.zero.attr, low), high)
        low, high, source = (code, high, source.args[0]) if source.op == "max" else (low, code, source.args[0])
    undone = as_dequantizer(source)
    if undone is None or undone.zero is not quantizer.zero or undone.scale is not quantizer.scaled.args[1]:
        return quantizer
    if undone.code.dtype is not quantizer.dtype or (is_rounded and scale * 255 > FLOAT16.highest):
        return quantizer
    if (first := as_quantizer(undone.code)) is None:
        return Quantizer(undone.code.cast(FLOAT32), scalar.const(0, FLOAT32), quantizer.dtype, low, high)
    return _simplified(replace(first, low=min(max(first.low, low), high), high=min(max(first.high, low), high)))


def _is_number(x: Expr) -> bool:
    """Returns whether a float is plain arithmetic on an integer product and its scales, and so is no NaN."""

    def is_open(node: Expr) -> bool:
        is_weight = node.op == "read" and node.attr.buffer.kind == "constant"
        return node.dtype.is_float and not is_weight and not (node.is_const and math.isfinite(node.attr))

    def is_plain(node: Expr) -> bool:
        return node.op in ("add", "sub", "mul", "min", "max", "cast") or bool(constant_operand(node, "div"))

    has_sums = any(leaf.op == "held" and leaf.dtype is INT32 for leaf in x.variables)
    return has_sums and all(map(is_plain, walk((x,), is_open)))


def _is_ordinary(scale: float) -> bool:
    return 1 / _EXTREME_SCALE < abs(scale) < _EXTREME_SCALE


@functools.lru_cache(maxsize=4096)
def _reciprocal_parts(scale: float, dtype: DType) -> tuple[float, float] | None:
    """Returns two float32 such that fma(x, first, x * second) has the code of x / scale for every x, if they do.

    That sum and the true quotient round to the same float32, unless they lie very near the middle between two. And
    that changes the code only if one of those two is where codes change, so there are few dividends to look at.
    """
    if not _is_ordinary(scale):
        return None
    large = np.float32(1 / scale)
    if abs(float(large) * scale) > 1:  # both parts then have one sign, so that infinity stays infinite
        large = np.nextafter(large, np.float32(0))
    small = np.float32((1 - float(large) * scale) / scale)

    values = np.arange(128, dtype=np.uint8).view(dtype.numpy).astype(float) if dtype.is_float else np.arange(257.0)
    values = values[np.isfinite(values)]
    changes = ((values[:-1] + values[1:]) / 2).astype(np.float32)
    beside = np.nextafter(changes, np.array([[0], [np.inf]], np.float32))
    critical = (changes.astype(float) + beside) / 2 * scale  # exact: 25 bits by 24
    is_safe = np.all(abs(critical.astype(np.float32) / critical - 1) > _TWO_PART_ERROR)
    return (float(large), float(small)) if is_safe or not small else None
