"""Merges the products that make attention's queries, keys and values from one input into one wider product."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from onnxgpu.codegen.attention import Attention
from onnxgpu.ir import scalar, views
from onnxgpu.ir.build import generate
from onnxgpu.ir.dtypes import INDEX
from onnxgpu.ir.expr import TRUE, Expr, held
from onnxgpu.ir.products import matmul
from onnxgpu.ir.quantized_weights import as_quantized
from onnxgpu.ir.sizes import flatten, same
from onnxgpu.ir.tensor import Map, MatMul, Tensor
from onnxgpu.ir.traverse import LoadRewriter, loads_in, rebuild, substitute
from onnxgpu.planner.segment_graph import SegmentGraph

MOST_STEPS = 12  # of maps between a product and the attention, such as a rotary embedding and a cache's Concat
_COLUMN_MULTIPLE = 8  # keeps each part aligned


def _projections(graph: SegmentGraph) -> list[MatMul]:
    found: dict[MatMul, None] = {}
    front = [x for primitive in graph.primitives() if isinstance(primitive, Attention) for x in primitive.operands]
    for _ in range(MOST_STEPS):
        sources = [graph.definition(x) for x in dict.fromkeys(front) if not graph.is_given(x) and not x.is_constant]
        found.update(dict.fromkeys(x for x in sources if isinstance(x, MatMul) and x.b.is_constant and x.b.rank == 2))
        front = [x for source in sources if isinstance(source, Map) for x in source.inputs]
    return list(found)


@dataclass(frozen=True)
class _Step:
    """A map that works on each element of a product's result where it is. `value` is written in `own` and `column`."""

    result: Tensor
    value: Expr
    own: Expr
    column: Expr

    def adds_a_bias(self) -> bool:
        return self.value.op == "add" and self.own in self.value.args


class _DiffersError(Exception):
    pass


class _Merger:
    """Merges products, and then the maps that follow them for as long as those differ only in their parameters.

    A map that followed a slice of the merged result would need a launch. These become the product's epilogue.
    """

    def __init__(self, graph: SegmentGraph) -> None:
        self.graph, self.consumers = graph, graph.consumers()
        self.order = {primitive: number for number, primitive in enumerate(graph.primitives())}

    def merge(self, products: Sequence[MatMul]) -> None:
        ends = [product.outputs[0] for product in products]
        merged = matmul(products[0].a, views.concat([product.b for product in products], 1), ends[0].dtype)
        absorbed, first = list(ends), min(map(self.order.__getitem__, products))
        while (steps := self._next_steps(ends)) and (mapped := self._applied(steps, merged, first)):
            merged, ends = mapped, [step.result for step in steps]
            absorbed += ends
        start = 0
        for end in ends:
            width = int(end.shape[-1])
            self.graph.redefine(end, views.reshape(views.slice_axis(merged, 1, start, width), end.shape), absorbed)
            start += width

    def _next_step(self, tensor: Tensor) -> _Step | None:
        user, *others = self.consumers[tensor] or (None,)
        if others or tensor in self.graph.roots or type(user) is not Map or user.is_kept:
            return None
        result, (load, *more) = user.outputs[0], (x for x in user.loads if x.attr is tensor)
        if more or load.args[0] is not TRUE or not same(result.size, tensor.size) or not result.rank:
            return None
        is_in_place = flatten(load.args[1:], tensor.extents) is flatten(result.variables, result.extents)
        if not is_in_place or result.extents[-1] is not tensor.extents[-1]:
            return None
        if user.value is load:
            return self._next_step(result)
        own, column = held("own", tensor.dtype), result.variables[-1]
        value = LoadRewriter(lambda x, args: own if x is load else rebuild(x, args))(user.value)
        return _Step(result, value, own, column) if value.variables <= {own, column} else None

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

    def _looked_through(self, x: Expr) -> Expr:
        is_computed = x.op == "load" and x.args[0] is TRUE and not self.graph.is_given(x.attr)
        if is_computed and type(definition := self.graph.definition(x.attr)) is Map:
            return self._looked_through(substitute(definition.value, x.attr.variables, x.args[1:]))
        return x

    def _applied(self, steps: Sequence[_Step], merged: Tensor, first: int) -> Tensor | None:
        """Returns the steps as one map of the merged result, if they have one form."""
        own, column, widths = steps[0].own, merged.variables[-1], [step.result.shape[-1] for step in steps]

        def by_columns(step: _Step, x: Expr) -> Tensor:
            return generate(step.result.shape[-1:], lambda n: substitute(x, (step.column,), (n,)))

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
            is_constant = not any(own in x.variables for x in values) and all(x.attr.is_constant for x in loads)
            if is_constant and head.dtype is not INDEX:
                return views.concat(list(map(by_columns, steps, values)), 0)[column]
            values = [self._looked_through(x) for x in values]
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


def merge_projections(graph: SegmentGraph) -> None:
    siblings = defaultdict(list)
    for product in _projections(graph):
        if product.b.shape[1] % _COLUMN_MULTIPLE == 0:
            a, quantized = product.a, as_quantized(product.b)
            form = quantized.form if quantized else None  # a join of different forms would be held unpacked
            siblings[a[a.variables], a.extents, product.outputs[0].dtype, form].append(product)
    merger = _Merger(graph)
    for products in siblings.values():
        if len(products) > 1:
            merger.merge(products)
