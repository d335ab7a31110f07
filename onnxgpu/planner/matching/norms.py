"""Recognises LayerNorm and RMSNorm, however they are spelled, by multiplying their expressions out."""

from __future__ import annotations

import functools
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxgpu.ir import scalar
from onnxgpu.ir.dtypes import FLOAT32
from onnxgpu.ir.expr import TRUE, Expr, held
from onnxgpu.ir.sizes import flatten
from onnxgpu.ir.tensor import Constant, Map
from onnxgpu.ir.traverse import substitute
from onnxgpu.planner.matching.row_prologue import RowFunction

SUM, SQUARES = held("sum", FLOAT32), held("squares", FLOAT32)
MOST_MONOMIALS = 8

_Polynomial = dict[tuple[Expr, ...], float]  # the coefficient of each product of factors
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
}


class _MismatchError(Exception):
    pass


@dataclass(frozen=True)
class Norm:
    """The function (x - mean) * factor * gain + shift of a row x, or the same without its mean.

    `factor` is written in the row's SUM, and in the sum of the SQUARES of what it multiplies.
    """

    is_centred: bool
    factor: Expr
    gain: NDArray[np.float32]
    shift: NDArray[np.float32]

    def equals(self, other: Norm) -> bool:
        has_same_weights = np.array_equal(self.gain, other.gain) and np.array_equal(self.shift, other.shift)
        return self.is_centred == other.is_centred and self.factor is other.factor and has_same_weights


def unrounded(x: Expr) -> Expr:
    """Returns a value without the conversions between floats of 16 and 32 bits around it."""
    while x.op in ("relabel", "cast") and all(y.dtype.compute is FLOAT32 and y.dtype.bits >= 16 for y in (x, *x.args)):
        x = x.args[0]
    return x


def _monomial(*factors: Expr) -> tuple[Expr, ...]:
    return tuple(sorted(factors, key=lambda x: x.order))


def _sum(terms: Sequence[tuple[tuple[Expr, ...], float]]) -> _Polynomial:
    total: defaultdict[tuple[Expr, ...], float] = defaultdict(float)
    for factors, coefficient in terms:
        total[factors] += coefficient
    if len(total) > MOST_MONOMIALS:
        raise _MismatchError
    return dict(total)


def _product(a: _Polynomial, b: _Polynomial) -> _Polynomial:
    return _sum([(_monomial(*x, *y), c * d) for x, c in a.items() for y, d in b.items()])


def _is_close(a: _Polynomial, b: _Polynomial) -> bool:
    return a.keys() == b.keys() and all(math.isclose(a[x], b[x], rel_tol=1e-7) for x in a)


def _along_row(x: Expr, k: Expr) -> NDArray[np.float32]:
    """Returns the values of a function of constants that have an element for each k."""
    if x.is_const:
        return np.array([x.attr], np.float32)
    if x.op == "load" and x.args[0] is TRUE and isinstance(source := x.attr.primitive, Map):
        return _along_row(substitute(source.value, x.attr.variables, x.args[1:]), k)
    if x.op == "load" and x.args[0] is TRUE and isinstance(source := x.attr.primitive, Constant):
        if flatten(x.args[1:], x.attr.extents) is k:
            return source.array.reshape(-1)[: int(k.extent.attr)].astype(np.float32)
    elif x.op == "relabel" or (x.op == "cast" and x.dtype.is_float and x.args[0].dtype.is_float):
        values = _along_row(x.args[0], k)
        return values.astype(x.dtype.numpy).astype(np.float32) if x.op == "cast" else values
    elif x.op in _ARITHMETIC and x.dtype.compute is FLOAT32:
        return np.asarray(_ARITHMETIC[x.op](*(_along_row(arg, k) for arg in x.args)), np.float32)
    raise _MismatchError


def values_along(x: Expr, k: Expr) -> NDArray[np.float32] | None:
    """Returns a value for each k, or one for all, if it is plain arithmetic on constants."""
    try:
        with np.errstate(all="ignore"):
            return _along_row(x, k)
    except _MismatchError:
        return None


