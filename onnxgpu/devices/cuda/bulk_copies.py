"""Copies between the host and a GPU on a stream of their own, so that they overlap other calls' kernels."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from onnxgpu.devices.cuda import driver
from onnxgpu.devices.cuda.device import CudaDevice
from onnxgpu.devices.cuda.driver import check
from onnxgpu.devices.cuda.staging import Pinned
from onnxgpu.devices.device import bytes_of
from onnxgpu.devices.queue import Transfer
from onnxgpu.support.system import processors
from onnxgpu.support.workers import Workers

MOST_LANES = 4  # one thread copies memory several times slower than the bus
# Few and large pieces: at each, a thread takes the GIL again, and may have to sleep for it.
LEAST_PIECE_BYTES, MOST_PIECE_BYTES = 1 << 20, 4 << 20

_Piece = tuple[int, NDArray[np.uint8]]


class _Lane:
    """One thread's two pinned buffers. The GPU's copy engine works on one while the thread fills the other."""

    def __init__(self, device: CudaDevice, stream: int, nbytes: int) -> None:
        self._api, self._stream = driver.api(), stream
        self._buffers = [(Pinned(device.context, nbytes), device.new_event()) for _ in range(2)]

    def upload(self, pieces: Sequence[_Piece]) -> None:
        """Enqueues the pieces. The stream must have passed all earlier ones."""
        cu = self._api
        for turn, (address, piece) in enumerate(pieces):
            pinned, copied = self._buffers[turn % 2]
            if turn >= 2:
                check(cu.cuEventSynchronize(copied.handle))
            pinned.bytes[: len(piece)] = piece
            check(cu.cuMemcpyHtoDAsync(address, pinned.address, len(piece), self._stream))
            if turn + 2 < len(pieces):
                check(cu.cuEventRecord(copied.handle, self._stream))


class BulkCopier:
    """One queue's copy stream, and its threads and pinned memory for large uploads."""

    def __init__(self, device: CudaDevice) -> None:
        self._device, self._own_stream, self._workers = device, device.new_stream(), Workers()
        self.stream = int(self._own_stream.handle)
        self._lanes: list[_Lane] = []
        self._buffer_bytes = 0

    def upload(self, transfers: Sequence[Transfer], are_unused: bool) -> None:
        """Copies arrays for the device's later work; after its earlier work, unless the destinations `are_unused`."""
        device, flat = self._device, [(address, bytes_of(array)) for address, array in transfers]
        total, most_lanes = sum(len(x) for _, x in flat), min(MOST_LANES, processors())
        size = min(max(-(-total // (2 * most_lanes)), LEAST_PIECE_BYTES), MOST_PIECE_BYTES)
        pieces = [(at + i, x[i : i + size]) for at, x in flat for i in range(0, len(x), size)]
        self.synchronize()
        lanes = self._lanes_for(min(most_lanes, -(-total // (2 * size))), size)
        if not are_unused:
            device.order_streams(device.stream, self.stream)
        shares = [functools.partial(lane.upload, pieces[number :: len(lanes)]) for number, lane in enumerate(lanes)]
        try:
            self._workers.run([functools.partial(device.context.while_current, share) for share in shares])
        finally:
            device.order_streams(self.stream, device.stream)

    def _lanes_for(self, count: int, piece_bytes: int) -> list[_Lane]:
        if piece_bytes > self._buffer_bytes:
            self._lanes, self._buffer_bytes = [], 1 << (piece_bytes - 1).bit_length()
        while len(self._lanes) < count:
            self._lanes.append(_Lane(self._device, self.stream, self._buffer_bytes))
        return self._lanes[:count]

    def download(self, transfers: Sequence[Transfer]) -> None:
        """Fills the arrays from sources that are ready. The driver's own staging is as quick as several threads."""
        for address, array in transfers:
            self._device.read(address, array, self.stream)

    def synchronize(self) -> None:
        """Waits for the last copy, and for what an interrupted one has left running."""
        self._workers.wait()
        check(driver.api().cuStreamSynchronize(self.stream))
