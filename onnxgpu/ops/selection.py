"""Operators whose output size depends on the data."""

from __future__ import annotations

from onnxgpu.ir import build, scalar, views
from onnxgpu.ir.dtypes import BOOL, INDEX, INT32, INT64
from onnxgpu.ir.expr import Expr
from onnxgpu.ir.sizes import LARGEST_SYMBOL, unflatten
from onnxgpu.ir.tensor import Tensor
from onnxgpu.ops.context import sizes
from onnxgpu.ops.registry import op


def true_offsets(flags: Tensor) -> Tensor:
    """Where a vector of bools is true, in order. The count ends the segment."""
    (length,) = flags.shape
    dtype = INT32 if length <= LARGEST_SYMBOL else INT64
    if flags.is_empty:
        return build.full((0,), 0, dtype)
    running = build.scan("add", views.cast(flags, dtype))
    (count,) = sizes(views.slice_axis(running, 0, length - 1, 1), keep=[running])

    def update(i: Expr) -> tuple[list[Expr], Expr, Expr]:
        before = running.load((i - 1,), i > 0)
        return [before.cast(INDEX)], i.cast(dtype), running[i] > before

    return build.scatter((count,), (length,), update)


@op("NonZero")
def non_zero(x: Tensor) -> Tensor:
    offsets = true_offsets(views.reshape(views.cast(x, BOOL), (x.size,)))

    def element(axis: Expr, i: Expr) -> Expr:
        position = unflatten(scalar.maximum(offsets[i].cast(INDEX), 0), x.shape)
        return scalar.select(axis, position) if position else axis

    return build.generate((x.rank, *offsets.shape), element)
