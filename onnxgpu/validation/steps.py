"""The reference one node at a time, so that each value is exactly what its node should make of the ones before."""

from collections.abc import Iterable, Sequence

from onnxgpu.loader import Node
from onnxgpu.validation.kinds import reads, upstream_of, writes
from onnxgpu.validation.subjects import Reference, Subject, excerpt, is_numeric_tensor


class Steps:
    """`constants` holds the weights and what the planner would work out from them and from shapes."""

    def __init__(self, subject: Subject, reference: Reference) -> None:
        self.graph = subject.model.graph
        self.outputs = subject.output_names
        self.nodes = upstream_of(self.graph.nodes, self.outputs)
        self.constants = subject.constants
        self.values = self.constants | subject.feeds
        self.overrides: dict[str, str] = {}
        self._makers = {name: node for node in self.nodes for name in writes(node)}
        self._order = {node: position for position, node in enumerate(self.nodes)}
        for node in self.nodes:
            evaluation = self.excerpt([node], writes(node)).evaluated(reference)
            self.values |= evaluation.outputs
            self.overrides |= evaluation.overrides
            is_static = bool(reads(node)) and all(name in self.constants for name in reads(node))
            if is_static or node.op_type in ("Shape", "Size"):
                self.constants |= {name: x for name, x in evaluation.outputs.items() if is_numeric_tensor(x)}

    def maker(self, name: str) -> Node | None:
        return self._makers.get(name)

    def tensors(self, names: Iterable[str]) -> list[str]:
        """Those that can cross to and from the device."""
        return [name for name in names if is_numeric_tensor(self.values[name])]

    def excerpt(self, nodes: Sequence[Node], outputs: Iterable[str]) -> Subject:
        return excerpt(self.with_makers_of_containers(nodes), outputs, self.values, self.constants)

    def with_makers_of_containers(self, nodes: Sequence[Node]) -> list[Node]:
        """A sequence or an optional is not fed, but built again by the nodes that made it."""
        found, pending = set(nodes), list(nodes)
        while pending:
            for name in reads(pending.pop()):
                maker = self.maker(name)
                if maker and maker not in found and not is_numeric_tensor(self.values[name]):
                    found.add(maker)
                    pending.append(maker)
        return sorted(found, key=self._order.__getitem__)
