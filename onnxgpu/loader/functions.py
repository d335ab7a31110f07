"""A model's local functions, and what inlining them will cost."""

from collections.abc import Iterable, Iterator

import onnx

from onnxgpu.errors import ModelError
from onnxgpu.loader import limits
from onnxgpu.loader.declarations import domain_name

_Key = tuple[str, str, str]  # domain, name, overload


class Functions:
    def __init__(self, functions: Iterable[onnx.FunctionProto] = ()) -> None:
        self._by_key: dict[_Key, onnx.FunctionProto] = {}
        self._sizes: dict[int, int | None] = {}  # by identity; None while a function is being measured
        for function in functions:
            key = domain_name(function.domain), function.name, function.overload
            if self._by_key.setdefault(key, function) != function:
                raise ModelError(f"the function {function.name!r} is defined twice; export the model again")

    def __bool__(self) -> bool:
        return bool(self._by_key)

    def called_by(self, node: onnx.NodeProto) -> onnx.FunctionProto | None:
        return self._by_key.get((domain_name(node.domain), node.op_type, node.overload)) if self._by_key else None

    def inlined_size(self, nodes: Iterable[onnx.NodeProto], depth: int = 0) -> int:
        """Counts without inlining, since a few lines of nested calls can stand for billions of nodes."""
        limits.check_nesting(depth)
        size = 0
        for node in nodes:
            size += 1 + sum(self.inlined_size(graph.node, depth + 1) for graph in subgraphs(node.attribute))
            if (function := self.called_by(node)) is not None:
                size += self._size_of(function, depth + 1)
        return size

    def _size_of(self, function: onnx.FunctionProto, depth: int) -> int:
        if id(function) not in self._sizes:
            self._sizes[id(function)] = None
            self._sizes[id(function)] = self.inlined_size(function.node, depth)
        size = self._sizes[id(function)]
        if size is None:
            raise ModelError(f"the function {function.name!r} is recursive, which ONNX forbids; write it as a Loop")
        return size


def subgraphs(attributes: Iterable[onnx.AttributeProto]) -> Iterator[onnx.GraphProto]:
    for attribute in attributes:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs
