"""TensorProto -> read-only NumPy array, with the data checked against the shape."""

import math
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from onnxgpu.bundle.archive import Archive
from onnxgpu.errors import ModelError
from onnxgpu.ir import dtypes
from onnxgpu.ir.dtypes import DType
from onnxgpu.loader import limits
from onnxgpu.loader.external import ExternalData

# Where a tensor without raw data keeps its elements. All other types keep their bits in int32_data.
_TYPED_FIELDS: dict[DType, tuple[str, type[np.generic]]] = {
    dtypes.FLOAT32: ("float_data", np.float32),
    dtypes.COMPLEX64: ("float_data", np.float32),
    dtypes.FLOAT64: ("double_data", np.float64),
    dtypes.COMPLEX128: ("double_data", np.float64),
    dtypes.INT64: ("int64_data", np.int64),
    dtypes.UINT32: ("uint64_data", np.uint64),
    dtypes.UINT64: ("uint64_data", np.uint64),
}
_STRING_BYTES = 64


class TensorReader:
    """Decodes the tensors of one model. `what` names a tensor in messages."""

    def __init__(self, model_path: str | None = None, bundle: Archive | None = None) -> None:
        self.external = ExternalData(model_path, bundle)
        self._sparse_bytes = 0

    def dense(self, tensor: onnx.TensorProto, what: str) -> NDArray[Any]:
        dtype, shape = _type_and_shape(tensor, what)
        count = math.prod(shape)
        if dtype is dtypes.STRING:
            _check_length(len(tensor.string_data), count, "elements", what)
            flat = np.array([text.decode(errors="surrogateescape") for text in tensor.string_data], dtype=object)
        elif tensor.data_location == onnx.TensorProto.EXTERNAL:
            flat = _from_bytes(self.external_bytes(tensor, what), dtype, count, what)
        elif tensor.HasField("raw_data"):
            flat = _from_bytes(tensor.raw_data, dtype, count, what)
        else:
            flat = _from_typed_field(tensor, dtype, count, what)
        return read_only(flat.reshape(shape))

    def sparse(self, tensor: onnx.SparseTensorProto, what: str) -> NDArray[Any]:
        shape = tuple(tensor.dims)
        limits.check_sizes(shape, what)
        values, indices = self.dense(tensor.values, what), np.zeros(0, np.int64)
        if tensor.HasField("indices"):
            indices = self.dense(tensor.indices, what)
        self._sparse_bytes += math.prod(shape) * (_STRING_BYTES if values.dtype == object else values.itemsize)
        if self._sparse_bytes > limits.MAX_SPARSE_BYTES:
            raise ModelError(
                f"{what} of shape {list(shape)} takes the model's sparse tensors past the limit of "
                f"{limits.MAX_SPARSE_BYTES >> 30} GiB once dense; store it as a dense tensor in external data"
            )
        dense = np.full(shape, "", object) if values.dtype == object else np.zeros(shape, values.dtype)
        target = dense.reshape(-1) if indices.ndim == 1 else dense  # indices are flat positions, or coordinates
        fitting_shapes = ((values.size,), (values.size, dense.ndim))
        if indices.dtype.kind != "i" or indices.shape not in fitting_shapes or not target.ndim:
            raise ModelError(f"{what} has indices that do not match its values; export the model again")
        if ((indices < 0) | (indices >= target.shape)).any():
            raise ModelError(f"{what} has an index outside its shape {list(shape)}; export the model again")
        target[tuple(indices.reshape(values.size, target.ndim).T)] = values.reshape(-1)
        return read_only(dense)

    def external_bytes(self, tensor: onnx.TensorProto, what: str) -> memoryview:
        dtype, shape = _type_and_shape(tensor, what)
        return self.external.read(tensor, _stored_bytes(dtype, math.prod(shape)), what)


def read_only(array: NDArray[Any]) -> NDArray[Any]:
    array.flags.writeable = False
    return array


def _type_and_shape(tensor: onnx.TensorProto, what: str) -> tuple[DType, tuple[int, ...]]:
    if not tensor.data_type:
        raise ModelError(f"{what} has no element type; export it again")
    shape = tuple(tensor.dims)
    limits.check_sizes(shape, what)
    return dtypes.from_code(tensor.data_type), shape


def _is_packed(dtype: DType) -> bool:
    return dtype.bits < 8 and dtype is not dtypes.BOOL


def _stored_bytes(dtype: DType, count: int) -> int:
    return -(-count * dtype.bits // 8) if _is_packed(dtype) else count * dtype.itemsize


def _check_length(found: int, needed: int, unit: str, what: str) -> None:
    if found != needed:
        raise ModelError(f"{what} has {found:,} {unit} of data but its shape needs {needed:,}; export it again")


def _from_bytes(data: bytes | memoryview, dtype: DType, count: int, what: str) -> NDArray[Any]:
    _check_length(len(data), _stored_bytes(dtype, count), "bytes", what)
    if dtype is dtypes.BOOL:
        return np.frombuffer(data, np.uint8).astype(np.bool_)  # kernels count on true being exactly 1
    if _is_packed(dtype):
        return _unpack(np.frombuffer(data, np.uint8), dtype.bits)[:count].view(dtype.numpy)
    return np.frombuffer(data, dtype.numpy)


def _unpack(packed: NDArray[np.uint8], bits: int) -> NDArray[np.uint8]:
    """Spreads a stream of `bits`-wide fields, lowest first, to a byte each."""
    group_bytes, group_fields = math.lcm(bits, 8) // 8, math.lcm(bits, 8) // bits
    if spare := -len(packed) % group_bytes:
        packed = np.pad(packed, (0, spare))
    groups = packed.reshape(-1, group_bytes)
    fields = np.empty((len(groups), group_fields), np.uint8)
    for field in range(group_fields):
        byte, shift = divmod(field * bits, 8)
        value = groups[:, byte] >> shift
        if shift + bits > 8:
            value |= groups[:, byte + 1] << 8 - shift
        fields[:, field] = value & (1 << bits) - 1
    return fields.reshape(-1)


def _from_typed_field(tensor: onnx.TensorProto, dtype: DType, count: int, what: str) -> NDArray[Any]:
    field, field_type = _TYPED_FIELDS.get(dtype, ("int32_data", np.int32))
    values = np.array(getattr(tensor, field), field_type)
    if dtype.bits in (2, 4):  # an entry holds a packed byte
        return _from_bytes(values.astype(np.uint8).tobytes(), dtype, count, what)
    _check_length(len(values), count * (2 if dtype.kind == "complex" else 1), "elements", what)
    if dtype.bits == 6:
        values = np.bitwise_and(values, 0x3F)
    if dtype.is_narrow_float:
        return values.astype(f"u{dtype.itemsize}").view(dtype.numpy)
    return values.view(dtype.numpy) if dtype.kind == "complex" else values.astype(dtype.numpy, copy=False)
