"""Launches, graphs and staged copies on a GPU."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Sequence
from typing import Any

from onnxgpu.devices.cuda import driver
from onnxgpu.devices.cuda.bulk_copies import BulkCopier
from onnxgpu.devices.cuda.device import CudaDevice, Owned
from onnxgpu.devices.cuda.driver import check
from onnxgpu.devices.cuda.staging import MOST_BYTES, Staging
from onnxgpu.devices.device import touch_pages
from onnxgpu.devices.queue import Command, CommandQueue, Transfer, in_sequence
from onnxgpu.errors import DeviceError, Error
from onnxgpu.plan.data import Kernel

MOST_BLOCKS = 2**31 - 1
_RESIDENT_THREADS = 2048
_MOST_CONFIGURATIONS = 512


class CudaQueue(CommandQueue):
    device: CudaDevice

    def __init__(self, device: CudaDevice) -> None:
        super().__init__(device)
        self._api = driver.api()
        self._staging = Staging(device.context, device.stream)
        self._bulk: BulkCopier | None = None
        self._is_stream_shared = False  # whether others had work on the stream when its latest call began
        self._configurations: dict[object, Any] = {}  # launch configurations, which are slow to make

    @functools.cached_property
    def _capture_stream(self) -> Owned:
        """The stream for captures: other threads go on using the device's, and a default one cannot be captured."""
        return self.device.new_stream()

    @functools.cached_property
    def _mark(self) -> Owned:
        return self.device.new_event()

    def _bulk_copier(self) -> BulkCopier:
        self._bulk = self._bulk or BulkCopier(self.device)
        return self._bulk

    def close(self) -> None:
        if self._bulk is not None:
            with contextlib.suppress(Error):
                self.device.while_current(self._bulk.synchronize)
        super().close()
        self._staging.close()
        self._bulk = None
        for name in "_capture_stream", "_mark":
            vars(self).pop(name, None)

    def upload_all(self, transfers: Sequence[Transfer], are_unused: bool = False) -> None:
        """Uploads each array. Small ones take the kernels' stream, which is quickest, unless other calls use it."""
        if are_unused:
            self._is_stream_shared = self.device.is_busy()
        if _is_large(transfers):
            self._bulk_copier().upload(transfers, are_unused)
        elif are_unused and self._is_stream_shared:
            self._staging.upload(transfers, self._bulk_copier().stream)
            self._bulk_copier().synchronize()
        else:
            self._staging.upload(transfers, self.device.stream)

    def download(self, transfers: Sequence[Transfer]) -> None:
        if not (takes_copy_stream := self._is_stream_shared or _is_large(transfers)):
            self._staging.download(transfers)
        self.set_mark()
        for _, array in transfers if takes_copy_stream else ():
            touch_pages(array)
        self.wait_for_mark()  # and so not for the work that other threads have added since
        self._staging.complete()
        if takes_copy_stream:
            self._bulk_copier().download(transfers)

    def synchronize(self) -> None:
        self._staging.wait()

    def set_mark(self) -> None:
        check(self._api.cuEventRecord(self._mark.handle, self.stream))

    def wait_for_mark(self) -> None:
        check(self._api.cuEventSynchronize(self._mark.handle))

    def _configure(self, kernel: Kernel, blocks: int, overlaps: bool) -> Any:
        if blocks > MOST_BLOCKS:
            raise DeviceError(f"a kernel would need {blocks:,} blocks, more than a GPU takes; try smaller inputs")
        cu, attributes = self._api, []
        if overlaps and self.device.overlaps_launches:
            attributes.append(cu.CUlaunchAttribute())
            attributes[-1].id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            attributes[-1].value.programmaticStreamSerializationAllowed = 1
            # Kernels overlap on a multiprocessor only with the same shared memory carveout. A large grid that needs
            # no shared memory gains more from keeping the L1 cache.
            is_resident = blocks * kernel.threads <= _RESIDENT_THREADS * self.device.target.multiprocessors
            if self.device.sets_carveouts and (kernel.shared_bytes or is_resident):
                attributes.append(cu.CUlaunchAttribute())
                attributes[-1].id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
                attributes[-1].value.sharedMemCarveout = 100
        if kernel.cluster > 1:
            attributes.append(cu.CUlaunchAttribute())
            attributes[-1].id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
            size = attributes[-1].value.clusterDim
            size.x, size.y, size.z = kernel.cluster, 1, 1
        config = cu.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = kernel.threads, 1, 1
        config.sharedMemBytes = kernel.shared_bytes
        config.attrs, config.numAttrs = attributes, len(attributes)
        return config

    def prepare(self, kernel: Kernel, blocks: int, arguments: bytes, overlaps: bool) -> Command:
        key = (blocks, kernel.threads, kernel.shared_bytes, kernel.cluster, overlaps)
        if key not in self._configurations:
            if len(self._configurations) >= _MOST_CONFIGURATIONS:
                self._configurations.clear()
            self._configurations[key] = self._configure(kernel, blocks, overlaps)
        cu, config = self._api, self._configurations[key]
        block = ctypes.create_string_buffer(arguments, len(arguments))
        pointers = (ctypes.c_void_p * 1)(ctypes.addressof(block))
        module, function = self.device.functions[kernel]

        def launch(keep_alive: object = (block, module)) -> None:
            config.hStream = self.stream
            check(cu.cuLaunchKernelEx(config, function, ctypes.addressof(pointers), 0))

        return launch

    def warm_up(self, commands: Sequence[Command]) -> None:
        """Warms up on the capture stream, since libraries keep memory for each stream, or on a caller's stream."""
        device, usual = self.device, self.stream
        stream = usual if device.is_callers_stream else int(self._capture_stream.handle)
        device.order_streams(usual, stream)
        try:
            with self.on_stream(stream):
                in_sequence(commands)()
        finally:
            device.order_streams(stream, usual)
        self.synchronize()

    def capture(self, commands: Sequence[Command]) -> Command:
        cu, stream = self._api, int(self._capture_stream.handle)
        mode = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        try:
            with driver.capture_lock, self.on_stream(stream):
                try:
                    check(cu.cuStreamBeginCapture(stream, mode))
                    in_sequence(commands)()
                finally:
                    ended = cu.cuStreamEndCapture(stream)  # also after a failure, or the thread would stay capturing
                    graph = None if ended[0] else self.device.own(ended, cu.cuGraphDestroy)
        finally:
            driver.release_postponed()
        check(ended)
        assert graph is not None
        executable = self.device.own(cu.cuGraphInstantiate(graph.handle, 0), cu.cuGraphExecDestroy)

        def replay(keep_alive: object = commands) -> None:
            check(cu.cuGraphLaunch(executable.handle, self.stream))

        return replay


def _is_large(transfers: Sequence[Transfer]) -> bool:
    return sum([array.nbytes for _, array in transfers]) > MOST_BYTES
