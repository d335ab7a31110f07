"""Joins the sequences of joint attention, such as a text's and an image's, before their heads are split.

Models concatenate the queries, the keys and the values apart, which takes three copies. One Concat of the merged
projections takes none, since aliasing lets the products write into it.
"""

from __future__ import annotations

from collections import defaultdict

from onnxgpu.ir import algebra, views
from onnxgpu.ir.build import generate
from onnxgpu.ir.expr import TRUE, Expr
from onnxgpu.ir.sizes import Assumptions, current, flatten, volume
from onnxgpu.ir.tensor import Concat, Index, Tensor
from onnxgpu.planner.passes.projections.merger import viewed
from onnxgpu.planner.segment_graph import SegmentGraph

MOST_SEQUENCES = 4


def _as_tokens(graph: SegmentGraph, concat: Concat, part: Tensor) -> tuple[Tensor, Index] | None:
    """Returns the matrix whose rows are a part's tokens, with the part's sequence and column, and their extents."""
    load, token, tokens = viewed(graph, part), part.variables[concat.axis], part.extents[concat.axis]
    if load.op != "load" or load.args[0] is not TRUE or load.attr.rank < 2 or token.is_const:
        return None
    matrix, column = load.attr, load.args[-1]
    sequence = algebra.exact_quotient(flatten(load.args[1:-1], matrix.extents[:-1]) - token, tokens)
    sequences = algebra.exact_quotient(volume(matrix.extents[:-1]), tokens)
    if sequence is None or sequences is None or token in sequence.variables | column.variables:
        return None
    is_computed = not matrix.is_constant and not graph.is_given(matrix)
    return (matrix, (sequence, column, sequences, matrix.extents[-1])) if is_computed else None


def join_sequences(graph: SegmentGraph, assumptions: Assumptions) -> None:
    alike: defaultdict[tuple[tuple[Tensor, Expr], ...], list[tuple[Concat, Index]]] = defaultdict(list)
    for concat in (x for x in graph.primitives() if isinstance(x, Concat) and len(x.parts) <= MOST_SEQUENCES):
        found = [place for part in concat.parts if (place := _as_tokens(graph, concat, part))]
        if len(found) == len(concat.parts) and len({place for _, place in found}) == 1:
            lengths = (part.extents[concat.axis] for part in concat.parts)
            alike[tuple(zip((matrix for matrix, _ in found), lengths, strict=True))].append((concat, found[0][1]))
    for sources, concats in alike.items():
        results, (*_, sequences, width) = [concat.outputs[0] for concat, _ in concats], concats[0][1]
        if len(concats) == 1 or sum(current(x.size) for x in results) != sum(current(x.size) for x, _ in sources):
            continue
        parts = [views.reshape(x, tuple(map(assumptions.size, (sequences, length, width)))) for x, length in sources]
        joined = views.concat(parts, 1)
        for result, (concat, (sequence, column, *_)) in zip(results, concats, strict=True):
            value = joined[sequence, result.variables[concat.axis], column]
            graph.redefine(result, generate(result.shape, lambda *_, value=value: value), results)
