"""Small models that between them launch every kernel family. Their sizes fill no tile, and wrap each ring of stages."""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes
import numpy as np
import onnx
from numpy.typing import DTypeLike, NDArray
from onnx import helper, numpy_helper

Arrays = Mapping[str, NDArray[Any]]

HALF, SINGLE, BRAIN = np.float16, np.float32, ml_dtypes.bfloat16
# The error allowed in an element, relative to its own size plus its tensor's typical one.
_FULL, _ELEVEN_BITS, _EIGHT_BITS = 1e-4, 1e-2, 6e-2
_MICROSOFT, _ML = "com.microsoft", "ai.onnx.ml"


@dataclass(frozen=True)
class Case:
    """A model with its inputs, and how a session is to run it."""

    name: str
    model: onnx.ModelProto
    feeds: Arrays
    tolerance: float = _FULL
    precision: str = "tf32"
    dynamic: tuple[str, ...] = ()  # the inputs whose first size is free
    is_for_each_tier: bool = False
    is_fed_from_device: bool = False
    is_large: bool = False  # it fills a GPU, which then takes its largest tiles; the host device leaves it out


def _floats(name: str, *shape: int, dtype: DTypeLike = SINGLE, scale: float = 1.0) -> dict[str, NDArray[Any]]:
    """Returns one normal random tensor under its name, which is also its seed."""
    return {name: (np.random.default_rng(zlib.crc32(name.encode())).normal(0, scale, shape)).astype(dtype)}


def _integers(name: str, *shape: int, dtype: DTypeLike, low: int = 0, high: int = 256) -> dict[str, NDArray[Any]]:
    return {name: np.random.default_rng(zlib.crc32(name.encode())).integers(low, high, shape).astype(dtype)}


def _node(op_type: str, inputs: str, outputs: str = "y", **attributes: Any) -> onnx.NodeProto:
    """Returns a node. Its names have spaces between them, and "-" leaves an input out."""
    return helper.make_node(op_type, [name.strip("-") for name in inputs.split()], outputs.split(), **attributes)


def _case(
    name: str,
    nodes: Sequence[onnx.NodeProto],
    feeds: Arrays,
    constants: Mapping[str, Any] | None = None,
    tolerance: float = _FULL,
    opset: int = 23,
    **settings: Any,
) -> Case:
    """Returns a case whose outputs are all the values that no node reads."""

    def declared(name: str, array: NDArray[Any]) -> onnx.ValueInfoProto:
        shape = ["rows", *array.shape[1:]] if name in settings.get("dynamic", ()) else array.shape
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), shape)

    read = {name for node in nodes for name in node.input}
    graph = helper.make_graph(
        nodes,
        name,
        [declared(*entry) for entry in feeds.items()],
        [helper.make_empty_tensor_value_info(x) for node in nodes for x in node.output if x not in read],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in (constants or {}).items()],
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid(_MICROSOFT, 1), helper.make_opsetid(_ML, 3)]
    return Case(name, helper.make_model(graph, opset_imports=opsets), feeds, tolerance, **settings)


def _linear(name: str, rows: int, dtype: DTypeLike, tolerance: float, columns: int = 200, **settings: Any) -> Case:
    constants = _floats("w", 840, columns, dtype=dtype, scale=0.03) | _floats("b", columns, dtype=dtype)
    nodes = [_node("MatMul", "x w", "p"), _node("Add", "p b", "s"), _node("Relu", "s")]
    return _case(name, nodes, _floats("x", rows, 840, dtype=dtype), constants, tolerance, **settings)


def _four_bits(name: str, rows: int, **settings: Any) -> Case:
    constants = _integers("w", 136, 20, 16, dtype=np.uint8) | _floats("scales", 136, 20, dtype=HALF, scale=0.01)
    product = _node("MatMulNBits", "x w scales", domain=_MICROSOFT, K=640, N=136, bits=4, block_size=32)
    return _case(name, [product], _floats("x", rows, 640, dtype=HALF), constants, _ELEVEN_BITS, **settings)


def _float8() -> Case:
    """Returns a product whose operands are both quantised in the graph. A scale of 2^-6 divides exactly."""
    nodes = [_node("QuantizeLinear", f"{x} scale zero", f"{x}_codes") for x in "xw"]
    nodes += [_node("DequantizeLinear", f"{x}_codes scale zero", f"{x}_rounded") for x in "xw"]
    constants = _floats("w", 840, 200, scale=0.03) | {"scale": SINGLE(2**-6), "zero": ml_dtypes.float8_e4m3fn(0)}
    nodes.append(_node("MatMul", "x_rounded w_rounded"))
    return _case("GEMM, float8", nodes, _floats("x", 150, 840), constants, _ELEVEN_BITS)


