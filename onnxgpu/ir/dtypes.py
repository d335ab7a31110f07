"""Element types. Each has a storage form and a type that arithmetic on it is carried out in."""

import functools
from dataclasses import dataclass
from typing import Any, Literal

import ml_dtypes
import numpy as np

from onnxgpu.errors import UnsupportedError

Kind = Literal["bool", "int", "uint", "float", "complex", "string"]


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    """An element type. Each has one instance, so compare with `is`. Types under 8 bits take a byte in memory."""

    name: str  # ONNX's spelling, as in "tensor(float)"
    code: int  # TensorProto.DataType
    kind: Kind
    bits: int
    numpy: np.dtype[Any]

    @functools.cached_property
    def itemsize(self) -> int:
        return self.numpy.itemsize

    @functools.cached_property
    def is_float(self) -> bool:
        return self.kind == "float"

    @functools.cached_property
    def is_integer(self) -> bool:
        return self.kind in ("int", "uint")

    @functools.cached_property
    def is_narrow_float(self) -> bool:
        return self.kind == "float" and self.bits < 32

    @functools.cached_property
    def compute(self) -> "DType":
        """The type that holds values of this one in registers."""
        return FLOAT32 if self.is_narrow_float else self

    @functools.cached_property
    def lowest(self) -> int | float:
        """The least finite value."""
        if self.is_float:
            return float(ml_dtypes.finfo(self.numpy).min)
        return -(1 << self.bits - 1) if self.kind == "int" else 0

    @functools.cached_property
    def highest(self) -> int | float:
        """The greatest finite value."""
        if self.is_float:
            return float(ml_dtypes.finfo(self.numpy).max)
        return (1 << self.bits - (self.kind == "int")) - 1

    def __repr__(self) -> str:
        return "index" if self is INDEX else "string" if self is STRING else self.numpy.name

    def __reduce__(self) -> tuple[Any, ...]:
        return from_name, (self.name,)


_BY_NAME: dict[str, DType] = {}


def _define(name: str, code: int, kind: Kind, bits: int, numpy: Any) -> DType:
    _BY_NAME[name] = DType(name, code, kind, bits, np.dtype(numpy))
    return _BY_NAME[name]


FLOAT32 = _define("float", 1, "float", 32, np.float32)
UINT8 = _define("uint8", 2, "uint", 8, np.uint8)
INT8 = _define("int8", 3, "int", 8, np.int8)
UINT16 = _define("uint16", 4, "uint", 16, np.uint16)
INT16 = _define("int16", 5, "int", 16, np.int16)
INT32 = _define("int32", 6, "int", 32, np.int32)
INT64 = _define("int64", 7, "int", 64, np.int64)
STRING = _define("string", 8, "string", 0, object)
BOOL = _define("bool", 9, "bool", 1, np.bool_)
FLOAT16 = _define("float16", 10, "float", 16, np.float16)
FLOAT64 = _define("double", 11, "float", 64, np.float64)
UINT32 = _define("uint32", 12, "uint", 32, np.uint32)
UINT64 = _define("uint64", 13, "uint", 64, np.uint64)
COMPLEX64 = _define("complex64", 14, "complex", 64, np.complex64)
COMPLEX128 = _define("complex128", 15, "complex", 128, np.complex128)
BFLOAT16 = _define("bfloat16", 16, "float", 16, ml_dtypes.bfloat16)
FLOAT8E4M3FN = _define("float8e4m3fn", 17, "float", 8, ml_dtypes.float8_e4m3fn)
FLOAT8E4M3FNUZ = _define("float8e4m3fnuz", 18, "float", 8, ml_dtypes.float8_e4m3fnuz)
FLOAT8E5M2 = _define("float8e5m2", 19, "float", 8, ml_dtypes.float8_e5m2)
FLOAT8E5M2FNUZ = _define("float8e5m2fnuz", 20, "float", 8, ml_dtypes.float8_e5m2fnuz)
UINT4 = _define("uint4", 21, "uint", 4, ml_dtypes.uint4)
INT4 = _define("int4", 22, "int", 4, ml_dtypes.int4)
FLOAT4E2M1 = _define("float4e2m1", 23, "float", 4, ml_dtypes.float4_e2m1fn)
FLOAT8E8M0 = _define("float8e8m0", 24, "float", 8, ml_dtypes.float8_e8m0fnu)
UINT2 = _define("uint2", 25, "uint", 2, ml_dtypes.uint2)
INT2 = _define("int2", 26, "int", 2, ml_dtypes.int2)
FLOAT6E2M3 = _define("float6e2m3", 27, "float", 6, ml_dtypes.float6_e2m3fn)
FLOAT6E3M2 = _define("float6e3m2", 28, "float", 6, ml_dtypes.float6_e3m2fn)

ONNX_TYPES = tuple(_BY_NAME.values())
_BY_CODE = {dtype.code: dtype for dtype in ONNX_TYPES}
_BY_NUMPY = {dtype.numpy: dtype for dtype in ONNX_TYPES}

# Sizes and positions: mathematical integers, which each kernel holds in 32 or 64 bits as its ranges allow.
INDEX = _define("index", -1, "int", 64, np.int64)


def from_name(name: str) -> DType:
    return _BY_NAME[name]


def from_code(code: int) -> DType:
    if code not in _BY_CODE:
        raise UnsupportedError(f"element type {code} is not one that onnxgpu knows")
    return _BY_CODE[code]


def from_numpy(dtype: np.dtype[Any]) -> DType:
    if dtype.kind in "US":
        return STRING
    native = dtype.newbyteorder("=") if dtype.byteorder in "<>" else dtype
    if native not in _BY_NUMPY:
        raise UnsupportedError(f"NumPy type {dtype} has no ONNX counterpart")
    return _BY_NUMPY[native]
