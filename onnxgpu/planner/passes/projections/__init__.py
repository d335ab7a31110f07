"""Merges products that can run as one: those that feed attention, and those that condition a model's layers."""

from __future__ import annotations

from onnxgpu.codegen.attention import Attention
from onnxgpu.ir.sizes import Assumptions
from onnxgpu.ir.tensor import Map, MatMul
from onnxgpu.plan.options import Options
from onnxgpu.planner.passes.projections.conditioning import merge_conditioning
from onnxgpu.planner.passes.projections.joint_attention import join_sequences, split_sequences
from onnxgpu.planner.passes.projections.merger import Merger, siblings_among, side_by_side
from onnxgpu.planner.segment_graph import SegmentGraph

MOST_STEPS = 12  # of maps between a product and the attention, such as a rotary embedding and a cache's Concat


def _before_attention(graph: SegmentGraph) -> list[MatMul]:
    found: dict[MatMul, None] = {}
    front = [x for primitive in graph.primitives() if isinstance(primitive, Attention) for x in primitive.operands]
    for _ in range(MOST_STEPS):
        sources = [graph.definition(x) for x in dict.fromkeys(front) if not graph.is_given(x) and not x.is_constant]
        found.update(dict.fromkeys(x for x in sources if isinstance(x, MatMul) and x.b.is_constant and x.b.rank == 2))
        front = [x for source in sources if isinstance(source, Map) for x in source.inputs]
    return list(found)


def merge_projections(graph: SegmentGraph, options: Options, assumptions: Assumptions) -> None:
    if not options.allows("fusion"):
        return
    merger = Merger(graph)
    for products in siblings_among(_before_attention(graph)):
        if len(products) > 1:
            merger.merge(products, side_by_side(products)).apply(graph)
    join_sequences(graph, assumptions)
    split_sequences(graph, assumptions)
    merge_conditioning(graph, options)
