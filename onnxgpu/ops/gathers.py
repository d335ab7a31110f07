"""Reads at positions that come from data."""

from __future__ import annotations

from collections.abc import Sequence

from onnxgpu.errors import ModelError
from onnxgpu.ir import algebra
from onnxgpu.ir.build import generate
from onnxgpu.ir.expr import Expr
from onnxgpu.ir.tensor import Constant, Map, Tensor
from onnxgpu.ir.views import replaced
from onnxgpu.ops.context import axis_of, checked_index
from onnxgpu.ops.even_indices import even_steps
from onnxgpu.ops.indices import check_ahead, keeping_checks, require_integers
from onnxgpu.ops.registry import op


def _read(data: Tensor, position: Sequence[Expr]) -> Expr:
    """Reads an element, keeping its position's bounds checks. Unless it is a load, simplifying could drop them."""
    may_be_inlined = isinstance(data.primitive, Map) and not data.primitive.is_kept
    is_in_memory = not (may_be_inlined or data.elements is not None or data.is_empty)
    return data[position] if is_in_memory else keeping_checks(data[position], position)


def check_element_indices(data: Tensor, indices: Tensor, axis: int) -> None:
    require_integers(indices=indices)
    if indices.rank != data.rank or any(indices.shape[i] > data.shape[i] for i in range(data.rank) if i != axis):
        raise ModelError(f"indices of shape {list(indices.shape)} do not fit data of shape {list(data.shape)}")


@op("Gather")
def gather(data: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    require_integers(indices=indices)
    axis = axis_of(axis, data.rank)
    end = axis + indices.rank

    def element(*at: Expr) -> Expr:
        return _read(data, (*at[:axis], checked_index(indices[at[axis:end]], data.shape[axis]), *at[end:]))

    shape = (*data.shape[:axis], *indices.shape, *data.shape[axis + 1 :])
    if isinstance(indices.primitive, Constant) and indices.size > 1 and (evenly := even_steps(indices.primitive.array)):
        check_ahead(indices, [data.shape[axis]], is_result_empty=False)  # the result is a view, which nothing checks
        first, steps = evenly
        return generate(shape, lambda *at: data[(*at[:axis], algebra.dot(at[axis:end], steps) + first, *at[end:])])
    result = generate(shape, element)
    check_ahead(indices, [data.shape[axis]], result.is_empty)
    return result


@op("GatherElements")
def gather_elements(data: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = axis_of(axis, data.rank)
    check_element_indices(data, indices, axis)
    bound = data.shape[axis]
    check_ahead(indices, [bound], is_result_empty=False)
    return generate(indices.shape, lambda *at: _read(data, replaced(at, axis, checked_index(indices[at], bound))))


@op("GatherND")
def gather_nd(data: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    require_integers(indices=indices)
    points, depth = indices.rank - 1, int(indices.shape[-1]) if indices.rank else 0
    fits = 0 <= batch_dims <= points and depth <= data.rank - batch_dims
    if not fits or indices.shape[:batch_dims] != data.shape[:batch_dims]:
        raise ModelError(
            f"indices of shape {list(indices.shape)} do not fit data of shape {list(data.shape)}"
            f" with batch_dims {batch_dims}"
        )
    bounds = data.shape[batch_dims : batch_dims + depth]

    def element(*at: Expr) -> Expr:
        chosen = (checked_index(indices[(*at[:points], k)], bound) for k, bound in enumerate(bounds))
        return _read(data, (*at[:batch_dims], *chosen, *at[points:]))

    result = generate((*indices.shape[:-1], *data.shape[batch_dims + depth :]), element)
    check_ahead(indices, bounds, result.is_empty)
    return result
