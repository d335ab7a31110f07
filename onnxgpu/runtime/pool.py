"""Recycles the device memory of returned arrays, because the driver is slow to allocate and slower to free."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable
from typing import TYPE_CHECKING

from onnxgpu.errors import OutOfMemoryError

if TYPE_CHECKING:
    from onnxgpu.runtime.device import Memory

MOST_IDLE_BYTES = 256 << 20
_SMALLEST = 1 << 16


class Loan:
    """Hands a block back when the last array over it is gone."""

    __slots__ = ("_returned", "block")

    def __init__(self, block: Memory, returned: deque[Memory]) -> None:
        self.block, self._returned = block, returned

    def __del__(self) -> None:
        self._returned.append(self.block)


class Pool:
    """`wait_for_readers` returns once no other library's stream can still be reading a returned block."""

    def __init__(self, allocate: Callable[[int], Memory], wait_for_readers: Callable[[], None]) -> None:
        self._allocate, self._wait_for_readers = allocate, wait_for_readers
        self._returned: deque[Memory] = deque()  # filled from any thread
        self._idle: defaultdict[int, list[Memory]] = defaultdict(list)
        self._idle_bytes = 0

    def lend(self, nbytes: int) -> Loan:
        step = max(_SMALLEST, 1 << max(nbytes.bit_length() - (1 if nbytes < 1 << 22 else 3), 0))
        size = max(nbytes + -nbytes % step, _SMALLEST)
        if self._returned:
            self._take_back()
        if self._idle[size]:
            self._idle_bytes -= size
            return Loan(self._idle[size].pop(), self._returned)
        try:
            return Loan(self._allocate(size), self._returned)
        except OutOfMemoryError:
            self.release()
            return Loan(self._allocate(size), self._returned)

    def _take_back(self) -> None:
        blocks = [self._returned.popleft() for _ in range(len(self._returned))]
        self._wait_for_readers()
        if self._idle_bytes + sum(block.nbytes for block in blocks) > MOST_IDLE_BYTES:
            self._idle, self._idle_bytes = defaultdict(list), 0
        for block in blocks:
            if self._idle_bytes + block.nbytes <= MOST_IDLE_BYTES:
                self._idle[block.nbytes].append(block)
                self._idle_bytes += block.nbytes

    def release(self) -> None:
        """Frees what is idle. Blocks on loan are freed when they come back."""
        self._returned.clear()
        self._returned, self._idle, self._idle_bytes = deque(), defaultdict(list), 0
