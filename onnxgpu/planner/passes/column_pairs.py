"""Reorders a product's columns so that two whose results meet are adjacent, where one thread's epilogue has both.

A gated MLP's two products become one, with their columns taking turns, and so do the halves of a product that is split.
A rotary embedding is written as a map over its whole product. None of this depends on the number of rows, so that all
plans of a model share the packed weights.
"""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from onnxgpu.codegen.product import PAIRED_COLUMNS
from onnxgpu.ir import algebra, scalar, views
from onnxgpu.ir.build import generate, stored
from onnxgpu.ir.expr import FALSE, ONE, TRUE, ZERO, Expr, held, index, variable
from onnxgpu.ir.quantized_weights import as_quantized
from onnxgpu.ir.sizes import flatten, unflatten, volume
from onnxgpu.ir.tensor import Concat, GatedMatMul, Index, Interleaved, Map, MatMul, Tensor
from onnxgpu.ir.traverse import (
    LoadRewriter,
    Substitution,
    loads_in,
    masked,
    rebuild,
    substitute,
    without_needless_masks,
)
from onnxgpu.plan.options import Options
from onnxgpu.planner.matching.following_maps import FollowingMaps
from onnxgpu.planner.passes.tiers import is_few, matmul_element, options_for_product
from onnxgpu.planner.schedule.placement import invert
from onnxgpu.planner.segment_graph import SegmentGraph

MOST_DECODED_ROWS = 16  # for so few, the attention that follows turns its own queries and keys