def _gate(name: str, rows: int, **settings: Any) -> Case:
    weights = _floats("gate", 256, 200, dtype=HALF, scale=0.06) | _floats("up", 256, 200, dtype=HALF, scale=0.06)
    nodes = [_node("MatMul", "x gate", "g"), _node("MatMul", "x up", "u"), _node("Gelu", "g", "a"), _node("Mul", "a u")]
    return _case(name, nodes, _floats("x", rows, 256, dtype=HALF), weights, _ELEVEN_BITS, **settings)


def _direct_convolutions(name: str, images: int, **settings: Any) -> Case:
    """Returns a stem with its pool, a layer of few channels, and a depthwise one with a global pool."""
    nodes = [
        _node("Conv", "x stem", "a", pads=[3] * 4, strides=[2, 2]),
        _node("MaxPool", "a", "b", kernel_shape=[3, 3], pads=[1] * 4, strides=[2, 2]),
        _node("Conv", "b narrow", "c", pads=[1] * 4),
        _node("Conv", "c wide", "d"),
        _node("Conv", "d each", pads=[1] * 4, group=72),
        _node("GlobalAveragePool", "y", "means"),
    ]
    shapes = {"stem": (40, 3, 7, 7), "narrow": (24, 40, 3, 3), "wide": (72, 24, 1, 1), "each": (72, 1, 3, 3)}
    weights = {x: _floats(x, *shape, dtype=HALF, scale=np.prod(shape[1:]) ** -0.5)[x] for x, shape in shapes.items()}
    return _case(name, nodes, _floats("x", images, 3, 83, 75, dtype=HALF), weights, _ELEVEN_BITS, **settings)


def _folded_norm() -> Case:
    weights = _floats("w", 224, 224, dtype=HALF, scale=0.06) | _floats("gain", 224, dtype=HALF)
    nodes = [_node("MatMul", "x w", "p"), _node("LayerNormalization", "p gain gain", "n"), _node("MatMul", "n w", "q")]
    nodes.append(_node("Add", "n q"))
    feeds = _floats("x", 530, 224, dtype=HALF)
    return _case("GEMM, folded norm", nodes, feeds, weights, _ELEVEN_BITS, is_for_each_tier=True)


def _conditioning() -> Case:
    """Returns three small perceptrons that shift a large product, whose layers each take one launch."""
    weights, nodes = _floats("w", 64, 64, dtype=HALF, scale=0.1), [_node("MatMul", "x w", "y0")]
    for i in range(3):
        weights |= _floats(f"a{i}", 64, 64, dtype=HALF, scale=0.1) | _floats(f"b{i}", 64, 64, dtype=HALF, scale=0.1)
        nodes += [_node("MatMul", f"t a{i}", f"h{i}"), _node("MatMul", f"h{i} b{i}", f"g{i}")]
        nodes.append(_node("Add", f"y{i} g{i}", f"y{i + 1}"))
    feeds = _floats("x", 90, 3, 64, dtype=HALF) | _floats("t", 3, 64, dtype=HALF)
    return _case("GEMM, conditioning", nodes, feeds, weights, _ELEVEN_BITS)


def _requantised() -> Case:
    """Returns an integer product with a residual, whose epilogue rounds and saturates. Its scales divide exactly."""
    feeds = _integers("x", 150, 200, dtype=np.uint8) | _integers("residual", 150, 128, dtype=np.uint8)
    constants = _integers("w", 200, 128, dtype=np.int8, low=-128, high=128)
    constants |= {"one": np.array(1, SINGLE), "step": np.array(512, SINGLE), "zero": np.array(77, np.uint8)}
    nodes = [_node("QLinearMatMul", "x one zero w one w_zero step zero", "sums")]
    nodes.append(_node("QLinearAdd", "sums one zero residual one zero one zero", domain=_MICROSOFT))
    return _case("GEMM, int8 to int8", nodes, feeds, constants | {"w_zero": np.array(0, np.int8)})


