"""A custom operator built from primitives. It needs no kernel of its own, and fuses with the product before it.

python examples/custom_function.py [DEVICE]
onnxgpu validate model.onnx --plugin examples/custom_function.py
"""

import sys

import numpy as np
import onnx

import onnxgpu
from onnxgpu import custom


def snake_in_numpy(x, *, frequency=1.0):
    return x + np.sin(frequency * x) ** 2 / frequency


@custom.function("com.example", "Snake", reference=snake_in_numpy)
def snake(x, *, frequency=1.0):
    def activate(value):
        wave = custom.math("sin", value * frequency)
        return value + wave * wave / frequency

    return custom.elementwise(activate, x)


def build_model():
    return onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21, "com.example": 1]>
        example (float[16, 64] x, float[64, 32] w) => (float[16, 32] y) {
            [product] h = MatMul(x, w)
            [snake] y = com.example.Snake<frequency = 2.0>(h)
        }""")


def main(device="auto"):
    random = np.random.default_rng(0)
    x, w = random.standard_normal((16, 64), np.float32), random.standard_normal((64, 32), np.float32)
    with onnxgpu.Session(build_model(), device=device, precision="fp32") as session:
        (y,) = session.run(None, {"x": x, "w": w})
        np.testing.assert_allclose(y, snake_in_numpy(x @ w, frequency=2.0), atol=1e-4)
        print(f"matches NumPy; launches: {session.statistics.launches}")


if __name__ == "__main__":
    main(*sys.argv[1:])
