"""Measures a model as it will be once its functions are inlined. A few lines of calls can stand for billions."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import onnx
from onnx import AttributeProto

from onnxgpu.errors import ModelError
from onnxgpu.loader import limits
from onnxgpu.loader.functions import Functions, subgraphs

_NAME_BYTES = 64  # that a name or an attribute takes besides its text
_TENSORS = (AttributeProto.TENSOR, AttributeProto.TENSORS, AttributeProto.SPARSE_TENSOR, AttributeProto.SPARSE_TENSORS)


def check_expansion(graph: onnx.GraphProto, functions: Functions) -> None:
    """Takes time in proportion to the file."""
    count = _count_nodes(graph, 0, 0)
    if functions:
        measure, total = _Measure(functions), _Size()
        for node in graph.node:
            if functions.called_by(node) is not None or any(subgraphs(node.attribute)):
                total.add(measure.node(node, 0))
                count -= 1 + sum(_count_nodes(inner, 0, 1) for inner in subgraphs(node.attribute))
        limits.check_node_count(count + total.nodes)
        limits.check_inlined_bytes(total.nbytes)


def _count_nodes(graph: onnx.GraphProto, count: int, depth: int) -> int:
    limits.check_nesting(depth)
    count += len(graph.node)
    limits.check_node_count(count)
    for node in graph.node:
        if attributes := node.attribute:
            for inner in subgraphs(attributes):
                count = _count_nodes(inner, count, depth + 1)
    return count


@dataclass
class _Size:
    nodes: int = 0
    names: int = 0  # each of which gains a prefix from every call around it
    nbytes: int = 0
    references: Counter[str] = field(default_factory=Counter)  # how often each attribute of the function is used

    @classmethod
    def of_names(cls, names: Sequence[str]) -> _Size:
        return cls(0, len(names), sum(map(len, names)) + len(names) * _NAME_BYTES)

    def add(self, other: _Size, times: int = 1) -> None:
        self.nodes += other.nodes * times
        self.names += other.names * times
        self.nbytes += other.nbytes * times
        for name, uses in other.references.items():
            self.references[name] += uses * times


class _Measure:
    def __init__(self, functions: Functions) -> None:
        self._functions = functions
        self._bodies: dict[int, _Size | None] = {}  # by identity; None while a function is being measured

    def node(self, node: onnx.NodeProto, depth: int) -> _Size:
        label = node.name or f"{node.op_type}_{limits.MAX_NODES}"
        size = _Size.of_names(
            [label, f"{node.domain}{node.op_type}", *node.input, *node.output, *(x.name for x in node.attribute)]
        )
        size.nodes = 1
        function = self._functions.called_by(node)
        body = None if function is None else self._body(function, depth + 1)
        for attribute in node.attribute:
            size.add(self._attribute(attribute, depth), 1 if body is None else body.references[attribute.name])
        if body is not None:
            size.add(_Size(body.nodes, body.names, body.nbytes + body.names * (len(label) + 1)))
        return size

    def _nodes(self, nodes: Iterable[onnx.NodeProto], names: Sequence[str], depth: int) -> _Size:
        limits.check_nesting(depth)
        size = _Size.of_names(names)
        for node in nodes:
            size.add(self.node(node, depth))
        return size

    def _attribute(self, attribute: AttributeProto, depth: int) -> _Size:
        if attribute.ref_attr_name:
            return _Size(references=Counter([attribute.ref_attr_name]))
        if attribute.type in _TENSORS:  # which all calls share
            return _Size(nbytes=_NAME_BYTES * (len(attribute.tensors) + len(attribute.sparse_tensors)))
        if attribute.type not in (AttributeProto.GRAPH, AttributeProto.GRAPHS):
            return _Size(nbytes=8 * attribute.ByteSize())  # an integer may take one byte in the file
        size = _Size()
        for graph in subgraphs([attribute]):
            declared = (*graph.input, *graph.output)
            weights = (*graph.initializer, *(x.values for x in graph.sparse_initializer))
            names = [graph.name, *(x.name for x in declared), *(x.name for x in weights)]
            size.add(self._nodes(graph.node, names, depth + 1))
            size.nbytes += sum(value.type.ByteSize() for value in declared)
        return size

    def _body(self, function: onnx.FunctionProto, depth: int) -> _Size:
        """An attribute's default counts whether or not a call replaces it."""
        if id(function) not in self._bodies:
            self._bodies[id(function)] = None
            defaults, domains = function.attribute_proto, [entry.domain for entry in function.opset_import]
            names = [*function.input, *function.output, *domains, *(x.name for x in defaults)]
            body = self._nodes(function.node, names, depth)
            for default in defaults:
                size = self._attribute(default, depth)
                body.add(_Size(size.nodes, size.names, size.nbytes), body.references[default.name])
            self._bodies[id(function)] = body
        if (known := self._bodies[id(function)]) is None:
            raise ModelError(f"the function {function.name!r} is recursive, which ONNX forbids; write it as a Loop")
        return known
