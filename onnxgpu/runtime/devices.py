"""Opens the device that a user names."""

from __future__ import annotations

import re

from onnxgpu.errors import DeviceError, UsageError
from onnxgpu.runtime.cuda import CudaDevice
from onnxgpu.runtime.device import Device
from onnxgpu.runtime.host import HostDevice


def open_device(name: str, context: object = None, stream: object = None) -> Device:
    """Only "auto" falls back on the host, and its device's `notice` then says why."""
    if name == "host":
        return HostDevice()
    if name == "auto":
        try:
            return CudaDevice()
        except DeviceError as error:
            return HostDevice(f"running on the host's processor, which is slow: {str(error).partition(';')[0]}")
    if match := re.fullmatch(r"cuda(?::(\d+))?", str(name)):
        return CudaDevice(int(match[1] or 0))
    raise UsageError(f"unknown device {name!r}; choose auto, cuda, cuda:N or host")
