"""Sizes that may be symbolic. A symbolic size acts like its current value, and a branch on it records a guard."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

from onnxgpu.ir import algebra, scalar
from onnxgpu.ir.dtypes import INDEX, DType
from onnxgpu.ir.expr import ONE, ZERO, Expr, Number, index, symbol
from onnxgpu.ir.traverse import Evaluator

LARGEST_SYMBOL = 2**31 - 1


class Assumptions:
    """The symbols' current values, and the guards that planning has come to rely on.

    A general plan has only the guards that its results depend on, and none that serve to choose quicker kernels.
    """

    def __init__(self, values: dict[str, Number] | None = None, is_general: bool = False) -> None:
        self.values, self.is_general = {} if values is None else values, is_general
        self.evaluate = Evaluator(self.values)
        self._guards: dict[Expr, None] = {}

    def holds(self, condition: Expr) -> bool:
        """Whether a uniform condition holds now. The plan is then valid only while the answer stays the same."""
        answer = bool(self.evaluate(condition))
        if not condition.is_const:
            self._guards[condition if answer else ~condition] = None
        return answer

    @contextlib.contextmanager
    def guarding_overflow(self) -> Iterator[None]:
        """Lets int64 arithmetic on sizes be simplified as if it could not wrap, under guards that it does not."""
        token = scalar.ensuring.set(lambda condition: bool(self.evaluate(condition)) and self.holds(condition))
        try:
            yield
        finally:
            scalar.ensuring.reset(token)

    def fixed(self, name: str) -> int:
        """Returns the named value as a plain integer, under a guard."""
        value = int(self.values[name])
        self.holds(symbol(name).eq(value))
        return value

    def free_size(self, name: str) -> Dim:
        """Returns the named value as a positive symbol. Zero and negative values stay fixed."""
        if not 1 <= self.values[name] <= LARGEST_SYMBOL:
            return self.fixed(name)
        self.holds(symbol(name) >= 1)
        self.holds(symbol(name) <= LARGEST_SYMBOL)
        return Size(symbol(name, INDEX, 1, LARGEST_SYMBOL), self)

    def free_value(self, name: str, dtype: DType) -> Expr:
        """Returns the named value as a symbol. If it fits 32 bits, a guard says so, which keeps indices narrow."""
        if dtype.is_float or abs(self.values[name]) > LARGEST_SYMBOL:
            return symbol(name, dtype)
        self.holds(symbol(name) >= -LARGEST_SYMBOL)
        self.holds(symbol(name) <= LARGEST_SYMBOL)
        low, high = max(-LARGEST_SYMBOL, dtype.lowest), min(LARGEST_SYMBOL, dtype.highest)
        return symbol(name, INDEX, low, high).cast(dtype)

    def pin(self, x: Expr) -> Expr:
        """Returns a uniform expression's current value as a constant, under a guard."""
        if x.is_const:
            return x
        value = scalar.const(self.evaluate(x), x.dtype)
        self.holds(x.ne(x) if value.attr != value.attr else x.eq(value))
        return value

    def size(self, x: Expr) -> Dim:
        """Returns a uniform integer expression as a size."""
        x = x.cast(INDEX)
        return int(x.attr) if x.is_const else Size(algebra.wrap(x), self)

    def take_guards(self) -> tuple[Expr, ...]:
        """Returns the guards recorded since the last call, and forgets them."""
        guards, self._guards = tuple(self._guards), {}
        return guards


