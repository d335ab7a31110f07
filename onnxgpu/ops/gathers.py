"""Reads at positions that come from data."""

from __future__ import annotations

from onnxgpu.errors import ModelError
from onnxgpu.ir.build import generate
from onnxgpu.ir.expr import Expr
from onnxgpu.ir.tensor import Tensor
from onnxgpu.ir.views import replaced
from onnxgpu.ops.context import axis_of, checked_index
from onnxgpu.ops.registry import op


@op("Gather")
def gather(data: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = axis_of(axis, data.rank)
    end = axis + indices.rank

    def element(*at: Expr) -> Expr:
        return data[(*at[:axis], checked_index(indices[at[axis:end]], data.shape[axis]), *at[end:])]

    return generate((*data.shape[:axis], *indices.shape, *data.shape[axis + 1 :]), element)


@op("GatherElements")
def gather_elements(data: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = axis_of(axis, data.rank)
    if indices.rank != data.rank or any(indices.shape[i] > data.shape[i] for i in range(data.rank) if i != axis):
        raise ModelError(f"indices of shape {list(indices.shape)} do not fit data of shape {list(data.shape)}")
    return generate(indices.shape, lambda *at: data[replaced(at, axis, checked_index(indices[at], data.shape[axis]))])


@op("GatherND")
def gather_nd(data: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    points, depth = indices.rank - 1, int(indices.shape[-1]) if indices.rank else 0
    fits = 0 <= batch_dims <= points and 1 <= depth <= data.rank - batch_dims
    if not fits or indices.shape[:batch_dims] != data.shape[:batch_dims]:
        raise ModelError(f"indices of shape {list(indices.shape)} do not fit data of shape {list(data.shape)}")

    def element(*at: Expr) -> Expr:
        chosen = (checked_index(indices[(*at[:points], k)], data.shape[batch_dims + k]) for k in range(depth))
        return data[(*at[:batch_dims], *chosen, *at[points:])]

    return generate((*indices.shape[:-1], *data.shape[batch_dims + depth :]), element)
