"""What the device under test has, so that the suite passes on GPUs before and after Hopper too."""

import contextlib
from unittest import mock

import cuda.bindings
import numpy as np
import pytest

from onnxgpu.codegen import backends
from onnxgpu.devices.cuda import driver
from onnxgpu.devices.cuda.device import CudaDevice
from onnxgpu.devices.opening import open_device
from onnxgpu.errors import Error
from onnxgpu.ir import dtypes
from onnxgpu.plan.options import Options


def description_of_the_gpu():
    """Says what a run has tested, since the environment can change the architecture and the packages."""
    try:
        with contextlib.closing(open_device("cuda", needs_compiler=True)) as gpu:
            return (
                f"{gpu.name} as {gpu.target.arch}, with NVRTC {gpu.compiler.version}, cuda-bindings "
                f"{cuda.bindings.__version__} and a driver for CUDA {driver.version_name(gpu.driver_version)}"
            )
    except Error as error:
        return str(error)


def has(device, feature):
    """Whether a device has "clusters", a tier, or tensor cores for a NumPy type. The host can emulate them all."""
    if device == "host":
        return True
    with contextlib.closing(open_device(device)) as gpu:
        target = gpu.target
    if not isinstance(feature, str):
        return backends.candidates(dtypes.from_numpy(np.dtype(feature)), Options(target))[0].uses_tensor_cores
    return target.has_clusters if feature == "clusters" else backends.named(feature).runs_on(target)


def require(device, feature):
    """Skips the test unless the device `has` the feature."""
    if not has(device, feature):
        name = feature if isinstance(feature, str) else f"tensor cores for {np.dtype(feature)}"
        pytest.skip(f"this GPU has no {name}")


def skipping_what_only_hopper_has_room_for():
    """Skips a test at a kernel beyond an older GPU's shared memory. It is for tiles that the planner did not choose."""
    load = CudaDevice._load_binary

    def load_or_skip(gpu, kernel, binary):
        if kernel.shared_bytes > gpu.target.shared_memory and gpu.target.arch != "sm_90a":
            pytest.skip("this GPU has too little shared memory for the tile")
        return load(gpu, kernel, binary)

    return mock.patch.object(CudaDevice, "_load_binary", load_or_skip)
