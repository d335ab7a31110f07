"""Recognises attention among the primitives, however an exporter has spelled it.

It starts at a product's left operand, writes that out as one expression of an earlier product, and checks that the
expression is a softmax. Whatever lies between the earlier product and the softmax (scales, masks, biases, caps) becomes
the score. Reshapes and transposes need no rules, since they are only indices here.
"""

from __future__ import annotations

import itertools
import math
from collections import deque
from collections.abc import Mapping, Sequence

from onnxgpu.codegen import backends
from onnxgpu.codegen.attention import LARGEST_HEAD, MOST_COLUMNS, PRODUCTS, Attention, score_variables
from onnxgpu.ir import scalar, views
from onnxgpu.ir.build import generate
from onnxgpu.ir.dtypes import FLOAT16, DType
from onnxgpu.ir.expr import TRUE, Expr, held
from onnxgpu.ir.magnitudes import overflows_float16
from onnxgpu.ir.sizes import current, flatten, same
from onnxgpu.ir.tensor import Conv, Index, LiveValues, Map, MatMul, Primitive, Reduce, Tensor
from onnxgpu.ir.traverse import LoadRewriter, Substitution, loads_in, masked, rebuild, substitute
from onnxgpu.plan.options import Options
from onnxgpu.planner.passes.few_queries import MOST_QUERIES
from onnxgpu.planner.passes.tiers import is_few, options_for_product, plain_element, tensor_core_element
from onnxgpu.planner.segment_graph import SegmentGraph

MOST_TENSORS = 48  # between the two products


class _MismatchError(Exception):
    pass


def _require(condition: bool, reason: str = "") -> None:
    if not condition:
        raise _MismatchError(reason)


def _bare(x: Expr) -> Expr:
    """Without conversions between float types, which only round."""
    while x.op in ("relabel", "cast") and x.dtype.is_float and x.args[0].dtype.is_float and x.dtype.bits >= 16:
        x = x.args[0]
    return x


def _operands(x: Expr, op: str) -> list[Expr]:
    _require(_bare(x).op == op)
    return [_bare(arg) for arg in _bare(x).args]


class _Match:
    def __init__(self, graph: SegmentGraph, second: MatMul) -> None:
        self.graph, self.second = graph, second
        self.first, self.between = self._find_first_product()
        self.at = second.a.variables
        self.expand = LoadRewriter(self._look_through)
        self.zeroes_empty_rows = self.zeroes_nan = False

    def _find_first_product(self) -> tuple[MatMul, set[Tensor]]:
        """Returns the nearest product of the weights' shape, and the tensors on every path from it to them."""
        weights, first = self.second.a, None
        pending, seen = deque([weights]), {weights: None}
        while pending and len(seen) < 4 * MOST_TENSORS:
            tensor = pending.popleft()
            primitive = self.graph.definition(tensor)
            if self.graph.is_given(tensor) or tensor.is_constant:
                continue
            if isinstance(primitive, Map | Reduce):
                pending.extend(source for source in primitive.inputs if source not in seen)
                seen.update(dict.fromkeys(primitive.inputs))
            elif first is None and isinstance(primitive, MatMul) and tensor.extents[-2:] == weights.extents[-2:]:
                first = primitive if same(tensor.size, weights.size) else None
        if first is None:
            raise _MismatchError("")
        between = {first.outputs[0]}
        while grown := {x for x in seen if x not in between and between & set(self.graph.definition(x).inputs)}:
            between |= grown
        _require(len(between) <= MOST_TENSORS)
        return first, between

    def _look_through(self, load: Expr, args: tuple[Expr, ...]) -> Expr:
        primitive = self.graph.definition(load.attr)
        if load.attr in self.between and isinstance(primitive, Map):
            return masked(self.expand(substitute(primitive.value, load.attr.variables, args[1:])), args[0])
        return rebuild(load, args)

    def _reduced(self, x: Expr, op: str) -> Expr:
        """The term, at the current key, of a reduction over all keys of the current row."""
        reduction = self.graph.definition(x.attr) if x.op == "load" and x.args[0] is TRUE else None
        _require(isinstance(reduction, Reduce) and self.at[-1] not in x.variables)
        assert isinstance(reduction, Reduce)
        how = reduction.combiner
        _require(how.combined == (scalar.apply(op, how.left[0], how.right[0]),))
        _require([point.extent for point in reduction.over] == [self.at[-1].extent])
        place = Substitution(zip((*x.attr.variables, *reduction.over), (*x.args[1:], self.at[-1]), strict=True))
        return _bare(self.expand(place(reduction.expressions[0])))

    def score(self) -> Expr:
        weight = _bare(self.expand(self.second.a.plain_load(self.at)))
        guard = None
        if weight.op == "where":
            guard, chosen, otherwise = weight.args[0], *map(_bare, weight.args[1:])
            is_kept_if_true = otherwise.is_const
            weight, zero = (chosen, otherwise) if is_kept_if_true else (otherwise, chosen)
            _require(zero.is_const and zero.attr == 0)
        if weight.op == "mul":
            power, reciprocal = sorted(_operands(weight, "mul"), key=lambda x: x.op == "div")
            one, total = _operands(reciprocal, "div")
            _require(one.is_const and one.attr == 1)
        else:
            power, total = _operands(weight, "div")
        score, top = _operands(_operands(power, "exp")[0], "sub")
        _require(self._reduced(total, "add") is power and self._reduced(top, "max") is score)
        if guard is not None:
            left, right = _operands(guard, "eq")
            self.zeroes_empty_rows, self.zeroes_nan = True, is_kept_if_true
            is_top = left.op == "load" and self._reduced(left, "max") is score
            _require(
                left is right is weight if is_kept_if_true else is_top and right.is_const and right.attr == -math.inf
            )
        return score

    def in_terms_of_products(self, score: Expr, variables: Index, factor: float) -> Expr:
        scores = self.first.outputs[0]
        products = held(PRODUCTS, scores.dtype.compute, *variables) * factor

        def replace(load: Expr, args: tuple[Expr, ...]) -> Expr:
            if load.attr is not scores:
                _require(load.attr not in self.between)
                return rebuild(load, args)
            _require(flatten(args[1:], scores.extents) is flatten(variables, self.second.a.extents))
            return masked(products.narrow(scores.dtype), args[0])

        return LoadRewriter(replace)(substitute(score, self.at, variables))


