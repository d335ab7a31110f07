"""Writes the demo model: a small image classifier with seeded weights and a free batch dimension."""

import argparse
from pathlib import Path

import onnx
from onnx import TensorProto, helper

from models import FILES
from models.layers import WIDTH, Layers

SIDE, CLASSES = 32, 10


def build(seed: int = 0) -> onnx.ModelProto:
    layers = Layers(seed)
    x = layers.node("Relu", "stem.relu", layers.convolution("stem", "image", 3, WIDTH, stride=2))
    x = layers.node("MaxPool", "pool", x, kernel_shape=[2, 2], strides=[2, 2])

    branch = layers.node("Relu", "block.relu", layers.convolution("block.first", x, WIDTH, WIDTH))
    branch = layers.convolution("block.second", branch, WIDTH, WIDTH)
    x = layers.node("Relu", "block.out", layers.node("Add", "block.residual", x, branch))

    x = layers.node("Transpose", "tokens", layers.reshape("pixels", x, 0, WIDTH, -1), perm=[0, 2, 1])
    x = layers.node("Add", "attention.residual", x, layers.attention("attention", layers.layer_norm("norm", x)))

    x = layers.node("ReduceMean", "average", layers.layer_norm("head.norm", x), axes=[1], keepdims=0)
    layers.node("Softmax", "probabilities", layers.linear("head", x, CLASSES), axis=-1)

    image = helper.make_tensor_value_info("image", TensorProto.FLOAT, ["batch", 3, SIDE, SIDE])
    probabilities = helper.make_tensor_value_info("probabilities", TensorProto.FLOAT, ["batch", CLASSES])
    return layers.model("demo", [image], [probabilities])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m models.demo", description=__doc__)
    parser.add_argument("path", nargs="?", type=Path, default=FILES / "demo.onnx")
    path = parser.parse_args().path
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(build().SerializeToString())
    print(f"wrote {path}")


if __name__ == "__main__":
    main()
