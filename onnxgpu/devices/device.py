"""A device as one session sees it: its loaded kernels, its memory budget, and the one stream that orders all work."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol, TypeVar, TypeVarTuple

import numpy as np
from numpy.typing import NDArray

from onnxgpu.devices.memory.budget import Budget
from onnxgpu.devices.memory.span import Memory, Pitched
from onnxgpu.devices.toolchain.compilers import Compiler, Progress
from onnxgpu.errors import Error, UnsupportedError, UsageError
from onnxgpu.plan.data import Kernel, TensorMap
from onnxgpu.plan.options import Target
from onnxgpu.support import system

T = TypeVar("T")
Ts = TypeVarTuple("Ts")
_PAGE_BYTES, _LEAST_TOUCHED_BYTES = 4096, 1 << 15


def bytes_at(address: int, nbytes: int) -> NDArray[np.uint8]:
    """Host memory as an array."""
    return np.frombuffer(memoryview((ctypes.c_ubyte * nbytes).from_address(address)), np.uint8)


def bytes_of(array: NDArray[Any]) -> NDArray[np.uint8]:
    """An array's bytes in row-major order: a view if it is contiguous, and otherwise a copy."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def touch_pages(array: NDArray[Any]) -> None:
    """Has a new array's pages mapped now, while the device is still busy, and not by the copy that fills it.

    It overwrites the array.
    """
    if array.nbytes > _LEAST_TOUCHED_BYTES:
        bytes_of(array)[::_PAGE_BYTES] = 0


class Encoder(Protocol):
    """Makes the 128 bytes of one tensor map, from the values of its recipe's expressions."""

    def encode(self, address: int, numbers: Sequence[int]) -> bytes: ...

    def encode_relative(self, numbers: Sequence[int]) -> bytes:
        """Returns a map without a base: adding the buffer's address to its first 64-bit word completes it."""


class Device(ABC):
    """All that a session's threads share of a device. Each thread submits work through a `CommandQueue` of its own.

    Call its methods, and those of its queues, inside `while_current`.
    """

    kind: str  # "cuda" or "host"
    name: str
    ordinal = 0
    notice: str | None = None  # why "auto" chose the host
    target: Target
    compiler: Compiler
    driver_version = 0  # the newest CUDA that a GPU's driver serves, as 12040 for 12.4
    stream = 0
    page_bytes = 1
    has_shared_memory = False  # whether it shares arrays with another library, whose streams it cannot see
    is_inherited = False  # by a forked child; a fork leaves the driver's state and all other threads behind

    def __init__(self) -> None:
        _devices.add(self)
        self.functions: dict[Kernel, Any] = {}  # the loaded kernels
        self._loading: dict[Kernel, threading.RLock] = {}
        self._allocating = threading.RLock()

    @functools.cached_property
    def budget(self) -> Budget:
        return Budget(self.name, self.memory_bytes()[1])

    def while_current(self, work: Callable[[*Ts], T], *arguments: *Ts) -> T:
        """Calls `work` with the device current in this thread, and then restores what was current.

        This is no context manager, because Ctrl-C can arrive before the first line of an `__exit__`.
        """
        self._refuse_if_inherited()
        return work(*arguments)

    def _refuse_if_inherited(self) -> None:
        if self.is_inherited:
            raise UsageError(
                "this session was made before the process forked, and cannot be used here; "
                "start processes with the 'spawn' or 'forkserver' method, and pass them the session or the model"
            )

    def is_captured(self, stream: int | None = None) -> bool:
        """Whether work for this stream, or else for the device's own, is being recorded in a graph."""
        return False

    def refuse_capture(self, what: str) -> None:
        """Raises if the caller is capturing the stream."""
        return

    def missing(self, kernels: Iterable[Kernel]) -> list[Kernel]:
        """The distinct kernels among these that are not loaded yet."""
        return [kernel for kernel in dict.fromkeys(kernels) if kernel not in self.functions]

    def load(self, kernels: Iterable[Kernel], progress: Progress | None = None) -> None:
        """Compiles and loads the kernels. Threads that want the same ones wait for the first, and others do not."""
        if missing := self.missing(kernels):
            with self._loading.setdefault(missing[0], threading.RLock()):
                if missing := self.missing(missing):
                    binaries = self.compiler.binaries([kernel.source for kernel in missing], progress)
                    for kernel in missing:
                        self.functions.setdefault(kernel, self._load_binary(kernel, binaries[kernel.source]))

    def close(self) -> None:
        """Waits for all work, and unloads the kernels."""
        with contextlib.suppress(Error):
            self.while_current(self.synchronize)
        self.functions, self._loading = {}, {}

    def memory_bytes(self) -> tuple[int, int]:
        """The device's free bytes, and its bytes in all."""
        total = system.usable_memory()
        return min(total, system.free_memory()), total

    def require(self, nbytes: int) -> None:
        """Raises unless the session may hold this much more."""
        if not self.budget.allows(nbytes):
            raise self.budget.refusal(nbytes, self.memory_bytes()[0])

    def allocate(self, nbytes: int) -> Memory:
        """Allocates device memory, which counts against the budget until it is dropped."""
        with self._allocating:  # or two threads could each find the last room under the limit
            self.require(nbytes)
            memory = self._allocate(nbytes)
            self.budget.count(memory.owner, nbytes)
        return memory

    def wait_for_other_libraries(self) -> None:
        """Waits for other libraries' work, if any of them has been shown this device's memory."""
        return

    def encoder_for(self, recipe: TensorMap) -> Encoder:
        raise UnsupportedError(f"{self.name} has no tensor maps")

    def order_streams(self, earlier: int, later: int) -> None:
        """Makes one stream's later work wait for all that another has been given so far."""
        return

    def synchronize(self) -> None:
        """Waits for all work on the stream."""
        return

    @abstractmethod
    def _load_binary(self, kernel: Kernel, binary: bytes) -> Any: ...

    @abstractmethod
    def _allocate(self, nbytes: int) -> Memory: ...

    @abstractmethod
    def allocate_shared(self, nbytes: int) -> tuple[Memory, NDArray[np.uint8]]:
        """Allocates zeroed memory that both kernels and the host can access: on a GPU, mapped pinned memory."""

    @abstractmethod
    def copy(self, destination: int, source: int, nbytes: int, stream: int) -> None:
        """Enqueues a copy within the device."""

    def copy_rows(self, destination: Pitched, source: Pitched, row_bytes: int, rows: int) -> None:
        """Enqueues a copy within the device, on its stream, of rows that have gaps between them."""
        for row in range(rows):
            self.copy(destination.row(row), source.row(row), row_bytes, self.stream)

    @abstractmethod
    def read(self, address: int, array: NDArray[Any], stream: int) -> None:
        """Fills a contiguous array from the device once the stream's work has ended, with no staging memory."""


_devices: weakref.WeakSet[Device] = weakref.WeakSet()


def _after_fork() -> None:
    for device in _devices:
        device.is_inherited = True


system.after_fork(_after_fork)