def _products() -> Iterator[Case]:
    yield _linear("GEMM, float16", 300, HALF, _ELEVEN_BITS, is_for_each_tier=True)
    yield _linear("GEMM, bfloat16, free rows", 77, BRAIN, _EIGHT_BITS, dynamic=("x",))
    yield _linear("GEMM, TF32, unaligned", 150, SINGLE, _ELEVEN_BITS, columns=131)
    yield _linear("GEMM, float32", 150, SINGLE, _FULL, precision="fp32")
    yield _linear("GEMM, few rows", 11, HALF, _ELEVEN_BITS)
    yield _linear("GEMM, large", 4100, HALF, _ELEVEN_BITS, columns=2056, is_large=True)
    feeds = _floats("x", 40, 9000, dtype=HALF) | _floats("w", 9000, 72, dtype=HALF, scale=0.01)
    yield _case("GEMM, long K, two inputs", [_node("MatMul", "x w")], feeds, None, _ELEVEN_BITS)
    weights = _integers("w", 328, 72, dtype=np.int8, low=-128, high=128)
    yield _case("GEMM, int8", [_node("MatMulInteger", "x w")], _integers("x", 70, 328, dtype=np.uint8), weights)
    yield _requantised()
    yield _float8()
    yield _four_bits("GEMM, 4-bit", 150, is_for_each_tier=True)
    yield _four_bits("GEMM, 4-bit, few rows", 3)
    yield _gate("GEMM, gated", 150, is_for_each_tier=True)
    yield _gate("GEMM, gated, few rows", 3)
    yield _folded_norm()
    yield _conditioning()

    images, pads = _floats("x", 2, 40, 19, 21, dtype=HALF), [1] * 4
    weights = _floats("w", 72, 40, 3, 3, dtype=HALF, scale=0.05)
    yield _case("convolution", [_node("Conv", "x w", pads=pads)], images, weights, _ELEVEN_BITS, is_for_each_tier=True)
    odd = _floats("w", 45, 40, 1, 1, dtype=HALF, scale=0.15) | _floats("v", 75, 45, 1, 1, dtype=HALF, scale=0.15)
    nodes = [_node("Conv", "x w", "c"), _node("Conv", "c v")]
    yield _case("convolution, odd channels", nodes, images, odd, _ELEVEN_BITS)
    images = _floats("x", 16, 40, 57, 55, dtype=HALF)
    yield _case("convolution, large", [_node("Conv", "x w", pads=pads)], images, weights, _ELEVEN_BITS, is_large=True)
    nodes = [_node("Transpose", "x", "t", perm=[0, 3, 1, 2]), _node("Conv", "t w", "c", group=24, pads=[3] * 4)]
    nodes.append(_node("Transpose", "c", perm=[0, 2, 3, 1]))
    images, weights = _floats("x", 2, 9, 13, 24, dtype=HALF), _floats("w", 24, 1, 7, 7, dtype=HALF, scale=0.1)
    yield _case("depthwise convolution", nodes, images, weights, _ELEVEN_BITS)
    yield _direct_convolutions("direct convolution", 2, is_for_each_tier=True)
    yield _direct_convolutions("direct convolution, large", 96, is_large=True)


def _attentions() -> Iterator[Case]:
    def heads(queries: int, keys: int, count: int = 2, size: int = 64, dtype: DTypeLike = HALF) -> Arrays:
        lengths = {"q": queries, "k": keys, "v": keys}
        return {x: _floats(x, 1, count, length, size, dtype=dtype)[x] for x, length in lengths.items()}

    plain, causal = [_node("Attention", "q k v")], [_node("Attention", "q k v", is_causal=1)]
    yield _case("attention", causal, heads(333, 333, 4), None, _ELEVEN_BITS, is_for_each_tier=True)
    yield _case("attention, short", plain, heads(100, 120, 6), None, _ELEVEN_BITS)
    yield _case("attention, float32", plain, heads(70, 150, dtype=SINGLE), precision="fp32")
    yield _case("attention, large", plain, heads(1100, 700, 24, 128), None, _ELEVEN_BITS, is_large=True)
    yield _case("attention, one query", plain, heads(1, 1100), None, _ELEVEN_BITS)
    ranged, feeds = [_node("Attention", "q k v - - - lengths")], {**heads(3, 300), "lengths": np.array([171])}
    yield _case("attention, key range", ranged, feeds, None, _ELEVEN_BITS, opset=24)

    for name, keys in ("linear attention", 8), ("linear attention, wide", 64):
        feeds = _floats("q", 1, 5, keys) | _floats("k", 1, 5, keys, scale=1 / keys) | _floats("v", 1, 5, 24)
        node = _node("LinearAttention", "q k v", "y state", q_num_heads=1, kv_num_heads=1, update_rule="linear")
        yield _case(name, [node], feeds, opset=27, precision="fp32")


