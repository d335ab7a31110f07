"""Sends a node to its lowering, or to the host, by its operator and the kinds of its inputs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from onnxgpu.errors import ModelError
from onnxgpu.ir.tensor import Tensor
from onnxgpu.loader import Node, check_node
from onnxgpu.loader.schemas import schema_at
from onnxgpu.ops import host, registry, signatures, strings
from onnxgpu.ops.context import Strings, Value

Support = Literal["kernel", "function", "host"]


def support(node: Node) -> Support | None:
    """How a node would run, judged from the node alone: by its own lowering, its function body, or in Python."""
    if _is_host(node):
        return "host"
    if (function := registry.lowering_for(node)) is not None:
        return None if registry.unknown_attributes(node, function) else "kernel"
    return "function" if has_function_body(node.op_type, node.domain, node.opset) else None


def _is_host(node: Node) -> bool:
    return host.is_host_operator(node) or strings.casts_to_strings(node)


def has_function_body(op_type: str, domain: str, opset: int) -> bool:
    if (schema := schema_at(op_type, domain, opset)) is None:
        return False
    return bool(schema.has_function or schema.has_context_dependent_function)  # type: ignore[attr-defined]


def apply(node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
    if (how := support(node)) is not None:
        signatures.check_kinds(node, inputs)
    if how == "host":
        check_node(node)
        return host.in_python(node, inputs)
    others = [(name, x) for name, x in zip(node.inputs, inputs, strict=True) if name and not isinstance(x, Tensor)]
    if not others or how is None or registry.lowering_for(node) in registry.TAKE_ANY_VALUE:
        return registry.apply(node, inputs)
    check_node(node)
    for name, value in others:
        if not isinstance(value, Strings):
            found = "an empty optional" if value is None else "a sequence or a map"
            raise ModelError(f"it takes tensors, but its input {name!r} is {found}")
    return strings.apply(node, inputs)
