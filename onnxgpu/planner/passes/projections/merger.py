"""Merges products into one wider product, with the maps that follow them."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass

from onnxgpu.ir import scalar, views
from onnxgpu.ir.build import generate
from onnxgpu.ir.dtypes import INDEX
from onnxgpu.ir.expr import TRUE, Expr, held
from onnxgpu.ir.products import matmul
from onnxgpu.ir.quantized_weights import as_quantized
from onnxgpu.ir.sizes import flatten, same
from onnxgpu.ir.tensor import Map, MatMul, Tensor
from onnxgpu.ir.traverse import LoadRewriter, loads_in, masked, rebuild, substitute
from onnxgpu.planner.segment_graph import SegmentGraph

_COLUMN_MULTIPLE = 8  # keeps each part aligned


def siblings_among(products: Iterable[MatMul]) -> list[list[MatMul]]:
    """Returns the sets of products that have one input, and whose weights can be joined."""
    siblings = defaultdict(list)
    for product in products:
        if product.b.shape[1] % _COLUMN_MULTIPLE == 0:
            a, quantized = product.a, as_quantized(product.b)
            form = quantized.form if quantized else None  # a join of different forms would be held unpacked
            siblings[a[a.variables], a.extents, product.outputs[0].dtype, form].append(product)
    return list(siblings.values())


def viewed(graph: SegmentGraph, tensor: Tensor) -> Expr:
    """Returns a tensor's element as a load of what it is a view of, now that merges have made slices of some."""
    load = tensor.plain_load(tensor.variables)
    while load.op == "load" and not graph.is_given(load.attr):
        if not (isinstance(source := graph.definition(load.attr), Map) and source.is_view and source.is_free):
            break
        load = masked(substitute(source.value, load.attr.variables, load.args[1:]), load.args[0])
    return load


def side_by_side(products: Sequence[MatMul]) -> Tensor:
    """Returns the product of the siblings' input with all their weights."""
    return matmul(products[0].a, views.concat([product.b for product in products], 1), products[0].outputs[0].dtype)


@dataclass(frozen=True)
class _Step:
    """A map that works on each element of a product's result where it is.

    `value` is written in `own`, `column` and, if the result is a matrix, its row.
    """

    result: Tensor
    value: Expr
    own: Expr
    column: Expr
    passed: Sequence[Tensor] = ()  # the maps on the way

    def adds_a_bias(self) -> bool:
        return (
            self.value.op == "add" and self.own in self.value.args and self.value.variables <= {self.own, self.column}
        )


class _DiffersError(Exception):
    pass


@dataclass(frozen=True)
class Merge:
    """A matrix that holds the `ends` side by side, and the tensors whose work it does."""

    merged: Tensor
    ends: Sequence[Tensor]
    absorbed: Sequence[Tensor]

    @property
    def starts(self) -> list[int]:
        return list(itertools.accumulate((int(end.shape[-1]) for end in self.ends[:-1]), initial=0))

    def apply(self, graph: SegmentGraph) -> None:
        for end, start in zip(self.ends, self.starts, strict=True):
            columns = views.slice_axis(self.merged, 1, start, end.shape[-1])
            graph.redefine(end, views.reshape(columns, end.shape), self.absorbed)


