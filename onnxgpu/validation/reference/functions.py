"""A call of one of the model's own functions, as a graph."""

from collections.abc import Iterable, Iterator, Mapping

import onnx


def function_body(function: onnx.FunctionProto, call: onnx.NodeProto) -> onnx.GraphProto:
    """A copy of the function's nodes, with the call's attributes in place of the references to them."""
    body = onnx.GraphProto(
        node=function.node,
        input=[onnx.ValueInfoProto(name=name) for name in function.input],
        output=[onnx.ValueInfoProto(name=name) for name in function.output],
    )
    _bind(body.node, {attribute.name: attribute for attribute in [*function.attribute_proto, *call.attribute]})
    return body


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def _bind(nodes: Iterable[onnx.NodeProto], arguments: Mapping[str, onnx.AttributeProto]) -> None:
    for node in nodes:
        for graph in subgraphs(node):
            _bind(graph.node, arguments)
        for position, attribute in reversed(list(enumerate(node.attribute))):
            if attribute.ref_attr_name in arguments:
                name = attribute.name
                attribute.CopyFrom(arguments[attribute.ref_attr_name])
                attribute.name = name
            elif attribute.ref_attr_name:
                del node.attribute[position]
