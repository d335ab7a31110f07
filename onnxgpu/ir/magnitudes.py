"""Estimates how large a tensor's values are, from where they come.

This is no bound. A product's results count as being near 1, and what is followed is how constants and inputs reach a
tensor without passing through a product, a normalisation or a saturating function. That is the way of masks and fill
values, such as -1e9, which are far larger than any activation.
"""

from __future__ import annotations

import dataclasses
import math
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxgpu.ir.dtypes import FLOAT16, FLOAT32, INDEX
from onnxgpu.ir.expr import Expr
from onnxgpu.ir.tensor import Computed, Constant, Contraction, Input, RaggedReduce, Reduce, Scan, Scatter, Tensor
from onnxgpu.ir.traverse import walk

LARGE = 1000.0  # from here on, float16 keeps nothing of an activation's fraction when the two are added
LARGE_OPERAND = 8192.0  # from here on, a sum of a few values overflows float16
_HUGE = float(FLOAT32.highest)


@dataclass(frozen=True)
class Magnitude:
    """The typical extremes of a value's finite elements. Infinities are left out, since every float type keeps them."""

    low: float = -1.0
    high: float = 1.0
    is_unknown: bool = False  # it may also hold anything, as an input may
    is_constant: bool = False
    # For a statistic of a wide value: 2 for its variance, 1 for its norm, and -1 for the factor that normalises it.
    degree: float = 0
    may_be_masked: bool = False  # an unknown value has been added to an activation in it

    @property
    def size(self) -> float:
        return min(max(-self.low, self.high), _HUGE)

    @property
    def is_wide(self) -> bool:
        """Whether float16 may be too narrow for it."""
        return self.is_unknown or self.size >= LARGE


_ORDINARY, _UNKNOWN = Magnitude(), Magnitude(is_unknown=True)
_estimates: weakref.WeakKeyDictionary[Tensor, Magnitude] = weakref.WeakKeyDictionary()


def magnitude_of(tensor: Tensor) -> Magnitude:
    """Returns the tensor's estimate. It reads each constant that the tensor depends on once."""
    pending = [tensor]
    while pending:
        if (x := pending.pop()) in _estimates:
            continue
        if missing := [source for source in _sources(x) if source not in _estimates]:
            pending += [x, *missing]
        else:
            _estimates[x] = _estimate(x)
    return _estimates[tensor]


def overflows_float16(operand: Tensor) -> bool:
    """Whether a product's float32 operand is known to hold values that are too large for a product in float16."""
    if operand.dtype is not FLOAT32:
        return False
    size = magnitude_of(operand).size
    return size > FLOAT16.highest if operand.is_constant else size >= LARGE_OPERAND


def _sources(x: Tensor) -> Sequence[Tensor]:
    if x.dtype.bits <= 8 and not x.dtype.is_float:
        return ()
    if isinstance(x.primitive, Contraction):
        return [operand for operand in x.primitive.operands if operand.dtype is FLOAT32]
    return x.primitive.inputs


def _estimate(x: Tensor) -> Magnitude:
    primitive = x.primitive
    if x.is_empty or not (x.dtype.is_float or x.dtype.is_integer):
        return _ORDINARY
    if x.dtype.is_integer and x.dtype.bits <= 8:
        return Magnitude(x.dtype.lowest, x.dtype.highest, is_constant=x.is_constant)
    if isinstance(primitive, Input):
        return _UNKNOWN
    if isinstance(primitive, Constant):
        return _of_array(primitive.array)
    if isinstance(primitive, Contraction):
        sizes = [_estimates[operand].size for operand in primitive.operands if overflows_float16(operand)]
        return _symmetric(math.prod(sizes))
    if not isinstance(primitive, Computed):  # a sort, for one, hands its operand's values on
        return _hull([_ORDINARY, *(_estimates[source] for source in primitive.inputs if source.dtype is x.dtype)])
    values = _of_expressions(primitive.expressions, {})
    if isinstance(primitive, Scatter):
        return _hull([values[0], *values[2 + primitive.rank :]])
    if isinstance(primitive, Reduce | Scan | RaggedReduce):
        how = primitive.combiner
        values = values[: len(how.left)]
        values = _of_expressions(how.combined, dict(zip((*how.left, *how.right), values * 2, strict=True)))
        if values[x.position].may_be_masked and how.combined[x.position].op != "add":
            return _symmetric(_HUGE)  # a masked maximum is the mask's value where all is masked
    return values[x.position]


def _of_array(array: NDArray[Any]) -> Magnitude:
    with np.errstate(invalid="ignore"):
        low, high = float(array.min()), float(array.max())
    if not math.isfinite(high - low):
        finite = array[np.isfinite(array)]
        low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
    return Magnitude(low, high, is_constant=True)