class Size:
    """A symbolic size, which acts like an integer.

    Arithmetic stays symbolic. A comparison gives a plain bool and records a guard, and `int(size)` pins the value.
    """

    __slots__ = ("assumptions", "expr")
    __array_priority__ = 1000

    def __init__(self, expr: Expr, assumptions: Assumptions) -> None:
        self.expr, self.assumptions = expr, assumptions

    def _combine(self, op: str, a: Any, b: Any) -> Any:
        if isinstance(a, Expr) or isinstance(b, Expr):
            return NotImplemented
        if isinstance(a, float) or isinstance(b, float):
            raise TypeError("a symbolic size met a float; compute on to_expr(size) instead")
        left, right = scalar.to_expr(a), scalar.to_expr(b)
        if op in ("floordiv", "mod"):
            if b < 0:
                return -a // -b if op == "floordiv" else -(-a % -b)
            left = algebra.unwrap(left) if right.is_const else left
        elif op != "mul":
            left, right = algebra.unwrap(left), algebra.unwrap(right)
        result = scalar.apply(op, left, right)
        return self.assumptions.size(result) if result.dtype is INDEX else self.assumptions.holds(result)

    def __add__(self, other: Dim) -> Dim:
        return self._combine("add", self, other)  # type: ignore[no-any-return]

    def __sub__(self, other: Dim) -> Dim:
        return self._combine("sub", self, other)  # type: ignore[no-any-return]

    def __rsub__(self, other: int) -> Dim:
        return self._combine("sub", other, self)  # type: ignore[no-any-return]

    def __mul__(self, other: Dim) -> Dim:
        return self._combine("mul", self, other)  # type: ignore[no-any-return]

    def __floordiv__(self, other: Dim) -> Dim:
        return self._combine("floordiv", self, other)  # type: ignore[no-any-return]

    def __rfloordiv__(self, other: int) -> Dim:
        return self._combine("floordiv", other, self)  # type: ignore[no-any-return]

    def __mod__(self, other: Dim) -> Dim:
        return self._combine("mod", self, other)  # type: ignore[no-any-return]

    def __rmod__(self, other: int) -> Dim:
        return self._combine("mod", other, self)  # type: ignore[no-any-return]

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __abs__(self) -> Dim:
        return self if self >= 0 else -self

    def __lt__(self, other: Dim) -> bool:
        return self._combine("lt", self, other)  # type: ignore[no-any-return]

    def __le__(self, other: Dim) -> bool:
        return self._combine("le", self, other)  # type: ignore[no-any-return]

    def __gt__(self, other: Dim) -> bool:
        return self._combine("lt", other, self)  # type: ignore[no-any-return]

    def __ge__(self, other: Dim) -> bool:
        return self._combine("le", other, self)  # type: ignore[no-any-return]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, int | Size) and self._combine("eq", self, other)

    def __bool__(self) -> bool:
        return self != 0

    def __int__(self) -> int:
        value = current(self)
        self.assumptions.holds(algebra.unwrap(self.expr).eq(value))
        return value

    __index__ = __int__
    __hash__ = None  # type: ignore[assignment]  # equality records guards; key by `expr` instead

    def __repr__(self) -> str:
        return str(current(self))


Dim: TypeAlias = int | Size
Shape: TypeAlias = tuple[Dim, ...]


def current(size: Dim) -> int:
    """Returns the value now, with no guard: for messages, and for choices that are right whichever way they go."""
    return size.assumptions.evaluate.integer(size.expr) if isinstance(size, Size) else size


def is_small(size: Dim, limit: int) -> bool:
    """Whether a size is at most the limit, for a choice whose kernel for large sizes is right for all of them."""
    return size.expr.high <= limit if isinstance(size, Size) and size.assumptions.is_general else size <= limit


def settled(size: Dim) -> Dim:
    """Returns the size in the form that a shape takes: a plain integer, or a symbolic size known to be positive."""
    if not isinstance(size, Size):
        return operator.index(size)
    if size.expr.low >= 1:
        return size
    return Size(algebra.wrap(size.expr, positive=True), size.assumptions) if size > 0 else int(size)


def same(a: Dim, b: Dim) -> bool:
    """Whether two sizes are equal for every value of the symbols. Records no guard."""
    return scalar.to_expr(a) is scalar.to_expr(b)


def product(sizes: Iterable[Dim]) -> Dim:
    return functools.reduce(operator.mul, sizes, 1)


def ceil_div(size: Dim, divisor: Dim) -> Dim:
    return (size + divisor - 1) // divisor


def round_up(size: Dim, multiple: int) -> Dim:
    return settled(ceil_div(size, multiple)) * multiple


def volume(extents: Iterable[Expr]) -> Expr:
    return functools.reduce(algebra.multiply, extents, ONE)


def dense_strides(extents: Sequence[Expr]) -> tuple[Expr, ...]:
    strides = [ONE]
    for extent in reversed(extents[1:]):
        strides.append(algebra.multiply(strides[-1], extent))
    return tuple(reversed(strides[: len(extents)]))


def flatten(position: Sequence[Expr], shape: Sequence[Dim | Expr]) -> Expr:
    """Returns the row-major offset of a position."""
    return algebra.dot(position, dense_strides([scalar.to_expr(size) for size in shape]))


def unflatten(offset: Expr, shape: Sequence[Dim | Expr]) -> tuple[Expr, ...]:
    """Returns the position at a row-major offset, which must lie within the shape."""
    extents = [scalar.to_expr(size) for size in shape]
    position = []
    outermost = True
    for extent, stride in zip(extents, dense_strides(extents), strict=True):
        digit = ZERO if extent is ONE else algebra.floordiv(offset, stride)
        position.append(digit if outermost else algebra.mod(digit, extent))
        outermost &= extent is index(1)
    return tuple(position)
