"""Pools, as one whole-array step for each kernel element."""

import math
from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from onnxgpu.validation.reference.evaluation import Array
from onnxgpu.validation.reference.overrides.windows import Ints, WindowAxis, taps, window_axes
from onnxgpu.validation.reference.registry import override


@override("MaxPool", "onnx.reference mishandles padding and indices, and is slow")
def max_pool(
    x: Array, *, kernel_shape: Ints, storage_order: int = 0, output_count: int, **window: Any
) -> tuple[Array, ...]:
    axes = window_axes(x.shape[2:], kernel_shape, **window)
    lowest = np.iinfo(x.dtype).min if x.dtype.kind in "iu" else -np.inf
    y = reduce(np.maximum, taps(x, axes, lowest))
    if output_count < 2:
        return (y,)
    indices = np.full(y.shape, -1, np.int64)
    for values, positions in zip(taps(x, axes), taps(_positions(x.shape, storage_order), axes, -1), strict=True):
        # Padding has position -1, so it leaves the slot open for the first real maximum.
        np.copyto(indices, positions, where=(indices < 0) & ((values == y) | np.isnan(values)))
    return y, indices


def _positions(shape: Ints, column_major: int) -> Array:
    flat = np.arange(math.prod(shape), dtype=np.int64)
    if not column_major:
        return flat.reshape(shape)
    return flat.reshape(*shape[:2], *shape[:1:-1]).transpose(0, 1, *range(len(shape) - 1, 1, -1))


@override("AveragePool", "onnx.reference drops NaN, miscounts padding under ceil_mode, and is slow")
def average_pool(x: Array, *, kernel_shape: Ints, count_include_pad: int = 0, **window: Any) -> Array:
    axes = window_axes(x.shape[2:], kernel_shape, **window)
    divisor = reduce(np.multiply.outer, (_counted(axis, count_include_pad) for axis in axes))
    return np.asarray(_total(taps(x, axes), axes) / divisor, x.dtype)


@override("GlobalAveragePool", "onnx.reference refuses empty tensors", when=lambda x: not x.size)
def global_average_pool(x: Array) -> Array:
    return np.full(x.shape[:2] + (1,) * (x.ndim - 2), np.nan, x.dtype)


@override("GlobalMaxPool", "onnx.reference takes the wrong axes unless the rank is 4, in onnx 1.23")
def global_max_pool(x: Array) -> Array:
    return np.asarray(x.max(tuple(range(2, x.ndim)), keepdims=True))


def _counted(axis: WindowAxis, include_padding: int) -> Array:
    """What ceil_mode adds beyond the declared padding never counts."""
    low, high = (-axis.before, axis.size + axis.after) if include_padding else (0, axis.size)
    coordinates = axis.coordinates()
    return np.asarray(((low <= coordinates) & (coordinates < high)).sum(axis=1))


@override("LpPool", "onnx.reference loops over elements in Python")
def lp_pool(x: Array, *, kernel_shape: Ints, p: float = 2, **window: Any) -> Array:
    axes = window_axes(x.shape[2:], kernel_shape, **window)
    return np.asarray(_total(taps(np.abs(x, dtype=np.float64) ** p, axes), axes) ** (1 / p), x.dtype)


@override("GlobalLpPool", "onnx.reference lacks it in onnx 1.23")
def global_lp_pool(x: Array, *, p: float = 2) -> Array:
    total = np.sum(np.abs(x, dtype=np.float64) ** p, tuple(range(2, x.ndim)), keepdims=True)
    return np.asarray(total ** (1 / p), x.dtype)


def _total(terms: Iterable[Array], axes: Sequence[WindowAxis]) -> Array:
    return sum(terms, np.zeros([axis.count for axis in axes], np.float64))