def _is_in_range(graph: SegmentGraph, x: Expr, element: DType) -> bool:
    """Whether a value may be stored in this type. With fp16 precision, only what follows from a product is meant to."""
    if element is not FLOAT16 or x.dtype is FLOAT16:
        return True
    sources = [load.attr for load in loads_in((x,))]
    if any(map(overflows_float16, sources)):
        return False
    for tensor in itertools.islice(sources, MOST_TENSORS):  # the list grows meanwhile
        primitive = None if graph.is_given(tensor) or not tensor.dtype.is_float else graph.definition(tensor)
        if isinstance(primitive, MatMul | Conv):
            return True
        sources += primitive.inputs if isinstance(primitive, Map) else ()
    return False


def _without_scale(graph: SegmentGraph, operand: Tensor, element: DType) -> tuple[Tensor, float]:
    """An operand that is a constant times a view, as that view and the constant."""

    def definition_of(x: Expr) -> Expr:
        source = (
            graph.definition(x.attr) if x.op == "load" and x.args[0] is TRUE and not graph.is_given(x.attr) else None
        )
        return substitute(source.value, x.attr.variables, x.args[1:]) if isinstance(source, Map) else x

    value = definition_of(operand[operand.variables])
    if value.op in ("mul", "div"):
        inner, factor = value.args if value.op == "div" or value.args[1].is_const else value.args[::-1]
        is_scaled = factor.is_const and 1e-6 < abs(factor.attr) < 1e6 and len(loads_in((inner,))) > 0
        if is_scaled and _is_in_range(graph, inner, element):
            return generate(operand.shape, lambda *_: inner), factor.attr if value.op == "mul" else 1 / factor.attr
    return operand, 1.0


def _values_and_key_range(v: Tensor, variables: Index) -> tuple[Tensor, tuple[Expr, ...]]:
    """Returns values whose dead rows are zeroed as the plain values and a range, since the kernel reads no dead row."""
    load = v[v.variables]
    live = load.attr.primitive if load.op == "load" and load.args[0] is TRUE else None
    if not isinstance(live, LiveValues):
        return v, ()
    return views.reshape(live.values, v.shape), live.bounds(load.args[1], variables[-2])


