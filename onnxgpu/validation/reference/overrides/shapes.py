"""Operators that only rearrange elements."""

import math

import numpy as np

from onnxgpu.validation.reference.evaluation import Array
from onnxgpu.validation.reference.overrides.windows import Ints
from onnxgpu.validation.reference.registry import override

_UNSORTED = "onnx.reference needs sorted, positive axes before opset 13"


@override("Unsqueeze", _UNSORTED, before_opset=13)
def unsqueeze(x: Array, *, axes: Ints) -> Array:
    return np.expand_dims(x, tuple(axes))


@override("Squeeze", _UNSORTED, before_opset=13)
def squeeze(x: Array, *, axes: Ints = ()) -> Array:
    return x.squeeze(tuple(axes) or None)


@override("Flatten", "onnx.reference refuses empty tensors", when=lambda x: not x.size)
def flatten(x: Array, *, axis: int = 1) -> Array:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def _steps_backwards(_x: Array, *operands: Array | None) -> bool:
    steps = operands[3] if len(operands) > 3 else None
    return steps is not None and bool((steps < 0).any())


@override("Slice", "onnx.reference does not clamp the start of a backward slice", when=_steps_backwards)
def slice_(x: Array, starts: Array, ends: Array, axes: Array | None, steps: Array) -> Array:
    index = [slice(None)] * x.ndim
    chosen = range(len(starts)) if axes is None else axes.tolist()
    for axis, start, end, step in zip(chosen, starts.tolist(), ends.tolist(), steps.tolist(), strict=True):
        # Python's slices agree with ONNX except that they start before the first element.
        index[axis] = slice(max(start, -x.shape[axis]), end, step)
    return x[tuple(index)]