def _experts() -> Iterator[Case]:
    choice: dict[str, Any] = {"domain": _MICROSOFT, "k": 2, "normalize_routing_weights": 1, "activation_type": "silu"}
    packed = _integers("up", 3, 96, 80, dtype=np.uint8) | _integers("down", 3, 160, 48, dtype=np.uint8)
    packed |= _floats("ups", 3, 96, dtype=HALF, scale=0.02) | _floats("downs", 3, 160, dtype=HALF, scale=0.02)
    node = _node("QMoE", "x logits up ups - down downs", expert_weight_bits=4, weights_prepacked=0, **choice)
    for name, tokens in ("experts, one token", 1), ("experts, many tokens", 100):
        feeds = _floats("x", tokens, 160, dtype=HALF) | _floats("logits", tokens, 3, dtype=HALF)
        yield _case(name, [node], feeds, packed, 2 * _ELEVEN_BITS)  # two products, and their rounded sum
    dense = _floats("up", 3, 96, 160, scale=0.1) | _floats("down", 3, 160, 96, scale=0.1)
    feeds, node = _floats("x", 9, 160) | _floats("logits", 9, 3), _node("MoE", "x logits up - down", **choice)
    yield _case("experts, float32", [node], feeds, dense, precision="fp32")


def _embedding_bags() -> Case:
    nodes = [
        _node("Gather", "starts bag", "first"),
        _node("Gather", "ends bag", "end"),
        _node("Slice", "rows first end", "own"),
        _node("ReduceSum", "own axes", "total"),
        _node("Identity", "goes", "goes_on"),
    ]
    inputs = [
        helper.make_tensor_value_info(*x, ())
        for x in (("bag", onnx.TensorProto.INT64), ("goes", onnx.TensorProto.BOOL))
    ]
    body = helper.make_graph(nodes, "bag", inputs, list(map(helper.make_empty_tensor_value_info, ("goes_on", "total"))))
    bounds = np.array([[0], [0], [3], [170], [201]])
    constants = {"bags": 4, "starts": bounds[:-1], "ends": bounds[1:], "axes": [0]}
    return _case("embedding bags", [_node("Loop", "bags -", body=body)], _floats("rows", 201, 20), constants)


def _rows_and_elements() -> Iterator[Case]:
    nodes = [_node("Transpose", "x", "t", perm=[0, 2, 1]), _node("Gelu", "t")]
    yield _case("map", nodes, _floats("x", 3, 70, 200, dtype=HALF), None, _ELEVEN_BITS)
    types = onnx.TensorProto.BFLOAT16, onnx.TensorProto.FLOAT8E4M3FN, onnx.TensorProto.INT8, onnx.TensorProto.DOUBLE
    yield _case("casts", [_node("Cast", "x", f"y{to}", to=to) for to in types], _floats("x", 1001, scale=20))
    yield _case("bit cast", [_node("BitCast", "x", to=onnx.TensorProto.INT16)], _floats("x", 301, dtype=HALF), opset=26)
    nodes = [_node("Softmax", "x"), _node("LayerNormalization", "x gain", "z")]
    yield _case("reduce", nodes, _floats("x", 30, 2050), _floats("gain", 2050))
    nodes = [_node("Transpose", "x", "t", perm=[0, 3, 1, 2]), _node("GroupNormalization", "t gain gain", num_groups=8)]
    images, gain = _floats("x", 2, 37, 41, 80, dtype=HALF), _floats("gain", 80, dtype=HALF)
    yield _case("group norm", nodes, images, gain, _ELEVEN_BITS)
    yield _case("group norm, small", nodes, _floats("x", 2, 7, 9, 80, dtype=HALF), gain, _ELEVEN_BITS)
    yield _case("group norm, long rows", nodes, _floats("x", 1, 83, 79, 80, dtype=HALF), gain, _ELEVEN_BITS)
    yield _case("scan", [_node("CumSum", "x axis")], _floats("x", 3, 7000), {"axis": 1})
    yield _embedding_bags()
    where = _integers("where", 300, 1, dtype=np.int64, high=7)
    feeds = _floats("x", 7, 3) | where | _floats("new", 300, 3)
    yield _case("scatter, sums", [_node("ScatterND", "x where new", reduction="add")], feeds)
    feeds = _integers("x", 8, 3, dtype=np.uint8, high=9) | where | _integers("new", 300, 3, dtype=np.uint8)
    yield _case("scatter, atomic", [_node("ScatterND", "x where new", reduction="max")], feeds)
    feeds = {x: _floats(x, size)[x] for x, size in zip("abcde", (9, 33, 4100, 17, 1000), strict=True)}
    copies = _case("copies", [_node("Neg", x, f"minus_{x}") for x in feeds], feeds)
    yield replace(copies, is_fed_from_device=True)


