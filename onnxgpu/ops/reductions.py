"""Reductions over axes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from onnxgpu.errors import ModelError
from onnxgpu.ir import build, scalar, views
from onnxgpu.ir.dtypes import BOOL, FLOAT64, INT32, INT64, UINT64
from onnxgpu.ir.expr import Expr
from onnxgpu.ir.sizes import product
from onnxgpu.ir.tensor import Index, Map, Reduce, Tensor
from onnxgpu.ir.views import elementwise
from onnxgpu.ops.context import Integers, axis_of, distinct_axes
from onnxgpu.ops.signatures import typed_op

Reducer = Callable[[Tensor, Sequence[int]], Tensor]


def reduce_axes(name: str, x: Tensor, axes: Sequence[int]) -> Tensor:
    """Reduces x over these axes, which it keeps with size 1. The result is in x's compute type."""
    axes = sorted(axes)

    def element(at: Index, point: Index) -> Expr:
        return x[[point[axes.index(axis)] if axis in axes else at[axis] for axis in range(x.rank)]]

    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    return build.reduce(name, shape, [x.shape[axis] for axis in axes], element)


def mean(x: Tensor, axes: Sequence[int]) -> Tensor:
    count = product(x.shape[axis] for axis in axes)
    return elementwise(lambda total: total / count, reduce_axes("add", x, axes))


def sum_of_squares(x: Tensor, axes: Sequence[int]) -> Tensor:
    return reduce_axes("add", elementwise(lambda v: v.widen() * v.widen(), x), axes)


def without_axes(x: Tensor, axes: Sequence[int]) -> Tensor:
    return views.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in axes])


def _exact_mean(x: Tensor, axes: Sequence[int]) -> Tensor:
    """Returns the mean. Integers are summed in 64 bits, since their mean fits where their sum may not."""
    if x.is_empty:  # the standard leaves it open, ONNX Runtime gives 0, and an exported EmbeddingBag counts on that
        return reduce_axes("add", x, axes)
    return mean(x if x.dtype.is_float else views.cast(x, UINT64 if x.dtype.kind == "uint" else INT64), axes)


def _extreme(name: str, x: Tensor, axes: Sequence[int]) -> Tensor:
    """Returns the max or the min. Exporters write any and all with flags in int64, which compares slowly."""
    value = x.primitive.value if isinstance(x.primitive, Map) and x.dtype is INT64 and not x.is_empty else None
    if value is not None and value.op == "cast" and value.args[0].dtype is BOOL:
        return views.cast(reduce_axes(name, views.cast(x, INT32), axes), INT64)
    return reduce_axes(name, x, axes)


def _real(x: Tensor) -> Tensor:
    return x if x.dtype.is_float else views.cast(x, FLOAT64)


def _applied(name: str, x: Tensor) -> Tensor:
    return elementwise(lambda v: scalar.apply(name, v), x)


def _exponentials_in(total: Tensor) -> tuple[Expr, Index] | None:
    """The term and the variables, if the tensor is a plain sum of exponentials."""
    source = total.primitive
    if not isinstance(source, Reduce) or source.combiner != build.simple_combiner("add", total.dtype):
        return None
    term = value = source.expressions[0]
    if value.op == "load" and isinstance(value.attr.primitive, Map):
        value = value.attr.primitive.value
    return (term, source.over) if value.op == "exp" else None


def logarithm(x: Tensor) -> Tensor:
    """Returns log(x), with extra precision where x is a sum of exponentials.

    In a log-softmax, however it is spelled, the largest terms of the sum are 1 and would swamp the small ones.
    So those are counted apart, and a confident prediction keeps its small loss instead of rounding to zero.
    """
    if (found := _exponentials_in(x)) is None:
        return _applied("log", x)
    term, over = found
    zero = scalar.const(0, x.dtype)
    parts = [term.eq(1).cast(x.dtype), scalar.where(term.eq(1), zero, term)]
    source = Reduce(parts, over, build.combiner([zero, zero], lambda a, b: [a[0] + b[0], a[1] + b[1]]))

    def element(ones: Expr, rest: Expr) -> Expr:
        return scalar.where(ones > 0, scalar.apply("log1p", ones - 1 + rest), scalar.apply("log", rest))

    return elementwise(element, *(Tensor(x.shape, x.dtype, source) for _ in parts))


