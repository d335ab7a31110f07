"""Keeps ONNX Runtime's 8-bit products exact.

On x86 processors without VNNI, its uint8 by int8 products saturate at 16 bits. Its own remedy,
`session.x64quantprecision`, is a graph optimisation and does nothing while those are off. Adding 128 to the weights
and to their zero point gives the same product in uint8 by uint8, which does not saturate.
"""

from collections.abc import Iterator, Mapping

import onnx
from onnx import TensorProto, helper

from onnxgpu.validation.reference.functions import subgraphs

# Operator -> the input positions of each of its weights and that weight's zero point.
_WEIGHTS = {
    "ConvInteger": [(1, 3)],
    "DynamicQuantizeLSTM": [(1, 9), (2, 11)],
    "DynamicQuantizeMatMul": [(1, 3)],
    "MatMulInteger": [(1, 3)],
    "MatMulIntegerToFloat": [(1, 5)],
    "QAttention": [(1, 7)],
    "QGemm": [(3, 5)],
    "QLinearConv": [(3, 5)],
    "QLinearMatMul": [(3, 5)],
}


def with_unsigned_weights(model: onnx.ModelProto) -> onnx.ModelProto:
    """An equivalent copy, or the model itself if it has no 8-bit product."""
    if not _has_product(model.graph):
        return model
    typed = onnx.shape_inference.infer_shapes(model)
    _rewrite(typed.graph, {})
    return typed


def _has_product(graph: onnx.GraphProto) -> bool:
    return any(node.op_type in _WEIGHTS or any(map(_has_product, subgraphs(node))) for node in graph.node)


def _rewrite(graph: onnx.GraphProto, outer_types: Mapping[str, int]) -> None:
    types = {
        **outer_types,
        **{info.name: info.type.tensor_type.elem_type for info in [*graph.output, *graph.value_info, *graph.input]},
        **{tensor.name: tensor.data_type for tensor in graph.initializer},
    }
    for position, node in reversed(list(enumerate(graph.node))):
        for inner in subgraphs(node):
            _rewrite(inner, types)
        for weight, zero_point in _WEIGHTS.get(node.op_type, ()):
            if types.get(node.input[weight]) == TensorProto.INT8 != types.get(node.input[0]):
                node.input.extend([""] * (zero_point + 1 - len(node.input)))
                for added in reversed([*_shift_input(node, weight), *_shift_input(node, zero_point)]):
                    graph.node.insert(position, added)


def _shift_input(node: onnx.NodeProto, position: int) -> Iterator[onnx.NodeProto]:
    """Points the input at its value plus 128 as uint8, and yields the nodes that compute it. Absent means 0."""
    source = node.input[position]
    target = node.input[position] = f"{next(filter(None, node.output))}/unsigned/{position}"
    total = f"{target}/offset"
    yield helper.make_node("Constant", [], [total], value=helper.make_tensor("", TensorProto.INT32, [], [128]))
    if source:
        yield helper.make_node("Cast", [source], [f"{target}/wide"], to=TensorProto.INT32)
        yield helper.make_node("Add", [f"{target}/wide", total], [f"{target}/sum"])
        total = f"{target}/sum"
    yield helper.make_node("Cast", [total], [target], to=TensorProto.UINT8)
