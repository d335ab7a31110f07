"""Conversions between element types."""

from __future__ import annotations

from onnxgpu.errors import UnsupportedError
from onnxgpu.ir import dtypes, views
from onnxgpu.ir.dtypes import STRING, DType
from onnxgpu.ir.tensor import Tensor
from onnxgpu.ops.registry import op


def _convert(x: Tensor, dtype: DType) -> Tensor:
    if STRING in (x.dtype, dtype) or (dtype.is_float and dtype.bits < 16):
        raise UnsupportedError(f"a cast from {x.dtype} to {dtype} is not supported")
    return views.cast(x, dtype)


@op("Cast")
def cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return _convert(x, dtypes.from_code(to))


@op("CastLike")
def cast_like(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return _convert(x, like.dtype)
