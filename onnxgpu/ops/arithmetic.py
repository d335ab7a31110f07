"""Elementwise arithmetic, comparisons and logic."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

from onnxgpu.errors import ModelError
from onnxgpu.ir import scalar, views
from onnxgpu.ir.dtypes import FLOAT64, INT64, UINT64
from onnxgpu.ir.expr import Expr
from onnxgpu.ir.tensor import Tensor
from onnxgpu.ir.views import elementwise
from onnxgpu.ops.context import only_element
from onnxgpu.ops.reductions import logarithm
from onnxgpu.ops.signatures import require_choice, typed_op

FAN_IN = 16  # keeps one expression shallow, however many operands a node has

NUMPY_BROADCASTING_SINCE = 7
ONCE_BROADCAST_BY_AXIS = ("Add", "And", "Div", "Equal", "Greater", "Less", "Mul", "Or", "Pow", "Sub", "Xor")


def require_one_type(*operands: Tensor) -> None:
    if any(x.dtype is not operands[0].dtype for x in operands):
        raise ModelError(f"its operands must have one type, not {' and '.join(str(x.dtype) for x in operands)}")


def _register(name: str, function: Callable[..., Expr]) -> None:
    @typed_op(name, since=NUMPY_BROADCASTING_SINCE if name in ONCE_BROADCAST_BY_AXIS else 1)
    def lowering(*operands: Tensor) -> Tensor:
        return elementwise(function, *operands)


def _chained(name: str) -> Callable[..., Expr]:
    return lambda *xs: functools.reduce(functools.partial(scalar.apply, name), xs)


def _in_floats(name: str) -> Callable[[Expr], Expr]:
    return lambda x: scalar.apply(name, x) if x.dtype.is_float else scalar.apply(name, x.cast(FLOAT64)).cast(x.dtype)


for _name in (
    *("Sqrt", "Exp", "Expm1", "Log1p", "Erf", "Floor", "Ceil"),
    *("Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh"),
):
    _register(_name, _in_floats(_name.lower()))

_FUNCTIONS: dict[str, Callable[..., Expr]] = {
    "Add": _chained("add"),
    "Sub": _chained("sub"),
    "Mul": _chained("mul"),
    "Div": _chained("div"),
    "And": _chained("and"),
    "Or": _chained("or"),
    "Xor": _chained("xor"),
    "BitwiseAnd": _chained("and"),
    "BitwiseOr": _chained("or"),
    "BitwiseXor": _chained("xor"),
    "Not": Expr.__invert__,
    "BitwiseNot": Expr.__invert__,
    "Neg": Expr.__neg__,
    "Abs": Expr.__abs__,
    "Round": _in_floats("rint"),
    "Reciprocal": lambda x: 1 / x,
    "Sign": lambda x: scalar.where(x > 0, 1, scalar.where(x < 0, -1, x)),
    "IsNaN": lambda x: x.widen().ne(x.widen()),
    "Equal": Expr.eq,
    "Less": Expr.__lt__,
    "LessOrEqual": Expr.__le__,
    "Greater": Expr.__gt__,
    "GreaterOrEqual": Expr.__ge__,
}
for _name, _function in _FUNCTIONS.items():
    _register(_name, _function)


def _combined(name: str, operands: Sequence[Tensor]) -> Tensor:
    """Reduces many operands in a tree. The result is in the compute type, so that no partial sum overflows."""
    if len(operands) > FAN_IN:
        return _combined(name, [_combined(name, operands[i : i + FAN_IN]) for i in range(0, len(operands), FAN_IN)])
    return elementwise(lambda *xs: _chained(name)(*map(Expr.widen, xs)), *operands)


def _register_variadic(op_type: str, name: str) -> None:
    @typed_op(op_type)
    def lowering(*operands: Tensor) -> Tensor:
        if len(operands) <= FAN_IN:
            return elementwise(_chained(name), *operands)
        return views.narrow(_combined(name, operands), operands[0].dtype)


_register_variadic("Sum", "add")
_register_variadic("Min", "min")
_register_variadic("Max", "max")


@typed_op("Log")
def log(x: Tensor) -> Tensor:
    return logarithm(x)


@typed_op("Mean")
def mean(*operands: Tensor) -> Tensor:
    return elementwise(lambda total: (total / len(operands)).narrow(operands[0].dtype), _combined("add", operands))


@typed_op("Mod")
def mod(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    require_choice("fmod", fmod, 0, 1)
    return elementwise(_chained("rem" if fmod else "mod"), a, b)


@typed_op("BitShift")
def bit_shift(x: Tensor, amount: Tensor, *, direction: str) -> Tensor:
    require_choice("the direction", direction, "LEFT", "RIGHT")
    return elementwise(_chained(f"shift_{direction.lower()}"), x, amount)


def _snap_to_integer(x: Expr) -> Expr:
    """Rounds a nearly whole x. A GPU's pow may be 2 ulp short, which truncation would turn into the integer below."""
    nearest = scalar.apply("rint", x)
    return scalar.where(abs(x - nearest) <= abs(nearest) * 2.0**-50, nearest, x)


def power(base: Expr, exponent: Expr) -> Expr:
    if exponent.is_const and exponent.attr in (1, 2, 3):
        return _chained("mul")(*[base] * int(exponent.attr))
    if base.dtype.is_float:
        # float32 would lose the parity of a large integer, and with it the result's sign.
        is_large = exponent.dtype.is_integer and max(-exponent.low, exponent.high) > 1 << 24
        working = FLOAT64 if is_large or exponent.dtype is FLOAT64 else base.dtype.compute
        if working is base.dtype.compute:  # in the base's own type, a kernel may use a quick form
            return scalar.apply("pow", base, exponent.narrow(base.dtype))
        return scalar.apply("pow", base.widen().cast(working), exponent.cast(working)).narrow(base.dtype)
    whole = UINT64 if exponent.dtype.kind == "uint" else INT64
    exact = scalar.apply("pow", base.cast(whole), exponent.cast(whole)).cast(base.dtype)
    if exponent.dtype.is_integer:
        return exact
    real = exponent.cast(FLOAT64)
    is_whole = exponent.cast(INT64).cast(FLOAT64).eq(real)
    return scalar.where(
        is_whole, exact, _snap_to_integer(scalar.apply("pow", base.cast(FLOAT64), real)).cast(base.dtype)
    )


@typed_op("Pow", since=NUMPY_BROADCASTING_SINCE)
def pow_(base: Tensor, exponent: Tensor) -> Tensor:
    return elementwise(power, base, exponent)


@typed_op("IsInf")
def is_inf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return elementwise(lambda v: v.eq(math.inf) & bool(detect_positive) | v.eq(-math.inf) & bool(detect_negative), x)


@typed_op("Where")
def where(condition: Tensor, if_true: Tensor, if_false: Tensor) -> Tensor:
    return elementwise(scalar.where, condition, if_true, if_false)


@typed_op("Clip")
def clip(x: Tensor, min: Tensor | float | None = None, max: Tensor | float | None = None) -> Tensor:
    def clipped(value: Expr) -> Expr:
        for limit, apply in (min, scalar.maximum), (max, scalar.minimum):
            if limit is not None:
                bound = only_element(limit) if isinstance(limit, Tensor) else scalar.const(limit, FLOAT64)
                value = apply(value, bound.cast(x.dtype))
        return value

    return elementwise(clipped, x)
