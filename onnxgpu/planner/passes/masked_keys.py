"""Lets attention skip the keys that its mask hides, however the mask is spelled and whenever it is known.

A reduction over the mask finds the first and last key that each run of queries can see, once for all layers that share
it. A key is hidden if the mask puts its score so far under the row's best that its weight is zero. So a row that is
masked all along hides nothing, and gives what the model says. The same reduction finds the clear keys, whose scores
the mask leaves as they are, so that a kernel need not read it there.
"""

from __future__ import annotations

import numpy as np

from onnxgpu.codegen.attention import (
    RANGE_QUERIES,
    Attention,
    MaskedAttention,
    has_mask,
    has_products,
    score_variables,
    without_mask,
)
from onnxgpu.ir import algebra, build, scalar
from onnxgpu.ir.dtypes import FLOAT16, INDEX, INT32
from onnxgpu.ir.expr import Expr
from onnxgpu.ir.magnitudes import LARGE
from onnxgpu.ir.sizes import Assumptions, ceil_div, is_small, volume
from onnxgpu.ir.tensor import Constant, Index, Map, Tensor
from onnxgpu.ir.traverse import rebuild, substitute
from onnxgpu.planner.segment_graph import SegmentGraph

RANGE_KEYS = 64  # ranges start and end on multiples of this
MOST_UNRANGED_KEYS = 256  # up to which little can be skipped
FEWEST_SHARERS = 4  # scores for each element of a mask that every run has to read
GAP, HALF_GAP = 1e8, 6e4  # that hides a key; the second is for float16, whose lowest number is -65504
_SAMPLES, _MOST_ZEROS = 4096, 0.01  # of a learnt table, and their share


def _mask_in(score: Expr, key: Expr) -> Expr | None:
    """Returns what a score would be if the products were zero, provided that they only shift it from there."""
    if not has_products(score):
        return score
    if not has_mask(score, key):
        return scalar.const(0, score.dtype)
    carriers = list(map(has_products, score.args))
    if score.op in ("mul", "div"):
        factor = score.args[carriers[0]]
        is_shift = factor.is_const and factor.attr > 0 and (score.op == "mul" or carriers[0])
    elif score.op == "where":
        is_shift = not carriers[0]
    else:
        is_shift = score.op in ("add", "sub", "min", "max", "cast", "relabel") and sum(carriers) == 1
    parts = [_mask_in(arg, key) for arg in score.args] if is_shift and score.dtype.is_float else [None]
    known = tuple(x for x in parts if x is not None)
    return rebuild(score, known) if len(known) == len(parts) else None


