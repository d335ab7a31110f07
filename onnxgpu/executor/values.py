"""Values during a run, and their movement between the host and the device."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from onnxgpu.devices.arrays import DeviceArray
from onnxgpu.devices.copies import copy_all
from onnxgpu.devices.memory.span import Memory
from onnxgpu.devices.queue import CommandQueue
from onnxgpu.devices.views import ArrayView
from onnxgpu.errors import ModelError
from onnxgpu.ir import dtypes
from onnxgpu.ir.dtypes import DType
from onnxgpu.ops.items import Items


@dataclass(frozen=True, eq=False)
class Maps:
    """A sequence of maps with the same keys, as ZipMap gives. Its dicts are built only for a caller who takes them."""

    keys: Sequence[int] | Sequence[str]
    rows: NDArray[Any]

    def as_dicts(self) -> list[dict[Any, float]]:
        # Copies of one dict, filled a column at a time, take a fraction of the time of dicts that are built from rows.
        maps = list(map(dict.copy, itertools.repeat(dict.fromkeys(self.keys, 0.0), len(self.rows))))
        for key, column in zip(self.keys, self.rows.T, strict=True):
            for row, value in zip(maps, column.tolist(), strict=True):
                row[key] = value
        return maps


Array: TypeAlias = NDArray[Any] | ArrayView  # strings are always on the host
# A sequence is a list, or `Items` once it has been edited, since a run holds on to every version. It is never changed,
# and its arrays own their memory, which no run overwrites.
RunValue: TypeAlias = "Array | list[RunValue] | Items[RunValue] | dict[Any, Any] | Maps | None"


def as_array(value: RunValue) -> Array:
    if not isinstance(value, np.ndarray | ArrayView):
        raise ModelError(f"it takes a tensor where it is given {'no value' if value is None else 'a sequence'}")
    return value


def dtype_of(array: Array) -> DType:
    return array.dtype if isinstance(array, ArrayView) else dtypes.from_numpy(array.dtype)


def is_on_device(value: RunValue) -> bool:
    return any(map(is_on_device, value)) if isinstance(value, list) else isinstance(value, ArrayView)


def _copied(value: RunValue, copy_array: Callable[[Array], Any]) -> Any:
    if isinstance(value, Maps):
        return value.as_dicts()
    if isinstance(value, list | Items):
        return [_copied(item, copy_array) for item in value]
    return None if value is None else dict(value) if isinstance(value, dict) else copy_array(value)


class Copier:
    """Copies a run's values to, from and within the device, into memory from the queue's pool."""

    def __init__(self, queue: CommandQueue) -> None:
        self._queue = queue

    def allocate(self, nbytes: int) -> Memory:
        return self._queue.pool.lend((nbytes,))[0]

    def write(self, address: int, array: Array) -> None:
        if isinstance(array, ArrayView):
            array.copy_to(self._queue, address)
        else:
            self._queue.upload(address, array)

    def write_all(self, transfers: Iterable[tuple[int, Array]], are_unused: bool = False) -> None:
        """Copies each array to its address. `are_unused` says that no work so far touches those."""
        copies, uploads = [], []
        for address, array in transfers:
            if not isinstance(array, ArrayView):
                uploads.append((address, array))
            elif array.strides is None:
                copies.append((address, array.memory.address, array.memory.nbytes))
            else:
                array.copy_to(self._queue, address)
        if uploads:
            self._queue.upload_all(uploads, are_unused)
        if copies:
            copy_all(self._queue, copies)

    def copy(self, array: Array) -> ArrayView:
        """A dense copy in device memory of its own."""
        memory = self.allocate(array.nbytes)
        self.write(memory.address, array)
        return ArrayView(memory, dtype_of(array), array.shape)

    def owned(self, value: RunValue) -> RunValue:
        """Returns the value, copied if later runs could overwrite it."""
        return self.copy(value) if isinstance(value, ArrayView) else value

    def to_host(self, values: Sequence[RunValue]) -> list[Any]:
        """Returns copies of the values on the host. It waits for the device only if one of them is there."""
        transfers: list[tuple[Memory, NDArray[Any]]] = []

        def fetch(array: Array) -> NDArray[Any]:
            if isinstance(array, np.ndarray):
                return array.copy()
            dense = array if array.strides is None else self.copy(array)
            transfers.append((dense.memory, np.empty(array.shape, array.dtype.numpy)))
            return transfers[-1][1]

        fetched = [_copied(value, fetch) for value in values]
        if transfers:
            self._queue.download([(memory.address, array) for memory, array in transfers])
            self._queue.faults.check()
        return fetched

    def to_device(self, values: Sequence[RunValue]) -> list[Any]:
        """Returns copies of the values as `DeviceArray`s for a caller. Strings and maps are copied on the host."""
        transfers: list[tuple[int, Array]] = []

        def send(array: Array) -> DeviceArray | NDArray[Any]:
            if isinstance(array, np.ndarray) and array.dtype == object:
                return array.copy()
            memory = self.allocate(array.nbytes)
            transfers.append((memory.address, array))
            return DeviceArray.sealed(self._queue.device, memory, dtype_of(array), array.shape)

        sent = [_copied(value, send) for value in values]
        self.write_all(transfers)
        return sent

    def number(self, value: RunValue) -> Any:
        """The one element of a tensor, on the host."""
        array = as_array(value)
        if math.prod(array.shape) != 1:
            raise ModelError(f"expected one value but got the shape {list(array.shape)}")
        return (self.to_host([array])[0] if isinstance(array, ArrayView) else array).item()
