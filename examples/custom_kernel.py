"""A custom operator in CUDA C++: each row less its mean, with a block for each row. It runs on the host device too.

python examples/custom_kernel.py [DEVICE]
onnxgpu validate model.onnx --plugin examples/custom_kernel.py
"""

import sys

import numpy as np
import onnx

import onnxgpu
from onnxgpu import custom

SOURCE = """
__global__ void center_rows(const float* __restrict__ x, float* __restrict__ y, int columns, float gain) {
  __shared__ float warp_sums[32];
  x += size_t(blockIdx.x) * columns, y += size_t(blockIdx.x) * columns;

  float sum = 0;
  for (int i = threadIdx.x; i < columns; i += blockDim.x) sum += x[i];
  for (int distance = 16; distance > 0; distance /= 2) sum += __shfl_down_sync(0xffffffff, sum, distance);
  if (threadIdx.x % 32 == 0) warp_sums[threadIdx.x / 32] = sum;
  __syncthreads();

  float total = 0;
  for (int warp = 0; warp < blockDim.x / 32; ++warp) total += warp_sums[warp];
  for (int i = threadIdx.x; i < columns; i += blockDim.x) y[i] = gain * (x[i] - total / columns);
}
"""


def shapes(x):
    if x.dtype != np.float32 or not x.shape:
        raise onnxgpu.UnsupportedError("it takes rows of float32")
    return x.shape, x.dtype


def launch(x, *, gain=1.0):
    columns = x.shape[-1]
    return custom.Launch(blocks=x.size // columns, threads=128, arguments=[columns, gain])


def center_rows_in_numpy(x, *, gain=1.0):
    return gain * (x - x.mean(axis=-1, keepdims=True))


custom.kernel("com.example", "CenterRows", SOURCE, shapes=shapes, launch=launch, reference=center_rows_in_numpy)


def build_model():
    return onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21, "com.example": 1]>
        example (float[rows, 300] x) => (float[rows, 300] y) {
            [squash] h = Tanh(x)
            [center] centered = com.example.CenterRows<gain = 0.5>(h)
            [grow] y = Exp(centered)
        }""")


def main(device="auto"):
    with onnxgpu.Session(build_model(), device=device, dynamic="rows") as session:
        for rows in (5, 9, 12):
            x = np.random.default_rng(rows).standard_normal((rows, 300), np.float32)
            (y,) = session.run(None, {"x": x})
            np.testing.assert_allclose(y, np.exp(center_rows_in_numpy(np.tanh(x), gain=0.5)), atol=1e-5)
        print(f"matches NumPy; graphs: {session.statistics.captures}")


if __name__ == "__main__":
    main(*sys.argv[1:])
