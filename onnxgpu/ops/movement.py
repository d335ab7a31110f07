"""Operators that rearrange, cut and join tensors."""

from __future__ import annotations

from collections.abc import Sequence

from onnxgpu.errors import ModelError
from onnxgpu.ir import views
from onnxgpu.ir.build import generate
from onnxgpu.ir.sizes import Dim, ceil_div
from onnxgpu.ir.tensor import Tensor
from onnxgpu.ops.arithmetic import require_one_type
from onnxgpu.ops.context import Integers, axes_of, axis_of, integers, sizes, tracer
from onnxgpu.ops.registry import op


@op("Transpose")
def transpose(x: Tensor, *, perm: Sequence[int] | None = None) -> Tensor:
    order = range(x.rank)[::-1] if perm is None else axes_of(perm, x.rank)
    if len(order) != x.rank:
        raise ModelError(f"perm {perm} does not fit a tensor of rank {x.rank}")
    return views.transpose(x, order)


@op("Concat")
def concat(*parts: Tensor, axis: int) -> Tensor:
    require_one_type(*parts)
    first = next((part for part in parts if not part.is_empty), parts[0])
    axis = axis_of(axis, first.rank)
    for part in parts:
        if part.rank != first.rank or views.resized(part.shape, axis, 0) != views.resized(first.shape, axis, 0):
            raise ModelError(f"shapes {list(first.shape)} and {list(part.shape)} cannot be joined along axis {axis}")
    return views.concat(parts, axis)


@op("Split")
def split(
    x: Tensor, split: Integers | None = None, *, axis: int = 0, num_outputs: int | None = None
) -> tuple[Tensor, ...]:
    axis, count = axis_of(axis, x.rank), num_outputs or len(tracer().node.outputs)
    lengths = [] if split is None else sizes(split)
    if not lengths:
        chunk = ceil_div(x.shape[axis], count)
        lengths = [max(min(chunk, x.shape[axis] - chunk * i), 0) for i in range(count)]
    if sum(lengths) != x.shape[axis] or any(length < 0 for length in lengths):
        raise ModelError(f"the lengths {lengths} do not add up to the size {x.shape[axis]} of axis {axis}")
    start: Dim = 0
    parts = []
    for length in lengths:
        parts.append(views.slice_axis(x, axis, start, length))
        start += length
    return tuple(parts)


def _slice_range(size: Dim, start: Dim, end: Dim, step: int) -> tuple[Dim, Dim]:
    """The first position and the count."""
    start, end = (x + size if x < 0 else x for x in (start, end))
    if step > 0:
        start, end = min(max(start, 0), size), min(size, max(end, 0))
        return start, max(ceil_div(end - start, step), 0)
    start, end = min(max(start, 0), size - 1), min(max(end, -1), size - 1)
    return start, max(ceil_div(start - end, -step), 0)


@op("Slice")
def slice_(
    x: Tensor, starts: Integers, ends: Integers, axes: Integers | None = None, steps: Tensor | None = None
) -> Tensor:
    firsts, lasts = sizes(starts), sizes(ends)
    chosen = axes_of(range(len(firsts)) if axes is None else axes, x.rank)
    strides = [1] * len(firsts) if steps is None else integers(steps)
    if not len(firsts) == len(lasts) == len(chosen) == len(strides) or 0 in strides:
        raise ModelError("starts, ends, axes and steps must be equally long, and no step may be 0")
    for axis, first, last, step in zip(chosen, firsts, lasts, strides, strict=True):
        x = views.slice_axis(x, axis, *_slice_range(x.shape[axis], first, last, step), step)
    return x


@op("Tile")
def tile(x: Tensor, repeats: Tensor) -> Tensor:
    counts = sizes(repeats)
    if len(counts) != x.rank or any(count < 0 for count in counts):
        raise ModelError(f"the repeats {counts} do not fit the shape {list(x.shape)}")
    shape = [size * count for size, count in zip(x.shape, counts, strict=True)]
    return generate(shape, lambda *at: x[[i % size for i, size in zip(at, x.shape, strict=True)]])
