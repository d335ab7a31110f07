"""Small copies between the host and a GPU through pinned memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxgpu.devices.cuda.driver import CudaContext, api, check
from onnxgpu.devices.device import bytes_at, bytes_of, touch_pages
from onnxgpu.devices.queue import Transfer
from onnxgpu.plan.arena import aligned

MOST_BYTES = 2 << 20  # of one batch of copies
_FIRST_CAPACITY, _MOST_CAPACITY = 1 << 20, 2 * MOST_BYTES
_INLINE_BYTES = 1 << 16  # up to which the driver takes pageable memory into the command itself, and never waits


class Pinned:
    """Page-locked host memory, which the GPU can address too."""

    def __init__(self, context: CudaContext, nbytes: int) -> None:
        self.address = int(check(api().cuMemHostAlloc(nbytes, api().CU_MEMHOSTALLOC_DEVICEMAP)))
        context.own(self, api().cuMemFreeHost, self.address)
        self.bytes = bytes_at(self.address, nbytes)


class Staging:
    """One queue's pinned memory. Space is handed out in order, and is free again after a wait."""

    def __init__(self, context: CudaContext, stream: Any) -> None:
        self._context, self._stream, self._api = context, stream, api()
        self._pinned: Pinned | None = None
        self._used = 0
        self._arriving: list[tuple[NDArray[np.uint8], NDArray[np.uint8]]] = []

    def _take(self, nbytes: int) -> tuple[Pinned, int]:
        """Reserves so many bytes, and returns the pinned memory and their offset in it."""
        if self._pinned is None:
            self._pinned = Pinned(self._context, _FIRST_CAPACITY)
        if self._used + nbytes > (capacity := len(self._pinned.bytes)):
            self.wait()
            if capacity < _MOST_CAPACITY:
                self._pinned = Pinned(self._context, _MOST_CAPACITY)
        start, self._used = self._used, self._used + aligned(nbytes)
        return self._pinned, start

    def upload(self, transfers: Sequence[Transfer], stream: int) -> None:
        """Enqueues copies to the device. The caller waits for them if `stream` is not that of the kernels."""
        for address, array in transfers:
            if (nbytes := array.nbytes) > _INLINE_BYTES:
                pinned, offset = self._take(nbytes)
                pinned.bytes[offset : offset + nbytes] = bytes_of(array)
                check(self._api.cuMemcpyHtoDAsync(address, pinned.address + offset, nbytes, stream))
            elif nbytes:  # from a copy, since an array in the caller's pinned memory would be read later
                check(self._api.cuMemcpyHtoDAsync(address, array.tobytes(), nbytes, stream))

    def download(self, transfers: Sequence[Transfer]) -> None:
        """Enqueues copies from the device, which reach the arrays at `complete`."""
        for address, array in transfers:
            if nbytes := array.nbytes:
                pinned, offset = self._take(nbytes)
                check(self._api.cuMemcpyDtoHAsync(pinned.address + offset, address, nbytes, self._stream))
                touch_pages(array)
                self._arriving.append((bytes_of(array), pinned.bytes[offset : offset + nbytes]))

    def wait(self) -> None:
        check(self._api.cuStreamSynchronize(self._stream))
        self.complete()

    def complete(self) -> None:
        """Fills the arrays of downloads, and frees all space. The stream must have passed all copies."""
        arriving, self._arriving, self._used = self._arriving, [], 0
        for array, view in arriving:
            array[:] = view

    def close(self) -> None:
        """Frees the pinned memory. The stream must be idle."""
        self._pinned, self._arriving = None, []
