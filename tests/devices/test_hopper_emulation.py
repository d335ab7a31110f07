"""The host's emulation of Hopper shows the faults that it is there to show, and has the forms that no kernel checks."""

import functools
import struct

import ml_dtypes
import numpy as np
import pytest

from onnxgpu.devices.host.tensor_maps import HostEncoder
from onnxgpu.devices.opening import open_device, open_queue
from onnxgpu.errors import DeviceError
from onnxgpu.ir.expr import index
from onnxgpu.plan.data import Buffer, Kernel, TensorMap

START = """#define SYNCHRONISES
#include "hopper.cuh"
struct Arguments { TensorMap map; float* out; int which; };
KERNEL(256, 2) {
  SHARED uint64 word;
  const uint32 tile = aligned_shared_memory(), barrier = shared_address(&word), thread = threadIdx.x;
  if (thread == 0) barrier_init(barrier, 1);
  cluster_sync();
  auto copy = [&](int bytes) {
    if (thread == 0) arrive_expecting(barrier, bytes), copy_tile({tile, barrier}, &p.map, 0, 0);
  };
  auto multiply = [&](auto a, auto b, auto* sums) {
    const uint64 rows = matrix_descriptor<32>(tile);
    emulate_wgmma<decltype(a), decltype(b)>(sums, rows, rows, false, 8, false), wgmma_commit();
  };
  auto show = [&](auto* sums) {
    for (int i = 0; i < 4 && thread < 128; ++i)
      p.out[(thread / 32 * 16 + i / 2 * 8 + thread % 32 / 4) * 8 + thread % 4 * 2 + i % 2] = sums[i];
  };
  float floats[4] = {};
  int32 integers[4] = {};
"""
WAIT = "copy(2048), wait_phase(barrier, 0)"
HALVES = "multiply(float16(), float16(), floats)"
PRODUCTS = {
    (np.float16, np.float16): f"{WAIT}, {HALVES}, wgmma_wait<0>(), show(floats)",
    (np.uint8, np.int8): f"{WAIT}, multiply(uint8(), int8(), integers), wgmma_wait<0>(), show(integers)",
    (ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2): (
        f"{WAIT}, multiply(float8e4m3fn(), float8e5m2(), floats), wgmma_wait<0>(), show(floats)"
    ),
}
RACES = {
    "no wait for the copy": f"copy(2048), __syncthreads(), {HALVES}, wgmma_wait<0>(), show(floats)",
    "no wait for the product": f"{WAIT}, {HALVES}, wgmma_wait<1>(), show(floats)",
    "an early refill": (f"{WAIT}, {HALVES}, __syncthreads(), copy(2048), wgmma_wait<0>(), show(floats)"),
}
FAULTS = {
    "deadlock in block 0, from thread 0 at an mbarrier whose bytes": "copy(4096), wait_phase(barrier, 0)",
    "0 at __syncthreads, from thread 128 at a named": "if (thread < 128) __syncthreads(); else named_sync(1, 256)",
    "deadlock.* at setmaxnreg": "if (thread < 128) give_up_registers<40>(); else claim_registers<224>()",
    "more arrivals": "copy(2048), arrive(barrier)",
    "not initialised": "arrive(tile)",
    "thread 7 of block .: an access lies outside": "if (thread == 7) load_word(tile + 4096)",
    "misaligned": "load_word(tile + 2)",
    "has exited": "if (cluster_rank() == 1) cluster_sync(), arrive_in_peer(barrier, 0)",
}
# The second warpgroup must write first, though the first has the first turn.
TURNS = """if (thread < 128) named_sync(1, 256);
  if (thread % 128 == 0) p.out[thread / 128] = ++p.out[2];
  if (thread >= 128) named_arrive(1, 256)"""
BODIES = [*PRODUCTS.values(), *RACES.values(), *FAULTS.values(), TURNS]
SOURCE = START + "".join(f"  if (p.which == {i}) {{ {body}; }}\n" for i, body in enumerate(BODIES)) + "}\n"
BYTES = np.random.default_rng(0).choice(np.uint8([0x30, 0x38, 0x3C, 0x3A, 0xB8, 0xB4, 0]), (64, 32))


def encoded_map(address, stride=32):
    recipe = TensorMap(
        Buffer("input", index(0)), index(0), "uint8", (index(32), index(64)), (index(stride),), (32, 64), 32
    )
    return HostEncoder(recipe).encode(address, [x.attr for x in recipe.expressions])


@functools.cache
def host_queue():
    return open_queue(open_device("host"))


def run(body, cluster=1):
    kernel, matrix, out = (
        Kernel(SOURCE, "test", 256, 3072, cluster),
        host_queue().allocate(2048),
        np.zeros((64, 8), "f"),
    )
    host_queue().load([kernel])
    host_queue().upload_all([(matrix.address, BYTES)])
    arguments = encoded_map(matrix.address) + struct.pack("Qi", out.ctypes.data, BODIES.index(body))
    host_queue().prepare(kernel, cluster, arguments, overlaps=False)()
    return out


def product_of(a, b):
    return BYTES.view(a).astype(np.float64) @ BYTES[:8].view(b).astype(np.float64).T


@pytest.mark.parametrize("types", PRODUCTS, ids=lambda types: types[0].__name__)
def test_products(types):
    np.testing.assert_allclose(run(PRODUCTS[types]), product_of(*types), 2e-4, 1e-5)


@pytest.mark.parametrize("name", RACES)
def test_a_race_gives_a_wrong_result(name):
    assert not np.isclose(run(RACES[name]), product_of(np.float16, np.float16), 1e-3).any()


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_an_error_and_the_next_launch_runs(message):
    for cluster in (2,) if "exited" in message else (1, 2):
        with pytest.raises(DeviceError, match=message):
            run(FAULTS[message], cluster)
    assert run(TURNS)[0, :3].tolist() == [2, 1, 2]


def test_a_tensor_map_that_the_driver_would_refuse():
    with pytest.raises(DeviceError, match="strides that are multiples of 16"):
        encoded_map(0, stride=40)
