"""The counters of a loop, and the condition that one of them ends it by."""

from __future__ import annotations

from collections.abc import Sequence

from onnxgpu.ir import build
from onnxgpu.ir.dtypes import INDEX, INT64
from onnxgpu.ir.expr import ONE
from onnxgpu.ir.sizes import Dim
from onnxgpu.loader import Graph, Node
from onnxgpu.ops.parallel_loops.values import Iterations, Stacked, Varying, require


def producer(body: Graph, name: str) -> Node | None:
    return next((x for x in body.nodes if name in x.outputs), None)


def ending_test(body: Graph) -> tuple[Node, int]:
    """Returns the Less by which a loop goes on, and which of its states that compares."""
    test, states = producer(body, body.outputs[0].name), [x.name for x in body.outputs[1 : len(body.inputs) - 1]]
    require(test and test.op_type == "Less" and len(test.inputs) == 2 and test.inputs[0] in states)
    assert test is not None
    return test, states.index(test.inputs[0])


def counting(iterations: Iterations, start: Dim, shape: Sequence[Dim]) -> Stacked:
    """Returns a counter that is `start` in the first iteration, and one more in each later one."""
    return Stacked(build.generate((iterations.count, *shape), lambda number, *_: number + start))


def require_a_step_of_one(iterations: Iterations, before: Varying, after: Varying) -> None:
    old, new = map(iterations.only_element, (before, after))
    require(new.dtype is INT64 and new.cast(INDEX) - old.cast(INDEX) is ONE)
    require(iterations.stacked(before).shape == iterations.stacked(after).shape)
