"""Lays out the masks and biases of attention's scores so that kernels read them in vectors.

A table has its keys adjacent, in rows of whole vectors. Constants always get one, as a gather of relative positions
does, and so do the indices of a gather from activations. Another tensor gets one if enough scores share its copy.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from onnxgpu.codegen.attention import Attention, score_variables
from onnxgpu.codegen.lanes import MOST_LANES
from onnxgpu.ir import algebra, scalar
from onnxgpu.ir.build import generate, stored
from onnxgpu.ir.dtypes import INDEX, UINT16
from onnxgpu.ir.expr import TRUE, Expr, variable
from onnxgpu.ir.sizes import Assumptions, ceil_div, current, volume
from onnxgpu.ir.tensor import Constant, Layout, Map, Primitive, Tensor
from onnxgpu.ir.traverse import LoadRewriter, loads_in, masked, rebuild, substitute, walk
from onnxgpu.planner.segment_graph import SegmentGraph

FEWEST_SHARERS, FEWEST_SCORES = 4, 1 << 21  # that repay a copy in every run
MOST_GATHERED = 1 << 24  # elements in a table that is larger than its source
LINE_BYTES = 128  # on which a constant table's rows start, so that a step's keys take as few lines as can be
MOST_LOADS, MOST_DEPTH = 6, 24  # of a bias that is written out in the score


def _written_out(graph: SegmentGraph, score: Expr, count: int, consumers: Mapping[Tensor, Sequence[Primitive]]) -> Expr:
    """Replaces a bias that is as large as the scores by its definition, if that reads less or nothing else needs it."""

    def look_through(load: Expr, args: tuple[Expr, ...]) -> Expr:
        tensor, source = load.attr, graph.definition(load.attr)
        if not isinstance(source, Map) or source.is_kept or tensor.is_constant or graph.is_given(tensor):
            return rebuild(load, args)
        is_broadcast = all(2 * current(x.size) <= count for x in source.inputs) and len(source.loads) <= 3
        is_private = len(consumers.get(tensor, ())) == 1 and tensor not in graph.roots
        if current(tensor.size) < count or not (is_broadcast or is_private):
            return rebuild(load, args)
        return masked(substitute(source.value, tensor.variables, args[1:]), args[0])

    while (wider := LoadRewriter(look_through)(score)) is not score:
        if (
            len(loads_in((wider,))) > MOST_LOADS
            or wider.depth > score.depth + MOST_DEPTH
            or wider.depth > 4 * MOST_DEPTH
        ):
            break
        score = wider
    return score


@dataclass
class _Tables:
    """The tables of one attention. `known` is shared with the other layers."""

    assumptions: Assumptions
    known: dict[tuple[Expr, ...], Tensor]
    query: Expr
    key: Expr
    count: int  # of scores

    def _tabulated(self, value: Expr, position: Mapping[Expr, Expr]) -> Expr:
        """Returns a load from a table of a value, at a position for each of its variables."""
        axes = sorted(position, key=lambda x: [y in position[x].variables for y in (self.key, self.query)])
        if (name := (value, *axes)) not in self.known:
            *rows, keys = (self.assumptions.size(x.extent) for x in axes)

            def element(*point: Expr) -> Expr:
                return substitute(value, axes, (*point[:-1], scalar.minimum(point[-1], keys - 1)))

            table = generate((*rows, ceil_div(keys, MOST_LANES) * MOST_LANES), element)
            is_wide = table.is_constant and table.extents[-1].is_const and table.extents[-1].attr > LINE_BYTES // 4
            self.known[name] = stored(table, Layout(-1, LINE_BYTES) if is_wide else Layout())
        return self.known[name][[position[x] for x in axes]]

    def _of_constant(self, value: Expr, kept: Mapping[Expr, Expr]) -> Expr | None:
        """Tabulates a value over its variables. Those in `kept` stand for other positions."""
        axes = [x for x in walk((value,)) if x.op == "var"]
        size, sources = volume(x.extent for x in axes), [x.attr for x in loads_in((value,))]
        if value.symbolic or not size.is_const or not all(x.is_constant for x in sources):
            return None
        if size.attr > max(MOST_GATHERED, *(current(x.size) for x in sources)):
            return None
        return self._tabulated(value, {x: kept.get(x, x) for x in axes})

    def _of_load(self, load: Expr) -> Expr | None:
        tensor, position, key = load.attr, load.args[1:], self.key
        along = [axis for axis, x in enumerate(position) if key in x.variables]
        if load.args[0] is not TRUE or not along:
            return None
        is_plain = [position[axis] for axis in along] == [key]
        # Axes are kept where they can be, since heads that share a row of the tensor should share the table's.
        own = [
            x if x.is_const or (axis in along and not is_plain) else variable(f"axis{axis}", tensor.extents[axis])
            for axis, x in enumerate(position)
        ]
        kept = {x: at for x, at in zip(own, position, strict=True) if x is not at}
        if not is_plain:
            return self._of_constant(tensor.plain_load(tuple(own)), kept) if tensor.is_constant else None
        is_last = all(x.is_const for x in position[along[0] + 1 :]) and volume(tensor.extents[along[0] + 1 :]).high == 1
        is_in_vectors = is_last and algebra.content(tensor.extents[along[0]]) % MOST_LANES == 0
        if tensor.is_constant:  # the planner lays a computed one out as its source is
            is_needed = not (is_in_vectors and isinstance(tensor.primitive, Constant))
        else:
            is_needed = not is_in_vectors and self.count >= max(FEWEST_SCORES, FEWEST_SHARERS * current(tensor.size))
        return self._tabulated(tensor.plain_load(tuple(own)), kept) if is_needed else None

    def score(self, score: Expr) -> Expr:
        """Returns a score that reads tables."""
        done: dict[Expr, Expr] = {}

        def rewritten(x: Expr) -> Expr:
            if x not in done:
                done[x] = x if self.key not in x.variables or not x.reads else replacement(x)
            return done[x]

        def replacement(x: Expr) -> Expr:
            if x.op == "load" and (load := self._of_load(x)) is not None:
                return load
            is_small_index = x.op == "checked" and x.high <= UINT16.highest
            if is_small_index and (load := self._of_constant(x.cast(UINT16), {})) is not None:
                return scalar.minimum(load.cast(INDEX), x.args[1] - 1)
            return rebuild(x, tuple(map(rewritten, x.args)))

        return rewritten(score)


def tabulate_biases(graph: SegmentGraph, assumptions: Assumptions) -> None:
    known: dict[tuple[Expr, ...], Tensor] = {}
    consumers = graph.consumers()
    for attention in graph.primitives():
        if type(attention) is not Attention or (result := attention.outputs[0]).is_constant:
            continue
        (*_, query, key), count = score_variables(*attention.operands[:2]), current(attention.score_count)
        score = _written_out(graph, attention.others[0], count, consumers)
        score = _Tables(assumptions, known, query, key, count).score(score)
        if score is not attention.others[0]:
            zeroes = attention.zeroes_empty_rows, attention.zeroes_nan
            tabulated = Attention(attention.operands, (score, *attention.key_range), attention.form, *zeroes)
            graph.redefine(result, Tensor(result.shape, result.dtype, tabulated))