def _of_expressions(roots: Sequence[Expr], given: Mapping[Expr, Magnitude]) -> list[Magnitude]:
    known = dict(given)
    for x in walk(roots, lambda x: x not in given and x.dtype is not INDEX):
        known[x] = _of_operation(x, [known.get(arg, _ORDINARY) for arg in x.args])
    return [known.get(x, _ORDINARY) for x in roots]


def _of_operation(x: Expr, args: Sequence[Magnitude]) -> Magnitude:
    if not (x.dtype.is_float or x.dtype.is_integer):
        return _ORDINARY
    match x.op:
        case "const":
            value = float(x.attr) if math.isfinite(x.attr) else 0.0
            return Magnitude(value, value, is_constant=True)
        case "load":
            return _estimates[x.attr]
        case "symbol":
            return _UNKNOWN
        case "cast" if x.args[0].dtype is INDEX:
            return Magnitude(is_constant=x.is_uniform)
        case "cast" | "relabel" | "floor" | "ceil" | "rint":
            return args[0] if x.dtype.is_float or x.dtype.bits > 8 else _ORDINARY
        case "neg":
            return _negated(args[0])
        case "abs":
            return dataclasses.replace(args[0], low=0.0, high=args[0].size)
        case "rem" | "mod":
            return _hull(args)
        case "add":
            return _sum(*args)
        case "sub":
            return _sum(args[0], _negated(args[1]))
        case "where":
            return _hull([_as_branch(x, branch, a) for branch, a in zip(x.args[1:], args[1:], strict=True)])
        case "min" | "max":
            return _extreme(x, *args)
        case "mul":
            return _power(args[0], 2) if x.args[0] is x.args[1] else _product(*args)
        case "div":
            return _product(args[0], _power(args[1], -1))
        case "sqrt":
            return _power(args[0], 0.5)
        case "pow":
            return _power(args[0], args[1].high) if args[1].is_constant else _hull([_ORDINARY, args[0]])
    return Magnitude(is_constant=all(arg.is_constant for arg in args))


def _symmetric(size: float) -> Magnitude:
    return Magnitude(-size, size)


def _negated(a: Magnitude) -> Magnitude:
    return dataclasses.replace(a, low=-a.high, high=-a.low)


def _hull(parts: Sequence[Magnitude]) -> Magnitude:
    degrees = {x.degree for x in parts if not x.is_constant}
    return Magnitude(
        min(x.low for x in parts),
        max(x.high for x in parts),
        any(x.is_unknown for x in parts),
        not degrees,
        degrees.pop() if len(degrees) == 1 else 0,
        any(x.may_be_masked for x in parts),
    )


def _sum(a: Magnitude, b: Magnitude) -> Magnitude:
    both = _hull((a, b))
    adds_unknown = both.is_unknown and not a.is_constant and not b.is_constant
    return dataclasses.replace(both, may_be_masked=True) if adds_unknown else both


def _as_branch(choice: Expr, branch: Expr, a: Magnitude) -> Magnitude:
    """One number from an input that is put in many places is a fill value, and counts as large."""
    return _symmetric(_HUGE) if a.is_unknown and choice.variables and not branch.variables else a


def _extreme(x: Expr, a: Magnitude, b: Magnitude) -> Magnitude:
    for operand, other in zip(x.args, (b, a), strict=True):
        if operand.is_const and math.isinf(operand.attr):
            return other
    pick, both = min if x.op == "min" else max, _hull((a, b))
    # A large bound that no activation reaches is what an infinity becomes.
    is_unknown = both.is_unknown or any(bound.is_constant and bound.is_wide for bound in (a, b))
    return dataclasses.replace(both, low=pick(a.low, b.low), high=pick(a.high, b.high), is_unknown=is_unknown)


def _as_factor(a: Magnitude) -> Magnitude:
    """An activation counts as 1 in a product with another, or estimates would grow from layer to layer."""
    return a if a.size >= LARGE else dataclasses.replace(a, low=-1.0, high=1.0)


def _product(a: Magnitude, b: Magnitude) -> Magnitude:
    if not a.is_constant and not b.is_constant:
        if {a.degree, b.degree} == {0, -1}:
            return _symmetric((a if a.degree else b).size)
        a, b = _as_factor(a), _as_factor(b)
    corners = [max(-_HUGE, min(x * y, _HUGE)) for x in (a.low, a.high) for y in (b.low, b.high)]
    return dataclasses.replace(_hull((a, b)), low=min(corners), high=max(corners), degree=a.degree + b.degree)


def _power(a: Magnitude, exponent: float) -> Magnitude:
    varying = _as_factor(a).size if exponent > 0 else 1.0  # a divisor that is large in some places is not in others
    base = (a.size or 1.0) if a.is_constant else varying
    size = math.exp(min(math.log(base) * exponent, math.log(_HUGE)))
    degree = (a.degree or (exponent == 2 and a.is_wide and not a.is_constant)) * exponent
    return Magnitude(-size, size, a.is_unknown, a.is_constant, degree)
