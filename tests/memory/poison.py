"""Fills memory that holds no value with ones, which are NaN in floats, so that a kernel that reads it is found out.

That is all new memory, and each scratch buffer before the first launch that uses it and after the last.
"""

import contextlib
import struct
import weakref
from unittest import mock

import numpy as np

from onnxgpu.plan import arena
from onnxgpu.plan.data import Kernel
from onnxgpu.runtime.cuda import CudaDevice
from onnxgpu.runtime.device import in_sequence
from onnxgpu.runtime.host import HostDevice
from onnxgpu.runtime.workspace import Instance

MOST_BYTES = 64 << 20  # of one buffer
_THREADS, _THREAD_BYTES = 64, 64
_FILL = Kernel(
    f"""#include "scalar.cuh"
struct Arguments {{ uint8* start; int64 bytes; }};
KERNEL({_THREADS}, 1) {{
  const int64 first = (int64(blockIdx.x) * {_THREADS} + threadIdx.x) * {_THREAD_BYTES};
  const int64 end = op_min(first + {_THREAD_BYTES}, p.bytes);
  for (int64 i = first; i < end; ++i) p.start[i] = 255;
}}
""",
    "poison",
    _THREADS,
)


@contextlib.contextmanager
def poisoned():
    with (
        mock.patch.object(HostDevice, "allocate", _poisoning_new(HostDevice.allocate)),
        mock.patch.object(CudaDevice, "allocate", _poisoning_new(CudaDevice.allocate)),
        mock.patch.object(Instance, "call_for", _poisoning_dead(Instance.call_for)),
    ):
        yield


def _poisoning_new(allocate):
    def poisoning(device, nbytes):
        memory = allocate(device, nbytes)
        if nbytes:
            device.upload(memory.address, np.full(min(nbytes, MOST_BYTES), 255, np.uint8))
        return memory

    return poisoning


def _poisoning_dead(call_for):
    lifetimes = weakref.WeakKeyDictionary()

    def poisoning(instance, launch, *arguments, **options):
        segment = instance.segment
        if segment not in lifetimes:
            steps = {x: step for step, each in enumerate(segment.launches) for x in (each, *each.variants)}
            lifetimes[segment] = steps, arena.lifetimes(segment.launches)
        steps, spans = lifetimes[segment]
        scratch = [buffer for buffer in dict.fromkeys(launch.buffers) if buffer in spans]
        before = [_fill(instance, buffer) for buffer in scratch if spans[buffer][0] == steps.get(launch)]
        after = [_fill(instance, buffer) for buffer in scratch if spans[buffer][1] == steps.get(launch)]
        return in_sequence([*before, call_for(instance, launch, *arguments, **options), *after])

    return poisoning


def _fill(instance, buffer):
    device, nbytes = instance.runtime.device, min(instance.capacity.limits[buffer.nbytes], MOST_BYTES)
    with mock.patch.object(device.compiler, "compiled", 0):  # tests count a model's kernels
        device.load([_FILL])
    blocks = nbytes // (_THREADS * _THREAD_BYTES) + 1
    return device.prepare(_FILL, blocks, struct.pack("Qq48x", instance.address(buffer), nbytes), overlaps=False)
