"""Branches."""

from __future__ import annotations

from onnxgpu.ir.tensor import Tensor
from onnxgpu.loader import Graph
from onnxgpu.ops.context import Value, tracer, truth
from onnxgpu.ops.registry import op


@op("Identity")
def identity(x: Value) -> Value:
    return x


@op("If")
def if_(condition: Tensor, *, then_branch: Graph, else_branch: Graph) -> tuple[Value, ...]:
    """Only the branch that is taken is lowered. A guard sends the other case to a plan of its own."""
    return tuple(tracer().subgraph(then_branch if truth(condition) else else_branch, ()))
