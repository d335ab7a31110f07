"""An inner loop that counts through a range of positions, and lists something for some of them.

That is how an exported EmbeddingBag leaves out its padding. The body is lowered once for every position that it can
read, and each iteration of the outer loop takes its own range of those.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onnxgpu.ir import build, scalar, views
from onnxgpu.ir.dtypes import BOOL, INDEX, INT64
from onnxgpu.ir.expr import FALSE, Expr
from onnxgpu.ir.sizes import Dim
from onnxgpu.ir.tensor import Tensor
from onnxgpu.loader import Graph, Node
from onnxgpu.loader.graph import all_nodes
from onnxgpu.ops.context import checked_index
from onnxgpu.ops.parallel_loops.counters import counting, ending_test, require_a_step_of_one
from onnxgpu.ops.parallel_loops.values import Appended, Iterations, Ragged, Scope, Varying, constants_of, require

LowerBody = Callable[[Iterations, Sequence[Node], Scope], None]  # passed in, as body.py imports this module


def _gathered_length(body: Graph, counter: str, scope: Scope) -> Dim:
    """Returns the length of the tensors that the body reads at its counter. It may gather nothing else."""
    gathers, lengths = [x for x in all_nodes(body) if x.op_type == "Gather"], []
    for node in gathers:
        require(node in body.nodes and node.inputs[1:] == (counter,))
        table = scope[node.inputs[0]]
        require(isinstance(table, Tensor) and table.rank and not table.is_empty)
        assert isinstance(table, Tensor)
        lengths.append(table.shape[0])
    require(lengths and all(x == lengths[0] for x in lengths))
    return lengths[0]


def _visited_rows(start: Expr, limit: Expr, length: Dim, runs: Expr) -> tuple[Expr, Expr]:
    """Returns the first and the end of the rows that a counter visits. Row 0 is the position `-length`."""

    def row(position: Expr) -> Expr:
        wrapped = checked_index(position, length, runs)
        return wrapped + scalar.where(position < 0, 0, scalar.to_expr(length)).cast(INDEX)

    last = scalar.where(start < limit, limit - 1, start)  # the test comes only after the first iteration
    return row(start).cast(INT64), scalar.where(runs, row(last) + 1, 0).cast(INT64)


def filtered(outer: Iterations, loop: Node, scope: Scope, is_wanted: Expr, lower: LowerBody) -> dict[str, Varying]:
    """Returns the Loop's list as masked rows, under its output's name. The counter's last value is left undefined."""
    body: Graph = loop.attributes["body"]
    require(len(loop.inputs) == len(body.inputs) == 4 and len(body.outputs) == 3 and len(loop.outputs) == 2)
    require(not loop.inputs[0] and loop.inputs[1])
    test, counter = ending_test(body)
    listed, states = 1 - counter, [x.name for x in body.inputs[2:]]
    start, empty = (scope[loop.inputs[2 + x]] for x in (counter, listed))
    require(isinstance(empty, Tensor) and empty.rank and empty.shape[0] == 0)
    assert isinstance(empty, Tensor)

    constants, nodes = constants_of(body), [x for x in body.nodes if x is not test]
    require(test.inputs[1] in (*constants, *loop.captures))
    bounds = [outer.only_element(x) for x in (start, scope.new_child(constants)[test.inputs[1]])]
    runs = outer.only_element(scope[loop.inputs[1]])
    require(runs.dtype is BOOL and all(x.dtype is INT64 for x in bounds))

    inner = Scope(constants, {name: x for name in loop.captures if isinstance(x := scope[name], Tensor)})
    length = _gathered_length(body, states[counter], inner)
    positions = Iterations(2 * length)  # a negative one counts from the end
    inner[states[counter]] = before = counting(positions, -length, outer.stacked(start).shape[1:])
    inner[states[listed]] = Appended(build.full((positions.count, 1, *empty.shape[1:]), 0, empty.dtype), FALSE)
    lower(positions, nodes, inner)
    require_a_step_of_one(positions, before, inner[test.inputs[0]])
    result = inner[body.outputs[1 + listed].name]
    require(isinstance(result, Appended))
    assert isinstance(result, Appended)

    items = views.reshape(result.tensor, (positions.count, *empty.shape[1:]))
    kept = build.generate((positions.count,), lambda number: positions.at(result.is_added, number))
    return {loop.outputs[listed]: Ragged(items, *_visited_rows(bounds[0], bounds[1], length, runs & is_wanted), kept)}
