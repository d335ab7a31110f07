"""Reductions over axes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onnxgpu.ir import build, views
from onnxgpu.ir.expr import Expr
from onnxgpu.ir.sizes import product
from onnxgpu.ir.tensor import Index, Tensor
from onnxgpu.ops.context import Integers, axes_of
from onnxgpu.ops.registry import op

Reducer = Callable[[Tensor, Sequence[int]], Tensor]


def reduce_axes(name: str, x: Tensor, axes: Sequence[int]) -> Tensor:
    """Keeps the reduced axes, with size 1. The result is in x's compute type."""
    axes = sorted(axes)

    def element(at: Index, point: Index) -> Expr:
        return x[[point[axes.index(axis)] if axis in axes else at[axis] for axis in range(x.rank)]]

    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    return build.reduce(name, shape, [x.shape[axis] for axis in axes], element)


def mean(x: Tensor, axes: Sequence[int]) -> Tensor:
    count = product(x.shape[axis] for axis in axes)
    return views.elementwise(lambda total: total / count, reduce_axes("add", x, axes))


def _register(name: str, reducer: Reducer) -> None:
    @op(name)
    def lowering(
        x: Tensor, axes: Integers | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Tensor:
        chosen = [] if axes is None else axes_of(axes, x.rank)
        chosen = chosen if chosen or noop_with_empty_axes else list(range(x.rank))
        result = views.narrow(reducer(views.widen(x), chosen), x.dtype)
        return (
            result if keepdims else views.reshape(result, [n for axis, n in enumerate(x.shape) if axis not in chosen])
        )


_register("ReduceSum", lambda x, axes: reduce_axes("add", x, axes))
_register("ReduceProd", lambda x, axes: reduce_axes("mul", x, axes))
_register("ReduceMax", lambda x, axes: reduce_axes("max", x, axes))
_register("ReduceMin", lambda x, axes: reduce_axes("min", x, axes))
_register("ReduceMean", mean)
