"""The graph of primitives that one segment computes. Passes replace definitions here, and never change a tensor."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from types import UnionType
from typing import Any

from onnxgpu.ir.tensor import Constant, Input, Map, Primitive, Tensor


class SegmentGraph:
    """`roots` are the tensors that the segment must store, and `in_memory` those that earlier segments have."""

    def __init__(self, roots: Sequence[Tensor], in_memory: Container[Tensor]) -> None:
        self.roots = roots
        # For a constant whose transpose a product packs: that transpose, as a view of the packed copy.
        self.packed_tables: dict[Tensor, Tensor] = {}
        self.redefined: dict[Tensor, Tensor] = {}  # the tensor that each is now a copy of
        self._in_memory = in_memory
        self._order: list[Primitive] | None = None
        self._replaced: dict[Tensor, Primitive] = {}
        self._origins: dict[Tensor, Sequence[str | None]] = {}

    def definition(self, tensor: Tensor) -> Primitive:
        return self._replaced.get(tensor, tensor.primitive)

    def is_given(self, tensor: Tensor) -> bool:
        """Returns whether the tensor is there before the segment starts."""
        return tensor.is_empty or isinstance(tensor.primitive, Input | Constant) or tensor in self._in_memory

    def origins(self, tensor: Tensor) -> Sequence[str | None]:
        """Returns the ONNX nodes whose work goes into the tensor's definition."""
        return self._origins.get(tensor, (tensor.origin,))

    def redefine(self, tensor: Tensor, equal: Tensor, absorbed: Iterable[Tensor] = ()) -> None:
        """Makes the tensor a copy of `equal`, whose new ancestors do its work and that of `absorbed`."""
        copy = Map(equal[equal.variables])
        copy.outputs.append(tensor)
        self.note_origins(copy.inputs, (tensor, *absorbed))
        self._replaced[tensor], self._origins[tensor] = copy, ()
        self.redefined[tensor], self._order = equal, None

    def note_origins(self, tensors: Iterable[Tensor], absorbed: Sequence[Tensor]) -> None:
        """Notes that new tensors, and their new ancestors, do the work of the `absorbed` ones."""
        sources = sorted(set(absorbed), key=lambda x: x.serial or 0, reverse=True)
        origins, pending = [name for source in sources for name in self.origins(source)], list(tensors)
        while pending:
            source = pending.pop()
            if source.serial is None and source not in self._origins:
                source.origin, self._origins[source] = absorbed[0].origin, origins
                pending.extend(source.primitive.inputs)

    def replace(self, tensor: Tensor, definition: Primitive) -> None:
        """Makes a new primitive the tensor's definition, with no copy between them."""
        definition.outputs.append(tensor)
        self._replaced[tensor], self._order = definition, None

    def rewrite(self, kind: type | UnionType, replacement: Callable[[Any], Sequence[Tensor]]) -> None:
        """Redefines the outputs of each primitive of a kind, new ones too, as the tensors that `replacement` gives."""
        done: set[Primitive] = set()
        while pending := [x for x in self.primitives() if isinstance(x, kind) and x not in done]:
            done.update(pending)
            for primitive in pending:
                for old, new in zip(primitive.outputs, replacement(primitive), strict=False):
                    self.redefine(old, new)

    def consumers(self) -> Mapping[Tensor, Sequence[Primitive]]:
        """Returns the primitives that read each tensor."""
        users: defaultdict[Tensor, list[Primitive]] = defaultdict(list)
        for primitive in self.primitives():
            for source in primitive.inputs:
                users[source].append(primitive)
        return users

    def primitives(self) -> Sequence[Primitive]:
        """Returns the primitives in an order that can run: depth first, with inputs in the order of the model."""
        if self._order is not None:
            return self._order
        order: list[Primitive] = []
        seen: set[Primitive] = set()
        stack = [(tensor, False) for tensor in reversed(self.roots)]
        while stack:
            tensor, expanded = stack.pop()
            primitive = self.definition(tensor)
            if expanded:
                order.append(primitive)
            elif primitive not in seen and not self.is_given(tensor):
                seen.add(primitive)
                stack.append((tensor, True))
                inputs = sorted(primitive.inputs, key=lambda x: -1 if x.serial is None else x.serial, reverse=True)
                stack.extend((source, False) for source in inputs)
        self._order = order
        return order
