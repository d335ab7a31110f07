"""Sums, which accumulate floats in float64 and integers in their own type, and TopK."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from onnxgpu.validation.reference.evaluation import Array
from onnxgpu.validation.reference.overrides.windows import Ints
from onnxgpu.validation.reference.registry import override

_Axes = tuple[int, ...]
_REASON = "onnx.reference loses digits in long sums and mistypes or refuses integers"


def _accumulator(x: Array) -> np.dtype[Any]:
    return x.dtype if x.dtype.kind in "iu" else np.dtype(np.float64)


def _sum(x: Array, axes: _Axes) -> Array:
    return np.asarray(x.sum(axes, _accumulator(x), keepdims=True))


def _mean(x: Array, axes: _Axes) -> Array:
    count = max(1, math.prod(x.shape[axis] for axis in axes))  # of nothing it is 0, as in ONNX Runtime
    if x.dtype.kind not in "iu":
        return _sum(x, axes) / count
    total = _sum(x.astype(f"{x.dtype.kind}8"), axes)
    return np.asarray((total - np.fmod(total, count)) // count)


def _log_sum_exp(x: Array, axes: _Axes) -> Array:
    x = x.astype(np.float64)
    peak = x.max(axes, keepdims=True, initial=-np.inf)
    shift = np.where(np.isfinite(peak), peak, 0)
    return np.asarray(np.log(_sum(np.exp(x - shift), axes)) + shift)


def _register(op_type: str, reduction: Callable[[Array, _Axes], Array]) -> None:
    @override(op_type, _REASON)
    def reduce(
        x: Array, fed_axes: Array | None = None, *, axes: Ints = (), keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Array:
        chosen = tuple(axes if fed_axes is None else fed_axes.ravel().tolist())
        if not chosen and not noop_with_empty_axes:
            chosen = tuple(range(x.ndim))
        y = np.asarray(reduction(x, chosen)).astype(x.dtype)
        return y if keepdims else y.squeeze(chosen)


_register("ReduceSum", _sum)
_register("ReduceMean", _mean)
_register("ReduceL1", lambda x, axes: _sum(np.abs(x), axes))
_register("ReduceL2", lambda x, axes: np.sqrt(_sum(np.square(x, dtype=np.float64), axes)))
_register("ReduceSumSquare", lambda x, axes: _sum(np.square(x, dtype=_accumulator(x)), axes))
_register("ReduceLogSum", lambda x, axes: np.log(_sum(x, axes)))
_register("ReduceLogSumExp", _log_sum_exp)


@override("CumSum", "onnx.reference loses digits in long sums and refuses an axis of shape [1]")
def cumulative_sum(x: Array, axis: Array, *, exclusive: int = 0, reverse: int = 0) -> Array:
    direction = -1 if reverse else 1
    terms = np.moveaxis(x, axis.item(), 0)[::direction]
    sums = terms.cumsum(0, _accumulator(x))
    if exclusive:
        sums = np.concatenate([np.zeros_like(sums[:1]), sums[:-1]])
    return np.moveaxis(sums[::direction], 0, axis.item()).astype(x.dtype)


@override("TopK", "onnx.reference refuses k = 0", when=lambda _, k=None: k is not None and not k.any())
def top_none(x: Array, _k: Array, *, axis: int = -1, **_order: int) -> tuple[Array, Array]:
    nothing = x.take(np.arange(0), axis)
    return nothing, np.zeros(nothing.shape, np.int64)
