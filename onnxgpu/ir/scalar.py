"""Builds scalar expressions, folding constants and applying only those identities that change no result."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar

import numpy as np

from onnxgpu.ir.dtypes import BOOL, FLOAT32, INDEX, INT32, INT64, DType
from onnxgpu.ir.expr import FALSE, ONE, TRUE, ZERO, Bound, Expr, Number, Operand, index, make
from onnxgpu.ir.folding import FLOAT_FUNCTIONS, INTEGER_FUNCTIONS, fold, represent

_COMPARISONS = frozenset({"lt", "le", "eq"})

# While a model is planned: whether a uniform condition holds now, in which case it becomes a guard.
ensuring: ContextVar[Callable[[Expr], bool] | None] = ContextVar("ensuring", default=None)


def const(value: Number, dtype: DType) -> Expr:
    value = value.item() if isinstance(value, np.generic) else value
    return _const(value, dtype, value == 0 and math.copysign(1, value) < 0)


@functools.lru_cache(maxsize=1024, typed=True)
def _const(value: Number, dtype: DType, is_negative_zero: bool) -> Expr:
    """Returns a constant, cached since NumPy is slow to round one. The last argument keeps -0.0 apart from 0.0."""
    value = represent(value, dtype.compute)
    if dtype.is_integer:
        return make("const", dtype, (), value, value, value)
    return make("const", dtype, (), value)


def to_expr(value: Operand, dtype: DType | None = None) -> Expr:
    """Returns a number or a size as an expression of `dtype`, or of its natural type. An expression stays as it is."""
    if isinstance(value, Expr):
        return value
    if type(value) is int and (dtype is None or dtype is INDEX):
        return index(value)
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, bool | int | float):
        if isinstance(value, float) and dtype is not None and not dtype.is_float and not value.is_integer():
            raise TypeError(f"{value} is no {dtype}")
        return const(
            value, dtype or (BOOL if isinstance(value, bool) else INDEX if isinstance(value, int) else FLOAT32)
        )
    return cast(value.expr, dtype or INDEX)


def _alike(operands: Sequence[Operand]) -> list[Expr]:
    if (
        len(operands) == 2
        and isinstance(a := operands[0], Expr)
        and (b := to_expr(operands[1], a.dtype)).dtype is a.dtype
    ):
        return [a, b]
    dtype = next((x.dtype for x in operands if isinstance(x, Expr)), None)
    args = [to_expr(x, dtype) for x in operands]
    if any(x.dtype is not args[0].dtype for x in args):
        raise TypeError(f"operands have different types: {', '.join(str(x.dtype) for x in args)}")
    return args


def apply(op: str, *operands: Operand) -> Expr:
    """Returns the simplified expression for a function in `folding`'s tables, on operands of one type."""
    args = _alike(operands)
    source = args[0].dtype
    if source is INDEX and op in _INDEX_BUILDERS:
        return _INDEX_BUILDERS[op](*args) if args[0].reads or args[-1].reads else _index_arithmetic(op, *args)
    if op not in (FLOAT_FUNCTIONS if source.is_float else INTEGER_FUNCTIONS):
        raise TypeError(f"{op} is not defined on {source}")
    result = BOOL if op in _COMPARISONS else source
    if args[0].is_const and all(x.is_const for x in args):
        return const(fold(op, [x.attr for x in args], source, result), result)
    simpler = _as_index_arithmetic(op, args) if source is INT64 or source is INT32 else None
    if simpler is None:
        simpler = _identity(op, args)
    return make(op, result, tuple(args), None, *_range_of(op, args)) if simpler is None else simpler


@functools.lru_cache(maxsize=1 << 14)
def _index_arithmetic(op: str, *args: Expr) -> Expr:
    """Returns an operation on indices, cached since layers of one shape repeat it. No operand may read memory."""
    return _INDEX_BUILDERS[op](*args)


def _range_of(op: str, args: list[Expr]) -> tuple[Bound | None, Bound | None]:
    """Returns the range that a clamp or a bit mask gives an integer, which lets an index from data stay 32-bit."""
    if args[0].dtype.is_integer and op in ("min", "max"):
        pick = min if op == "min" else max
        return pick(x.low for x in args), pick(x.high for x in args)
    if args[0].dtype.is_integer and op == "and" and any(x.low >= 0 for x in args):
        return 0, min(x.high for x in args if x.low >= 0)
    return None, None


def _is_value(x: Expr, value: Number) -> bool:
    return x.is_const and x.attr == value


