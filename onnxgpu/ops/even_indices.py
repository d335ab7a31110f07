"""Recognises indices that are evenly spaced, as exporters write a slice or an unfolding. No kernel need read those."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxgpu.ir import algebra
from onnxgpu.ir.dtypes import INDEX
from onnxgpu.ir.expr import ONE, ZERO, Expr, index
from onnxgpu.ir.sizes import Dim
from onnxgpu.ir.tensor import Constant, Index, Map, Tensor
from onnxgpu.ir.traverse import LoadRewriter, masked, rebuild, substitute

MOST_MAPS = 8  # between the indices and the ranges that they are made of


@dataclass(frozen=True)
class Slice:
    """The positions `start + step * i` along one axis of the data, where i runs along `axis` of the points, if any."""

    start: int
    step: int = 1
    axis: int | None = None


def even_steps(array: NDArray[Any]) -> tuple[int, list[Expr]] | None:
    """Returns the first of some integers and their step along each axis, if those are even and none is negative."""
    if not array.size or array.dtype.kind not in "iu" or (values := array.astype(np.int64)).min() < 0:
        return None
    steps = [np.diff(values, axis=axis) for axis in range(array.ndim)]
    if any(x.size and x.min() != x.max() for x in steps):
        return None
    return int(values.flat[0]), [index(x.item(0) if x.size else 0) for x in steps]


def _written_out(x: Expr, depth: int = MOST_MAPS) -> Expr:
    """Returns an integer with its loads of ranges, and of what is computed from them, replaced by arithmetic."""

    def replace(load: Expr, args: tuple[Expr, ...]) -> Expr:
        tensor, (mask, *position) = load.attr, args
        if isinstance(source := tensor.primitive, Map) and depth and tensor.dtype.is_integer:
            return masked(_written_out(substitute(source.value, tensor.variables, position), depth - 1), mask)
        if isinstance(source, Constant) and all(0 <= at.low < n for at, n in zip(position, tensor.shape, strict=True)):
            part = source.array[(*(at.attr if at.is_const else slice(None) for at in position), ...)]
            if evenly := even_steps(part):
                value = algebra.dot((at for at in position if not at.is_const), evenly[1]) + evenly[0]
                return masked(value.cast(load.dtype), mask)
        return rebuild(load, args)

    return LoadRewriter(replace)(x)


def _as_slice(position: Expr, points: Index) -> Slice | None:
    terms = dict(algebra.terms_of(_written_out(position).cast(INDEX)))
    start = terms.pop(ONE, 0)
    if start < 0 or len(terms) > 1 or not all(x in points and step > 0 for x, step in terms.items()):
        return None
    return next((Slice(start, step, points.index(x)) for x, step in terms.items()), Slice(start))


def as_slices(indices: Tensor, bounds: Sequence[Dim]) -> list[Slice] | None:
    """Returns a slice for each bound, if ScatterND's index tuples are the points of a box that lies within those."""
    points, slices = indices.variables[:-1], []
    for number, bound in enumerate(bounds):
        if (found := _as_slice(indices[(*points, number)], points)) is None:
            return None
        if found.start + (0 if found.axis is None else found.step * (indices.shape[found.axis] - 1)) >= bound:
            return None
        slices.append(found)
    axes = sorted(x.axis for x in slices if x.axis is not None)
    return slices if axes == [axis for axis, x in enumerate(points) if x is not ZERO] else None
