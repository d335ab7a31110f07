"""Encodes TMA descriptors (`CUtensorMap`) from a plan's `TensorMap`, an address and the current sizes."""

from __future__ import annotations

import ctypes
import functools
import operator
from collections.abc import Sequence
from typing import Any

from onnxgpu.devices.cuda.driver import api, check
from onnxgpu.errors import DeviceError
from onnxgpu.plan.data import TensorMap

NBYTES = 128
_Bytes = ctypes.c_char * NBYTES
_TYPES = {"float16": "FLOAT16", "bfloat16": "BFLOAT16", "tf32": "TFLOAT32", "uint8": "UINT8"}
_LAST_FAULTY_DRIVER = 13010
_ANY_ADDRESS = 1 << 40  # the driver only checks an address's alignment


@functools.cache
def _settings(cu: Any, element: str, swizzle: int) -> tuple[Any, tuple[Any, ...]]:
    """Returns the driver's element type, and the encoding arguments that follow the element strides."""
    return getattr(cu.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{_TYPES[element]}"), (
        cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(cu.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}B"),
        cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )


class Encoder:
    """Encodes one tensor map. What no size affects is prepared once, since each new size encodes dozens of maps."""

    def __init__(self, recipe: TensorMap, driver_version: int) -> None:
        cu, self._rank = api(), len(recipe.extents)
        self._wide, self._is_faulty = cu.cuuint64_t, driver_version <= _LAST_FAULTY_DRIVER
        self._element, options = _settings(cu, recipe.element, recipe.swizzle)
        if recipe.im2col is None:
            box, steps = list(map(cu.cuuint32_t, recipe.box)), [cu.cuuint32_t(1)] * self._rank
            self._function, self._last_arguments = cu.cuTensorMapEncodeTiled, (box, steps, *options)
        else:
            steps = list(map(cu.cuuint32_t, recipe.im2col.steps))
            self._function, self._last_arguments = cu.cuTensorMapEncodeIm2col, (*recipe.box, steps, *options)

    def encode(self, address: int, numbers: Sequence[int]) -> bytes:
        """Returns the descriptor's bytes. `numbers` are the values of the recipe's expressions."""
        rank, half = self._rank, self._rank - 2
        sizes, rest = numbers[1 : 2 * rank], list(numbers[2 * rank :])
        wide, corners = list(map(self._wide, sizes)), (rest[:half], rest[half:]) if rest else ()
        tensor = self._element, rank, address + numbers[0], wide[:rank], wide[rank:]
        encoded = check(self._function(*tensor, *corners, *self._last_arguments))
        words = bytearray(_Bytes.from_address(encoded.getPtr()))
        if self._is_faulty and max(map(operator.mul, sizes[1:rank], sizes[rank:])) < 128 * 1024:
            words[10] &= ~0x20  # these drivers wrongly set bit 21 of the second word for small tensors
        return bytes(words)

    def encode_relative(self, numbers: Sequence[int]) -> bytes:
        """Returns a descriptor without a base: adding the buffer's address to its first 64-bit word completes it."""
        encoded, offset = self.encode(_ANY_ADDRESS, numbers), numbers[0]
        if int.from_bytes(encoded[:8], "little") != _ANY_ADDRESS + offset:
            raise DeviceError("this driver's tensor maps have a form that onnxgpu does not know; choose the mma tier")
        return offset.to_bytes(8, "little", signed=True) + encoded[8:]
