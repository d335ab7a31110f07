"""Grows a model's Plan, a path at a time, as runs meet sizes and values that no segment's guards admit."""

from __future__ import annotations

import dataclasses
import hashlib
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxgpu.ir.expr import Number
from onnxgpu.ir.traverse import Evaluator
from onnxgpu.loader import Graph
from onnxgpu.plan.data import Body, Segment
from onnxgpu.plan.options import Options
from onnxgpu.plan.strings import StringTable
from onnxgpu.planner.feed import (
    MOST_HOST_ELEMENTS,
    Feed,
    element_name,
    element_values,
    kind_name,
    size_name,
    size_names,
)
from onnxgpu.planner.store import PlanStore
from onnxgpu.planner.trace import MOST_SUCCESSORS, Outline, Trace

__all__ = ["MOST_HOST_ELEMENTS", "Feed", "Planner", "all_constants", "size_name"]

MOST_PLANS_OF_A_BODY = 64


class Planner:
    """The first sizes are compiled in. One that is seen to change, or is `dynamic`, becomes a symbol."""

    def __init__(self, graph: Graph, outputs: Sequence[str], options: Options, dynamic: Iterable[str] = ()) -> None:
        self.graph, self.outputs, self.options = graph, tuple(outputs), options
        self.roots: dict[Any, list[Segment]] = {}  # by the inputs' signature
        self.bodies: dict[str, dict[Any, Planner]] = {}  # by node, then by the outer constants that the body reads
        self.store: PlanStore | None = None
        self._place: tuple[object, ...] = ()  # of a body within its model
        self._entries: weakref.WeakKeyDictionary[Segment, str] = weakref.WeakKeyDictionary()  # of first segments
        self._free = set(dynamic)
        self._first_values: dict[str, Number] = {}
        self._read_inputs: set[str] = set()
        constants = list(all_constants(graph))
        self._weights = {id(array): f"weight-{number}" for number, array in enumerate(constants)}
        self.strings = StringTable(text for array in constants if array.dtype == object for text in array.flat)

    def symbols(self, feeds: Mapping[str, Feed]) -> dict[str, Number]:
        """What guards may ask about these inputs."""
        values: dict[str, Number] = {}
        for name, feed in feeds.items():
            values.update(zip(size_names(name, len(feed.shape)), feed.shape, strict=True))
            if name in self._read_inputs:
                values.update(element_values(name, feed))
        return values

    def result_symbols(self, results: Mapping[str, Feed]) -> dict[str, Number]:
        """What guards may ask about the results of a call."""
        return {kind_name(name): feed.kind for name, feed in results.items()} | self.symbols(results)

    def first_segments(self, feeds: Mapping[str, Feed], is_specialised: bool) -> list[Segment]:
        return self.roots.setdefault((is_specialised, *feeds, *[feed.kind for feed in feeds.values()]), [])

    def extend(
        self,
        feeds: Mapping[str, Feed],
        values: dict[str, Number],
        path: Sequence[Segment],
        run: Callable[[Segment], None],
        is_specialised: bool = False,
        results: Mapping[str, Feed] | None = None,
    ) -> None:
        """Plans the segments after `path`, which has run. Each is passed to `run`.

        That adds a segment's reads to `values`; or its call's results to `results`, and their symbols to `values`.
        """
        if not is_specialised:
            self.observe(feeds)
        Trace(self, feeds, {} if results is None else results, values, path, run, is_specialised).run()

    def _entry_name(self, store: PlanStore, feeds: Mapping[str, Feed], is_specialised: bool) -> str:
        """A size that is a symbol stays out of the name, and one that is fixed never gets a symbolic plan."""
        free = self.free_symbols(feeds if is_specialised else {})
        sizes = [
            (name, feed.kind, [None if size_name(name, axis) in free else n for axis, n in enumerate(feed.shape)])
            for name, feed in feeds.items()
        ]
        options = dataclasses.replace(self.options, disabled=frozenset()), sorted(self.options.disabled)
        free_values = [
            x for name, feed in feeds.items() for x in element_values(name, feed) if x in free and not is_specialised
        ]
        return store.entry_name(self._place, self.outputs, options, is_specialised, sizes, free_values)

    def recall(self, feeds: Mapping[str, Feed], is_specialised: bool) -> bool:
        """Takes a first segment that admits these inputs from the store, with its successors, if there is one."""
        if self.store is None:
            return False
        if not is_specialised:
            self.observe(feeds)
        name, values = self._entry_name(self.store, feeds, is_specialised), self.symbols(feeds)
        for input_name, feed in feeds.items():
            values.update(element_values(input_name, feed))
        evaluate = Evaluator(values)
        stored = next((x for x in self.store.candidates(name) if all(map(evaluate, x.guards))), None)
        if stored is None:
            return False
        self._read_inputs.update(stored.read_inputs)
        for input_name in stored.read_inputs.intersection(feeds):
            self.note_read(input_name, feeds[input_name])
        siblings = self.first_segments(feeds, is_specialised)
        siblings[:] = [*siblings[1 - MOST_SUCCESSORS :], self.store.segment(stored)]
        self._entries[siblings[-1]] = name
        return True

    def remember(self, first: Segment, feeds: Mapping[str, Feed], is_specialised: bool) -> None:
        """Stores a first segment that is new, or has new successors."""
        if self.store is not None:
            name = self._entries.setdefault(first, self._entry_name(self.store, feeds, is_specialised))
            self.store.save(name, first, frozenset(self._read_inputs))

    def outline(self, feeds: Mapping[str, Feed]) -> list[Feed] | None:
        """The outputs' types and shapes, if they can be told without running anything."""
        return Outline(self, feeds).outputs()

    def observe(self, feeds: Mapping[str, Feed]) -> None:
        first = self._first_values
        self._free.update(name for name, value in self.symbols(feeds).items() if first.setdefault(name, value) != value)

    def free_symbols(self, fixed: Mapping[str, Feed]) -> frozenset[str]:
        return frozenset(self._free.difference(self.symbols(fixed)))

    def note_read(self, name: str, feed: Feed) -> dict[str, Number]:
        """Planning has asked for an input's values."""
        self._read_inputs.add(name)
        values = element_values(name, feed)
        for symbol, value in values.items():
            self._first_values.setdefault(symbol, value)
        return values

    def constant_key(self, array: NDArray[Any]) -> str:
        return self._weights.get(id(array)) or hashlib.sha256(np.ascontiguousarray(array).tobytes()).hexdigest()[:32]

    def planner_of(self, node: str, body: Body) -> Planner:
        """The body's own planner, which all paths that bring it the same constants share."""
        outer = {name: body.graph.constants[name] for name in body.outer_constants}
        key = tuple((name, x.dtype, x.shape, self.constant_key(x)) for name, x in outer.items())
        known = self.bodies.setdefault(node, {})
        if key not in known:
            if len(known) >= MOST_PLANS_OF_A_BODY:
                del known[next(iter(known))]
            counter = [element_name(body.counter, 0)] if body.counter else []
            known[key] = Planner(body.graph, [info.name for info in body.graph.outputs], self.options, counter)
            known[key].store, known[key]._place = self.store, (*self._place, node, key)
            known[key]._weights = self._weights  # the device holds each weight once, under one key
        known[key]._free.update(size_name(*axis) for axis in body.free_axes)
        return known[key]


def all_constants(graph: Graph) -> Iterable[NDArray[Any]]:
    yield from graph.constants.values()
    for node in graph.nodes:
        for attribute in node.attributes.values():
            if isinstance(attribute, Graph):
                yield from all_constants(attribute)
