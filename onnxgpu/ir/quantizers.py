"""The expressions that quantise and dequantise one value: how they are spelled, and how they are recognised."""

from __future__ import annotations

from dataclasses import dataclass

from onnxgpu.ir import scalar
from onnxgpu.ir.dtypes import FLOAT8E4M3FN, FLOAT8E5M2, FLOAT32, INT8, UINT8, DType
from onnxgpu.ir.expr import Expr

CODE_TYPES = (INT8, UINT8, FLOAT8E4M3FN, FLOAT8E5M2)  # which tensor cores multiply, and which GPUs convert to


def integer_code(scaled: Expr, zero: Expr, dtype: DType, low: float | None = None, high: float | None = None) -> Expr:
    """Rounds a float32 to nearest even, adds `zero` and saturates, by default to the type. NaN gives the least code."""
    low, high = dtype.lowest if low is None else low, dtype.highest if high is None else high
    shifted = scalar.apply("rint", scaled) + zero
    return scalar.where(shifted > low, scalar.minimum(shifted, high), low).cast(dtype)


@dataclass(frozen=True)
class Quantizer:
    """A code of 8 bits: `scaled` rounded to `dtype`'s values, plus `zero`, and held between `low` and `high`."""

    scaled: Expr
    zero: Expr
    dtype: DType
    low: float
    high: float


def constant_operand(x: Expr, op: str) -> float | None:
    """Returns c, if the expression is op(something, c) for a constant c."""
    return x.args[1].attr if x.op == op and x.args[1].is_const else None


def as_quantizer(x: Expr) -> Quantizer | None:
    """Recognises `integer_code`, and a saturating cast to float8."""
    if x.op != "cast" or x.dtype not in CODE_TYPES or (value := x.args[0]).dtype is not FLOAT32:
        return None
    if x.dtype.is_float:
        low, high = x.dtype.lowest, x.dtype.highest
        is_saturated = constant_operand(value, "min") == high and constant_operand(value.args[0], "max") == low
        return Quantizer(value.args[0].args[0], scalar.const(0, FLOAT32), x.dtype, low, high) if is_saturated else None
    if value.op != "where" or not value.args[2].is_const or (limit := constant_operand(value.args[1], "min")) is None:
        return None
    shifted, least = value.args[1].args[0], value.args[2].attr
    if shifted.op != "add" or shifted.args[0].op != "rint" or not _is_whole(shifted.args[1]):
        return None
    found = Quantizer(shifted.args[0].args[0], shifted.args[1], x.dtype, least, limit)
    has_codes = x.dtype.lowest <= least <= limit <= x.dtype.highest and least.is_integer() and limit.is_integer()
    return found if has_codes and x is integer_code(found.scaled, found.zero, x.dtype, least, limit) else None


def _is_whole(zero: Expr) -> bool:
    """Returns whether a float is known to be a byte's value."""
    if zero.is_const:
        return bool(zero.attr.is_integer() and abs(zero.attr) < 256)
    return zero.op == "cast" and zero.args[0].dtype in (INT8, UINT8)


@dataclass(frozen=True)
class Dequantizer:
    """The float32 (code - zero) * scale, for a code of 8 bits."""

    code: Expr
    zero: Expr
    scale: Expr


def as_dequantizer(x: Expr) -> Dequantizer | None:
    value = x.widen()
    centred, scale = value.args if value.op == "mul" else (value, scalar.const(1, FLOAT32))
    code, zero = centred.args if centred.op == "sub" else (centred, scalar.const(0, FLOAT32))
    is_code = code.dtype is FLOAT32 and code.op == "cast" and code.args[0].dtype in CODE_TYPES
    return Dequantizer(code.args[0], zero, scale) if is_code else None
