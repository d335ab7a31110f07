"""Runs kernels whose threads synchronise, and so are fibres (kernels/host/fibres.h)."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from onnxgpu.errors import DeviceError
from onnxgpu.plan.data import Kernel

_per_thread = threading.local()


class Fibres:
    """The scheduler in one kernel's library."""

    def __init__(self, library: ctypes.CDLL, kernel: Kernel) -> None:
        def function(name: str, result: Any, *arguments: Any) -> Callable[..., Any]:
            found = library[name]
            found.restype, found.argtypes = result, arguments
            return found

        number, pointer = ctypes.c_uint, ctypes.c_void_p
        self._kernel, self._nbytes = kernel, function("fibre_bytes", ctypes.c_ulong, number)(kernel.threads)
        self._prepare_fibres = function("prepare_fibres", None, pointer, number, number, number, pointer)
        self._resume = function("resume_fibres", ctypes.c_bool)
        self._failure = function("fibre_failure", ctypes.c_char_p)
        self._ThreadLocals = pointer * kernel.cluster

    def run(self, run_blocks: Callable[[int, int], None], first: int, last: int) -> None:
        """Runs the clusters that start in a range of blocks."""
        thread_locals = self._ThreadLocals()
        if self._kernel.cluster > 1:
            self._run_clusters(run_blocks, range(first + -first % self._kernel.cluster, last), thread_locals)
        elif first < last:
            self._prepare(0, thread_locals)
            run_blocks(first, last)
            self._raise_any([self._failure()])

    def _prepare(self, rank: int, thread_locals: ctypes.Array[ctypes.c_void_p]) -> None:
        if len(getattr(_per_thread, "memory", ())) < self._nbytes:
            _per_thread.memory = np.frombuffer(mmap.mmap(-1, self._nbytes, access=mmap.ACCESS_COPY), np.uint8)
        kernel = self._kernel
        self._prepare_fibres(_per_thread.memory.ctypes.data, kernel.shared_bytes, rank, kernel.cluster, thread_locals)

    def _run_clusters(
        self, run_blocks: Callable[[int, int], None], blocks: range, thread_locals: ctypes.Array[ctypes.c_void_p]
    ) -> None:
        """Shared variables are thread-local, so each block of a cluster needs a thread. Only one runs at a time."""
        with contextlib.ExitStack() as stack:
            threads = [stack.enter_context(ThreadPoolExecutor(1)) for _ in range(self._kernel.cluster)]
            for rank, thread in enumerate(threads):
                thread.submit(self._prepare, rank, thread_locals).result()
            for first in blocks[:: len(threads)]:
                for block, thread in enumerate(threads, first):
                    thread.submit(run_blocks, block, block + 1).result()
                while sum(thread.submit(self._resume).result() for thread in threads):
                    pass
                self._raise_any([thread.submit(self._failure).result() for thread in threads])

    def _raise_any(self, failures: list[bytes]) -> None:
        if any(failures):
            raise DeviceError(f"a {self._kernel.family} kernel failed: {b'; '.join(filter(None, failures)).decode()}")
