"""Lowers a loop's body once for all its iterations. Most nodes are lowered as usual, with a further axis."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from onnxgpu.ir import build, scalar, views
from onnxgpu.ir.dtypes import BOOL, INT64
from onnxgpu.ir.expr import FALSE, TRUE, Expr
from onnxgpu.ir.sizes import product
from onnxgpu.ir.tensor import Tensor
from onnxgpu.loader import Graph, Node, ValueInfo
from onnxgpu.ops.context import axis_of, integers, tracer, truth
from onnxgpu.ops.parallel_loops.filters import filtered
from onnxgpu.ops.parallel_loops.values import (
    Appended,
    Iterations,
    Ragged,
    Scope,
    Stacked,
    Varying,
    constants_of,
    require,
)

REDUCTIONS = {"ReduceSum": "add", "ReduceMean": "mean", "ReduceMax": "max", "ReduceMin": "min"}
_ARITHMETIC = {"Identity", "Cast", "Add", "Sub", "Mul", "Div", "Neg", "Min", "Max", "Where"}
_ELEMENTWISE = _ARITHMETIC | {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Not", "And", "Or"}
_RESHAPES = {"Reshape", "Squeeze", "Unsqueeze"}
_ON_DATA = _ELEMENTWISE | {"CastLike", "Gather", "Concat", "Shape", "Size"}  # the others' further inputs are sizes
OPERATORS = _ON_DATA | _RESHAPES | {*REDUCTIONS, "Slice", "Expand", "ConstantOfShape", "If", "Loop"}


def _lowered(node: Node, inputs: Sequence[Tensor | None]) -> Tensor:
    """Returns the node's result on these operands."""
    names = tuple("" if x is None else f"input {i}" for i, x in enumerate(inputs))
    declared = [tuple(ValueInfo(name, None, None, "") for name in x if name) for x in (names, node.outputs)]
    graph = Graph(node.name, declared[0], declared[1], (dataclasses.replace(node, inputs=names),), {})
    (result,) = tracer().subgraph(graph, [x for x in inputs if x is not None], is_function_body=True)
    assert isinstance(result, Tensor)
    return result


def _tensor_in(x: Varying) -> Tensor:
    return x if isinstance(x, Tensor) else x.tensor


def _rank(x: Varying) -> int:
    return _tensor_in(x).rank - isinstance(x, Stacked)


def _sizes(operands: Sequence[Varying | None]) -> list[Tensor | None]:
    """Returns operands that are the same in every iteration, and known without asking the device."""
    known = [x for x in operands if x is None or (isinstance(x, Tensor) and x.elements is not None)]
    require(len(known) == len(operands))
    return known


def _axes(node: Node, given: Tensor | None, rank: int) -> list[int]:
    return [axis_of(x, rank) for x in integers(node.attributes.get("axes", ()) if given is None else given)]