def _algorithms() -> Iterator[Case]:
    yield _case("sort", [_node("TopK", "x k", "y at")], _floats("x", 2, 2500), {"k": [300]})
    corners = _integers("corners", 1, 600, 2, dtype=SINGLE, high=40)["corners"]  # whole, so that no overlap is a tie
    feeds = {"boxes": np.concatenate([corners, corners + 4], axis=2)} | _floats("scores", 1, 2, 600)
    limits = {"most": [400], "overlap": np.array([0.42], SINGLE)}
    yield _case("non-maximum suppression", [_node("NonMaxSuppression", "boxes scores most overlap")], feeds, limits)
    yield _case("FFT", [_node("DFT", "x")], _floats("x", 3, 120, 2))
    matrices = {"x": _floats("x", 2, 40, 40, scale=0.05)["x"] + np.eye(40, dtype=SINGLE)}
    yield _case("determinant", [_node("Det", "x")], matrices)
    weights = _floats("w", 1, 4 * 70, 5) | _floats("r", 1, 4 * 70, 70, scale=0.1)
    layer = _node("LSTM", "x w r", "y h", hidden_size=70)
    yield _case("recurrent", [layer], _floats("x", 9, 2, 5), weights, precision="fp32", is_for_each_tier=True)
    weights = _floats("w", 1, 4 * 250, 5, scale=0.3) | _floats("r", 1, 4 * 250, 250, scale=0.06)
    layer = _node("LSTM", "x w r", "y h", hidden_size=250)
    yield _case("recurrent on tensor cores", [layer], _floats("x", 9, 3, 5), weights, _ELEVEN_BITS)


def _classical_models() -> Iterator[Case]:
    feeds, trees, branches = _floats("x", 700, 12), 40, 31
    tree, node = np.divmod(np.arange(trees * (2 * branches + 1)), 2 * branches + 1)  # complete trees, level by level
    is_leaf, numbers = node >= branches, _floats("numbers", len(node))["numbers"]
    lists = {
        "nodes_treeids": tree,
        "nodes_nodeids": node,
        "nodes_featureids": (tree + 5 * node) % 12,
        "nodes_modes": np.where(is_leaf, "LEAF", "BRANCH_LEQ"),
        "nodes_values": numbers,
        "nodes_truenodeids": ~is_leaf * (2 * node + 1),
        "nodes_falsenodeids": ~is_leaf * (2 * node + 2),
        "target_treeids": tree[is_leaf],
        "target_nodeids": node[is_leaf],
        "target_ids": tree[is_leaf] % 3,
        "target_weights": numbers[is_leaf],
    }
    forest = {name: values.tolist() for name, values in lists.items()}
    yield _case("forest", [_node("TreeEnsembleRegressor", "x", domain=_ML, n_targets=3, **forest)], feeds)

    counts = {"support_vectors": 6 * 12, "coefficients": 2 * 6, "rho": 3, "prob_a": 3, "prob_b": 3}
    machine = {name: _floats(name, count, scale=0.3)[name].tolist() for name, count in counts.items()}
    machine |= {"classlabels_ints": [0, 1, 2], "vectors_per_class": [2, 2, 2], "kernel_params": [1.0, 0.0, 1.0]}
    classifier = _node("SVMClassifier", "x", "label y", domain=_ML, kernel_type="LINEAR", **machine)
    # Its probabilities come from an iteration that stops at a threshold.
    yield _case("support vector machine", [classifier], _floats("x", 50, 12), None, _ELEVEN_BITS, precision="fp32")


def all_cases() -> list[Case]:
    return [*_rows_and_elements(), *_products(), *_attentions(), *_experts(), *_algorithms(), *_classical_models()]
