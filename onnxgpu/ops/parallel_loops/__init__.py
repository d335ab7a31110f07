"""Runs all iterations of a Loop at once, if each only reduces its own slice of a tensor.

That is how PyTorch exports EmbeddingBag: an iteration for each bag, whose result is a scan output or joins a sequence.
"""

from __future__ import annotations

from collections.abc import Sequence

from onnxgpu.errors import ModelError
from onnxgpu.ir import build, views
from onnxgpu.ir.dtypes import BOOL, INT64
from onnxgpu.ir.sizes import Dim
from onnxgpu.ir.tensor import Tensor
from onnxgpu.loader import Graph, Node
from onnxgpu.loader.graph import all_nodes
from onnxgpu.ops.context import Value, sizes, tracer, truth
from onnxgpu.ops.items import Items
from onnxgpu.ops.parallel_loops.body import OPERATORS, REDUCTIONS, Body
from onnxgpu.ops.parallel_loops.counters import counting, ending_test, producer, require_a_step_of_one
from onnxgpu.ops.parallel_loops.values import Iterations, Scope, SequentialError, constants_of, require


def _known(x: object) -> Tensor:
    """Returns a tensor of one element that needs no graph break."""
    require(isinstance(x, Tensor) and x.elements is not None and len(x.elements) == 1)
    assert isinstance(x, Tensor)
    return x


def _integer(x: object) -> Dim:
    require(_known(x).dtype is INT64)
    return sizes(_known(x))[0]


def _count_by_condition(body: Graph, initial: Sequence[Value], scope: Scope) -> Dim:
    """Returns the iterations of a loop that goes on while a counter is less than a value from outside."""
    test, counter = ending_test(body)
    return max(1, _integer(scope.get(test.inputs[1])) - _integer(initial[counter]))


def _insertion(body: Graph, state: int) -> Node:
    """Returns the node that appends to a sequence, provided that it is only joined afterwards, along its first axis."""
    node, results = producer(body, body.outputs[1 + state].name), tracer().node.outputs
    require(node and node.op_type == "SequenceInsert" and len(tuple(filter(None, node.inputs))) == 2)
    assert node is not None
    readers = tracer().readers(results[state]) if state < len(results) else None
    require(node.inputs[0] == body.inputs[2 + state].name and readers is not None)
    for reader in readers or ():
        is_join = (reader.domain, reader.op_type) == ("", "ConcatFromSequence")
        require(is_join and reader.attributes.get("axis") == 0 and not reader.attributes.get("new_axis"))
    return node


def _in_parallel(limit: Value, condition: Value, initial: Sequence[Value], body: Graph) -> tuple[Value, ...]:
    insertions = {i: _insertion(body, i) for i, x in enumerate(initial) if isinstance(x, Items) and not len(x)}
    nodes = [x for x in body.nodes if x not in insertions.values()]
    require(all(not x.domain and x.op_type in OPERATORS for node in nodes for x in node.with_inner_nodes()))
    captured = {name: tracer().value(name) for name in tracer().node.captures}
    scope = Scope(constants_of(body), {name: x for name, x in captured.items() if isinstance(x, Tensor)})
    require(condition is None or truth(_known(condition)))
    iterations = Iterations(_count_by_condition(body, initial, scope) if limit is None else _integer(limit))
    require(iterations.count > 0)

    number, proceeds, *states = body.inputs
    scope[number.name] = counting(iterations, 0, (1,) * len(number.shape or ()))
    scope[proceeds.name] = build.full((1,) * len(proceeds.shape or ()), True, BOOL)
    counters = {
        i: counting(iterations, _integer(x), _known(x).shape) for i, x in enumerate(initial) if i not in insertions
    }
    scope.update({states[i].name: x for i, x in counters.items()})
    (lowering := Body(iterations)).run(nodes, scope)
    require(lowering.has_reduced and (limit is None or truth(_known(scope[body.outputs[0].name]))))

    def final(state: int) -> Value:
        if state in insertions:
            parts = iterations.stacked(scope[insertions[state].inputs[1]])
            require(parts.rank > 1)
            # Its readers only join the items, so one item that holds them all gives the same.
            return Items([views.reshape(parts, (iterations.count * parts.shape[1], *parts.shape[2:]))])
        require_a_step_of_one(iterations, counters[state], scope[body.outputs[1 + state].name])
        return build.literal([_integer(initial[state]) + iterations.count], INT64, (1,) * _known(initial[state]).rank)

    scanned = [iterations.stacked(scope[x.name]) for x in body.outputs[1 + len(initial) :]]
    return (*map(final, range(len(initial))), *scanned)


def in_parallel(limit: Value, condition: Value, initial: Sequence[Value], body: Graph) -> tuple[Value, ...] | None:
    """Returns the Loop's results, or None if it has to run an iteration at a time, which also reports any fault."""
    kinds = {x.op_type for x in all_nodes(body)}
    if not tracer().options.allows("fusion") or kinds.isdisjoint(("Slice", "Loop")) or kinds.isdisjoint(REDUCTIONS):
        return None
    try:
        return _in_parallel(limit, condition, initial, body)
    except (SequentialError, ModelError):
        return None
