"""What each scalar function means on constants. kernels/common/scalar.cuh gives the same meanings on the device."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from onnxgpu.ir.dtypes import BOOL, FLOAT64, INDEX, DType
from onnxgpu.ir.expr import Number


def _truncating_quotient(a: int, b: int) -> int:
    return 0 if b == 0 else abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def _integer_power(base: int, exponent: int) -> int:
    if exponent < 0:
        return base ** (-exponent % 2) if abs(base) == 1 else 0
    return pow(base, exponent, 1 << 64)


def _reciprocal(divisor: int) -> int:
    """Returns the shift and the multiplier that divide any 31-bit number by `divisor`, packed in one word."""
    shift = 31 + (max(divisor, 1) - 1).bit_length()
    return shift << 32 | -(-(1 << shift) // max(divisor, 1))


_EXACT: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "abs": abs,
    "lt": operator.lt,
    "le": operator.le,
    "eq": operator.eq,
}

INTEGER_FUNCTIONS: dict[str, Callable[..., Any]] = _EXACT | {
    "div": _truncating_quotient,
    "rem": lambda a, b: a - b * _truncating_quotient(a, b) if b else 0,
    "floordiv": lambda a, b: a // b if b else 0,
    "mod": lambda a, b: a % b if b else 0,
    "pow": _integer_power,
    "min": min,
    "max": max,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": lambda a: not a if isinstance(a, bool) else ~a,
    "shift_left": lambda a, b: a << b if 0 <= b < 64 else 0,
    "shift_right": lambda a, b: a >> (b if 0 <= b < 64 else 64),
    "nonnegative": lambda a: a >= 0,
    "is_zero": lambda a: a == 0,
    "reciprocal": _reciprocal,
}

FLOAT_FUNCTIONS: dict[str, Callable[..., Any]] = _EXACT | {
    "div": np.divide,
    "rem": np.fmod,
    "mod": np.mod,
    "pow": np.power,
    "min": np.minimum,
    "max": np.maximum,
    "floor": np.floor,
    "ceil": np.ceil,
    "rint": np.rint,
    "sqrt": np.sqrt,
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "sin": np.sin,
    "cos": np.cos,
    "tan": np.tan,
    "asin": np.arcsin,
    "acos": np.arccos,
    "atan": np.arctan,
    "sinh": np.sinh,
    "cosh": np.cosh,
    "tanh": np.tanh,
    "asinh": np.arcsinh,
    "acosh": np.arccosh,
    "atanh": np.arctanh,
    "erf": math.erf,
    # Only codegen/conversions.py writes these, and only on float32.
    "fma": lambda a, b, c: a * b + c,
    "fmax": np.fmax,
    "rint_plus": lambda a, b: np.rint(a) + b,
}

# A last bit changes these by a whole step, so their narrow float operands are rounded first.
STEPWISE = frozenset({"lt", "le", "eq", "floor", "ceil", "rint", "rem", "mod", "cast", "bitcast"})


def _rounded_to_odd(value: int) -> float:
    """Returns a float64 that rounds to a narrower type as the integer itself would."""
    dropped = max(value.bit_length() - 53, 0)
    return float((value >> dropped | bool(value % (1 << dropped))) << dropped)


def represent(value: Number, dtype: DType) -> Number:
    """Returns the value as `dtype` holds it. Floats round and integers wrap; a float truncates and saturates first."""
    if dtype is BOOL:
        return bool(value)
    if dtype.is_float:
        if dtype is FLOAT64:
            return float(value)
        with np.errstate(all="ignore"):
            return float(np.array(value if isinstance(value, float) else _rounded_to_odd(value)).astype(dtype.numpy))
    if isinstance(value, float):
        low, high = (dtype.lowest, dtype.highest) if dtype.bits >= 32 else (-(2**31), 2**31 - 1)
        value = 0 if math.isnan(value) else max(low, min(high, value))
    if dtype is INDEX or not dtype.is_integer:
        return int(value)
    return (int(value) - int(dtype.lowest)) % (1 << dtype.bits) + int(dtype.lowest)


def fold(op: str, values: list[Number], source: DType, result: DType) -> Number:
    """Returns a function's result on constants of type `source`."""
    if source.is_narrow_float and op in STEPWISE:
        values = [represent(value, source) for value in values]
    if op == "cast":
        return represent(values[0], result)
    if op == "bitcast":
        reinterpreted: Number = np.array(values[0], source.numpy).view(result.numpy).item()
        return reinterpreted
    if op == "relabel":
        return values[0]
    if source.is_float:
        with np.errstate(all="ignore"):
            return represent(float(FLOAT_FUNCTIONS[op](*map(np.float64, values))), result.compute)
    return represent(INTEGER_FUNCTIONS[op](*values), result)
