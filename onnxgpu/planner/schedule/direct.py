"""Gives convolutions to the direct kernel, with the groups around them, wherever that is expected to be quicker.

The kernel runs at the convolution's turn. It may compute its input from the map or small window before it, and go on
with a pool or a depthwise convolution, and with each channel's totals. What only those groups read is never stored.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from onnxgpu.codegen import backends
from onnxgpu.codegen.direct import costs
from onnxgpu.codegen.direct.followers import find_totals, find_window
from onnxgpu.codegen.direct.kernel import Chain, DirectConv
from onnxgpu.codegen.direct.operands import operations_in
from onnxgpu.codegen.group import Store
from onnxgpu.codegen.product import Problem, Product
from onnxgpu.codegen.stencil_tiles import SMALL_WINDOW
from onnxgpu.ir.build import positions
from onnxgpu.ir.expr import ONE, TRUE, Expr
from onnxgpu.ir.sizes import volume
from onnxgpu.ir.tensor import Layout, Tensor
from onnxgpu.ir.traverse import loads_in, substitute
from onnxgpu.plan.options import Options
from onnxgpu.planner.schedule.fuse import Group
from onnxgpu.planner.schedule.layout import new_storage
from onnxgpu.planner.segment_ir import SegmentIR

MOST_SHARE = 0.95  # of the separate launches' time, as both are only estimates
MOST_TUNED_SHARE = 2


@dataclass(frozen=True)
class _Option:
    """A chain, the groups that it takes over besides the convolution's, and the time that those take by themselves."""

    chain: Chain
    groups: tuple[Group, ...] = ()
    cycles: float = 0


def _is_plain_convolution(group: Group, options: Options) -> bool:
    product = group.anchor.primitive if group.anchor else None
    return (
        type(product) is Product
        and product.window is not None
        and product.packing is not None
        and any(x.instructions for x in backends.candidates(product.element, options))
        and product.operands[1].is_constant
        and product.operands[0].extents[1].is_const
        and (product.splits, len(product.outputs), len(product.operands)) == (1, 1, 2)
        and not (group.is_constant or group.reductions or product.others)
    )


def _as_map(group: Group, tensor: Tensor) -> Expr | None:
    """Returns a member's value without a loop: a short reduction, such as a 3x3 window, is written out."""
    value, extents = group.members[tensor].value, [x.extent for x in group.columns]
    if not group.reductions:
        return value
    reduction, *others = group.reductions
    if others or len(reduction.values) > 1 or volume(extents).high > SMALL_WINDOW or not volume(extents).is_const:
        return None
    how = reduction.combiner
    terms = (substitute(reduction.values[0], group.columns, at) for at in positions([x.attr for x in extents]))
    total = functools.reduce(lambda a, b: substitute(how.combined[0], (*how.left, *how.right), (a, b)), terms)
    return substitute(value, reduction.results, [total])


