"""What names mean at one place in a model. Inlining a function renames its values and binds its attributes."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import onnx

from onnxgpu.loader.declarations import text
from onnxgpu.loader.functions import subgraphs

# Yields an attribute's value, given the depth of its use and a set to which a subgraph adds what it captures.
BoundAttribute = Callable[[int, dict[str, None]], Any]


class UniqueNames:
    def __init__(self, reserved: set[str] | None = None) -> None:
        self._taken = reserved or set()
        self._suffixes: dict[str, int] = {}

    def take(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            self._suffixes[wanted] = self._suffixes.get(wanted, 1) + 1
            name = f"{wanted}#{self._suffixes[wanted]}"
        self._taken.add(name)
        return name


@dataclass(frozen=True)
class Scope:
    opsets: Mapping[str, int]
    values: UniqueNames
    prefix: str = ""  # "call/" inside an inlined function; names outside functions stay as they are
    renamed: dict[str, str] = field(default_factory=dict)
    attributes: Mapping[str, BoundAttribute] = field(default_factory=dict)
    outer: "Scope | None" = None

    def value(self, name: str) -> str:
        if not self.prefix or not name:
            return text(name)
        scope = self
        while name not in scope.renamed and scope.outer:
            scope = scope.outer
        if name not in scope.renamed:
            scope.renamed[name] = self._fresh(name)
        return scope.renamed[name]

    def inside(self, graph: onnx.GraphProto) -> "Scope":
        """The scope of a subgraph, whose own values hide a function's parameters of the same name."""
        if not self.prefix:
            return self
        return replace(self, renamed={name: self._fresh(name) for name in _defined_in(graph)}, outer=self)

    def _fresh(self, name: str) -> str:
        return self.values.take(self.prefix + text(name))


def all_value_names(graph: onnx.GraphProto) -> set[str]:
    names = set(_defined_in(graph))
    for node in graph.node:
        for subgraph in subgraphs(node.attribute):
            names |= all_value_names(subgraph)
    return names


def _defined_in(graph: onnx.GraphProto) -> Iterator[str]:
    yield from (value.name for value in graph.input)
    yield from (tensor.name for tensor in graph.initializer)
    yield from (tensor.values.name for tensor in graph.sparse_initializer)
    for node in graph.node:
        yield from node.output
