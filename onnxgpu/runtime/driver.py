"""The CUDA driver: loading it, checking its answers, and releasing what it hands out."""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from onnxgpu.errors import DeviceError, OutOfMemoryError

OUT_OF_MEMORY, INSUFFICIENT_DRIVER, NO_DEVICE = 2, 35, 100


@functools.cache
def api() -> Any:
    """cuda-python's driver module, initialised."""
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise DeviceError("cuda-python is not installed; install it with: pip install cuda-python") from error
    try:
        (status,) = driver.cuInit(0)
    except (RuntimeError, OSError) as error:
        raise DeviceError("no NVIDIA driver was found; install one, or use the host device") from error
    if int(status) == NO_DEVICE:
        raise DeviceError("the NVIDIA driver sees no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES")
    if int(status):
        raise DeviceError(f"the NVIDIA driver did not start ({status.name}); check nvidia-smi")
    return driver


def check(result: tuple[Any, ...]) -> Any:
    """What a driver call returned besides its status."""
    status = result[0]
    if status:
        kind = OutOfMemoryError if status == OUT_OF_MEMORY else DeviceError
        raise kind(f"the CUDA driver reported {status.name}: {api().cuGetErrorString(status)[1].decode()}")
    return result[1] if len(result) == 2 else result[1:]


class Context:
    """A device's primary context, which other libraries in the process share."""

    def __init__(self, device: Any) -> None:
        self._api = api()
        self.handle = check(self._api.cuDevicePrimaryCtxRetain(device))

    def release_now(self, release: Callable[[Any], Any], handle: Any) -> None:
        self._api.cuCtxPushCurrent(self.handle)
        release(handle)
        self._api.cuCtxPopCurrent()

    def own(self, owner: object, release: Callable[[Any], Any], handle: Any) -> None:
        """Releases the handle once its owner is gone."""
        weakref.finalize(owner, _release, self, release, handle).atexit = False


@functools.cache
def primary_context(ordinal: int) -> Context:
    """Kept for the life of the process: making it again would cost a quarter of a second."""
    return Context(check(api().cuDeviceGet(ordinal)))


# The garbage collector may run in the middle of a capture, where freeing memory is illegal.
_postponed: deque[tuple[Context, Callable[[Any], Any], Any]] = deque()
_capture = threading.Lock()


def _release(context: Context, release: Callable[[Any], Any], handle: Any) -> None:
    _postponed.append((context, release, handle))
    _release_postponed()


def _release_postponed() -> None:
    if not _capture.acquire(blocking=False):
        return
    try:
        while _postponed:
            context, release, handle = _postponed.popleft()
            context.release_now(release, handle)
    finally:
        _capture.release()


@contextlib.contextmanager
def releases_postponed() -> Iterator[None]:
    try:
        with _capture:
            yield
    finally:
        _release_postponed()
