"""The host device: the same generated kernels, as shared libraries."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import platform
import tempfile
import weakref
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxgpu import cache
from onnxgpu.devices.device import Device, bytes_at, bytes_of
from onnxgpu.devices.host.fibres import Fibres
from onnxgpu.devices.host.tensor_maps import HostEncoder
from onnxgpu.devices.memory.span import Memory
from onnxgpu.devices.toolchain import unity_build
from onnxgpu.devices.toolchain.compilers import HostCompiler
from onnxgpu.errors import CompilerError, OutOfMemoryError
from onnxgpu.plan.arena import ALIGNMENT
from onnxgpu.plan.data import Kernel, TensorMap
from onnxgpu.plan.options import host_targets
from onnxgpu.support import system


def _open_library(path: Path) -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise CompilerError(f"a compiled kernel cannot be loaded: {error}") from None
    weakref.finalize(library, system.unload_library, library._handle).atexit = False
    return library


class _Function:
    """A loaded kernel, which runs any range of its blocks in the calling thread."""

    def __init__(self, library: ctypes.CDLL, kernel: Kernel) -> None:
        self._library = library
        self._run_blocks = library[unity_build.entry_point(kernel.source)]
        self._run_blocks.argtypes = (ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint, ctypes.c_uint)
        self._run_blocks.restype = None
        self._fibres = Fibres(library, kernel) if unity_build.synchronises(kernel.source) else None

    def run(self, arguments: NDArray[np.uint8], blocks: int, first: int, last: int) -> None:
        if self._fibres is None:
            self._run_blocks(arguments.ctypes.data, blocks, first, last)
        else:
            self._fibres.run(functools.partial(self._run_blocks, arguments.ctypes.data, blocks), first, last)


class HostDevice(Device):
    kind = "host"

    def __init__(self, notice: str | None = None) -> None:
        super().__init__()
        self.name, self.notice = f"{platform.machine()} processor", notice
        self.target, self.compiler = host_targets[-1], HostCompiler()
        self._libraries: weakref.WeakValueDictionary[bytes, ctypes.CDLL] = weakref.WeakValueDictionary()

    def _load_binary(self, kernel: Kernel, binary: bytes) -> _Function:
        """Kernels that were compiled together have one binary, and share the library that the first of them opens."""
        with contextlib.suppress(KeyError, AttributeError):  # another process may have cached it with other kernels
            return _Function(self._libraries[binary], kernel)
        library = self._libraries[binary] = self._library_of(self.compiler.entry_name(kernel.source), binary)
        return _Function(library, kernel)

    def _library_of(self, name: str, binary: bytes) -> ctypes.CDLL:
        if cache.read(name) is not None:
            with contextlib.suppress(CompilerError):  # the cache's file system may forbid execution
                return _open_library(cache.path_of(name))
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, name).write_bytes(binary)
            return _open_library(Path(folder, name))

    def _allocate(self, nbytes: int) -> Memory:
        try:
            block = np.empty(nbytes + ALIGNMENT, np.uint8)
        except (MemoryError, ValueError):
            raise OutOfMemoryError(f"the host has too little memory for {nbytes:,} bytes") from None
        return Memory(block.ctypes.data + -block.ctypes.data % ALIGNMENT, nbytes, block)

    def allocate_shared(self, nbytes: int) -> tuple[Memory, NDArray[np.uint8]]:
        memory = self.allocate(nbytes)
        view = bytes_at(memory.address, nbytes)
        view[:] = 0
        return memory, view

    def encoder_for(self, recipe: TensorMap) -> HostEncoder:
        return HostEncoder(recipe)

    def copy(self, destination: int, source: int, nbytes: int, stream: int) -> None:
        ctypes.memmove(destination, source, nbytes)

    def read(self, address: int, array: NDArray[Any], stream: int) -> None:
        bytes_of(array)[:] = bytes_at(address, array.nbytes)
