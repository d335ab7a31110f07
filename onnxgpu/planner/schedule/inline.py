"""Decides which maps are recomputed inside their consumers. What is left are stages, which fusion then groups."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

from onnxgpu.codegen.attention import Attention, DecodeAttention
from onnxgpu.codegen.product import Product
from onnxgpu.ir.expr import TRUE, Expr
from onnxgpu.ir.quantizers import as_dequantizer, as_quantizer
from onnxgpu.ir.sizes import Assumptions, current, same, volume
from onnxgpu.ir.tensor import (
    Computed,
    ConcatView,
    Contraction,
    Custom,
    Extension,
    Index,
    Map,
    Pinned,
    Primitive,
    RaggedReduce,
    Reduce,
    Scatter,
    Tensor,
)
from onnxgpu.ir.traverse import LoadRewriter, Substitution, loads_in, masked, substitute
from onnxgpu.planner.segment_graph import SegmentGraph

MOST_DEPTH = 80  # of one stage's expression, which is walked recursively
MOST_LOADS = 64  # in one stage, which bounds a kernel's arguments
MOST_NESTED_MASKS = 8  # each repeats those around it, so a chain of Concats costs the cube of its length
MOST_PLACES = 3  # at which one map may evaluate another
MOST_NORM_STEPS = 10
MOST_FOLDED_ELEMENTS = 1 << 24  # a larger constant that reads nothing is cheaper to recompute
_ONCE_AN_ELEMENT = Map | Extension | DecodeAttention  # whose masked loads mostly read each element once


@dataclass(eq=False)
class Stage:
    """A primitive whose `expressions` load only other stages' outputs. Those of a product load its operands."""

    primitive: Primitive
    expressions: tuple[Expr, ...] = ()
    origins: dict[str | None, None] = field(default_factory=dict)
    load_count: int = 0

    @property
    def result(self) -> Tensor:
        return self.primitive.outputs[0]

    @property
    def loads(self) -> list[Expr]:
        return loads_in(self.expressions)


@dataclass(frozen=True)
class _Use:
    """A place in a stage that evaluates a tensor `count` times in all."""

    count: int
    depth: int
    is_operand: bool = False
    masks: int = 0  # the masked loads on the way there


_Uses = dict[tuple[Stage, Index], _Use]


def _operands(primitive: Primitive) -> tuple[Tensor, ...]:
    """Returns the tensors that must be in memory for it."""
    return primitive.operands if isinstance(primitive, Contraction | Custom | ConcatView) else ()


def _own_expressions(primitive: Primitive) -> tuple[Expr, ...]:
    if isinstance(primitive, Computed):
        return primitive.expressions
    others = primitive.others if isinstance(primitive, Product) else ()
    return (*(x.plain_load(x.variables) for x in _operands(primitive)), *others)


def _dequantises(definition: Map) -> bool:
    """Returns whether a map only widens bytes, which any number of readers do for less than reading its result."""
    found = as_dequantizer(definition.value)
    return found is not None and found.code.op == "load" and not (found.scale.variables or found.zero.variables)


def _scales_a_constant(definition: Map) -> bool:
    """Returns whether a map is a constant times one computed number, as a dynamic quantiser's scales are."""
    factors = definition.value.args if definition.value.op == "mul" else ()
    return bool(factors) and all(x.op == "load" and (x.attr.is_constant or not x.variables) for x in factors)


def _only_shifts_a_slice(tensor: Tensor, definition: Map) -> bool:
    """Returns whether it adds a number to part of a tensor, as in 1 + scale, which would take a launch of its own."""
    value = definition.value
    parts = [x for x in value.args if not x.is_const] if value.op in ("add", "sub") else []
    return len(parts) == 1 and parts[0].op == "load" and current(parts[0].attr.size) > current(tensor.size)


def _picks_ragged_rows(tensor: Tensor, uses: _Uses) -> bool:
    """Returns whether it holds a ragged reduction's bounds or indices. That kernel has time to spare between loads."""
    primitives = [stage.primitive for stage, _ in uses]
    if tensor.dtype.kind not in ("int", "bool") or not any(isinstance(x, RaggedReduce) for x in primitives):
        return False
    return len(uses) <= 2 * MOST_PLACES and all(isinstance(x, RaggedReduce | Map) for x in primitives)


