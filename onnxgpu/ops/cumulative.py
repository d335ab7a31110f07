"""Running sums and products along an axis."""

from __future__ import annotations

import math
from collections.abc import Callable

from onnxgpu.errors import ModelError
from onnxgpu.ir import build, scalar, views
from onnxgpu.ir.expr import Expr
from onnxgpu.ir.tensor import Combiner, Index, Scan, Tensor
from onnxgpu.ops.context import axis_of
from onnxgpu.ops.indices import one_integer
from onnxgpu.ops.registry import op


def _running(x: Tensor, axis: int, how: Combiner, exclusive: bool = False, reverse: bool = False) -> Tensor:
    if x.is_empty:
        return x
    rows = views.move_axis(views.widen(x), axis, -1)
    length = rows.shape[-1]

    def oriented(y: Tensor) -> Tensor:
        return views.slice_axis(y, y.rank - 1, length - 1, length, -1) if reverse else y

    *row, column = rows.variables
    value = views.padded_load(oriented(rows), (*row, column - int(exclusive)), how.identity[0])
    totals = Tensor(rows.shape, value.dtype, Scan([value], how))
    return views.narrow(views.move_axis(oriented(totals), -1, axis), x.dtype)


def _cumulative(name: str) -> Callable[..., Tensor]:
    def lowering(x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
        if not (x.dtype.is_float or x.dtype.is_integer):
            raise ModelError(f"its input must hold real numbers, not {x.dtype}")
        along = axis_of(one_integer("axis", axis), x.rank)
        return _running(x, along, build.simple_combiner(name, x.dtype.compute), bool(exclusive), bool(reverse))

    return lowering


op("CumSum")(_cumulative("add"))
op("CumProd")(_cumulative("mul"))


def _log_add_exp(left: Index, right: Index) -> list[Expr]:
    (a,), (b,) = left, right
    gap = scalar.where(a.eq(b), 0, abs(a - b))  # equal infinities have no difference
    return [scalar.maximum(a, b) + scalar.apply("log1p", scalar.apply("exp", -gap))]


@op("LogCumSumExp")
def log_cum_sum_exp(x: Tensor, *, axis: int = 0) -> Tensor:
    if not x.dtype.is_float:
        raise ModelError(f"its input must hold floats, not {x.dtype}")
    how = build.combiner([scalar.const(-math.inf, x.dtype.compute)], _log_add_exp)
    return _running(x, axis_of(axis, x.rank), how)