class _Matcher:
    def __init__(self, function: RowFunction, terms: Mapping[Expr, Expr], k: Expr) -> None:
        self.function, self.terms, self.k, self.count = function, terms, k, int(k.extent.attr)

    def _is_of_row(self, x: Expr) -> bool:
        return not x.reads and self.k not in x.variables and not x.variables.isdisjoint(self.function.totals)

    def _is_of_column(self, x: Expr) -> bool:
        return x.variables <= {self.k}

    def _polynomial(self, x: Expr) -> _Polynomial:
        """Returns a value in terms of the element, and of factors that depend on only the sums or only the column."""
        x = unrounded(x)
        if x.is_const:
            return {(): float(x.attr)}
        if x.op == "mul":
            return _product(*map(self._polynomial, x.args))
        if x.op == "neg":
            return _product(self._polynomial(x.args[0]), {(): -1.0})
        if x.op == "div" and (self._is_of_row(x.args[1]) or self._is_of_column(x.args[1])):
            divisor = unrounded(x.args[1])
            inverse: _Polynomial = (
                {(): 1 / divisor.attr} if divisor.is_const and divisor.attr else {(1 / divisor.widen(),): 1.0}
            )
            return _product(self._polynomial(x.args[0]), inverse)
        if x.dtype.compute is FLOAT32 and (x is self.function.source or self._is_of_row(x) or self._is_of_column(x)):
            return {(x,): 1.0}
        if x.op not in ("add", "sub"):
            raise _MismatchError
        a, b = map(self._polynomial, x.args)
        return _sum([*a.items(), *_product(b, {(): 1.0 if x.op == "add" else -1.0}).items()])

    def _deviations(self, total: Expr) -> _Polynomial:
        return {(self.function.source,): 1.0, (total,): -1 / self.count}

    def _values_of(self, polynomial: _Polynomial) -> NDArray[np.float32]:
        values = np.zeros(self.count, np.float32)
        for factors, coefficient in polynomial.items():
            values += math.prod((_along_row(x, self.k) for x in factors), start=np.array(coefficient, np.float32))
        return values

    def match(self) -> Norm:
        x, value = self.function.source, self._polynomial(self.function.value)
        terms = {total: self._polynomial(self.terms[total]) for total in self.function.totals}
        sums = [total for total, term in terms.items() if _is_close(term, {(x,): 1.0})]
        shift = {factors: c for factors, c in value.items() if all(map(self._is_of_column, factors))}
        scaled = {factors: c for factors, c in value.items() if factors not in shift}
        own = next((factors for factors in scaled if factors.count(x) == 1), None)
        if own is None:
            raise _MismatchError
        others = tuple(factor for factor in own if factor is not x)
        forms = [self._deviations(total) for total in sums] or [{(x,): 1.0}]
        if not any(_is_close(scaled, _product(form, {others: scaled[own]})) for form in forms):
            raise _MismatchError

        def meaning(term: _Polynomial) -> Expr:
            if any(_is_close(term, _product(form, form)) for form in forms):
                return SQUARES
            if _is_close(term, {(x, x): 1.0}):
                return SQUARES + SUM * SUM / self.count
            if _is_close(term, {(x,): 1.0}):
                return SUM
            raise _MismatchError

        of_row = [factor.widen() for factor in others if self._is_of_row(factor)]
        factor = functools.reduce(Expr.__mul__, of_row, scalar.const(1, FLOAT32))
        gain = self._values_of({tuple(filter(self._is_of_column, others)): scaled[own]})
        return Norm(bool(sums), substitute(factor, terms, map(meaning, terms.values())), gain, self._values_of(shift))


def as_norm(function: RowFunction, terms: Mapping[Expr, Expr], k: Expr) -> Norm | None:
    """Returns a function of a row as a norm with finite weights, if it is one. `terms` has what each total sums."""
    try:
        with np.errstate(all="ignore"):
            norm = _Matcher(function, terms, k).match()
    except _MismatchError:
        return None
    is_plain = SQUARES in norm.factor.variables and norm.factor.variables <= {SUM, SQUARES}
    return norm if is_plain and np.isfinite(norm.gain).all() and np.isfinite(norm.shift).all() else None
