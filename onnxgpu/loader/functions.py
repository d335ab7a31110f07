"""A model's local functions."""

from collections.abc import Iterable, Iterator

import onnx

from onnxgpu.errors import ModelError
from onnxgpu.loader.declarations import domain_name

_Key = tuple[str, str, str]  # domain, name, overload


class Functions:
    def __init__(self, functions: Iterable[onnx.FunctionProto] = ()) -> None:
        self._by_key: dict[_Key, onnx.FunctionProto] = {}
        for function in functions:
            key = domain_name(function.domain), function.name, function.overload
            if self._by_key.setdefault(key, function) != function:
                raise ModelError(f"the function {function.name!r} is defined twice; export the model again")

    def __bool__(self) -> bool:
        return bool(self._by_key)

    def called_by(self, node: onnx.NodeProto) -> onnx.FunctionProto | None:
        return self._by_key.get((domain_name(node.domain), node.op_type, node.overload)) if self._by_key else None


def subgraphs(attributes: Iterable[onnx.AttributeProto]) -> Iterator[onnx.GraphProto]:
    for attribute in attributes:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs
