"""Encodes tensor maps for the emulated TMA (kernels/wgmma/hopper_emulation.h), within the limits of the real one."""

from __future__ import annotations

import struct
from collections.abc import Sequence

import numpy as np

from onnxgpu.errors import DeviceError
from onnxgpu.plan.data import TensorMap

_FORM = struct.Struct("q5q5I5h5h5h5h4B16x")
_MOST_AXES = 5
_BYTES_OF_TYPES_THAT_NUMPY_LACKS = {"bfloat16": 2, "tf32": 4}
_CORNER_LIMITS = {3: 1 << 15, 4: 1 << 7, 5: 1 << 4}  # by rank


class HostEncoder:
    def __init__(self, recipe: TensorMap) -> None:
        self._recipe = recipe
        self._itemsize = _BYTES_OF_TYPES_THAT_NUMPY_LACKS.get(recipe.element) or np.dtype(recipe.element).itemsize

    def encode(self, address: int, numbers: Sequence[int]) -> bytes:
        recipe, rank = self._recipe, len(self._recipe.extents)
        extents, strides, corners = numbers[1 : rank + 1], numbers[rank + 1 : 2 * rank], numbers[2 * rank :]
        self._check(address + numbers[0], extents, strides, corners)
        steps = recipe.im2col.steps if recipe.im2col else [1] * rank
        axes = (
            (self._itemsize, *strides),
            extents,
            recipe.box,
            steps,
            (0, *corners[: rank - 2]),
            (0, *corners[rank - 2 :]),
        )
        padded = [x for values in axes for x in (*values, *[0] * (_MOST_AXES - len(values)))]
        kind = rank, recipe.swizzle, recipe.element == "tf32", recipe.im2col is not None
        return _FORM.pack(address + numbers[0], *padded, *kind)

    def encode_relative(self, numbers: Sequence[int]) -> bytes:
        return self.encode(0, numbers)

    def _check(self, start: int, extents: Sequence[int], strides: Sequence[int], corners: Sequence[int]) -> None:
        recipe, (inner, *outer) = self._recipe, self._recipe.box
        row_bytes, limit = inner * self._itemsize, _CORNER_LIMITS.get(len(extents), 0)
        rules = {
            "has at most 5 axes, and none is empty": len(extents) <= _MOST_AXES and min(extents) > 0,
            "starts at a multiple of 16 bytes": start % 16 == 0,
            "has strides that are multiples of 16 bytes": all(x % 16 == 0 and 0 <= x < 1 << 40 for x in strides),
            "has a box of at most 256 along each axis, or 1,024 pixels": 0 < inner <= 256
            and all(0 < x <= (1024 if recipe.im2col else 256) for x in outer),
            "has rows of whole 16 bytes, as wide as any swizzle": row_bytes % 16 == 0
            and recipe.swizzle in (0, row_bytes),
            "has corners that fit their bits": all(-limit <= x < limit for x in corners),
            "has steps of at most 8": recipe.im2col is None or max(recipe.im2col.steps) <= 8,
        }
        for rule, holds in rules.items():
            if not holds:
                raise DeviceError(f"a tensor map {rule}, but one has {extents=}, {strides=} and the box {recipe.box}")