class _Chooser:
    def __init__(self, ir: SegmentIR) -> None:
        self.ir, self.context, self.may_fuse = ir, ir.context, ir.options.allows("fusion")
        self.turns = {group: turn for turn, group in enumerate(ir.groups)}
        self.home = {tensor: group for group in ir.groups for tensor in group.outputs}
        self.readers: defaultdict[Tensor, list[Group]] = defaultdict(list)
        for group in ir.groups:
            for tensor in group.inputs:
                self.readers[tensor].append(group)
        # With these, it matters when they are read or written.
        self.reused = {*ir.donors, *ir.donors.values(), *(group.overwritten for group in ir.groups)}
        self.taken: set[Group] = set()

    def _is_private(self, tensor: Tensor, groups: Sequence[Group]) -> bool:
        """Returns whether only these groups need the tensor."""
        return tensor not in self.ir.destinations and all(x in groups for x in self.readers[tensor])

    def _stores(self, group: Group, followers: Sequence[Group] = ()) -> list[Store]:
        return [store for x, store in self.ir.stores(group).items() if not self._is_private(x, followers)]

    def _alone(self, group: Group, instructions: int) -> float:
        """Returns the time of a map or a reduction that takes so many instructions for each point of its loop."""
        context, tensors = self.context, [x for x in (*group.inputs, *group.members) if x in self.ir.storages]
        nbytes = sum(context.guess(volume(x.extents)) * self.ir.storages[x].dtype.itemsize for x in tensors)
        points = context.guess(volume(x.extent for x in (*group.rows, *group.columns)))
        return costs.simple_launch(context.options.target, nbytes, points * instructions, bool(group.columns))

    def _with_input(self, option: _Option, group: Group) -> Iterator[_Option]:
        tensor = option.chain.operands[0].attr
        source = self.home.get(tensor)
        if source is None or source.anchor or source.is_constant or source in self.taken:
            return
        others = loads_in(x.value for x in group.members.values())
        is_alone = list(self.ir.stores(source)) == [tensor] and all(x.attr is not tensor for x in others)
        is_in_place = source.members[tensor].position == tensor.variables == source.rows
        is_free = self._is_private(tensor, [group]) and self.reused.isdisjoint(source.inputs)
        if is_alone and is_in_place and is_free and (value := _as_map(source, tensor)) is not None:
            chain = dataclasses.replace(option.chain, computed_input=value)
            yield _Option(chain, (source,), self._alone(source, 2 if source.columns else operations_in([value]) + 2))

    def _reductions_of(self, producer: Group, convolution: Group) -> Iterator[tuple[Tensor, Group]]:
        """Yields the reductions that read one tensor of the producer, and could run at the convolution's turn."""
        for tensor in producer.members:
            member = producer.members[tensor]
            for reader in self.readers[tensor] if member.position == producer.rows == tensor.variables else ():
                others = [x for x in reader.inputs if x is not tensor and not x.is_constant and x in self.home]
                if (
                    reader.anchor is None
                    and len(reader.reductions) == 1
                    and reader not in self.taken
                    and not any(x.spans_columns for x in reader.members.values())
                    and all(self.turns[self.home[x]] < self.turns[convolution] for x in others)
                    and all(x.attr is not tensor for x in loads_in(x.value for x in reader.members.values()))
                    and self.reused.isdisjoint((*reader.members, *reader.inputs))
                ):
                    yield tensor, reader

    def _with_window(self, option: _Option, group: Group) -> Iterator[_Option]:
        for tensor, reader in self._reductions_of(group, group):
            result, stores = next(iter(reader.members)), self._stores(group, [reader])
            if result.variables != reader.rows or volume(result.extents[2:]) is ONE:
                continue
            work = result, reader.columns, reader.reductions[0]
            window = find_window(self.context, tensor, group.members[tensor].value, *work)
            if window is not None and not (stores and any(x.reach(1) < x.stride for x in window.axes)):
                chain = dataclasses.replace(
                    option.chain, stores=stores, window=window, window_stores=self._stores(reader)
                )
                yield _Option(chain, (*option.groups, reader), option.cycles + self._alone(reader, 2))

    def _with_totals(self, option: _Option, group: Group) -> Iterator[_Option]:
        producer = option.groups[-1] if option.chain.window else group
        for tensor, reader in self._reductions_of(producer, group):
            work = reader.rows, reader.columns, reader.reductions[0]
            if totals := find_totals(self.context, tensor, producer.members[tensor].value, *work):
                chain = dataclasses.replace(option.chain, totals=totals, total_stores=self._stores(reader))
                stores = self._stores(producer, [reader])
                if chain.window:
                    chain = dataclasses.replace(chain, window_stores=stores)
                else:
                    chain = dataclasses.replace(chain, stores=stores)
                yield _Option(chain, (*option.groups, reader), option.cycles + self._alone(reader, 2))

    def _is_readable(self, chain: Chain) -> bool:
        return backends.can_read(chain.problem.product, 0, self.context.resolve(chain.operands[0]))

    def _is_only_a_gemm(self, chain: Chain) -> bool:
        return chain.problem.taps is ONE and self._is_readable(chain)

    def _as_gemm(self, chain: Chain) -> float | None:
        """Returns the time of the implicit GEMM, with that of copying an input which it cannot read."""
        context, problem, product = self.context, chain.problem, chain.problem.product
        operands, x, copying = list(map(context.resolve, chain.operands)), product.operands[0], 0.0
        if not self._is_readable(chain):
            copy = new_storage(x, Layout(1, product.alignment), product.element, False)
            operands[0], nbytes = copy.read(x.variables, x.dtype), context.guess(copy.buffer.nbytes)
            copying = costs.simple_launch(context.options.target, 2 * nbytes, nbytes, False)
        if not backends.can_read(product, 1, operands[1]):
            return None
        cycles = backends.cycles(context, problem, operands, chain.stores)
        return cycles and cycles + copying

    def choose(self, group: Group) -> None:
        stage = group.anchor
        assert stage is not None and isinstance(stage.primitive, Product)
        if any(x.op != "load" or x.args[0] is not TRUE for x in stage.expressions):
            return
        plain = Chain(Problem(stage.primitive, stage.result), stage.expressions, self._stores(group))
        options = [_Option(plain)]
        steps = (self._with_input, self._with_window, self._with_totals)[: 3 if stage.result.rank <= 4 else 1]
        for extended in steps if self.may_fuse else ():
            options += [x for option in options for x in itertools.islice(extended(option, group), 1)]
        if self._is_only_a_gemm(plain):
            del options[0]
        if not options or (as_gemm := self._as_gemm(plain)) is None:
            return
        generators = [DirectConv(self.context, option.chain) for option in options]
        gains = [MOST_SHARE * (as_gemm + x.cycles) - each.cycles() for x, each in zip(options, generators, strict=True)]
        best = gains.index(max(gains))
        is_alone = options[0].chain is plain and (best == 0 or max(gains) <= 0) and self._is_readable(plain)
        if self.ir.options.tune and is_alone and generators[0].cycles() < MOST_TUNED_SHARE * as_gemm:
            self.ir.rivals[group] = generators[0]
        if max(gains) > 0:
            self.ir.direct[group] = generators[best]
            self._merge(group, options[best].groups)

    def _merge(self, group: Group, others: Sequence[Group]) -> None:
        """Lists the others' tensors and nodes as the group's own, and frees the tensors that stay in its kernel."""
        chain = (group, *others)
        inner = [x for each in chain for x in each.members if self._is_private(x, chain)]
        group.inputs = {x: None for each in chain for x in each.inputs if self.home.get(x) not in chain}
        group.origins = {x: None for each in sorted(chain, key=lambda x: -self.turns[x]) for x in each.origins}
        group.members = {x: member for each in chain for x, member in each.members.items()}
        self.home.update(dict.fromkeys(group.members, group))
        self.taken.update(others)
        for tensor in inner:
            self.ir.storages.pop(tensor, None)


def use_direct_convolutions(ir: SegmentIR) -> None:
    """Fills `ir.direct`, and takes the groups that those kernels include out of `ir.groups`."""
    if convolutions := [group for group in ir.groups if _is_plain_convolution(group, ir.options)]:
        chooser = _Chooser(ir)
        for group in convolutions:
            chooser.choose(group)
        ir.groups = [group for group in ir.groups if group not in chooser.taken]
