"""Turns a reduction across the parts of a Concat into one that takes a term from each part at every point.

Deformable attention stacks its samples of several feature maps, weights them and sums them. Each part then has one
reader and no mask, so the reduction computes it, and the stack is never stored.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

from onnxgpu.ir.expr import TRUE, Expr, index, variable
from onnxgpu.ir.tensor import Concat, Map, Primitive, Reduce, Tensor
from onnxgpu.ir.traverse import LoadRewriter, loads_in, masked, rebuild, substitute
from onnxgpu.plan.options import Options
from onnxgpu.planner.segment_graph import SegmentGraph

MOST_PARTS = 8
MOST_STEPS = 4  # of maps between the Concat and the reduction


class _Rewriter:
    def __init__(self, graph: SegmentGraph) -> None:
        self.graph = graph
        self.consumers: Mapping[Tensor, Sequence[Primitive]] = graph.consumers()

    def private_map(self, tensor: Tensor) -> Map | None:
        """Returns the definition of a tensor that only its one reader needs."""
        definition = self.graph.definition(tensor)
        is_shared = tensor.is_constant or self.graph.is_given(tensor) or tensor in self.graph.roots
        is_private = not is_shared and len(self.consumers[tensor]) == 1
        return definition if is_private and isinstance(definition, Map) and not definition.is_kept else None

    def way_to_concat(self, primitive: Primitive, steps: int = MOST_STEPS) -> list[Tensor]:
        """Returns the tensors from an input of the primitive up to a Concat of maps, or none."""
        for tensor in primitive.inputs:
            definition = self.private_map(tensor)
            if isinstance(definition, Concat):
                if len(definition.parts) <= MOST_PARTS and all(map(self.private_map, definition.inputs)):
                    return [tensor]
            elif type(definition) is Map and steps and (rest := self.way_to_concat(definition, steps - 1)):
                return [tensor, *rest]
        return []

    def expanded(self, value: Expr, way: Sequence[Tensor]) -> Expr:
        def look_through(load: Expr, args: tuple[Expr, ...]) -> Expr:
            if load.attr not in way or (definition := self.private_map(load.attr)) is None:
                return rebuild(load, args)
            return masked(expand(substitute(definition.value, load.attr.variables, args[1:])), args[0])

        expand = LoadRewriter(look_through)
        return expand(value)

    def rewrite(self, reduction: Reduce) -> None:
        if len(reduction.expressions) > 1 or len(reduction.over) != 1 or not (way := self.way_to_concat(reduction)):
            return
        concat, (column,), how = self.graph.definition(way[-1]), reduction.over, reduction.combiner
        assert isinstance(concat, Concat)
        if not column.extent.is_const or column.extent.attr % len(concat.parts):
            return
        length, value = column.extent.attr // len(concat.parts), self.expanded(reduction.expressions[0], way)
        within = variable(column.attr, index(length))
        terms = [substitute(value, (column,), (within + part * length,)) for part in range(len(concat.parts))]
        if any(load.args[0] is not TRUE for load in loads_in(terms) if load.attr in concat.inputs):
            return  # the parts lie along another axis, or differ in length
        total = functools.reduce(lambda *pair: substitute(how.combined[0], (*how.left, *how.right), pair), terms)
        result = reduction.outputs[0]
        definition = Reduce((total,), (within,), how) if length > 1 else Map(total)
        self.graph.redefine(result, Tensor(result.shape, result.dtype, definition), way)


def reduce_stacked_terms(graph: SegmentGraph, options: Options) -> None:
    rewriter = _Rewriter(graph)
    for primitive in graph.primitives() if options.allows("fusion") else ():
        if type(primitive) is Reduce and not primitive.is_constant:
            rewriter.rewrite(primitive)
