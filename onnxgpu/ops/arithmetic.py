"""Elementwise arithmetic, comparisons and logic."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from onnxgpu.errors import ModelError
from onnxgpu.ir import scalar
from onnxgpu.ir.dtypes import FLOAT64, INT64
from onnxgpu.ir.expr import Expr
from onnxgpu.ir.tensor import Tensor
from onnxgpu.ir.views import elementwise
from onnxgpu.ops.context import only_element
from onnxgpu.ops.registry import op


def require_one_type(*operands: Tensor) -> None:
    if any(x.dtype is not operands[0].dtype for x in operands):
        raise ModelError(f"its operands must have one type, not {' and '.join(str(x.dtype) for x in operands)}")


def _register(name: str, function: Callable[..., Expr]) -> None:
    @op(name)
    def lowering(*operands: Tensor) -> Tensor:
        require_one_type(*operands)
        return elementwise(function, *operands)


def _folded(name: str) -> Callable[..., Expr]:
    return lambda *xs: functools.reduce(functools.partial(scalar.apply, name), xs)


def _in_floats(name: str) -> Callable[[Expr], Expr]:
    return lambda x: scalar.apply(name, x) if x.dtype.is_float else scalar.apply(name, x.cast(FLOAT64)).cast(x.dtype)


for _name in "Sqrt Exp Log Erf Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh Acosh Atanh Floor Ceil".split():  # noqa: SIM905
    _register(_name, _in_floats(_name.lower()))

for _name, _function in {
    "Add": _folded("add"),
    "Sum": _folded("add"),
    "Sub": _folded("sub"),
    "Mul": _folded("mul"),
    "Div": _folded("div"),
    "Min": _folded("min"),
    "Max": _folded("max"),
    "Mean": lambda *xs: _folded("add")(*xs) / len(xs),
    "And": _folded("and"),
    "Or": _folded("or"),
    "Xor": _folded("xor"),
    "BitwiseAnd": _folded("and"),
    "BitwiseOr": _folded("or"),
    "BitwiseXor": _folded("xor"),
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
}.items():
    _register(_name, _function)


@op("Mod")
def mod(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    require_one_type(a, b)
    return elementwise(_folded("rem" if fmod else "mod"), a, b)


@op("BitShift")
def bit_shift(x: Tensor, amount: Tensor, *, direction: str) -> Tensor:
    if direction not in ("LEFT", "RIGHT"):
        raise ModelError(f"the direction must be LEFT or RIGHT, not {direction!r}")
    require_one_type(x, amount)
    return elementwise(_folded(f"shift_{direction.lower()}"), x, amount)


def power(base: Expr, exponent: Expr) -> Expr:
    if exponent.is_const and exponent.attr in (1, 2, 3):
        return _folded("mul")(*[base] * int(exponent.attr))
    if base.dtype.is_float:
        return scalar.apply("pow", base.widen(), exponent.cast(base.dtype.compute)).narrow(base.dtype)
    common = FLOAT64 if exponent.dtype.is_float else INT64
    return scalar.apply("pow", base.cast(common), exponent.cast(common)).cast(base.dtype)


@op("Pow")
def pow_(base: Tensor, exponent: Tensor) -> Tensor:
    return elementwise(power, base, exponent)


@op("IsInf")
def is_inf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return elementwise(lambda v: v.eq(math.inf) & bool(detect_positive) | v.eq(-math.inf) & bool(detect_negative), x)


@op("Where")
def where(condition: Tensor, if_true: Tensor, if_false: Tensor) -> Tensor:
    require_one_type(if_true, if_false)
    return elementwise(scalar.where, condition, if_true, if_false)


@op("Clip")
def clip(x: Tensor, min: Tensor | float | None = None, max: Tensor | float | None = None) -> Tensor:
    def clipped(value: Expr) -> Expr:
        for limit, apply in (min, scalar.maximum), (max, scalar.minimum):
            if limit is not None:
                value = apply(value, only_element(limit).cast(x.dtype) if isinstance(limit, Tensor) else limit)
        return value

    return elementwise(clipped, x)
