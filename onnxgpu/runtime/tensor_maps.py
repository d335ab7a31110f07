"""Encodes a tensor map's recipe for an address and the current sizes."""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Callable
from typing import Any

from onnxgpu.errors import DeviceError
from onnxgpu.ir.expr import Expr
from onnxgpu.plan.data import TensorMap
from onnxgpu.runtime.driver import api, check

ValueOf = Callable[[Expr], int]

NBYTES = 128
_TYPES = {"float16": "FLOAT16", "bfloat16": "BFLOAT16", "tf32": "TFLOAT32"}
_LAST_FAULTY_DRIVER = 13010


@functools.cache
def _settings(cu: Any, element: str, swizzle: int) -> tuple[Any, tuple[Any, ...]]:
    """The element type, and the arguments that follow the steps."""
    return getattr(cu.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{_TYPES[element]}"), (
        cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(cu.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}B"),
        cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )


def encode(recipe: TensorMap, address: int, value_of: ValueOf, driver_version: int) -> bytes:
    cu = api()
    extents, strides = list(map(value_of, recipe.extents)), list(map(value_of, recipe.strides))
    element, options = _settings(cu, recipe.element, recipe.swizzle)
    wide_extents, wide_strides = list(map(cu.cuuint64_t, extents)), list(map(cu.cuuint64_t, strides))
    tensor = element, len(extents), address + value_of(recipe.offset), wide_extents, wide_strides
    if recipe.im2col is None:
        box, steps = [cu.cuuint32_t(x) for x in recipe.box], [cu.cuuint32_t(1)] * len(extents)
        encoded = check(cu.cuTensorMapEncodeTiled(*tensor, box, steps, *options))
    else:
        corners = ([value_of(x) for x in xs] for xs in (recipe.im2col.lower_corner, recipe.im2col.upper_corner))
        steps = [cu.cuuint32_t(x) for x in recipe.im2col.steps]
        encoded = check(cu.cuTensorMapEncodeIm2col(*tensor, *corners, *recipe.box, steps, *options))
    words = bytearray(ctypes.string_at(encoded.getPtr(), NBYTES))
    span = max(map(math.prod, zip(extents[1:], strides, strict=True)))
    if driver_version <= _LAST_FAULTY_DRIVER and span < 128 * 1024:
        words[10] &= ~0x20  # these drivers wrongly set bit 21 of the second word for small tensors
    return bytes(words)


def encode_relative(recipe: TensorMap, stand_in: int, value_of: ValueOf, driver_version: int) -> bytes:
    """A map whose first word lacks the buffer's address. `stand_in` is any aligned address on the device."""
    encoded, offset = encode(recipe, stand_in, value_of, driver_version), value_of(recipe.offset)
    if int.from_bytes(encoded[:8], "little") != stand_in + offset:
        raise DeviceError("this driver's tensor maps have a form that onnxgpu does not know; choose the mma tier")
    return offset.to_bytes(8, "little", signed=True) + encoded[8:]