class _Inliner:
    def __init__(self, graph: SegmentGraph, assumptions: Assumptions) -> None:
        self.graph, self.assumptions = graph, assumptions
        self.order = graph.primitives()
        self.roots = set(graph.roots)
        self.consumers = graph.consumers()
        self.uses: defaultdict[Tensor, _Uses] = defaultdict(dict)
        self.stages: dict[Primitive, Stage] = {}

    def decide(self) -> None:
        """Picks the stages. Consumers come first, so that a map knows every place that would evaluate it."""
        for primitive in reversed(self.order):
            result = primitive.outputs[0]
            uses = self.uses.pop(result, {})
            if not (isinstance(primitive, Map) and self._should_inline(result, primitive, uses)):
                stage = self.stages[primitive] = Stage(primitive)
                uses = {(stage, result.variables): _Use(self._evaluations(primitive), 0)}
            expressions = _own_expressions(primitive)
            loads = primitive.loads if isinstance(primitive, Computed) else loads_in(expressions)
            operands = expressions[: len(_operands(primitive))]
            query = operands[0] if isinstance(primitive, DecodeAttention) and operands[0] not in operands[1:] else None
            depth = max((x.depth for x in expressions), default=0)
            for (stage, position), use in uses.items():
                if not (isinstance(primitive, Map) and primitive.is_free and primitive is not stage.primitive):
                    stage.origins.update(dict.fromkeys(self.graph.origins(result)))
                stage.load_count += len(loads) - (primitive is not stage.primitive)
                place = Substitution(zip(result.variables, position, strict=True))
                for load in loads:
                    if isinstance(self.graph.definition(load.attr), Map) and not self.graph.is_given(load.attr):
                        is_partial = load.args[0] is not TRUE and isinstance(stage.primitive, _ONCE_AN_ELEMENT)
                        count = min(use.count, current(load.attr.size)) if is_partial else use.count
                        count = current(load.attr.size) if load is query else count
                        is_operand = load in operands and load is not query
                        key = (stage, place.all(load.args[1:]))
                        known = self.uses[load.attr].get(key, use)
                        deepest = max(use.depth + max(1, depth - load.depth), known.depth)
                        masks = max(use.masks + (load.args[0] is not TRUE), known.masks)
                        self.uses[load.attr][key] = _Use(
                            count, deepest, known.is_operand or use.is_operand or is_operand, masks
                        )

    def _evaluations(self, primitive: Primitive) -> int:
        size = current(primitive.outputs[0].size)
        if isinstance(primitive, Reduce | Scatter):
            points = self.assumptions.evaluate.integer(volume(x.extent for x in primitive.over))
            return size * points if isinstance(primitive, Reduce) else points
        return size if not isinstance(primitive, Attention) else current(primitive.score_count)

    def _should_inline(self, tensor: Tensor, definition: Map, uses: _Uses) -> bool:
        if definition.is_kept or isinstance(definition, Pinned) or tensor in self.roots:
            return False
        if any(use.is_operand for use in uses.values()):
            is_only_operand = all(isinstance(stage.primitive, Product) for stage, _ in uses)
            return definition.is_view and is_only_operand and not self._replaces_its_base(tensor, definition)
        if any(use.depth + definition.value.depth > MOST_DEPTH for use in uses.values()):
            return False
        if any(x.depth + definition.value.depth > MOST_DEPTH for _, position in uses for x in position):
            return False  # a chain of views deepens the index alone
        if definition.is_free:
            return True
        if tensor.is_constant and not all(stage.result.is_constant for stage, _ in uses):
            return not definition.loads and current(tensor.size) > MOST_FOLDED_ELEMENTS
        if _dequantises(definition) or _scales_a_constant(definition) or _picks_ragged_rows(tensor, uses):
            return all(stage.load_count + len(definition.loads) <= MOST_LOADS for stage, _ in uses)
        (stage, *others), places = dict.fromkeys(stage for stage, _ in uses), len(uses)
        if others or places > MOST_PLACES or self._quantises_a_result(definition):
            return False
        is_nested = any(use.masks >= MOST_NESTED_MASKS for use in uses.values())
        if is_nested and any(load.args[0] is not TRUE for load in definition.loads):
            return False
        # Padding the last chunk of a split reduction adds a few evaluations, which repeat nothing.
        counts, most = [use.count for use in uses.values()], 1.5 * current(tensor.size)
        if places > 1 and (tensor.is_constant or not isinstance(stage.primitive, Map)):
            return False
        is_repeated = sum(counts) > most and not tensor.is_constant
        if is_repeated and places == 1 and _only_shifts_a_slice(tensor, definition):
            return stage.load_count < MOST_LOADS
        if is_repeated and (max(counts) > most or not self._ends_a_norm(tensor)):
            return False
        return stage.load_count + places * len(definition.loads) <= MOST_LOADS

    def _ends_a_norm(self, tensor: Tensor) -> bool:
        """Returns whether a few maps lead to it from a reduction of its rows.

        Recomputing those lets a map that reads other elements of the row, as a rotary embedding does, join the norm.
        """
        front = [tensor]
        for _ in range(MOST_NORM_STEPS):
            front = list({x: None for each in front for x in self.graph.definition(each).inputs if not x.is_constant})
            front = [x for x in front if not self.graph.is_given(x)]
            if any(
                isinstance(self.graph.definition(x), Reduce) and current(x.size) < current(tensor.size) for x in front
            ):
                return True
            front = [x for x in front if isinstance(self.graph.definition(x), Map)]
        return False

    def _quantises_a_result(self, definition: Map) -> bool:
        """Returns whether a map should join its producer's kernel, so that the bytes are what is stored."""
        is_computed = any(not x.is_constant and not self.graph.is_given(x) for x in definition.inputs)
        return is_computed and as_quantizer(definition.value) is not None

    def _replaces_its_base(self, view: Tensor, definition: Map) -> bool:
        """Returns whether a view is a computed tensor's only use, and so is stored instead of that tensor."""
        base = definition.value.attr
        is_shared = self.graph.is_given(base) or base in self.roots or len(self.consumers[base]) > 1
        if is_shared or not same(base.size, view.size):
            return False
        source = self.graph.definition(base)
        if isinstance(source, Map):
            return not source.is_kept and (not source.is_view or self._replaces_its_base(base, source))
        return isinstance(source, Product | Reduce)

    def build(self) -> tuple[list[Stage], LoadRewriter]:
        inlined: dict[Tensor, Expr] = {}

        def replace(load: Expr, args: tuple[Expr, ...]) -> Expr:
            tensor = load.attr
            if tensor in inlined:
                return masked(substitute(inlined[tensor], tensor.variables, args[1:]), args[0])
            return tensor.plain_load(args[1:], args[0])  # type: ignore[no-any-return]

        expand = LoadRewriter(replace)
        for primitive in self.order:
            expressions = tuple(map(expand, _own_expressions(primitive)))
            if primitive in self.stages:
                self.stages[primitive].expressions = expressions
            else:
                inlined[primitive.outputs[0]] = expressions[0]
        return self._live([self.stages[primitive] for primitive in self.order if primitive in self.stages]), expand

    def _live(self, stages: list[Stage]) -> list[Stage]:
        """Returns the stages that are still read, since simplification may have removed a last use."""
        needed, live = set(self.roots), []
        for stage in reversed(stages):
            if not needed.isdisjoint(stage.primitive.outputs):
                needed.update(load.attr for load in stage.loads)
                live.append(stage)
        return live[::-1]


def inline(graph: SegmentGraph, assumptions: Assumptions) -> tuple[list[Stage], LoadRewriter]:
    """Returns the stages, and the function that writes any expression of the graph in terms of their outputs."""
    inliner = _Inliner(graph, assumptions)
    inliner.decide()
    return inliner.build()
