"""Layers in Q/DQ form, between which only bytes should pass. Scales are powers of two, so that codes are exact."""

import re

import numpy as np
import pytest

from onnxgpu.inspection import inspect
from tests.planner.test_quantized_products import E4M3, codes
from tests.support.graphs import check, model_of, node, random
from tests.support.plans import plan_for
from tests.support.tiles import implicit_gemms

pytestmark = pytest.mark.usefixtures("tensor_cores")


class Layers:
    """A graph under construction, whose input is the codes `x`."""

    def __init__(self, x, zero):
        self.feeds, self.nodes, self.constants, self.zero = {"x": x}, [], {}, zero
        self.input = self.add(
            "DequantizeLinear", "x", self.constant(np.float32(1 / 32)), self.constant(x.dtype.type(0))
        )

    def constant(self, value):
        self.constants[name := f"c{len(self.constants)}"] = value
        return name

    def add(self, op_type, *inputs, **attributes):
        self.nodes.append(node(op_type, " ".join(inputs), name := f"t{len(self.nodes)}", **attributes))
        return name

    def quantised(self, x, scale=1 / 16):
        return self.add("QuantizeLinear", x, self.constant(np.float32(scale)), self.constant(self.zero))

    def rounded(self, x, scale=1 / 16):
        parameters = self.constant(np.float32(scale)), self.constant(self.zero)
        return self.add("DequantizeLinear", self.quantised(x, scale), *parameters)

    def conv(self, x, inputs, outputs, size=1, **attributes):
        weights = np.roll(codes(np.int8, outputs, inputs, size, size), len(self.nodes))
        weights = self.add("DequantizeLinear", self.constant(weights), self.constant(np.float32(2.0 ** -(9 + size))))
        return self.add("Conv", x, weights, **{"pads": [size // 2] * 4} | attributes)

    def case(self, last):
        return model_of(self.nodes, self.feeds, self.constants, self.quantised(last)), self.feeds


def residual_block(zero):
    n = Layers(codes(np.int8, 2, 32, 6, 7), zero)
    x = n.rounded(n.add("Relu", n.rounded(n.conv(n.input, 32, 32))))
    shortcut, y = n.rounded(n.conv(x, 32, 64)), n.rounded(n.conv(n.rounded(n.conv(x, 32, 32, 3)), 32, 64))
    return n.case(n.add("Relu", n.add("Add", y, shortcut)))


def split_block(zero):
    """Half of a layer's channels go through another, and all are joined on another scale, as in YOLO."""
    n = Layers(codes(np.int8, 1, 32, 6, 7), zero)
    whole = n.rounded(n.conv(n.input, 32, 64))
    ranges = ([n.constant(np.array([x])) for x in (start, start + 32, 1)] for start in (0, 32))
    left, right = (n.rounded(n.add("Slice", whole, *each)) for each in ranges)
    joined = n.add("Concat", left, right, n.conv(right, 32, 32, 3), axis=1)
    return n.case(n.conv(n.rounded(joined, 1 / 8), 96, 32))


def stored_types(model, feeds):
    """Returns the types that each launch writes, for an H100."""
    launches = plan_for(model, feeds, "sm_90a").launches
    return [set(re.findall(r"^  (\w+)\* buffer", x.kernel.source, re.MULTILINE)) for x in launches]


@pytest.mark.parametrize("zero", [np.int8(0), np.int8(-128), np.uint8(128), np.uint8(77)], ids=repr)
@pytest.mark.parametrize("block", [residual_block, split_block])
@implicit_gemms()
def test_each_convolution_is_one_launch_that_stores_bytes(block, zero):
    copy_to_channels_last, *others = stored_types(*block(zero))
    assert len(others) == sum(x.op_type == "Conv" for x in block(zero)[0].graph.node)
    assert set.union(copy_to_channels_last, *others) <= {"int8", "uint8"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("block", "zero"), [(residual_block, np.int8(-128)), (split_block, np.uint8(77)), (split_block, np.uint8(128))]
)
def test_blocks_give_the_references_codes(device, block, zero):
    check(*block(zero), device)


@pytest.mark.slow
@pytest.mark.parametrize(
    "window",
    [
        {"size": 3, "pads": [1, 0, 2, 1]},
        {"size": 5, "pads": [4, 3, 0, 4], "strides": [2, 3]},
        {"size": 3, "pads": [2] * 4, "dilations": [6, 2]},
    ],
    ids=str,
)
@pytest.mark.parametrize("channels", [3, 32])
def test_padding_stands_for_the_zero_point_at_every_kind_of_border(device, window, channels):
    n = Layers(codes(np.int8, 1, channels, 11, 13), np.int8(-45))
    check(*n.case(n.conv(n.rounded(n.input), channels, 8, **window)), device)


def attention_of(feeds, nodes, constants):
    return model_of(
        [*nodes, node("Attention", "q k v", "y", q_num_heads=2, kv_num_heads=2)], feeds, constants, opset=23
    )


def float8_projections():
    """Each has a scale of its own, the keys have no bias, and a Cast follows each dequantiser, as from ModelOpt."""
    feeds, constants, nodes = {"x": random(1, 40, 64, dtype=np.float16)}, {"zero": E4M3(0)}, []
    for number, name in enumerate(["x", "wq", "wk", "wv"]):
        constants[f"{name}_scale"] = np.float32(2.0 ** -(5 + number))
        constants |= {name: random(64, 64, seed=number, scale=0.1, dtype=np.float16)} if number else {}
        nodes += [
            node("Cast", name, f"{name}_wide", to=1),
            node("QuantizeLinear", f"{name}_wide {name}_scale zero", f"{name}_codes"),
            node("DequantizeLinear", f"{name}_codes {name}_scale zero", f"{name}_real"),
            node("Cast", f"{name}_real", f"{name}_half", to=10),
        ]
    constants |= {f"{name}_bias": random(64, seed=ord(name), dtype=np.float16) for name in "qv"}
    nodes += [node("MatMul", f"x_half w{name}_half", name if name == "k" else f"{name}_sums") for name in "qkv"]
    nodes += [node("Add", "q_sums q_bias", "q"), node("Add", "v_bias v_sums", "v")]
    return attention_of(feeds, nodes, constants), feeds


def dynamic_projections():
    feeds, constants = {"x": random(1, 40, 64)}, {}
    nodes = [node("DynamicQuantizeLinear", "x", "codes scale zero")]
    for number, name in enumerate("qkv"):
        constants[f"w{name}"] = np.roll(codes(np.int8, 64, 64), number)
        constants[f"{name}_scales"] = abs(random(64, seed=number, scale=0.002))
        nodes += [
            node("MatMulInteger", f"codes w{name} zero", f"{name}_sums"),
            node("Cast", f"{name}_sums", f"{name}_wide", to=1),
            node("Mul", f"scale {name}_scales", f"{name}_factors"),
            node("Mul", f"{name}_wide {name}_factors", name),
        ]
    return attention_of(feeds, nodes, constants), feeds


@pytest.mark.slow
@pytest.mark.parametrize("build", [float8_projections, dynamic_projections])
def test_quantised_projections_are_one_launch_with_their_scales(device, build):
    launches = inspect(*build(), arch="sm_90").plan.launches
    assert [x.kernel for x in launches[1:]] == ["wgmma", "attention"]
    assert re.search(r"\.[fs]32\.(e4m3|u8)", plan_for(*build(), "sm_90a").launches[1].kernel.source)
    check(*build(), device, 8e-3, precision="tf32")