class Body:
    """`is_wanted` says which iterations take the branches that a node is in. The others compute it too."""

    def __init__(self, iterations: Iterations) -> None:
        self.iterations, self.has_reduced = iterations, False

    def run(self, nodes: Sequence[Node], scope: Scope, is_wanted: Expr = TRUE) -> None:
        for node in nodes:
            inputs = [scope[name] if name else None for name in node.inputs]
            if node.op_type == "If":
                scope.update(zip(node.outputs, self._branches(node, scope, is_wanted), strict=False))
            elif node.op_type == "Loop":
                scope.update(filtered(self.iterations, node, scope, is_wanted, _lower_inner_body))
            else:
                scope.update(zip(node.outputs, [self._result(node, inputs, is_wanted)], strict=False))

    def _branches(self, node: Node, scope: Scope, is_wanted: Expr) -> list[Varying]:
        def branch(is_then: bool, is_taken: Expr) -> list[Varying]:
            graph = node.attributes["then_branch" if is_then else "else_branch"]
            inner = scope.new_child(constants_of(graph))
            self.run(graph.nodes, inner, is_wanted & is_taken)
            return [inner[x.name] for x in graph.outputs]

        if isinstance(known := scope[node.inputs[0]], Tensor) and known.elements is not None:
            return branch(truth(known), TRUE)
        condition = self.iterations.only_element(known)
        require(condition.dtype is BOOL)
        pairs = zip(branch(True, condition), branch(False, ~condition), strict=False)
        return [self.iterations.chosen(condition, *pair) for pair in pairs]

    def _result(self, node: Node, inputs: Sequence[Varying | None], is_wanted: Expr) -> Varying:
        given, kind = [x for x in inputs if x is not None], node.op_type
        require(given and inputs[0] is not None)
        if any(isinstance(x, Appended) for x in given):
            return self._appended(node, given)
        if kind == "CastLike":
            return self._elementwise(node, given[:1], [build.full((), 0, _tensor_in(x).dtype) for x in given[1:]])
        if kind in _ELEMENTWISE:
            return self._elementwise(node, given)
        if kind == "Gather":
            # An index may be out of range where the branch is not taken. Only a reduction reads a filtered list.
            require(is_wanted is TRUE or (isinstance(given[-1], Ragged) and given[-1].kept is not None))
        if all(isinstance(x, Tensor) for x in given):
            _sizes(() if kind in _ON_DATA else inputs[kind != "ConstantOfShape" :])
            return _lowered(node, [None if x is None else _tensor_in(x) for x in inputs])
        if kind == "Gather":
            return self._gathered(node, given)
        if kind == "Slice":
            return self._sliced(inputs)
        if kind == "Size":
            return self._size(given[0])
        if kind in REDUCTIONS:
            return self._reduced(node, given[0], _sizes(inputs[1:]), is_wanted)
        require(kind in _RESHAPES)
        return self._reshaped(node, given[0], _sizes(inputs[1:]))

    def _elementwise(self, node: Node, inputs: Sequence[Varying], others: Sequence[Tensor] = ()) -> Varying:
        rank, varying = max(map(_rank, inputs)), [x for x in inputs if not isinstance(x, Tensor)]
        tensors = list(map(_tensor_in, inputs))
        if not varying:
            return _lowered(node, [*tensors, *others])
        if isinstance(first := varying[0], Ragged) and all(_is_along(x, first, rank) for x in inputs):
            return dataclasses.replace(first, tensor=_lowered(node, [*tensors, *others]))
        stacked = [x if isinstance(x, Tensor) else self.iterations.stacked(x, rank) for x in inputs]
        return Stacked(_lowered(node, [*stacked, *others]))

    def _gathered(self, node: Node, inputs: Sequence[Varying]) -> Varying:
        require(len(inputs) == 2)
        table, indices = inputs
        require(isinstance(table, Tensor) and axis_of(node.attributes.get("axis", 0), table.rank) == 0)
        assert not isinstance(indices, Tensor)
        return dataclasses.replace(indices, tensor=_lowered(node, [_tensor_in(table), indices.tensor]))

    def _appended(self, node: Node, inputs: Sequence[Varying]) -> Varying:
        so_far, *rest = inputs
        if node.op_type == "Identity":
            return so_far
        require(node.op_type == "Concat" and len(rest) == 1 and node.attributes.get("axis") == 0)
        row = self.iterations.stacked(rest[0])
        require(isinstance(so_far, Appended) and so_far.is_added is FALSE)
        require(row.shape == _tensor_in(so_far).shape and row.dtype is _tensor_in(so_far).dtype)
        return Appended(row, TRUE)

    def _size(self, x: Varying) -> Stacked:
        require(isinstance(x, Ragged))
        assert isinstance(x, Ragged)
        size = self.iterations.length(x) * scalar.to_expr(product(x.tensor.shape[1:]), INT64)
        return Stacked(build.generate((self.iterations.count,), lambda number: self.iterations.at(size, number)))

    def _sliced(self, inputs: Sequence[Varying | None]) -> Ragged:
        x, starts, ends, axes, steps = (*inputs, None, None, None, None)[:5]
        require(isinstance(x, Tensor) and x.rank and starts is not None and ends is not None)
        assert isinstance(x, Tensor) and starts is not None and ends is not None
        axes, steps = _sizes((axes, steps))
        require(axes is None or [axis_of(axis, x.rank) for axis in integers(axes)] == [0])
        require(steps is None or integers(steps) == [1])
        first, end = map(self.iterations.only_element, (starts, ends))
        require(first.dtype.kind == end.dtype.kind == "int")
        return Ragged(x, first.cast(INT64), end.cast(INT64))

    def _reduced(self, node: Node, x: Varying, axes: Sequence[Tensor | None], is_wanted: Expr) -> Stacked:
        require(isinstance(x, Ragged) and _axes(node, next(iter(axes), None), x.tensor.rank) == [0])
        assert isinstance(x, Ragged)
        self.has_reduced = True
        result = views.narrow(self.iterations.reduced(REDUCTIONS[node.op_type], x, is_wanted), x.tensor.dtype)
        keeps_axis = node.attributes.get("keepdims", 1) == 1
        return Stacked(self.iterations.stacked(Stacked(result), x.tensor.rank - 1 + keeps_axis))

    def _reshaped(self, node: Node, x: Varying, sizes: Sequence[Tensor | None]) -> Varying:
        if isinstance(x, Ragged) and node.op_type == "Unsqueeze":
            result = _lowered(node, [x.tensor, *sizes])
            if 0 not in _axes(node, next(iter(sizes), None), result.rank):
                return dataclasses.replace(x, tensor=result)
        stacked = self.iterations.stacked(x)
        example = _lowered(node, [build.full(stacked.shape[1:], 0, stacked.dtype), *sizes])
        return Stacked(views.reshape(stacked, (self.iterations.count, *example.shape)))


def _lower_inner_body(iterations: Iterations, nodes: Sequence[Node], scope: Scope) -> None:
    Body(iterations).run(nodes, scope)


def _is_along(x: Varying, ragged: Ragged, rank: int) -> bool:
    """Returns whether an operand has the ragged value's own rows, or is the same for all of them."""
    if isinstance(x, Tensor):
        return x.rank < rank or x.shape[0] == 1
    has_its_rows = isinstance(x, Ragged) and x.first is ragged.first and x.end is ragged.end and x.kept is ragged.kept
    return has_its_rows and x.tensor.rank == rank and x.tensor.shape[0] == ragged.tensor.shape[0]
