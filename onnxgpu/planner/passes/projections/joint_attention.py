"""Spares the copies around joint attention, which takes several sequences as one, such as a text's and an image's.

Models concatenate the queries, the keys and the values apart. One Concat of the merged projections needs no copy, since
aliasing lets the products write into it. Models then slice the result for a product of each sequence. Those are read in
place if it is stored token by token, with the batch within that.
"""

from __future__ import annotations

from collections import defaultdict

from onnxgpu.codegen.attention import Attention
from onnxgpu.ir import algebra, views
from onnxgpu.ir.build import generate, stored
from onnxgpu.ir.expr import TRUE, ZERO, Expr, variable
from onnxgpu.ir.products import matmul
from onnxgpu.ir.sizes import Assumptions, current, flatten, volume
from onnxgpu.ir.tensor import Concat, Index, MatMul, Tensor
from onnxgpu.ir.traverse import Substitution, substitute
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


def _from_slice(
    graph: SegmentGraph, product: MatMul, matrices: dict[Expr, Tensor], assumptions: Assumptions
) -> Tensor | None:
    """Returns the result of a product of some of attention's tokens, from the matrix that holds all of them."""
    if not product.b.is_constant or product.b.rank != 2 or product.outputs[0].is_constant:
        return None
    a, load = product.a, viewed(graph, product.a)
    if load.op != "load" or load.args[0] is not TRUE or not isinstance(load.attr.primitive, Attention):
        return None
    (row, column), tokens = a.variables, load.attr.extents[-2]
    first = substitute(load.args[-2], (row,), (ZERO,))
    own = load.args[-2] - first
    length = own.args[1] if own.op == "mod" else a.extents[0]
    batch = algebra.exact_quotient(a.extents[0], length)
    if batch is None or own.is_const or own not in (row, row % length) or length is tokens or not first.is_uniform:
        return None
    sequence, token = variable("sequence", batch), variable("token", length)
    position = Substitution(((row, sequence * length + token),)).all(load.args[1:])
    others = (*position[:-2], position[-1])
    if any(token in x.variables for x in others) or tokens * batch * a.extents[1] is not volume(load.attr.extents):
        return None

    def element(m: Expr, k: Expr) -> Expr:
        *heads, feature = Substitution(((sequence, m % batch), (column, k))).all(others)
        return load.attr.plain_load((*heads, m // batch, feature))  # type: ignore[no-any-return]

    whole = generate((assumptions.size(tokens * batch), a.shape[1]), element)
    matrix = matrices.setdefault(whole[whole.variables], stored(whole))
    result, rows = product.outputs[0], views.slice_axis(matrix, 0, assumptions.size(first * batch), a.shape[0])
    sums = matmul(rows, product.b, result.dtype)
    return generate(result.shape, lambda m, n: sums[m % length * batch + m // length, n])


def split_sequences(graph: SegmentGraph, assumptions: Assumptions) -> None:
    matrices: dict[Expr, Tensor] = {}
    for product in graph.primitives():
        if isinstance(product, MatMul) and (result := _from_slice(graph, product, matrices, assumptions)):
            graph.redefine(product.outputs[0], result)
