"""Gives attention with few queries, as in decoding, to the kernels that split the keys across blocks.

Query heads that share a key head become further queries of that head, so its keys and values are read once.
"""

from __future__ import annotations

from onnxgpu.codegen import backends
from onnxgpu.codegen.attention import Attention, DecodeAttention, score_variables
from onnxgpu.ir.build import generate
from onnxgpu.ir.expr import Expr, index, variable
from onnxgpu.ir.sizes import is_small, same
from onnxgpu.ir.tensor import Index, Tensor
from onnxgpu.ir.traverse import Substitution
from onnxgpu.ir.views import replaced, resized
from onnxgpu.plan.options import Options
from onnxgpu.planner.segment_graph import SegmentGraph

MOST_QUERIES = 16
FEWEST_KEYS = 129  # fewer are one step of the general kernels


def split_keys(graph: SegmentGraph, options: Options) -> None:
    graph.rewrite(Attention, lambda attention: _for_few_queries(attention, options))


def _for_few_queries(attention: Attention, options: Options) -> list[Tensor]:
    (q, k, _), result = attention.operands, attention.outputs[0]
    rank = backends.named(attention.tier).rank  # the precision may have ruled out the higher ones
    backend = next((x for x in backends.candidates(attention.element, options) if x.decode and x.rank <= rank), None)
    if isinstance(attention, DecodeAttention) or backend is None or result.is_constant:
        return []
    has_many_keys = k.extents[-1].high >= FEWEST_KEYS and not same(q.shape[-2], k.shape[-1])
    if not (attention.key_range or has_many_keys or same(q.shape[-2], 1)) or not is_small(q.shape[-2], MOST_QUERIES):
        return []
    form, zeroes = backend.operand_form(attention.element), (attention.zeroes_empty_rows, attention.zeroes_nan)
    if (sharers := _sharers(attention)) == 1:
        return [
            Tensor(result.shape, result.dtype, DecodeAttention(attention.operands, attention.others, form, *zeroes))
        ]

    def unpacked(at: Index) -> Index:
        """Returns the position of a packed query. Those of one token are adjacent, so rows keep their order in time."""
        return (*at[:-3], at[-3] * sharers + at[-2] % sharers, at[-2] // sharers, at[-1])

    def shared(x: Tensor) -> Tensor:
        return generate((*batch, *x.shape[-2:]), lambda *at: x[replaced(at, x.rank - 3, at[-3] * sharers)])

    batch, rows = resized(q.shape[:-2], q.rank - 3, q.shape[-3] // sharers), q.shape[-2] * sharers
    operands = generate((*batch, rows, q.shape[-1]), lambda *at: q[unpacked(at)]), *map(shared, attention.operands[1:])
    place = Substitution(zip(score_variables(q, k), unpacked(score_variables(*operands[:2])), strict=True))
    decode = DecodeAttention(operands, place.all(attention.others), form, *zeroes)
    packed = Tensor((*batch, rows, result.shape[-1]), result.dtype, decode)

    def element(*at: Expr) -> Expr:
        return packed[(*at[:-3], at[-3] // sharers, at[-2] * sharers + at[-3] % sharers, at[-1])]

    return [generate(result.shape, element)]


def _sharers(attention: Attention) -> int:
    """Returns how many adjacent heads have the same keys and values, however the model repeats those."""
    q, k, v = attention.operands
    heads = q.shape[-3] if q.rank > 2 else 1
    if not isinstance(heads, int):
        return 1
    for count in (n for n in range(heads, 1, -1) if heads % n == 0):
        sharer = variable("sharer", index(count))
        head = variable("head", index(heads // count)) * count + sharer
        ranges = Substitution([(q.variables[-3], head)]).all(attention.key_range)
        reads = [x[replaced(x.variables, x.rank - 3, head)] for x in (k, v)]
        if not any(sharer in x.variables for x in (*reads, *ranges)):
            return count
    return 1
