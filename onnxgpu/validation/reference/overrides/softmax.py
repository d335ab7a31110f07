"""Softmax and its relatives before opset 13, which treat all axes from `axis` on as one."""

import math

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from onnxgpu.validation.reference.evaluation import Array
from onnxgpu.validation.reference.registry import override

_REASON = "onnx.reference does not flatten before opset 13"


def _shifted_rows(x: Array, axis: int) -> Array:
    rows = _rows(x, axis)
    return np.asarray(rows - rows.max(axis=1, keepdims=True, initial=-np.inf))


def _rows(x: Array, axis: int) -> Array:
    axis = normalize_axis_index(axis, x.ndim)
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@override("Softmax", _REASON, before_opset=13)
def softmax(x: Array, *, axis: int = 1) -> Array:
    weights = np.exp(_shifted_rows(x, axis))
    return np.reshape(weights / weights.sum(axis=1, keepdims=True), x.shape)


@override("LogSoftmax", _REASON, before_opset=13)
def log_softmax(x: Array, *, axis: int = 1) -> Array:
    shifted = _shifted_rows(x, axis)
    return np.reshape(shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True)), x.shape)


@override("Hardmax", _REASON, before_opset=13)
def hardmax(x: Array, *, axis: int = 1) -> Array:
    if not x.size:
        return x
    rows = _rows(x, axis)
    return np.reshape(np.arange(rows.shape[1]) == rows.argmax(axis=1, keepdims=True), x.shape).astype(x.dtype)