def _is_learnt(x: Expr) -> bool:
    """Returns whether a term is looked up in a table of small numbers, as a relative position's bias is.

    Such a term hides no key and leaves none clear. A sample of the table will do, since only the speed depends on it.
    """
    if x.op in ("relabel", "cast", "add"):
        return all(map(_is_learnt, x.args))
    if x.op != "load" or not x.dtype.is_float:
        return x.is_const and x.attr == 0
    if isinstance(source := x.attr.primitive, Constant):
        sample = source.array.flat[:: source.array.size // _SAMPLES | 1].astype(np.float32)
        return bool(np.all(abs(sample) < LARGE) and np.mean(sample == 0) < _MOST_ZEROS)
    return x.attr.is_constant and isinstance(source, Map) and _is_learnt(source.value)


def _ranges(
    mask: Expr, is_clear: Expr, rows: Index, key: Expr, has_queries: bool, assumptions: Assumptions
) -> list[Tensor]:
    """Returns the bounds of the visible blocks of keys, and of clear keys: for each row, or each run of its queries."""
    shape, keys = [assumptions.size(x.extent) for x in rows], assumptions.size(key.extent)
    gap = HALF_GAP if mask.dtype is FLOAT16 else GAP
    far, zero = scalar.const(INT32.highest, INT32), scalar.const(0, INT32)

    def hull(a: Index, b: Index) -> list[Expr]:
        return [scalar.minimum(a[0], b[0]), scalar.maximum(a[1], b[1])]

    def value(at: Index, point: Index) -> Expr:
        return substitute(mask, (*rows, key), (*at, *point)).widen()

    def of_key(at: Index, point: Index) -> list[Expr]:
        is_hidden, block = value(at, point) < best[at] - gap, (point[0] // RANGE_KEYS).cast(INT32)
        counts, number = substitute(is_clear, (*rows, key), (*at, *point)), point[0].cast(INT32)
        visible = scalar.where(is_hidden, far, block), scalar.where(is_hidden, zero, block + 1)
        return [*visible, scalar.where(counts, number, far), scalar.where(counts, number + 1, zero), counts.cast(INT32)]

    def of_row(at: Index) -> list[Expr]:
        first, end, first_clear, clear_end, clear_count = (x[at] for x in each)
        return [first, end, first_clear, scalar.where((clear_end - first_clear).eq(clear_count), clear_end, zero)]

    def of_query(at: Index, point: Index) -> list[Expr]:
        return of_row((*at[:-1], scalar.minimum(at[-1] * RANGE_QUERIES + point[0], rows[-1].extent - 1)))

    best = build.reduce("max", shape, (keys,), value)
    along_keys = build.combiner((far, zero) * 2 + (zero,), lambda a, b: [*hull(a, b), *hull(a[2:], b[2:]), a[4] + b[4]])
    each = build.reduce_tuples(shape, (keys,), of_key, along_keys)
    if not has_queries:
        return [*each[:3], build.generate(shape, lambda *at: of_row(at)[3])]
    runs = (*shape[:-1], ceil_div(shape[-1], RANGE_QUERIES))
    along_queries = build.combiner((far, zero, zero, far), lambda a, b: [*hull(a, b), *hull(a[:1:-1], b[:1:-1])[::-1]])
    return list(build.reduce_tuples(runs, (RANGE_QUERIES,), of_query, along_queries))


def skip_masked_keys(graph: SegmentGraph, assumptions: Assumptions) -> None:
    known: dict[tuple[Expr, Expr], list[Tensor]] = {}

    def with_range(attention: Attention) -> list[Tensor]:
        (q, k, _), result = attention.operands, attention.outputs[0]
        if type(attention) is not Attention or attention.key_range or result.is_constant:
            return []
        *others, query, key = score_variables(q, k)
        if key.extent.high <= MOST_UNRANGED_KEYS or (mask := _mask_in(attention.others[0], key)) is None:
            return []
        is_clear = without_mask(attention.others[0], key)[1]
        rows = tuple(x for x in (*others, query) if x in mask.variables or x in is_clear.variables)
        sharers = assumptions.evaluate.integer(volume(x.extent for x in (*others, query) if x not in rows))
        if key not in mask.variables or sharers < FEWEST_SHARERS or is_small(k.shape[-1], MOST_UNRANGED_KEYS):
            return []
        if _is_learnt(mask):
            return []
        if (mask, is_clear) not in known:
            known[mask, is_clear] = _ranges(mask, is_clear, rows, key, query in rows, assumptions)
        at, blocks = tuple(x // RANGE_QUERIES if x is query else x for x in rows), ceil_div(k.shape[-1], RANGE_KEYS)
        bounds = [x[at].cast(INDEX) for x in known[mask, is_clear]]
        first, end = (scalar.clamp(x, 0, blocks) * RANGE_KEYS for x in bounds[:2])
        end = end if algebra.content(key.extent) % RANGE_KEYS == 0 else scalar.minimum(end, key.extent)
        zeroes = attention.zeroes_empty_rows, attention.zeroes_nan
        clear = (scalar.clamp(x, 0, k.shape[-1]) for x in bounds[2:])
        masked = MaskedAttention(attention.operands, (attention.others[0], first, end, *clear), attention.form, *zeroes)
        return [Tensor(result.shape, result.dtype, masked)]

    graph.rewrite(Attention, with_range)
