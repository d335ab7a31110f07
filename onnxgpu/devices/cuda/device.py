"""A GPU, through the driver API: one stream, by default a non-blocking one of its own in the primary context."""

from __future__ import annotations

import dataclasses
import os
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxgpu.devices.cuda import driver
from onnxgpu.devices.cuda.driver import check
from onnxgpu.devices.cuda.handles import LEGACY_STREAM
from onnxgpu.devices.cuda.staging import Pinned
from onnxgpu.devices.cuda.tensor_maps import Encoder
from onnxgpu.devices.device import Device, T, Ts, touch_pages
from onnxgpu.devices.memory.span import Memory, Pitched
from onnxgpu.devices.toolchain.compilers import Nvrtc, NvrtcForDriver
from onnxgpu.errors import DeviceError, UsageError
from onnxgpu.plan.data import Kernel, TensorMap
from onnxgpu.plan.options import GPU_ARCHITECTURES, PORTABLE_CLUSTER, Target, capability_of, target_named

OLDEST_CAPABILITY = 60
_LEAST_SHARED_BYTES = 48 * 1024  # which a block has on every GPU, without opting in
_MOST_PITCH = 2**31 - 1


class Owned:
    """A driver handle that is released with this object."""

    def __init__(self, context: driver.CudaContext, handle: Any, release: Callable[[Any], Any]) -> None:
        self.handle = handle
        context.own(self, release, handle)