def _log_sum_exp(x: Tensor, axes: Sequence[int]) -> Tensor:
    def shift(largest: Expr) -> Expr:
        return scalar.where(abs(largest) < math.inf, largest, 0)

    largest = reduce_axes("max", x, axes)
    total = reduce_axes("add", elementwise(lambda v, top: scalar.apply("exp", v - shift(top)), x, largest), axes)
    return elementwise(lambda log, top: log + shift(top), logarithm(total), largest)


def _register(name: str, reducer: Reducer) -> None:
    @typed_op(name)
    def lowering(
        x: Tensor, axes: Integers | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Tensor:
        chosen = [] if axes is None or not x.rank else distinct_axes(axes, x.rank)  # PyTorch gives a scalar an axis
        chosen = chosen if chosen or noop_with_empty_axes == 1 else list(range(x.rank))
        result = views.narrow(reducer(views.widen(x), chosen), x.dtype)
        return result if keepdims == 1 else without_axes(result, chosen)


_register("ReduceSum", lambda x, axes: reduce_axes("add", x, axes))
_register("ReduceProd", lambda x, axes: reduce_axes("mul", x, axes))
_register("ReduceMax", lambda x, axes: _extreme("max", x, axes))
_register("ReduceMin", lambda x, axes: _extreme("min", x, axes))
_register("ReduceMean", _exact_mean)
_register("ReduceSumSquare", sum_of_squares)
_register("ReduceL1", lambda x, axes: reduce_axes("add", _applied("abs", x), axes))
_register("ReduceL2", lambda x, axes: _applied("sqrt", sum_of_squares(_real(x), axes)))
_register("ReduceLogSum", lambda x, axes: _applied("log", reduce_axes("add", _real(x), axes)))
_register("ReduceLogSumExp", lambda x, axes: _log_sum_exp(_real(x), axes))


def position_of(extreme: str, x: Tensor, axis: int, *, takes_last: bool = False) -> Tensor:
    """Where the min or max lies along an axis, which is kept with size 1. As in NumPy, NaN beats every number."""

    def combine(left: Index, right: Index) -> list[Expr]:
        (a, i), (b, j) = left, right
        is_better, is_tied = a > b if extreme == "max" else a < b, a.eq(b)
        if a.dtype.is_float:
            is_better, is_tied = is_better | (a.ne(a) & b.eq(b)), is_tied | (a.ne(a) & b.ne(b))
        wins = is_better | (is_tied & (i > j if takes_last else i < j))
        return [scalar.where(wins, a, b), scalar.where(wins, i, j)]

    def elements(at: Index, point: Index) -> list[Expr]:
        return [x[views.replaced(at, axis, point[0])].cast(x.dtype.compute), point[0]]

    worst = build.simple_combiner(extreme, x.dtype.compute).identity[0]
    how = build.combiner([worst, scalar.const(-1 if takes_last else INT64.highest, INT64)], combine)
    return build.reduce_tuples(views.resized(x.shape, axis, 1), [x.shape[axis]], elements, how)[1]


def _register_position(name: str, extreme: str) -> None:
    @typed_op(name)
    def lowering(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
        if not x.rank:
            return build.full((), 0, INT64)
        axis = axis_of(axis, x.rank)
        if x.shape[axis] == 0 and product(views.resized(x.shape, axis, 1)) != 0:
            raise ModelError(f"axis {axis} of the shape {list(x.shape)} has no element to choose")
        result = position_of(extreme, x, axis, takes_last=bool(select_last_index))
        return result if keepdims == 1 else without_axes(result, [axis])


_register_position("ArgMax", "max")
_register_position("ArgMin", "min")
