"""Writes a norm, however it is spelled, as the prologue of the product that reads it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from onnxgpu.codegen.packed_weights import INPUT, TOTAL, prologue_variables
from onnxgpu.ir.build import generate, simple_combiner
from onnxgpu.ir.dtypes import FLOAT32
from onnxgpu.ir.expr import TRUE, Expr, held
from onnxgpu.ir.sizes import flatten, unflatten, volume
from onnxgpu.ir.tensor import Map, MatMul, Primitive, Reduce, Tensor
from onnxgpu.ir.traverse import LoadRewriter, loads_in, rebuild, substitute, walk
from onnxgpu.planner.segment_graph import SegmentGraph

MOST_STEPS = 20  # of primitives between the product and the norm's input
MOST_TOTALS = 2
MOST_OPERATIONS = 48  # every block computes the prologue anew


@dataclass(frozen=True)
class Prologue:
    """What a product computes A from, the expressions that `FewRowsProduct` describes, and the tensors they replace."""

    operand: Tensor
    expressions: tuple[Expr, ...]
    absorbed: tuple[Tensor, ...]


@dataclass(frozen=True)
class RowFunction:
    """A value in terms of constants, one element of one tensor, and sums of such values along that element's row."""

    value: Expr
    source: Expr  # the load of that element
    totals: tuple[Expr, ...] = ()  # the placeholders of the sums, each after those that it uses
    absorbed: tuple[Tensor, ...] = ()  # the tensors on the way that depend on a sum


class Tracer:
    """Follows an operand back for as long as it is a function of one tensor's `row`, which is by default its own."""

    def __init__(self, graph: SegmentGraph, a: Tensor, row: Expr | None = None) -> None:
        self.graph, self.a, self.variables = graph, a, prologue_variables(a)
        self.position = self.variables[0] if row is None else row, self.variables[1]
        self.terms: dict[Expr, Expr] = {}  # what each placeholder sums
        self._known: dict[Expr, RowFunction | None] = {}

    def of_load(self, load: Expr, steps: int = 0) -> RowFunction | None:
        if load not in self._known:
            is_aligned = self._is_at(load, flatten(self.position, self.a.extents), volume(self.a.extents))
            itself = RowFunction(load, load) if is_aligned and load.dtype.compute is FLOAT32 else None
            self._known[load] = self._of_definition(load, steps) or itself
        return self._known[load]

    @staticmethod
    def _is_at(load: Expr, offset: Expr, size: Expr) -> bool:
        extents = load.attr.extents
        return load.args[0] is TRUE and volume(extents) is size and flatten(load.args[1:], extents) is offset

    def _of_definition(self, load: Expr, steps: int) -> RowFunction | None:
        tensor, (row, k) = load.attr, self.position
        if self.graph.is_given(tensor) or steps > MOST_STEPS or load.args[0] is not TRUE:
            return None
        source = self.graph.definition(tensor)
        if isinstance(source, Map) and not source.is_kept:
            found = self._of_value(substitute(source.value, tensor.variables, load.args[1:]), steps)
            if found is None or not found.totals:
                return found
            return RowFunction(found.value, found.source, found.totals, (*found.absorbed, tensor))
        if not isinstance(source, Reduce) or source.combiner != simple_combiner("add", FLOAT32):
            return None
        extents = [x.extent for x in source.over]
        if volume(extents) is not k.extent or not self._is_at(load, row, self.a.extents[0]):
            return None
        position = (*load.args[1:], *unflatten(k, extents))
        found = self._of_value(substitute(source.expressions[0], (*tensor.variables, *source.over), position), steps)
        if found is None:
            return None
        total = held(f"sum of {len(self.terms)}", FLOAT32, row)
        self.terms[total] = found.value
        return RowFunction(total, found.source, (*found.totals, total), (*found.absorbed, tensor))

    def _of_value(self, value: Expr, steps: int) -> RowFunction | None:
        parts: dict[Expr, RowFunction] = {}
        for load in loads_in((value,)):
            if not load.attr.is_constant:
                if (part := self.of_load(load, steps + 1)) is None:
                    return None
                parts[load] = part
        sources = {part.source for part in parts.values()}
        if len(sources) != 1 or any(x.op == "checked" for x in walk((value,))):
            return None
        value = LoadRewriter(lambda load, args: parts[load].value if load in parts else rebuild(load, args))(value)
        if sum(x.dtype.is_float and x.op not in ("const", "relabel") for x in walk((value,))) > MOST_OPERATIONS:
            return None
        totals = dict.fromkeys(x for part in parts.values() for x in part.totals)
        absorbed = dict.fromkeys(x for part in parts.values() for x in part.absorbed)
        return RowFunction(value, sources.pop(), tuple(totals), tuple(absorbed))


def prologue_for(graph: SegmentGraph, a: Tensor, consumers: Mapping[Tensor, Sequence[Primitive]]) -> Prologue | None:
    """Returns the norm that computes a product's operand, if only products read it, so that it then needs no launch."""
    tracer = Tracer(graph, a)
    found = tracer.of_load(a.plain_load(tracer.variables))
    if found is None or not 0 < len(found.totals) <= MOST_TOTALS:
        return None

    def is_for_products(tensor: Tensor) -> bool:
        return tensor not in graph.roots and all(
            user.outputs[0] in found.absorbed
            or (isinstance(user, MatMul) and user.b.is_constant and user.b.rank == 2)
            or (isinstance(user, Map) and user.is_view and is_for_products(user.outputs[0]))
            for user in consumers[tensor]
        )

    if not all(map(is_for_products, found.absorbed)):
        return None
    source, row = found.source, tracer.variables[0]
    element, totals = held(INPUT, source.dtype, *tracer.variables), found.totals
    numbered = [held(f"{TOTAL}{number}", FLOAT32, row) for number in range(len(totals))]
    with_input = LoadRewriter(lambda load, args: element if load is source else rebuild(load, args))
    values = [substitute(with_input(x), totals, numbered) for x in (*(tracer.terms[x] for x in totals), found.value)]
    operand = generate(a.shape, lambda *at: substitute(source, tracer.variables, at))
    return Prologue(operand, tuple(values), found.absorbed)