def _require_wide_head_fits(first: MatMul, result: Tensor, element: DType, options: Options) -> None:
    depth, columns = current(first.a.shape[-1]), current(result.shape[-1])
    _require(result.shape[-2] > MOST_QUERIES and (columns <= MOST_COLUMNS or columns % 2 == 0))
    instructions = filter(None, (x.instructions for x in backends.candidates(element, options)))
    room = max((x.shared_bytes(options.target) for x in instructions), default=0)
    # The smallest tile holds 32 queries, and 32 keys with their values, each row with up to 48 bytes of padding.
    row_bytes = (2 * depth + (columns if columns <= MOST_COLUMNS else columns // 2)) * element.itemsize + 4 * 48
    _require(32 * row_bytes <= room, "its head does not fit in shared memory")
    is_large = first.outputs[0].size >= backends.candidates(element, options)[0].fewest_wide_scores
    _require(is_large, f"separate products are faster for a head over {MOST_COLUMNS}")


def _in_halves(attention: Attention, result: Tensor) -> Tensor:
    """Returns attention in which each half of the values' columns is a head, so that its outputs fit in registers."""
    (q, k, v), batch, half = attention.operands, result.shape[:-2], result.shape[-1] // 2

    def repeated(x: Tensor) -> Tensor:
        return generate((*batch, 2, *x.shape[-2:]), lambda *at: x[(*at[:-3], *at[-2:])])

    values = generate((*batch, 2, v.shape[-2], half), lambda *at: v[(*at[:-3], at[-2], at[-3] * half + at[-1])])
    operands = repeated(q), repeated(k), values
    *rest, _, query, key = score_variables(*operands[:2])
    others = Substitution(zip(score_variables(q, k), (*rest, query, key), strict=True)).all(attention.others)
    split = Attention(operands, others, attention.form, attention.zeroes_empty_rows, attention.zeroes_nan)
    halves = Tensor((*batch, 2, result.shape[-2], half), result.dtype, split)
    return generate(result.shape, lambda *at: halves[(*at[:-2], at[-1] // half, at[-2], at[-1] % half)])


def _fused(
    graph: SegmentGraph,
    second: MatMul,
    consumers: Mapping[Tensor, Sequence[Primitive]],
    options: Options,
    remarks: list[str],
) -> tuple[Tensor, set[Tensor]]:
    result = second.outputs[0]
    match = _Match(graph, second)
    score = match.score()
    first, between = match.first, match.between
    is_private = all(x is second or x.outputs[0] in between for tensor in between for x in consumers[tensor])
    _require(
        is_private and between.isdisjoint((*graph.roots, second.b)), "its scores or weights are used elsewhere too"
    )
    options = options_for_product(result, (*first.operands, second.b), options, remarks)
    _require(result.dtype.is_float and first.a.dtype is second.b.dtype and not is_few(second.b.shape[-2]))
    element = tensor_core_element(second.b, result, options)
    backend = backends.candidates(element, options)[0]
    if element is None:
        element = plain_element((second.b,), options)
        # Reductions are quicker for so few queries, whose scores take no more memory than the keys do.
        _require(not is_few(result.shape[-2]))
        rounds = any(x.dtype.is_float and x.dtype.bits < result.dtype.bits for x in between)
        _require(not rounds, "the model rounds its scores or weights to a narrower type")
    _require(element.is_float and first.outputs[0].dtype.compute is result.dtype.compute is second.b.dtype.compute)
    heads = first.a.shape[-1], result.shape[-1]
    _require(
        all(isinstance(x, int) and x <= LARGEST_HEAD for x in heads), f"its head size is free or over {LARGEST_HEAD}"
    )
    if max(heads) > MOST_COLUMNS:
        _require_wide_head_fits(first, result, element, options)
    (q, q_factor), (k, k_factor) = (_without_scale(graph, x, element) for x in (first.a, first.b))
    scaled = {x for x, bare in ((first.a, q), (first.b, k)) if bare is not x}
    scaled |= {load.attr for x in scaled for load in loads_in((x[x.variables],))}
    q, k = (views.reshape(x, (*result.shape[:-2], *x.shape[-2:])) for x in (q, k))
    score = match.in_terms_of_products(score, score_variables(q, k), q_factor * k_factor)
    form = backend.operand_form(element)
    v, key_range = _values_and_key_range(second.b, score_variables(q, k))
    attention = Attention((q, k, v), (score, *key_range), form, match.zeroes_empty_rows, match.zeroes_nan)
    fused = _in_halves(attention, result) if heads[1] > MOST_COLUMNS else Tensor(result.shape, result.dtype, attention)
    return fused, between | scaled


def fuse_attention(graph: SegmentGraph, options: Options, remarks: list[str]) -> None:
    if not options.allows("fusion"):
        return
    consumers = graph.consumers()
    for primitive in graph.primitives():
        if isinstance(primitive, MatMul) and not primitive.b.is_constant:
            try:
                fused, between = _fused(graph, primitive, consumers, options, remarks)
            except _MismatchError as mismatch:
                if mismatch.args[0]:
                    remarks.append(f"{primitive.outputs[0].origin}: attention is not fused, as {mismatch.args[0]}")
            else:
                graph.redefine(primitive.outputs[0], fused, absorbed=between)
