"""The tensors that one segment must compute, and how: rewrites replace definitions here, never in the tensors."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence

from onnxgpu.ir.tensor import Constant, Input, Map, Primitive, Tensor


class Cone:
    def __init__(self, roots: Sequence[Tensor], in_memory: Container[Tensor]) -> None:
        self.roots = roots
        self._in_memory = in_memory
        self._replaced: dict[Tensor, Primitive] = {}

    def definition(self, tensor: Tensor) -> Primitive:
        return self._replaced.get(tensor, tensor.primitive)

    def is_given(self, tensor: Tensor) -> bool:
        return tensor.is_empty or isinstance(tensor.primitive, Input | Constant) or tensor in self._in_memory

    def redefine(self, tensor: Tensor, equal: Tensor) -> None:
        """From now on the tensor is a copy of `equal`, whose new ancestors take over its origin."""
        copy = Map(equal[equal.variables])
        copy.outputs.append(tensor)
        self._replaced[tensor] = copy
        pending = list(copy.inputs)
        while pending:
            source = pending.pop()
            if source.origin is None and source.serial is None:
                source.origin = tensor.origin
                pending.extend(source.primitive.inputs)

    def primitives(self, start: Iterable[Tensor] | None = None) -> list[Primitive]:
        """In an order that can run: depth first, taking inputs in the order the model made them."""
        order: list[Primitive] = []
        seen: set[Primitive] = set()
        stack = [(tensor, False) for tensor in reversed(list(self.roots if start is None else start))]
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
        return order
