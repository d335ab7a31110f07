"""Builds the layers of transformers in the spellings that exporters use, around one input `x` of tokens."""

import ml_dtypes
import numpy as np
from onnx import helper

from tests.support.graphs import model_of, node, random

HALF = np.float16
ROTARY_SPELLINGS = ("rotate half", "two halves", "stacked", "complex", "operator", "operator, interleaved")
NORM_SPELLINGS = ("layer", "layer, spelled out", "rms", "rms, spelled out", "rms, one plus")


class Layers:
    """A graph under construction. Each method adds nodes and returns the name of their result."""

    def __init__(self, tokens, width=64, batch=1, dtype=HALF, bits=None):
        self.tokens, self.width, self.dtype, self.bits = tokens, width, dtype, bits
        self.nodes, self.constants, self.free = [], {}, {}
        self.feeds = {"x": random(batch, tokens, width, dtype=dtype)}
        self.free["x"] = ["batch", "tokens", width]

    def add(self, op_type, *inputs, outputs=1, **attributes):
        names = [f"t{len(self.nodes)}_{i}" for i in range(outputs)]
        self.nodes.append(node(op_type, " ".join(inputs), " ".join(names), name=names[0], **attributes))
        return names[0] if outputs == 1 else names

    def constant(self, value, dtype=np.int64):
        self.constants[name := f"c{len(self.constants)}"] = np.asarray(value, dtype)
        return name

    def weight(self, *shape, scale=1.0, mean=0.0):
        return self.constant(mean + random(*shape, seed=len(self.constants), scale=scale), self.dtype)

    def cast(self, x, dtype):
        return self.add("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def reshape(self, x, *shape):
        return self.add("Reshape", x, self.constant(shape))

    def slice(self, x, start, stop, step=1, axis=-1):
        return self.add("Slice", x, *(self.constant([value]) for value in (start, stop, axis, step)))

    def linear(self, x, depth, columns, has_bias=True):
        if self.bits:
            draw = np.random.default_rng(len(self.constants))
            codes = self.constant(draw.integers(-7, 8, (depth, columns)), ml_dtypes.int4)
            scales = self.weight(depth // 32, columns, scale=0.02 * depth**-0.5, mean=0.25 * depth**-0.5)
            weights = self.add("DequantizeLinear", codes, scales, axis=0, block_size=32)
        else:
            weights = self.weight(depth, columns, scale=depth**-0.5)
        product = self.add("MatMul", x, weights)
        return self.add("Add", product, self.weight(columns, scale=0.3)) if has_bias else product

    def gate(self, x, spelling="two products", hidden=96, has_bias=True):
        if spelling == "two products":
            gate, up = (self.linear(x, self.width, hidden, has_bias) for _ in range(2))
        elif spelling == "split":
            up, gate = self.add(
                "Split", self.linear(x, self.width, 2 * hidden, has_bias), outputs=2, axis=-1, num_outputs=2
            )
        else:
            both = self.linear(x, self.width, 2 * hidden, has_bias)
            gate, up = (self.slice(both, start, 2 * hidden, 2) for start in (0, 1))
        return self.add("Mul", self.add("Mul", gate, self.add("Sigmoid", gate)), up)

    def gated_mlp(self, x, spelling="two products", hidden=96, has_bias=True):
        return self.linear(self.gate(x, spelling, hidden, has_bias), hidden, self.width)

    def mlp(self, x, hidden=128):
        return self.linear(self.add("Gelu", self.linear(x, self.width, hidden)), hidden, self.width)

    def _table(self, name, width):
        """An input with a row for each token, as cosines and sines are where a model computes them."""
        self.feeds[name], self.free[name] = (
            np.cos(random(self.tokens, width, seed=len(name))).astype(self.dtype),
            ["tokens", width],
        )
        return name

    def rotary(self, x, spelling, size):
        """Turns `size` features of [batch, heads, tokens, features]. Only the operator takes fewer than all."""
        is_whole = spelling in ("rotate half", "stacked")
        cos, sin = (self._table(name, size if is_whole else size // 2) for name in ("cos", "sine"))
        if "operator" in spelling:
            cos, sin = (self.add("Unsqueeze", table, self.constant([0])) for table in (cos, sin))
            return self.add(
                "RotaryEmbedding", x, cos, sin, interleaved=int("inter" in spelling), rotary_embedding_dim=size
            )
        is_halved = spelling in ("rotate half", "two halves")
        parts = ((0, size // 2), (size // 2, size)) if is_halved else ((0, size, 2), (1, size, 2))
        a, b = (self.slice(x, *part) for part in parts)

        def joined(*both):
            if is_halved:
                return self.add("Concat", *both, axis=-1)
            stacked = self.add("Concat", *(self.add("Unsqueeze", y, self.constant([-1])) for y in both), axis=-1)
            return self.reshape(stacked, 0, 0, 0, size)

        if is_whole:
            return self.add("Add", self.add("Mul", x, cos), self.add("Mul", joined(self.add("Neg", b), a), sin))
        first = self.add("Sub", self.add("Mul", a, cos), self.add("Mul", b, sin))
        return joined(first, self.add("Add", self.add("Mul", b, cos), self.add("Mul", a, sin)))

    def attention(self, x, turn=lambda heads: heads, size=32, counts=(2, 1, 1), is_packed=False, head_norm=None):
        widths = [count * size for count in counts]
        if is_packed:
            parts = self.add(
                "Split", self.linear(x, self.width, sum(widths)), self.constant(widths), outputs=3, axis=-1
            )
        else:
            parts = [self.linear(x, self.width, width) for width in widths]
        parts = [self.reshape(part, 0, 0, -1, size) for part in parts]
        parts[:2] = (self.norm(part, head_norm, size) if head_norm else part for part in parts[:2])
        query, key, value = (self.add("Transpose", part, perm=[0, 2, 1, 3]) for part in parts)
        mixed = self.add("Transpose", self.add("Attention", turn(query), turn(key), value), perm=[0, 2, 1, 3])
        return self.linear(self.reshape(mixed, 0, 0, -1), widths[0], self.width)

    def norm(self, x, spelling="layer", width=None, gain=None, epsilon=1e-5):
        width = width or self.width
        gain = (
            self.weight(width, scale=0.2, mean=float(spelling != "rms, one plus"))
            if gain is None
            else self.constant(gain, self.dtype)
        )
        if spelling == "layer":
            return self.add("LayerNormalization", x, gain, self.weight(width, scale=0.3), epsilon=epsilon)
        if spelling == "rms":
            return self.add("RMSNormalization", x, gain, epsilon=epsilon)
        last, wide = self.constant([-1]), self.cast(x, np.float32)
        if spelling == "layer, spelled out":
            wide = self.add("Sub", wide, self.add("ReduceMean", wide, last))
        variance = self.add("ReduceMean", self.add("Pow", wide, self.constant(2, np.float32)), last)
        root = self.add("Sqrt", self.add("Add", variance, self.constant(epsilon, np.float32)))
        if spelling == "layer, spelled out":
            scaled = self.add("Mul", self.cast(self.add("Div", wide, root), self.dtype), gain)
            return self.add("Add", scaled, self.weight(width, scale=0.3))
        standard = self.add("Mul", wide, self.add("Reciprocal", root))
        if spelling == "rms, spelled out":
            return self.add("Mul", gain, self.cast(standard, self.dtype))
        factor = self.add("Add", self.constant(1, np.float32), self.cast(gain, np.float32))
        return self.cast(self.add("Mul", standard, factor), self.dtype)

    def model(self, *outputs):
        """Returns the model and its inputs."""
        return model_of(self.nodes, self.feeds, self.constants, " ".join(outputs), 23, self.free), self.feeds
