"""The networks whose layers are timed: the zoo's architectures and others, as ONNX nodes with random weights."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np
import onnx
from onnx import helper, numpy_helper

from models.cells import STANDARD_CELLS, Feeds

LAYERS = 4  # of a transformer: enough that its weights do not stay in L2, as a whole model's do not


class Network:
    """A graph under construction. Each method adds nodes and returns the name of their result."""

    def __init__(self, batch: int, dtype: str) -> None:
        self.batch, self.dtype = batch, dtype
        self.feeds: Feeds = {}
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []
        self._random = np.random.default_rng(0)

    def node(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        self._nodes.append(helper.make_node(op_type, inputs, [name := f"t{len(self._nodes)}"], **attributes))
        return name

    def input(self, *shape: int) -> str:
        name = f"x{len(self.feeds)}"
        self.feeds[name] = self._random.standard_normal((self.batch, *shape), np.float32).astype(self.dtype)
        return name

    def constant(self, value: Any, dtype: str | None = None) -> str:
        name = f"c{len(self._constants)}"
        self._constants.append(numpy_helper.from_array(np.asarray(value, dtype or self.dtype), name))
        return name

    def weight(self, *shape: int, fan_in: int = 100, mean: float = 0.0) -> str:
        """Values repeat, since drawing them all would take longer than timing the layer."""
        values = self._random.normal(mean, fan_in**-0.5, 4099).astype(self.dtype)
        return self.constant(np.resize(values, shape))

    def reshape(self, x: str, *shape: int) -> str:
        return self.node("Reshape", x, self.constant(shape, "int64"))

    def conv(self, x: str, inputs: int, outputs: int, size: int = 1, stride: int = 1, groups: int = 1) -> str:
        kernel = self.weight(outputs, inputs // groups, size, size, fan_in=2 * inputs // groups * size**2)
        pads = [size // 2 * (size % 2)] * 4
        return self.node("Conv", x, kernel, self.weight(outputs), pads=pads, strides=[stride] * 2, group=groups)

    def linear(self, x: str, inputs: int, outputs: int) -> str:
        return self.node(
            "Add", self.node("MatMul", x, self.weight(inputs, outputs, fan_in=inputs)), self.weight(outputs)
        )

    def norm(self, x: str, width: int) -> str:
        return self.node("LayerNormalization", x, self.weight(width, mean=1.0), self.weight(width))

    def attention(self, x: str, width: int) -> str:
        query, key, value = (
            self.node("Transpose", self.reshape(self.linear(x, width, width), 0, 0, -1, 64), perm=order)
            for order in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
        )
        scores = self.node("Mul", self.node("MatMul", query, key), self.constant(0.125))
        mixed = self.node("MatMul", self.node("Softmax", scores, axis=-1), value)
        return self.linear(self.reshape(self.node("Transpose", mixed, perm=[0, 2, 1, 3]), 0, 0, -1), width, width)

    def transformer(self, x: str, width: int, hidden: int, norms_first: bool, gelu: str = "none") -> str:
        def perceptron(x: str, width: int) -> str:
            return self.linear(self.node("Gelu", self.linear(x, width, hidden), approximate=gelu), hidden, width)

        for block in (self.attention, perceptron) * LAYERS:
            x = self.node("Add", x, block(self.norm(x, width) if norms_first else x, width))
            x = x if norms_first else self.norm(x, width)
        return x

    def classifier(self, x: str, width: int) -> str:
        return self.linear(self.node("Flatten", self.node("GlobalAveragePool", x)), width, 1000)

    def model(self, output: str) -> bytes:
        element = helper.np_dtype_to_tensor_dtype(np.dtype(self.dtype))
        inputs = [helper.make_tensor_value_info(name, element, x.shape) for name, x in self.feeds.items()]
        outputs = [helper.make_tensor_value_info(output, element, None)]
        graph = helper.make_graph(self._nodes, "network", inputs, outputs, self._constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=9).SerializeToString()


class QuantisedNetwork(Network):
    """In Q/DQ form. Convolutions are in int8, as onnxruntime's quantiser writes them, and linear layers in float8."""

    def __init__(self, batch: int, dtype: str) -> None:
        super().__init__(batch, "float32" if dtype == "int8" else "float16")
        self._code_type = "int8" if dtype == "int8" else np.dtype(ml_dtypes.float8_e4m3fn).name
        self._rounded: dict[str, str] = {}

    def rounded(self, x: str, scale: Any = 0.03) -> str:
        if x not in self._rounded:
            parameters = self.constant(scale), self.constant(np.zeros_like(scale), self._code_type)
            y = super().node(
                "DequantizeLinear", super().node("QuantizeLinear", x, *parameters, axis=0), *parameters, axis=0
            )
            self._rounded[x] = self._rounded[y] = y
        return self._rounded[x]

    def node(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        weights = [x for x in self._constants if op_type in ("Conv", "MatMul") and x.name == inputs[1]]
        if weights:
            scale = np.linspace(0.002, 0.003, weights[0].dims[0]) if op_type == "Conv" else 0.002
            inputs = self.rounded(inputs[0]), self.rounded(inputs[1], scale), *inputs[2:]
        result = super().node(op_type, *inputs, **attributes)
        return self.rounded(result) if self._code_type == "int8" and op_type in ("Conv", "Relu", "MaxPool") else result


def _resnet50(n: Network) -> str:
    x, channels = n.node("Relu", n.conv(n.input(3, 224, 224), 3, 64, 7, 2)), 64
    x = n.node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for width, blocks, first_stride in (64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2):
        for stride in first_stride, *[1] * (blocks - 1):
            y = n.node("Relu", n.conv(x, channels, width))
            y = n.conv(n.node("Relu", n.conv(y, width, width, 3, stride)), width, 4 * width)
            shortcut = x if channels == 4 * width else n.conv(x, channels, 4 * width, 1, stride)
            x, channels = n.node("Relu", n.node("Add", y, shortcut)), 4 * width
    return n.classifier(x, channels)


def _mobilenet_v2(n: Network) -> str:
    def relu6(x: str) -> str:
        return n.node("Clip", x, n.constant(0), n.constant(6))

    x, channels = relu6(n.conv(n.input(3, 224, 224), 3, 32, 3, 2)), 32
    stages = (16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)
    for width, blocks, first_stride in stages:
        for stride in first_stride, *[1] * (blocks - 1):
            hidden = channels if width == 16 else 6 * channels
            y = x if hidden == channels else relu6(n.conv(x, channels, hidden))
            y = n.conv(relu6(n.conv(y, hidden, hidden, 3, stride, hidden)), hidden, width)
            x, channels = n.node("Add", x, y) if channels == width else y, width
    return n.classifier(relu6(n.conv(x, channels, 1280)), 1280)


def _encoder(n: Network, tokens: int, width: int) -> str:
    return n.transformer(n.norm(n.input(tokens, width), width), width, 4 * width, norms_first=False)


def _vit_b_16(n: Network) -> str:
    patches = n.node("Transpose", n.reshape(n.conv(n.input(3, 224, 224), 3, 768, 16, 16), 0, 0, -1), perm=[0, 2, 1])
    x = n.node("Concat", n.input(1, 768), patches, axis=1)
    return n.norm(n.transformer(x, 768, 3072, norms_first=True), 768)


def _gpt2(n: Network) -> str:
    x = n.transformer(n.input(128, 768), 768, 3072, norms_first=True, gelu="tanh")
    return n.node("MatMul", n.norm(x, 768), n.weight(768, 50257, fan_in=768))


def _unet(n: Network) -> str:
    """The contracting half: 3x3 convolutions of large feature maps."""
    x, channels = n.input(32, 128, 128), 32
    for width in 64, 160, 320, 640:
        x = n.node("Relu", n.conv(n.node("Relu", n.conv(x, channels, width, 3)), width, width, 3))
        x, channels = n.node("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2]), width
    return x


def _activation_products(n: Network) -> str:
    """Batched products of two computed operands, with the second one in either order."""
    x, y = n.input(1024, 256), n.input(1024, 256)
    scores = n.node("MatMul", n.node("Tanh", x), n.node("Transpose", n.node("Tanh", y), perm=[0, 2, 1]))
    return n.node("MatMul", n.node("Mul", scores, n.constant(1 / math.sqrt(256))), y)


_BUILDERS: dict[str, Callable[[Network], str]] = {
    "resnet50": _resnet50,
    "mobilenet_v2": _mobilenet_v2,
    "bert": partial(_encoder, tokens=128, width=768),
    "vit_b_16": _vit_b_16,
    "gpt2": _gpt2,
    "minilm": partial(_encoder, tokens=48, width=384),
    "bert_large": partial(_encoder, tokens=384, width=1024),
    "long_encoder": partial(_encoder, tokens=1370, width=768),
    "unet": _unet,
    "activation_products": _activation_products,
}
ZOO = tuple(str(cell) for cell in STANDARD_CELLS if cell.name in _BUILDERS)
OTHERS = (
    *("minilm:1:float16", "minilm:16:float32", "bert_large:4:float16"),
    *("long_encoder:4:float16", "unet:2:float16", "activation_products:8:float16"),
)


def build(name: str) -> tuple[bytes, Feeds]:
    """Returns the model and the inputs of a network that is named as ARCHITECTURE:BATCH:TYPE."""
    architecture, batch, dtype = name.split(":")
    network = (QuantisedNetwork if dtype in ("int8", "float8") else Network)(int(batch), dtype)
    return network.model(_BUILDERS[architecture](network)), network.feeds