def _identity(op: str, args: list[Expr]) -> Expr | None:
    a, b = args[0], args[-1]
    if a.dtype is BOOL:
        if op == "not" and a.op == "not":
            return a.args[0]
        if op in ("and", "or"):
            neutral, absorbing = (TRUE, FALSE) if op == "and" else (FALSE, TRUE)
            return absorbing if absorbing in args else a if b is neutral or a is b else b if a is neutral else None
    if op in ("mul", "div") and _is_value(b, 1):
        return a
    if op == "mul" and _is_value(a, 1):
        return b
    if a.dtype.is_integer and op in ("add", "sub") and _is_value(b, 0):
        return a
    return None


def _is_position(x: Expr) -> bool:
    source = x.args[0] if x.op == "cast" else x
    return x.is_const or source.dtype is INDEX or (source.op == "symbol" and source.dtype.is_integer)


def _as_index_arithmetic(op: str, args: list[Expr]) -> Expr | None:
    """Returns the operation in the canonical form, where sizes and positions can cancel; or None if it might wrap."""
    if op not in _INDEX_BUILDERS or not all(map(_is_position, args)):
        return None
    inner = [cast(x, INDEX) for x in args]
    if op in ("div", "rem", "mod", "floordiv") and (inner[0].low < 0 or inner[1].low < 1):
        return None
    if op in ("add", "sub") or op in _COMPARISONS:
        inner = [algebra.unwrap(x) for x in inner]
    result = _INDEX_BUILDERS[op](*(algebra.wrap(x) if x.is_uniform and op != "add" else x for x in inner))
    if result.dtype is BOOL:
        return result if all(map(fits_64_bits, result.args)) else None
    return cast(result, args[0].dtype) if _holds_all(args[0].dtype, result) and fits_64_bits(result) else None


def _is_ensured(condition: Expr) -> bool:
    if condition.is_const:
        return condition is TRUE
    ensure = ensuring.get()
    return ensure is not None and ensure(condition)


def _stays_in_int64(x: Expr) -> bool:
    """Whether an index and its partial sums fit int64. A product of free sizes has a vast range, and takes a guard."""
    if not x.is_uniform:
        bound = algebra.magnitude_bound(x)
        return bound is not None and _is_ensured(bound <= INT64.highest)
    return _is_ensured(x >= INT64.lowest) and _is_ensured(x <= INT64.highest)


def fits_64_bits(x: Expr) -> bool:
    """Whether a kernel can work an index out with no overflow. The host works out the uniform parts exactly."""
    parts, pending = {x: None}, [x]
    while pending:
        if not (part := pending.pop()).is_uniform:
            new = [arg for arg in part.args if arg.dtype is INDEX and not arg.reads and arg not in parts]
            parts.update(dict.fromkeys(new))
            pending += new
    return all(map(_stays_in_int64, parts))


def _holds_all(dtype: DType, x: Expr) -> bool:
    if dtype.lowest <= x.low and x.high <= dtype.highest:
        return True
    return dtype is INT64 and x.dtype is INDEX and x.symbolic and not x.reads and _stays_in_int64(x)


def _index_extreme(op: str, a: Expr, b: Expr) -> Expr:
    gap = algebra.subtract(b, a)
    if gap.low >= 0 or gap.high <= 0:
        return a if (gap.low >= 0) == (op == "min") else b
    pick = min if op == "min" else max
    return make(op, INDEX, (a, b), None, pick(a.low, b.low), pick(a.high, b.high))


def _difference(a: Expr, b: Expr) -> Expr:
    gap = algebra.subtract(a, b)
    return algebra.unwrap(gap) if gap.is_uniform else gap


