"""Finds the maps that follow products, and which of the products' elements each of them is computed from."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

from onnxgpu.ir.expr import FALSE, TRUE, Expr
from onnxgpu.ir.sizes import current, flatten, volume
from onnxgpu.ir.tensor import Computed, Concat, Map, Tensor
from onnxgpu.ir.traverse import LoadRewriter, Substitution, masked, rebuild, substitute
from onnxgpu.planner.segment_graph import SegmentGraph

MOST_STEPS = 16  # of maps after a product
MOST_LOADS = 8  # of products, in one map


class FollowingMaps:
    """`loads` has, for each map that follows some of the `results` and is no larger, its loads of those."""

    def __init__(self, graph: SegmentGraph, results: Collection[Tensor]) -> None:
        self.graph, self.results, self.consumers = graph, set(results), graph.consumers()
        self.loads: dict[Tensor, tuple[Expr, ...]] = {}
        self._order = {primitive: number for number, primitive in enumerate(graph.primitives())}
        steps = dict.fromkeys(results, 0)
        for tensor in (primitive.outputs[0] for primitive in self._order):
            definition = self.definition(tensor)
            if definition is None or steps.keys().isdisjoint(definition.inputs):
                continue
            size, step = current(tensor.size), 1 + max(steps.get(x, 0) for x in definition.inputs)
            found = {x: None for load in definition.loads for x in self.through(load) if size <= current(x.attr.size)}
            if 0 < len(found) <= MOST_LOADS and step <= MOST_STEPS:
                self.loads[tensor], steps[tensor] = tuple(found), step

    def definition(self, tensor: Tensor) -> Map | None:
        """Returns the tensor's map, if later passes need no more of it than its value."""
        definition = self.graph.definition(tensor)
        return (
            definition
            if isinstance(definition, Map) and type(definition) in (Map, Concat) and not definition.is_kept
            else None
        )

    def through(self, load: Expr) -> list[Expr]:
        """Returns the loads of results that a load amounts to."""
        if load.attr not in self.loads:
            return [load] * (load.attr in self.results)
        place = Substitution(zip(load.attr.variables, load.args[1:], strict=True))
        inner = [(x.attr, place(x.args[0]) & load.args[0], place.all(x.args[1:])) for x in self.loads[load.attr]]
        return [result.plain_load(position, mask) for result, mask, position in inner if mask is not FALSE]

    def follows(self, tensor: Tensor, results: Collection[Tensor]) -> bool:
        return any(load.attr in results for load in self.loads.get(tensor, ()))

    def expanded(self, value: Expr, result: Tensor) -> Expr:
        """Returns a value with the definitions of the maps that follow a result, in place of their loads."""

        def look_through(load: Expr, args: tuple[Expr, ...]) -> Expr:
            definition = self.definition(load.attr) if self.follows(load.attr, (result,)) else None
            if definition is None:
                return rebuild(load, args)
            return masked(expand(substitute(definition.value, load.attr.variables, args[1:])), args[0])

        expand = LoadRewriter(look_through)
        return expand(value)

    def only_user(self, tensor: Tensor) -> Tensor | None:
        users = self.consumers[tensor]
        return users[0].outputs[0] if len(users) == 1 and tensor not in self.graph.roots else None

    def with_bias(self, result: Tensor) -> Tensor:
        """Returns the last of the maps that only combine each element of the result with constants, as a bias does."""
        last = result
        while (user := self.only_user(last)) in self.loads and volume(user.extents) is volume(result.extents):
            load, *others = self.loads[user]
            is_in_place = flatten(load.args[1:], result.extents) is flatten(user.variables, user.extents)
            has_only_constants = all(x.is_constant or x is last for x in self.graph.definition(user).inputs)
            if others or load.args[0] is not TRUE or not (is_in_place and has_only_constants):
                break
            last = user
        return last

    def between(self, results: Collection[Tensor], ends: Sequence[Tensor]) -> list[Tensor]:
        """Returns the tensors on the way from the results to the ends, with both."""
        found, pending = dict.fromkeys((*results, *ends)), [x for x in ends if x not in results]
        while pending:
            for source in self.graph.definition(pending.pop()).inputs:
                if source not in found and self.follows(source, results):
                    found[source] = None
                    pending.append(source)
        return list(found)

    def other_readers(self, results: Collection[Tensor], ends: Sequence[Tensor]) -> list[Expr | None]:
        """Returns the loads of results by whatever leaves the way to the ends. None stands for any elements at all."""
        way = self.between(results, ends)
        return [load for tensor in way if tensor not in ends for load in self._loads_beside(tensor, way, results)]

    def _loads_beside(
        self, tensor: Tensor, way: Collection[Tensor], results: Collection[Tensor]
    ) -> Iterator[Expr | None]:
        if tensor in self.graph.roots:
            yield None
        for user in (x for x in self.consumers[tensor] if x.outputs[0] not in way):
            if isinstance(user, Computed):
                own = [load for load in user.loads if load.attr is tensor]
                yield from (x for load in own for x in self.through(load) if x.attr in results)
            else:
                yield None

    def has_one_source(self, tensor: Tensor, result: Tensor) -> bool:
        """Returns whether a map follows no other result, and needs this one only by way of maps."""
        way = self.between((result,), (tensor,))
        pending = [x for each in way if each is not result for x in self.graph.definition(each).inputs if x not in way]
        first, seen = self._order[result.primitive], set(pending)
        while pending:
            source = self.graph.definition(pending.pop())
            if self._order.get(source, first) >= first:
                new = [x for x in source.inputs if x not in seen and not x.is_constant]
                seen.update(new)
                pending += new
        return result not in seen and all(load.attr is result for load in self.loads[tensor])