class CudaDevice(Device):
    kind = "cuda"
    page_bytes = 2 << 20

    def __init__(
        self, ordinal: int | None = None, context: driver.CudaContext | None = None, stream: int | None = None
    ) -> None:
        """Opens a GPU. A `context` or `stream` that is given stays its maker's to destroy."""
        super().__init__()
        cu = self._api = driver.api()
        self.driver_version = driver.version()
        ordinal = (ordinal or 0) if context is None else _ordinal_of(context, ordinal)
        count = check(cu.cuDeviceGetCount())
        if ordinal >= count:
            raise DeviceError(f"there is no GPU {ordinal}: the driver sees {count}, numbered from 0")
        self.ordinal, self._handle = ordinal, check(cu.cuDeviceGet(ordinal))
        self.name = check(cu.cuDeviceGetName(256, self._handle)).split(b"\0")[0].decode()
        major, minor = self.attribute("COMPUTE_CAPABILITY_MAJOR"), self.attribute("COMPUTE_CAPABILITY_MINOR")
        self.capability = 10 * major + minor  # the GPU's own, whichever architecture is forced
        if self.capability < OLDEST_CAPABILITY:
            raise DeviceError(f"{self.name} is too old: onnxgpu needs compute capability 6.0 (Pascal) or later")
        self.target, self.compiler = self._target_and_compiler()
        self.overlaps_launches = (
            self.target.has_dependent_launch and self.driver_version >= driver.DEPENDENT_LAUNCH_VERSION
        )
        self.sets_carveouts = self.driver_version >= driver.CARVEOUT_VERSION
        self.context = context or driver.primary_context(ordinal)
        self.is_callers_stream = stream is not None
        self._ordering = threading.Lock()  # over the event
        self._event: Owned | None = self.while_current(self.new_event)
        self._own_stream = None if self.is_callers_stream else self.while_current(self.new_stream)
        self.stream = int(self._own_stream.handle if self._own_stream else stream or LEGACY_STREAM)

    def _target_and_compiler(self) -> tuple[Target, Nvrtc]:
        """Returns the GPU's own, or those of the older architecture that `ONNXGPU_FORCE_ARCH` names for tests."""
        own = Target(
            "sm_90a" if self.capability == 90 else f"sm_{self.capability}",
            max(self.attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"), _LEAST_SHARED_BYTES),
            self.attribute("MULTIPROCESSOR_COUNT"),
        )
        arch = os.environ.get("ONNXGPU_FORCE_ARCH", "").strip()
        if arch in ("", own.arch):
            return own, Nvrtc(own.arch, driver_version=self.driver_version)
        older = [x for x in GPU_ARCHITECTURES if capability_of(x) < self.capability and not x.endswith("a")]
        if arch not in older:
            choices = ", ".join([*older, own.arch])
            raise UsageError(f"ONNXGPU_FORCE_ARCH is {arch!r}, which {self.name} cannot run; choose one of {choices}")
        shared_memory = min(own.shared_memory, target_named(arch).shared_memory)
        forced = dataclasses.replace(own, arch=arch, shared_memory=shared_memory)
        return forced, NvrtcForDriver(arch, self.driver_version)

    def close(self) -> None:
        """Releases the stream and the kernels. Arrays that outlast this can still be read."""
        if self._event is not None:
            super().close()
        with self._ordering:
            self.stream, self._event, self._own_stream = LEGACY_STREAM, None, None

    def attribute(self, name: str) -> int:
        which = getattr(self._api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(check(self._api.cuDeviceGetAttribute(which, self._handle)))

    def while_current(self, work: Callable[[*Ts], T], *arguments: *Ts) -> T:
        self._refuse_if_inherited()
        driver.require_usable()
        return self.context.while_current(work, *arguments)

    def is_captured(self, stream: int | None = None) -> bool:
        return bool(check(self._api.cuStreamIsCapturing(self.stream if stream is None else stream)))

    def refuse_capture(self, what: str) -> None:
        if self.is_callers_stream and self.is_captured():
            raise UsageError(
                f"{what} waits or allocates, so it cannot be captured; bind first, and capture Binding.run"
            )

    def memory_bytes(self) -> tuple[int, int]:
        free, total = check(self.while_current(self._api.cuMemGetInfo))
        return free, total

    def own(self, result: tuple[Any, ...], release: Callable[[Any], Any]) -> Owned:
        """Wraps the handle that a driver call has returned, so that it is released once it is dropped."""
        return Owned(self.context, check(result), release)

    def new_stream(self) -> Owned:
        cu = self._api
        return self.own(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING), cu.cuStreamDestroy)

    def new_event(self) -> Owned:
        cu = self._api
        return self.own(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING), cu.cuEventDestroy)

    def _refuse_beyond_target(self, kernel: Kernel) -> None:
        """Refuses what the driver would refuse on a GPU that really had the forced architecture."""
        target = self.target
        if kernel.shared_bytes > target.shared_memory or (kernel.cluster > 1 and not target.has_clusters):
            needs = f"{kernel.shared_bytes:,} bytes of shared memory{' and clusters' * (kernel.cluster > 1)}"
            raise DeviceError(f"a kernel ({kernel.family}) needs {needs}, which is more than {target.arch} has")

    def _load_binary(self, kernel: Kernel, binary: bytes) -> tuple[Owned, Any]:
        cu = self._api
        if self.target.capability != self.capability:
            self._refuse_beyond_target(kernel)
        module = self.own(cu.cuModuleLoadData(binary), cu.cuModuleUnload)
        function, names = check(cu.cuModuleGetFunction(module.handle, b"kernel")), cu.CUfunction_attribute
        if kernel.shared_bytes:
            check(
                cu.cuFuncSetAttribute(
                    function, names.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, kernel.shared_bytes
                )
            )
        if kernel.cluster > PORTABLE_CLUSTER:
            check(cu.cuFuncSetAttribute(function, names.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1))
        return module, function

    def _allocate(self, nbytes: int) -> Memory:
        result = self._api.cuMemAlloc(max(nbytes, 1))
        if result[0] == driver.OUT_OF_MEMORY:
            raise self.budget.refusal(nbytes, self.memory_bytes()[0])
        owner = self.own(result, self._api.cuMemFree)  # which waits for work that may still use the memory
        return Memory(int(owner.handle), nbytes, owner)

    def allocate_shared(self, nbytes: int) -> tuple[Memory, NDArray[np.uint8]]:
        pinned = Pinned(self.context, nbytes)
        pinned.bytes[:] = 0
        return Memory(int(check(self._api.cuMemHostGetDevicePointer(pinned.address, 0))), nbytes, pinned), pinned.bytes

    def copy(self, destination: int, source: int, nbytes: int, stream: int) -> None:
        if nbytes:
            check(self._api.cuMemcpyDtoDAsync(destination, source, nbytes, stream))

    def copy_rows(self, destination: Pitched, source: Pitched, row_bytes: int, rows: int) -> None:
        if max(destination.pitch, source.pitch) > _MOST_PITCH or not (rows and row_bytes):
            super().copy_rows(destination, source, row_bytes, rows)
            return
        copy = self._api.CUDA_MEMCPY3D()  # the 2D copy may refuse pitches that the driver did not choose
        copy.srcMemoryType = copy.dstMemoryType = self._api.CUmemorytype.CU_MEMORYTYPE_DEVICE
        copy.srcDevice, copy.srcPitch, copy.srcHeight = *source, rows
        copy.dstDevice, copy.dstPitch, copy.dstHeight = *destination, rows
        copy.WidthInBytes, copy.Height, copy.Depth = row_bytes, rows, 1
        check(self._api.cuMemcpy3DAsync(copy, self.stream))

    def read(self, address: int, array: NDArray[Any], stream: int) -> None:
        touch_pages(array)
        try:
            if array.nbytes:
                check(self._api.cuMemcpyDtoHAsync(array.ctypes.data, address, array.nbytes, stream))
        finally:
            waited = self._api.cuStreamSynchronize(stream)  # also after an interrupt, which frees the array
        check(waited)

    def encoder_for(self, recipe: TensorMap) -> Encoder:
        return Encoder(recipe, self.driver_version)

    def is_busy(self) -> bool:
        """Whether work on the stream has yet to end. A failure is left for the next wait to report."""
        return bool(self._api.cuStreamQuery(self.stream)[0])

    def synchronize(self) -> None:
        check(self._api.cuStreamSynchronize(self.stream))

    def wait_for_other_libraries(self) -> None:
        if self.has_shared_memory:
            with driver.capture_lock:  # waiting for the context is illegal during a capture
                check(self._api.cuCtxSynchronize())
            driver.release_postponed()

    def order_streams(self, earlier: int, later: int) -> None:
        with self._ordering:
            if earlier != later and self._event is not None:
                check(self._api.cuEventRecord(self._event.handle, earlier))
                check(self._api.cuStreamWaitEvent(later, self._event.handle, 0))


def _ordinal_of(context: driver.CudaContext, asked: int | None) -> int:
    ordinal = int(check(context.while_current(driver.api().cuCtxGetDevice)))
    if asked not in (None, ordinal):
        raise UsageError(f"the device is cuda:{asked}, but the context or stream that is given is on cuda:{ordinal}")
    return ordinal