def _truncated(a: Expr, b: Expr) -> Expr:
    if a.low >= 0:
        return algebra.floordiv(a, b)
    return where(a >= 0, a // b, -(-a // b))


_INDEX_BUILDERS: dict[str, Callable[..., Expr]] = {
    "add": lambda a, b: algebra.add(a, b),
    "sub": lambda a, b: algebra.subtract(a, b),
    "mul": lambda a, b: algebra.multiply(a, b),
    "neg": lambda a: algebra.subtract(ZERO, a),
    "abs": lambda a: _index_extreme("max", a, -a),
    "floordiv": lambda a, b: algebra.floordiv(a, b),
    "mod": lambda a, b: algebra.mod(a, b),
    "div": _truncated,
    "rem": lambda a, b: a - b * _truncated(a, b),
    "min": functools.partial(_index_extreme, "min"),
    "max": functools.partial(_index_extreme, "max"),
    "lt": lambda a, b: algebra.nonnegative(algebra.subtract(_difference(b, a), ONE)),
    "le": lambda a, b: algebra.nonnegative(_difference(b, a)),
    "eq": lambda a, b: algebra.is_zero(_difference(a, b)),
    "nonnegative": lambda a: algebra.nonnegative(a),
    "is_zero": lambda a: algebra.is_zero(a),
}


def cast(x: Expr, dtype: DType) -> Expr:
    if x.dtype is dtype:
        return x
    if x.is_const:
        return const(fold("cast", [x.attr], x.dtype, dtype), dtype)
    if x.dtype.is_integer and dtype.is_integer and (dtype is INDEX or _holds_all(dtype, x)):
        if x.op == "cast" and x.attr:
            return cast(x.args[0], dtype)
        return make("cast", dtype, (x,), True, x.low, x.high)  # the attribute says that the value is kept
    if x.dtype is BOOL and dtype.is_integer:
        return make("cast", dtype, (x,), None, 0, 1)
    return make("cast", dtype, (x,))


def relabel(x: Expr, dtype: DType) -> Expr:
    """Returns x as another type with the same compute type, with no conversion or rounding."""
    if x.op == "relabel":
        x = x.args[0]
    if x.dtype is dtype:
        return x
    return const(x.attr, dtype) if x.is_const else make("relabel", dtype, (x,))


def bitcast(x: Expr, dtype: DType) -> Expr:
    if x.is_const and not dtype.is_float:  # a NaN's payload would not survive as a Python float
        return const(fold("bitcast", [x.attr], x.dtype, dtype), dtype)
    return x if x.dtype is dtype else make("bitcast", dtype, (x,))


def saturate(x: Expr, dtype: DType) -> Expr:
    """Returns the nearest finite value of an 8-bit type to a float32. As an integer, NaN becomes 0."""
    if not x.is_const:
        return make("saturate", dtype, (x,))
    return cast(clamp(x if dtype.is_float else apply("rint", x), dtype.lowest, dtype.highest), dtype)


def where(condition: Operand, if_true: Operand, if_false: Operand) -> Expr:
    """Returns one of two values. Both are evaluated, so a load that may be out of range needs a mask of its own."""
    test = to_expr(condition, BOOL)
    a, b = _alike((if_true, if_false))
    if test.is_const or a is b:
        return a if test is TRUE or a is b else b
    if test.op == "not":
        return where(test.args[0], b, a)
    if a.op == "where" and a.args[0] is test:
        return where(test, a.args[1], b)
    if a is TRUE and b is FALSE:
        return test
    if a.dtype.is_integer:
        return make("where", a.dtype, (test, a, b), None, min(a.low, b.low), max(a.high, b.high))
    return make("where", a.dtype, (test, a, b))


def select(position: Expr, choices: Sequence[Expr], first: int = 0) -> Expr:
    """Returns choices[position - first], as a tree of comparisons."""
    if position.is_const:
        return choices[min(max(int(position.attr) - first, 0), len(choices) - 1)]
    half = len(choices) // 2
    if not half:
        return choices[0]
    split = first + half
    return where(position < split, select(position, choices[:half], first), select(position, choices[half:], split))


def minimum(a: Operand, b: Operand) -> Expr:
    """Returns the lesser operand, or NaN if either is NaN."""
    return apply("min", a, b)


def maximum(a: Operand, b: Operand) -> Expr:
    """Returns the greater operand, or NaN if either is NaN."""
    return apply("max", a, b)


def clamp(x: Operand, low: Operand, high: Operand) -> Expr:
    return minimum(maximum(x, low), high)


def all_of(conditions: Iterable[Expr]) -> Expr:
    return functools.reduce(lambda a, b: a & b, conditions, TRUE)


def within(position: Expr, size: Operand) -> Expr:
    return (position >= 0) & (position < size)


def checked(position: Expr, bound: Expr, site: str, mask: Expr = TRUE) -> Expr:
    """Returns an index from the data, counted from the end if negative. Out of range, it reports a fault and is 0."""
    if position.dtype.kind != "uint" or position.dtype.bits < 64:
        position = cast(position, INT64)
    plain = cast(position, INDEX)
    if not plain.reads and within(plain, bound) is TRUE:
        return plain
    if plain.is_const and (plain >= -bound) is TRUE and plain.attr < 0:
        return plain + bound
    if mask is FALSE:
        return ZERO
    return make("checked", INDEX, (position, bound, mask), site, 0, max(bound.high, 1) - 1)


from onnxgpu.ir import algebra  # noqa: E402  (it needs `expr` complete, and `expr` needs this module)
