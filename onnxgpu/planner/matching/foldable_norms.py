"""Finds the norms that stand between products, and whose folding into those saves a launch and costs no accuracy."""

from __future__ import annotations

import functools
from collections.abc import Container, Iterator
from dataclasses import dataclass, field

import numpy as np

from onnxgpu.codegen.epilogue.quads import QUAD
from onnxgpu.codegen.group import CodegenContext
from onnxgpu.codegen.packed_weights import PackedProduct, prologue_variables
from onnxgpu.codegen.product import Product, typical
from onnxgpu.ir.dtypes import FLOAT16, FLOAT32
from onnxgpu.ir.expr import TRUE, ZERO, Expr
from onnxgpu.ir.magnitudes import magnitude_of
from onnxgpu.ir.sizes import flatten, unflatten, volume
from onnxgpu.ir.tensor import GatedMatMul, Map, Tensor
from onnxgpu.ir.traverse import loads_in, substitute
from onnxgpu.planner.matching import fold_costs
from onnxgpu.planner.matching.norms import SUM, Norm, as_norm, unrounded
from onnxgpu.planner.matching.row_means import NO_MEAN, RowMeans
from onnxgpu.planner.matching.row_prologue import RowFunction, Tracer
from onnxgpu.planner.schedule.placement import invert
from onnxgpu.planner.segment_graph import SegmentGraph

MOST_SUMS = 256  # for a row, which four threads add up: one or two for each band
# In float16, gains under the largest by more than these ratios would cost small activations their last digits.
LEAST_TYPICAL_GAIN, LEAST_UNDONE_GAIN = 2**-6, 2**-5


def _keeps_rows(load: Expr, tensor: Tensor, width: Expr) -> bool:
    """Returns whether a tensor reads each element of another once, with whole rows of this width in any order."""
    source = load.attr
    if load.args[0] is not TRUE or volume(source.extents) is not volume(tensor.extents):
        return False
    theirs, own = flatten(load.args[1:], source.extents), flatten(tensor.variables, tensor.extents)
    return theirs is own or (theirs % width is own % width and invert(tensor.variables, theirs, ZERO) is not None)


def _is_part_of_a_norm(graph: SegmentGraph, tensor: Tensor) -> bool:
    """Returns whether a tensor only copies, casts or squares another."""
    definition = graph.definition(tensor)
    if not isinstance(definition, Map):
        return False
    value = unrounded(definition.value)
    is_square = value.op == "mul" and value.args[0] is value.args[1]
    return (unrounded(value.args[0]) if is_square else value).op == "load"


def _source_row(a: Tensor) -> Expr:
    """Returns which row of the tensor that an operand is a view of its row is, if it only reorders the rows."""
    (row, k), load = prologue_variables(a), unrounded(a[prologue_variables(a)])
    if load.op != "load" or volume(load.attr.extents) is not volume(a.extents):
        return row
    offset = flatten(load.args[1:], load.attr.extents)
    source = offset // k.extent
    return source if offset % k.extent is k and invert((row,), source, ZERO) is not None else row


class _NormTracer(Tracer):
    """A tracer that goes no further back than a norm's input."""

    epilogues: Container[Tensor] = ()  # tensors that are known to be no more than that

    def _of_definition(self, load: Expr, steps: int) -> RowFunction | None:
        is_part = _is_part_of_a_norm(self.graph, load.attr)
        found = super()._of_definition(load, steps) if is_part or load.attr not in self.epilogues else None
        return found if found and (found.totals or is_part) else None


@dataclass
class Fold:
    """A norm of a product's epilogue `x`, with the products that read it and the tensors that it is made of."""

    x: Tensor
    norm: Norm
    row: Expr  # of x, for each row of the products that read the norm
    pivot: Expr  # about that row's mean, which the copy is stored without
    band: int  # how many columns that product's quads have
    products: list[Product] = field(default_factory=list)
    tensors: dict[Tensor, None] = field(default_factory=dict)
    residuals: list[Tensor] = field(default_factory=list)  # the norm's results that a later epilogue adds
    is_undone: bool = False  # whether x's other readers divide the gain out again, so that only one copy is stored