@dataclass(frozen=True)
class _Pairs:
    """A product's columns in pairs, which lie `distance` apart within blocks of twice that many."""

    result: Tensor
    distance: int

    @property
    def variables(self) -> tuple[Expr, Expr, Expr]:
        """The row, the block and the position within half a block."""
        rows, columns = self.result.extents
        sizes = {"row": rows, "block": columns // (2 * self.distance), "within": index(self.distance)}
        row, block, within = (variable(name, size) for name, size in sizes.items())
        return row, block, within

    def column(self, side: int) -> Expr:
        _, block, within = self.variables
        return (block * 2 + side) * self.distance + within

    def number_of(self, column: Expr) -> Expr:
        return column // (2 * self.distance) * self.distance + column % self.distance

    def column_of(self, number: Expr, side: Expr) -> Expr:
        return (number // self.distance * 2 + side) * self.distance + number % self.distance

    def side_of(self, column: Expr) -> Expr:
        return column // self.distance % 2

    def placeholder(self, side: int) -> Expr:
        return held(f"side {side}", self.result.dtype)


@dataclass(frozen=True)
class _Rotation:
    """A tensor that has an element for each of some of a product's columns, computed from that column's pair."""

    tensor: Tensor
    columns: range
    position: tuple[Expr, Expr]  # of an element in the product, in the tensor's variables
    values: tuple[Expr, ...]  # for each side, in the pairs' variables and placeholders


def _is_equal_where(a: Expr, b: Expr, condition: Expr) -> bool:
    """Returns whether two indices differ only by what a condition makes zero, as a class token's does its position."""
    if condition.op == "and":
        return any(_is_equal_where(a, b, part) for part in condition.args)
    return a is b or (condition.op == "nonnegative" and condition.args[0].high <= 0 and a - condition.args[0] is b)


def _with_loads(value: Expr, replacements: Mapping[Expr, Expr]) -> Expr:
    return LoadRewriter(lambda load, args: replacements[load] if load in replacements else rebuild(load, args))(value)


def _in_range_where(value: Expr, condition: Expr) -> Expr:
    """Returns the value with a mask on each load that may leave its tensor."""

    def guarded(load: Expr, args: tuple[Expr, ...]) -> Expr:
        is_safe = scalar.all_of(map(scalar.within, args[1:], load.attr.extents)) is TRUE
        return rebuild(load, args if is_safe else (args[0] & condition, *args[1:]))

    return LoadRewriter(guarded)(value)


class _Pairer:
    def __init__(self, graph: SegmentGraph, products: Sequence[MatMul]) -> None:
        self.graph, self.maps = graph, FollowingMaps(graph, [x.outputs[0] for x in products])
        self.products = {x.outputs[0]: x for x in products}

    def run(self) -> None:
        meetings: defaultdict[Tensor, list[Tensor]] = defaultdict(list)
        for tensor, loads in self.maps.loads.items():
            sources = list(dict.fromkeys(load.attr for load in loads))
            if len(loads) == len(sources) == 2 and self._is_meeting(tensor, sources):
                self._merge_gate(tensor, *loads)
            for source in sources if len(loads) > len(sources) else ():
                if self._is_meeting(tensor, (source,)):
                    meetings[source].append(tensor)
        for result, tensors in meetings.items():
            self._pair_columns(result, tensors)

    def _is_meeting(self, tensor: Tensor, sources: Sequence[Tensor]) -> bool:
        """Returns whether a map combines elements of the products that none of its own operands has together."""
        definition = self.maps.definition(tensor)
        assert definition is not None
        parts = [
            {(x.attr, x.args[1:]) for x in self.maps.through(load) if x.attr in sources} for load in definition.loads
        ]
        return not isinstance(definition, Concat) and set().union(*parts) not in parts

    def _merge_gate(self, meeting: Tensor, first: Expr, second: Expr) -> None:
        results = sorted((first.attr, second.attr), key=lambda x: x.serial or 0)
        gate, up = (self.products[x] for x in results)
        is_alike = (gate.b.extents, gate.b.dtype, first.dtype) == (up.b.extents, up.b.dtype, second.dtype)
        is_gate = is_alike and first.args == second.args and first.args[0] is TRUE and views.is_copy_of(gate.a, up.a)
        if not is_gate or volume(meeting.extents) is not volume(first.attr.extents):
            return
        both, width = views.concat((gate.b, up.b), 1), int(gate.b.shape[1])
        stays_packed = as_quantized(both) is not None or not (as_quantized(gate.b) or as_quantized(up.b))
        if 2 * width % PAIRED_COLUMNS or not stays_packed:
            return
        product = GatedMatMul(gate.a, Interleaved.of(both, width))
        merged = Tensor((gate.a.shape[0], 2 * width), first.dtype, product)
        for side, result in enumerate(results):
            self.graph.redefine(result, views.slice_axis(merged, 1, side, width, 2), results)

    def _distance(self, result: Tensor, meeting: Tensor) -> int:
        """Returns how far apart the columns are that meet in a tensor's first element, or 0 if they are no pair."""
        first = Substitution((x, ZERO) for x in meeting.variables)
        places = [first.all(load.args) for load in self.maps.loads[meeting] if load.attr is result]
        positions = {(row, column) for mask, row, column in places if mask is not FALSE}
        if len(positions) != 2 or len({row for row, _ in positions}) > 1 or not all(x.is_const for _, x in positions):
            return 0
        low, high = sorted(int(column.attr) for _, column in positions)
        distance = high - low
        is_whole = low % (2 * distance) == 0 and result.shape[1] % (2 * distance) == 0
        return distance if is_whole and (distance == 1 or 2 * distance % PAIRED_COLUMNS == 0) else 0

    def _pair_columns(self, result: Tensor, meetings: Sequence[Tensor]) -> None:
        distance = self._distance(result, meetings[0])
        if not distance or result in self.graph.redefined or result.shape[1] % PAIRED_COLUMNS:
            return
        pairs = _Pairs(result, distance)
        found = {x.tensor: x for meeting in meetings if (x := self._last_rotation(pairs, meeting))}
        rotations = sorted(found.values(), key=lambda x: x.columns.start)
        if rotations and self._is_all_that_reads(pairs, rotations):
            self._rotate(pairs, rotations)
        elif len(meetings) == 1 and self._is_split_gate(pairs, meetings[0]):
            self.graph.redefine(result, self._in_first_order(pairs, GatedMatMul))

    def _paired(self, pairs: _Pairs, kind: type[MatMul]) -> Tensor:
        product = self.products[pairs.result]
        b = product.b if pairs.distance == 1 else Interleaved.of(product.b, pairs.distance)
        return Tensor(pairs.result.shape, pairs.result.dtype, kind(product.a, b))

    def _in_first_order(self, pairs: _Pairs, kind: type[MatMul]) -> Tensor:
        paired = self._paired(pairs, kind)
        return generate(paired.shape, lambda m, n: paired[m, pairs.number_of(n) * 2 + pairs.side_of(n)])

    def _is_split_gate(self, pairs: _Pairs, meeting: Tensor) -> bool:
        result = pairs.result
        loads = [load for load in self.maps.loads[meeting] if load.attr is result]
        return (
            volume(meeting.extents) * 2 is volume(result.extents)
            and len(loads) == 2
            and loads[0].args[:2] == loads[1].args[:2]
            and abs(loads[0].args[2] - loads[1].args[2]) is index(pairs.distance)
            and not self.maps.other_readers((result,), (meeting,))
        )

    def _last_rotation(self, pairs: _Pairs, meeting: Tensor) -> _Rotation | None:
        """Returns the rotation that ends furthest after the meeting, with the casts and Concats that follow that."""
        chain = [meeting]
        while (user := self.maps.only_user(chain[-1])) is not None and user in self.maps.loads:
            definition = self.graph.definition(user)
            if len(definition.inputs) > 1 and not isinstance(definition, Concat):
                break
            chain.append(user)
        # Later passes look through a free map as it was first defined, and would find the columns turned already.
        ends = [x for x in reversed(chain) if not (isinstance(x.primitive, Map) and x.primitive.is_free)]
        return next(filter(None, (self._as_rotation(pairs, x) for x in ends)), None)

    def _as_rotation(self, pairs: _Pairs, tensor: Tensor) -> _Rotation | None:
        result, size = pairs.result, 2 * pairs.distance
        width = algebra.exact_quotient(volume(tensor.extents), result.extents[0])
        if width is None or not width.is_const or width.attr % size:
            return None
        if tensor.dtype is not self.maps.with_bias(result).dtype or not self.maps.has_one_source(tensor, result):
            return None
        (row, block, within), own = pairs.variables, variable("own block", width // size)
        target = row * (width // 2) + own * pairs.distance + within
        for load in self.maps.loads[tensor]:
            number = pairs.number_of(load.args[2])
            first = algebra.terms_of(number).get(ONE, 0)
            columns, offset = range(2 * first, 2 * first + width.attr), load.args[1] * (width // 2) + number - first
            if first < 0 or first % pairs.distance or columns.stop > result.shape[1]:
                continue
            low, high = (invert(tensor.variables, offset, target, index(side), index(2)) for side in (0, 1))
            if low is None or high is None:
                continue
            found = (self._from_pair(pairs, tensor, at, own, columns.start) for at in (low, high))
            values = [substitute(x, (own,), (block - columns.start // size,)) for x in found if x is not None]
            if len(values) == 2:
                side = next(x // (b - a) % 2 for x, a, b in zip(tensor.variables, low, high, strict=True) if a is not b)
                return _Rotation(tensor, columns, (load.args[1], pairs.column_of(number, side)), tuple(values))
        return None

    def _from_pair(self, pairs: _Pairs, tensor: Tensor, position: Index, block: Expr, start: int = 0) -> Expr | None:
        """Returns an element with placeholders for its loads of the product, if all of those are of its own pair.

        That is the pair of the pairs' variables, in the `block` that is counted from the column `start`.
        """
        row, _, within = pairs.variables
        value, replacements = self.maps.expanded(tensor.plain_load(position), pairs.result), {}

        def is_of(load: Expr, side: int) -> bool:
            is_other = load.args[0] & load.args[2].ne(start + (block * 2 + side) * pairs.distance + within)
            blocks = map(index, range(int(block.high) + 1))  # a partial rotation's masks simplify only for each block
            return is_other is FALSE or all(substitute(is_other, (block,), (x,)) is FALSE for x in blocks)

        for load in (x for x in loads_in((value,)) if x.attr is pairs.result):
            side = next((side for side in (0, 1) if is_of(load, side)), None)
            if side is None or load.args[0].reads or not _is_equal_where(load.args[1], row, load.args[0]):
                return None
            replacements[load] = masked(pairs.placeholder(side), load.args[0])
        return _with_loads(value, replacements)

    def _is_all_that_reads(self, pairs: _Pairs, rotations: Sequence[_Rotation]) -> bool:
        """Returns whether nothing but its rotation reads each of their columns, which are then not stored unturned."""
        taken = [x.columns for x in rotations]
        if any(a.stop > b.start for a, b in itertools.pairwise(taken)):
            return False
        readers = self.maps.other_readers((pairs.result,), [x.tensor for x in rotations])
        return all(
            load is not None and all(load.args[2].high < x.start or load.args[2].low >= x.stop for x in taken)
            for load in readers
        )

    def _rotate(self, pairs: _Pairs, rotations: Sequence[_Rotation]) -> None:
        """Stores one matrix, with the rotations in their columns and the product, with any bias, in the others."""
        result, base = pairs.result, self.maps.with_bias(pairs.result)
        if result.shape[0] <= MOST_DECODED_ROWS:
            if pairs.distance > 1:
                self._store_unturned(pairs, base)
            return
        paired = self._paired(pairs, MatMul)

        def element(m: Expr, n: Expr) -> Expr:
            at = m, n // (2 * pairs.distance), n % pairs.distance
            sums = [paired[m, pairs.number_of(n) * 2 + side] for side in (0, 1)]
            place = Substitution(zip((*pairs.variables, *map(pairs.placeholder, (0, 1))), (*at, *sums), strict=True))
            low, high = (place(self._value_of(pairs, base, rotations, side)) for side in (0, 1))
            return scalar.where(pairs.side_of(n).eq(0), low, high)

        matrix = stored(generate(result.shape, element))
        absorbed = self.maps.between((result,), [base, *(x.tensor for x in rotations)])
        self.graph.redefine(base, views.reshape(matrix, base.shape), absorbed)
        for each in rotations:
            self.graph.redefine(each.tensor, generate(each.tensor.shape, lambda *_, at=each.position: matrix[at]))

    def _store_unturned(self, pairs: _Pairs, base: Tensor) -> None:
        result, reordered = pairs.result, self._in_first_order(pairs, MatMul)
        value = self.maps.expanded(base.plain_load(base.variables), result)
        value = _with_loads(value, {x: reordered[x.args[1:]] for x in loads_in((value,)) if x.attr is result})
        self.graph.redefine(base, stored(generate(base.shape, lambda *_: value)), self.maps.between((result,), (base,)))

    def _value_of(self, pairs: _Pairs, base: Tensor, rotations: Sequence[_Rotation], side: int) -> Expr:
        """Returns one side's element of the stored matrix."""
        (row, block, _), size, width = pairs.variables, 2 * pairs.distance, int(pairs.result.shape[1])
        runs: defaultdict[Expr, list[range]] = defaultdict(list)  # of the columns that each value is for
        for each in rotations:
            own = runs[each.values[side]]
            start = own.pop().start if own and own[-1].stop == each.columns.start else each.columns.start
            own.append(range(start, each.columns.stop))
        position = unflatten(flatten((row, pairs.column(side)), pairs.result.extents), base.extents)
        is_all_turned = sum(len(x.columns) for x in rotations) == width
        value = None if is_all_turned else self._from_pair(pairs, base, position, block)
        assert is_all_turned or value is not None
        for turned, own in runs.items():
            is_own = functools.reduce(
                Expr.__or__, (scalar.within(block - x.start // size, len(x) // size) for x in own)
            )
            turned = _in_range_where(turned, is_own)
            value = turned if value is None else scalar.where(is_own, turned, value)
        assert value is not None
        return without_needless_masks(value)


def _may_pair(product: MatMul, options: Options) -> bool:
    result, b = product.outputs[0], product.b
    if result.is_constant or not b.is_constant or b.rank != 2 or any(map(is_few, b.shape)):
        return False
    return matmul_element(product, options_for_product(result, product.operands, options, [])) is not None


def pair_columns(graph: SegmentGraph, options: Options) -> None:
    products = [x for x in graph.primitives() if isinstance(x, MatMul) and _may_pair(x, options)]
    if products and options.allows("fusion"):
        _Pairer(graph, products).run()