class Merger:
    """Merges the maps that follow merged products, for as long as those differ only in their parameters.

    A map that followed a slice of the merged result would need a launch. These become the product's epilogue.
    """

    def __init__(self, graph: SegmentGraph) -> None:
        self.graph, self.consumers = graph, graph.consumers()
        self.order = {primitive: number for number, primitive in enumerate(graph.primitives())}

    def merge(self, products: Sequence[MatMul], merged: Tensor) -> Merge:
        """`merged` holds the products' results side by side."""
        ends = [product.outputs[0] for product in products]
        absorbed, first = list(ends), min(map(self.order.__getitem__, products))
        while (steps := self._next_steps(ends)) and (mapped := self._applied(steps, merged, first)):
            merged, ends = mapped, [step.result for step in steps]
            absorbed += [x for step in steps for x in (*step.passed, step.result)]
        return Merge(merged, ends, absorbed)

    def _next_step(self, tensor: Tensor) -> _Step | None:
        users = self.consumers[tensor]
        if not users or tensor in self.graph.roots or any(type(x) is not Map or x.is_kept for x in users):
            return None
        # All users but the last may lead to that one, as the sigmoid does in x * sigmoid(x).
        *passed, result = (x.outputs[0] for x in users)
        if any(list(self.consumers[x]) != [users[-1]] or x in self.graph.roots for x in passed):
            return None
        expand = LoadRewriter(lambda x, args: self._looked_through(rebuild(x, args), (result, *passed)))
        value = expand(expand(result.plain_load(result.variables)))
        loads = [x for x in loads_in((value,)) if x.attr is tensor or x.attr in passed]
        if len(loads) != 1 or loads[0].args[0] is not TRUE or not same(result.size, tensor.size) or not result.rank:
            return None
        (load,) = loads
        is_in_place = flatten(load.args[1:], tensor.extents) is flatten(result.variables, result.extents)
        if load.attr is not tensor or not is_in_place or result.extents[-1] is not tensor.extents[-1]:
            return None
        if value is load:
            return self._next_step(result)
        own, position = held("own", tensor.dtype), result.variables[-1 - (result.rank == 2) :]
        value = LoadRewriter(lambda x, args: own if x is load else rebuild(x, args))(value)
        return _Step(result, value, own, position[-1], passed) if value.variables <= {own, *position} else None

    def _next_steps(self, ends: Sequence[Tensor]) -> list[_Step]:
        """Returns each result's next step. Where only some add a bias, the others add one that changes nothing."""
        steps = list(map(self._next_step, ends))
        if not any(step and step.adds_a_bias() for step in steps) or not ends[0].dtype.is_float:
            return list(filter(None, steps)) if all(steps) else []
        own = held("own", ends[0].dtype)
        return [
            step if step and step.adds_a_bias() else _Step(end, own + -0.0, own, end.variables[-1])
            for step, end in zip(steps, ends, strict=True)
        ]

    def _is_ready(self, tensor: Tensor, first: int) -> bool:
        """Returns whether a tensor is sure not to depend on the products, the first of which has that number."""
        definition = self.graph.definition(tensor)
        if tensor.is_constant or self.graph.is_given(tensor) or self.order.get(definition, first) < first:
            return True
        return isinstance(definition, Map) and all(self._is_ready(x, first) for x in definition.inputs)

    def _looked_through(self, x: Expr, only: Container[Tensor] | None = None) -> Expr:
        is_computed = x.op == "load" and x.args[0] is TRUE and not self.graph.is_given(x.attr)
        if is_computed and (only is None or x.attr in only) and type(source := self.graph.definition(x.attr)) is Map:
            return self._looked_through(substitute(source.value, x.attr.variables, x.args[1:]), only)
        return x

    def _applied(self, steps: Sequence[_Step], merged: Tensor, first: int) -> Tensor | None:
        """Returns the steps as one map of the merged result, if they have one form."""
        own, (row, column), widths = steps[0].own, merged.variables, [step.result.shape[-1] for step in steps]

        def by_columns(step: _Step, x: Expr) -> Tensor:
            return generate(step.result.shape[-1:], lambda n: substitute(x, (step.column,), (n,)))

        def joined_rows(values: Sequence[Expr]) -> Expr | None:
            """Returns lookups of one row in constant tables, as embeddings are, as a lookup in a wider table."""
            if not all(x.op == "load" and x.attr.is_constant and x.attr.rank == 2 and x.dtype.bits > 8 for x in values):
                return None
            rows, at = values[0].attr.extents[0], values[0].args[1]
            is_alike = all(
                (*x.attr.extents, x.args[0], x.args[2]) == (rows, step.column.extent, TRUE, step.column)
                and (x.args[1] is at or (x.args[1].op == at.op == "checked" and x.args[1].args == at.args))
                for step, x in zip(steps, values, strict=True)
            )
            is_ready = at.variables <= {row} and all(self._is_ready(load.attr, first) for load in loads_in((at,)))
            return views.concat([x.attr for x in values], 1).plain_load((at, column)) if is_alike and is_ready else None

        def unified(values: Sequence[Expr]) -> Expr:
            head, loads = values[0], loads_in(values)
            if any(x.dtype is not head.dtype for x in values):
                raise _DiffersError
            if all(x is head for x in values) and head.variables <= {own}:
                if not all(self._is_ready(load.attr, first) for load in loads):
                    raise _DiffersError
                return head
            if all(x.is_const for x in values):  # which need no registers this way
                for start, value in zip(itertools.accumulate(widths), values[1:], strict=False):
                    head = scalar.where(column < start, head, value)
                return head
            is_constant = all(x.variables <= {step.column} for step, x in zip(steps, values, strict=True))
            if is_constant and all(x.attr.is_constant for x in loads) and head.dtype is not INDEX:
                return views.concat(list(map(by_columns, steps, values)), 0)[column]
            values = [self._looked_through(x) for x in values]
            if (lookup := joined_rows(values)) is not None:
                return lookup
            values = [
                rebuild(x, x.args[::-1]) if x.op in ("add", "mul") and own in x.args[1].variables else x for x in values
            ]
            if len({(x.op, x.attr, len(x.args)) for x in values}) > 1 or values[0].op in ("load", "var"):
                raise _DiffersError
            return rebuild(values[0], tuple(map(unified, zip(*(x.args for x in values), strict=True))))

        try:
            value = unified([step.value for step in steps])
        except _DiffersError:
            return None
        return generate(merged.shape, lambda *at: substitute(value, (own,), (merged[at],)))
