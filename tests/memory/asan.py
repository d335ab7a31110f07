"""Builds host kernels with AddressSanitizer, and lets each launch touch only the bytes of its own buffers.

Buffers share allocations, so the sanitizer alone would miss most stray accesses. Around each launch, the allocations
that hold its buffers are marked as out of bounds, and then the buffers as in bounds, at their sizes in this run.
Misaligned accesses, which only a GPU would refuse, and indices outside shared arrays are reported too.
"""

import contextlib
import ctypes
import functools
import subprocess
import tempfile
import threading
import weakref
from pathlib import Path
from unittest import mock

from onnxgpu.execution import Execution
from onnxgpu.ir.traverse import Evaluator
from onnxgpu.runtime import arguments
from onnxgpu.runtime.compilers import HostCompiler
from onnxgpu.runtime.host import HostDevice

GUARD_BYTES = 1 << 16
_FLAGS = ("-fsanitize=address,alignment,bounds", "-fsanitize-recover=all", "--param=asan-globals=0")


class StrayAccessError(AssertionError):
    pass


@contextlib.contextmanager
def sanitized():
    watch = _Watch()
    with (
        mock.patch.object(HostCompiler, "_FLAGS", (*HostCompiler._FLAGS, *_FLAGS)),
        mock.patch.object(HostDevice, "allocate", watch.guarding(HostDevice.allocate)),
        mock.patch.object(HostDevice, "prepare", watch.fencing(HostDevice.prepare)),
        mock.patch.object(arguments, "pack", watch.noting_buffers(arguments.pack)),
        mock.patch.object(Execution, "_execute", watch.noting_sizes(Execution._execute)),
    ):
        yield


@functools.cache
def _runtime():
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("asan_support.cpp"), Path(folder, "support.so")
        subprocess.run([HostCompiler().command[0], "-shared", "-fPIC", source, "-lasan", "-o", library], check=True)
        runtime = ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)
    runtime["__asan_init"]()
    runtime.fence.argtypes = runtime.admit.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
    return runtime


class _Watch:
    def __init__(self):
        self._runtime, self._lock, self._packed = _runtime(), threading.Lock(), threading.local()
        self._finding = (ctypes.c_char * 256).in_dll(self._runtime, "finding")
        self._allocations = {}  # the end of each, by its start
        self._values = weakref.WeakKeyDictionary()  # of the symbols, by instance

    def guarding(self, allocate):
        def guarded(device, nbytes):
            whole = allocate(device, nbytes + 2 * GUARD_BYTES)
            self._allocations[whole.address] = whole.address + whole.nbytes
            weakref.finalize(whole.owner, self._allocations.pop, whole.address, None)
            return whole.part(GUARD_BYTES, nbytes)

        return guarded

    def noting_sizes(self, execute):
        def noting(execution, step, *others):
            self._values[step.instance] = step.values
            return execute(execution, step, *others)

        return noting

    def noting_buffers(self, pack):
        def noting(launch, device, address_of, *others):
            instance = getattr(address_of, "__self__", None)  # a prologue has none, and no symbols
            self._packed.latest = {x: address_of(x) for x in launch.buffers}, instance and weakref.ref(instance)
            return pack(launch, device, address_of, *others)

        return noting

    def fencing(self, prepare):
        def fenced(device, kernel, *others, **options):
            addresses, instance = vars(self._packed).pop("latest", ({}, None))
            call = prepare(device, kernel, *others, **options)
            return functools.partial(self._launch, call, kernel, addresses, instance, self._around(addresses.values()))

        return fenced

    def _around(self, addresses):
        return [span for span in self._allocations.copy().items() if any(span[0] <= x < span[1] for x in addresses)]

    def _launch(self, call, kernel, addresses, instance, allocations):
        evaluate = Evaluator(self._values[instance()] if instance else {})
        buffers = sorted((address, evaluate.integer(x.nbytes), x.kind) for x, address in addresses.items())
        with self._lock:
            self._finding.value = b""
            for start, end in allocations:
                self._runtime.fence(start, end - start)
            for address, nbytes, _ in buffers:
                self._runtime.admit(address, nbytes)
            try:
                call()
            finally:
                self._runtime.remove_fences()
            finding = self._finding.value.decode()
        if finding:
            places = ", ".join(f"{kind} {address:#x}-{address + nbytes:#x}" for address, nbytes, kind in buffers)
            raise StrayAccessError(f"{finding}, in a {kernel.family} kernel with the buffers {places}")
