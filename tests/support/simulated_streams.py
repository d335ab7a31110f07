"""A GPU whose kernels run on the host, and whose streams run as late, or as early, as CUDA allows.

A missing wait between streams, or between a stream and the host, then gives a wrong result every time.
"""

import ctypes
import itertools
import threading
from collections import defaultdict, deque
from types import SimpleNamespace

import numpy as np
from cuda.bindings import driver as bindings

from onnxgpu.devices.cuda import driver
from onnxgpu.devices.cuda.device import CudaDevice
from onnxgpu.devices.cuda.queue import CudaQueue
from onnxgpu.devices.host.device import HostDevice
from tests.support import mock_driver

OK, NOT_READY = bindings.CUresult.CUDA_SUCCESS, bindings.CUresult.CUDA_ERROR_NOT_READY


class SimulatedStreams:
    """Work runs only when something waits for it. With `are_copies_early`, streams without kernels do not wait."""

    def __init__(self, monkeypatch, are_copies_early):
        self.log, self.pinned_bytes = [], 0  # the kinds of work, in the order in which it ran
        self._are_copies_early, self._lock = are_copies_early, threading.RLock()
        self._queues, self._events, self._captures = defaultdict(deque), {}, {}
        self._with_kernels, self._kept, handles = set(), [], itertools.count(1000)
        host = HostDevice()
        mock_driver.install(monkeypatch, mock_driver.H100)
        monkeypatch.setattr("onnxgpu.devices.cuda.staging.api", driver.api)
        monkeypatch.setattr(CudaDevice, "_target_and_compiler", lambda _: (host.target, host.compiler))
        monkeypatch.setattr(CudaDevice, "_load_binary", lambda _, *arguments: host._load_binary(*arguments))
        monkeypatch.setattr(CudaQueue, "prepare", lambda *arguments, **_: self._launcher(*arguments[:4]))
        vars(driver.api()).update(
            cuStreamCreate=lambda flags: (OK, next(handles)),
            cuEventCreate=lambda flags: (OK, next(handles)),
            cuMemAlloc=self._allocate,
            cuMemHostAlloc=self._allocate_pinned,
            cuMemHostGetDevicePointer=lambda address, flags: (OK, address),
            cuMemcpyHtoDAsync=self._copier("upload"),
            cuMemcpyDtoHAsync=self._copier("download"),
            cuMemcpyDtoDAsync=self._copier("copy"),
            cuMemcpy3DAsync=self._copy_rows,
            cuEventRecord=self._record,
            cuEventSynchronize=lambda event: self._reach(self._events.get(event)),
            cuStreamWaitEvent=lambda stream, event, flags: self._enqueue(stream, "wait", self._events.get(event)),
            cuStreamSynchronize=lambda stream: self._reach(self._marker(stream)),
            cuStreamQuery=lambda stream: (NOT_READY if self._queues[stream] else OK,),
            cuCtxSynchronize=lambda: [(OK,), *(self._reach(self._marker(x)) for x in list(self._queues))][0],
            cuStreamIsCapturing=lambda stream: (OK, stream in self._captures),
            cuStreamBeginCapture=lambda stream, mode: (OK, self._captures.setdefault(stream, [])),
            cuStreamEndCapture=lambda stream: (OK, self._captures.pop(stream)),
            cuGraphInstantiate=lambda graph, flags: (OK, graph),
            cuGraphLaunch=lambda graph, stream: [(OK,), *(self._enqueue(stream, *work) for work in graph)][0],
        )

    @property
    def has_kernels_waiting(self):
        with self._lock:
            return any(kind == "kernel" for queue in self._queues.values() for kind, _ in queue)

    def _allocate(self, nbytes):
        self._kept.append(block := np.full(nbytes + 256, 255, np.uint8))
        return OK, block.ctypes.data + -block.ctypes.data % 256

    def _allocate_pinned(self, nbytes, flags):
        self.pinned_bytes += nbytes
        return self._allocate(nbytes)

    def _launcher(self, queue, kernel, blocks, arguments):
        function, block = queue.device.functions[kernel], np.frombuffer(arguments, np.uint8).copy()
        return lambda: self._enqueue(queue.stream, "kernel", lambda: function.run(block, blocks, 0, blocks))

    def _copier(self, kind):
        return lambda to, source, nbytes, stream: self._enqueue(
            stream, kind, lambda: ctypes.memmove(to, source, nbytes)
        )

    def _copy_rows(self, copy, stream):
        for row in range(copy.Height * copy.Depth):
            to, source = int(copy.dstDevice) + row * copy.dstPitch, int(copy.srcDevice) + row * copy.srcPitch
            self._copier("copy")(to, source, copy.WidthInBytes, stream)
        return (OK,)

    def _marker(self, stream):
        marker = SimpleNamespace(stream=stream, is_reached=False)
        self._enqueue(stream, "marker", marker)
        return marker

    def _record(self, event, stream):
        self._events[event] = self._marker(stream)
        return (OK,)

    def _enqueue(self, stream, kind, work):
        with self._lock:
            self._captures.get(stream, self._queues[stream]).append((kind, work))
            if kind == "kernel":
                self._with_kernels.add(stream)
            queue = self._queues[stream]
            while self._are_copies_early and stream not in self._with_kernels and queue and not _is_blocked(*queue[0]):
                self._advance(stream)
        return (OK,)

    def _reach(self, marker):
        with self._lock:
            while marker is not None and not marker.is_reached:
                self._advance(marker.stream)
        return (OK,)

    def _advance(self, stream):
        kind, work = self._queues[stream].popleft()
        if kind == "wait":
            self._reach(work)
        elif kind == "marker":
            work.is_reached = True
        else:
            self.log.append(kind)
            work()


def _is_blocked(kind, work):
    return kind == "wait" and work is not None and not work.is_reached