class FoldFinder:
    """It looks at the graph as it is at first, so all folds must be found before any is made."""

    def __init__(self, graph: SegmentGraph, context: CodegenContext) -> None:
        self.graph, self.context, self.options, self.consumers = graph, context, context.options, graph.consumers()
        self.order = {primitive: number for number, primitive in enumerate(graph.primitives())}
        self.epilogues: dict[Tensor, Product] = {}  # the product in whose kernel each can be computed
        self.gates = {new.primitive for old, new in graph.redefined.items() if isinstance(old.primitive, GatedMatMul)}
        for primitive in self.order:
            if isinstance(primitive, Product) and primitive.has_quads and not primitive.is_constant:
                self.epilogues[primitive.outputs[0]] = primitive
            elif type(primitive) is Map and not self.epilogues.keys().isdisjoint(primitive.inputs):
                self._note_epilogue(primitive)

    def _note_epilogue(self, definition: Map) -> None:
        tensor, known = definition.outputs[0], self.epilogues
        product = max((known[x] for x in definition.inputs if x in known), key=self.order.__getitem__)

        size = volume(tensor.extents)

        def is_ready(load: Expr) -> bool:
            if known.get(load.attr) is product:
                is_gating = product in self.gates and volume(product.outputs[0].extents) in (size, size * 2)
                return is_gating or _keeps_rows(load, tensor, product.outputs[0].extents[-1])
            return load.attr.is_constant or self.order.get(self.graph.definition(load.attr), 0) <= self.order[product]

        if all(map(is_ready, definition.loads)):
            known[tensor] = product

    def _as_norm(self, a: Tensor, load: Expr) -> tuple[RowFunction, Norm] | None:
        """Returns the norm that a load is, which is written in the variables of the operand `a`."""
        tracer = _NormTracer(self.graph, a, _source_row(a))
        tracer.epilogues = self.epilogues
        function = tracer.of_load(load)
        norm = as_norm(function, tracer.terms, tracer.variables[1]) if function and function.totals else None
        return (function, norm) if function and norm else None

    @staticmethod
    def _load_for(a: Tensor, tensor: Tensor) -> Expr:
        """Returns the element of a tensor before the operand `a` that is in the place of the operand's."""
        row, k = prologue_variables(a)
        return tensor.plain_load(
            unflatten(flatten((row if tensor is a else _source_row(a), k), a.extents), tensor.extents)
        )

    def _traced(self, a: Tensor, tensor: Tensor) -> tuple[RowFunction, Norm] | None:
        """Returns the norm of an epilogue that a tensor with the elements of the operand `a` is."""
        found = self._as_norm(a, self._load_for(a, tensor)) if volume(tensor.extents) is volume(a.extents) else None
        return found if found and found[0].source.attr in self.epilogues else None

    def _columns_for_each(self, x: Tensor) -> int:
        """Returns how many of its product's columns make one of an epilogue's tensor, which is two after a gate."""
        return 1 if volume(x.extents) is volume(self.epilogues[x].outputs[0].extents) else 2

    def _band(self, x: Tensor) -> int:
        packing = self.epilogues[x].packing
        assert packing is not None
        return QUAD * packing.lanes // self._columns_for_each(x)

    def _suits(self, x: Tensor, norm: Norm, product: Product) -> bool:
        producer, gains = self.epilogues[x], np.abs(norm.gain)
        bands, rest = divmod(len(gains), self._band(x))
        is_of_rows = producer.outputs[0].shape[-1] == len(gains) * self._columns_for_each(x)
        if not is_of_rows or rest or not 1 < bands <= MOST_SUMS >> norm.is_centred or not gains.any():
            return False
        if isinstance(product, PackedProduct) and (norm.is_centred or norm.shift.any()):
            return False
        if product.element is FLOAT16 and np.median(gains) < LEAST_TYPICAL_GAIN * gains.max():
            return False
        # The operand keeps its mean, so it must be no narrower than x would be stored.
        is_halved = self.options.precision == "fp16" and product.element is FLOAT16 and not magnitude_of(x).is_wide
        return x.dtype is product.element or (x.dtype is FLOAT32 and is_halved)

    @functools.cached_property
    def _means(self) -> RowMeans:
        return RowMeans(self.graph, self.epilogues)

    def _pivot(self, x: Tensor, norm: Norm, product: Product) -> Expr | None:
        """Returns what to subtract from a row of x, as TF32 would round its mean more than storing it does."""
        if not norm.is_centred or product.element is not FLOAT32:
            return NO_MEAN
        a = product.operands[0]

        def as_norm(load: Expr) -> Norm | None:
            found = self._as_norm(a, load)
            return found[1] if found else None

        pivot = self._means.of(self._load_for(a, x), prologue_variables(a)[1], as_norm)
        return pivot if pivot is NO_MEAN or SUM not in norm.factor.variables else None

    def _is_added_later(self, tensor: Tensor, fold: Fold) -> bool:
        """Returns whether a map is, or only leads to, part of the epilogue of a product after the one of x."""
        while self.epilogues.get(tensor, self.epilogues[fold.x]) is self.epilogues[fold.x]:
            users = self.consumers[tensor]
            if tensor in self.graph.roots or len(users) != 1 or not _is_part_of_a_norm(self.graph, tensor):
                return False
            tensor = users[0].outputs[0]
        return True

    def _other_users(self, tensor: Tensor, fold: Fold) -> Iterator[Tensor]:
        for user in self.consumers[tensor]:
            result = user.outputs[0]
            if user in fold.products or result in fold.tensors:
                continue
            is_on_the_way = _is_part_of_a_norm(self.graph, result) and result not in self.graph.roots
            if not is_on_the_way or next(self._other_users(result, fold), None) is not None:
                yield result

    def _is_complete(self, fold: Fold) -> bool:
        """Returns whether all that reads the norm can do without its launch, and notes how."""
        for tensor in fold.tensors:
            users = list(self._other_users(tensor, fold))
            if tensor in self.graph.roots or len(users) > 1:
                return False
            if users:
                a = fold.products[0].operands[0]
                is_reordered = tensor is a and fold.row is not prologue_variables(a)[0]
                found = None if is_reordered else self._traced(a, tensor)
                if found is None or not found[1].equals(fold.norm) or not self._is_added_later(users[0], fold):
                    return False
                fold.residuals.append(tensor)
        gains, users = np.abs(fold.norm.gain), list(self._other_users(fold.x, fold))
        is_added = len(users) == 1 and fold.x not in self.graph.roots and self._is_added_later(users[0], fold)
        is_map = isinstance(self.graph.definition(fold.x), Map)
        fold.is_undone = is_added and is_map and bool(gains.min() >= LEAST_UNDONE_GAIN * gains.max())
        return True

    def _saves_time(self, fold: Fold) -> bool:
        first = fold.products[0]
        rows, size = typical(self.context, first.operands[0].extents[0]), first.element.itemsize
        columns = sum(int(x.outputs[0].shape[1]) for x in fold.products)
        return fold_costs.saves_time(rows, len(fold.norm.gain), columns, size, fold.norm.is_centred)

    def folds(self) -> list[Fold]:
        found: dict[Tensor, Fold] = {}
        for product in dict.fromkeys(self.epilogues.values()):
            a = product.operands[0]
            if product.element.itemsize == 1 or (traced := self._traced(a, a)) is None:
                continue
            (function, norm), x = traced, traced[0].source.attr
            if not self._suits(x, norm, product) or (pivot := self._pivot(x, norm, product)) is None:
                continue
            fold = found.setdefault(x, Fold(x, norm, _source_row(a), pivot, self._band(x)))
            if fold.norm.equals(norm) and fold.row is _source_row(a):
                fold.products.append(product)
                fold.tensors.update(dict.fromkeys(function.absorbed))
        return [x for x in found.values() if self._saves_time(x) and self._is_complete(x)]

    def with_bias(self, product: Product) -> tuple[Tensor, Expr | None]:
        """Returns the product's result after any constant that is added to each column, and that in its variables."""
        result = tensor = product.outputs[0]
        while tensor not in self.graph.roots and len(users := self.consumers[tensor]) == 1:
            user, total = users[0], users[0].outputs[0]
            if self.epilogues.get(total) is not product or not isinstance(user, Map) or total.dtype is not result.dtype:
                break
            if any(
                flatten(x.args[1:], tensor.extents) is not flatten(total.variables, total.extents)
                for x in user.loads
                if x.attr is tensor
            ):
                break
            value = unrounded(user.value)
            at = unflatten(flatten(result.variables, result.extents), total.extents)
            for own, other in (value.args, value.args[::-1]) if value.op == "add" else ():
                bias, is_own = substitute(other, total.variables, at), unrounded(own).attr is tensor
                is_constant = all(load.attr.is_constant for load in loads_in((bias,))) and not bias.symbolic
                if is_own and is_constant and bias.variables <= {result.variables[1]}:
                    return total, bias.widen()
            if not user.is_view:
                break
            tensor = total
        return result, None
