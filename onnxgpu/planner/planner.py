"""Grows a model's Plan, a path at a time, as runs meet sizes and values that no segment's guards admit."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import hashlib
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxgpu.errors import CompilerError, Error
from onnxgpu.ir import compiled
from onnxgpu.ir.expr import Expr, Number
from onnxgpu.ir.traverse import Values
from onnxgpu.loader.graph import Graph, all_graphs
from onnxgpu.ops.ml.domain import attribute_strings, with_exact_splits
from onnxgpu.plan.data import Body, Segment
from onnxgpu.plan.options import Options
from onnxgpu.plan.strings import StringTable
from onnxgpu.planner.history import InputHistory
from onnxgpu.planner.lowering.feed import (
    MOST_HOST_ELEMENTS,
    Feed,
    element_name,
    element_values,
    size_name,
    without_offers,
)
from onnxgpu.planner.store import PlanStore
from onnxgpu.planner.suppliers import Lookahead, Plan, Shelf
from onnxgpu.planner.trace import Outline, Trace, TracedModel
from onnxgpu.support import mapped_files

__all__ = ["MOST_HOST_ELEMENTS", "Feed", "Plan", "Planner", "size_name"]

MOST_PLANS_OF_A_BODY = 64
MOST_EXAMPLES = 16
MOST_DEFERRED = 1024  # runs that the general plan has served, and that are remembered for a bundle
MOST_SIBLINGS = 64  # segments that branch from one place


class StartsGeneralError(Exception):
    """Planning has found that runs should take the general plan first. Nothing has been added or run."""


class _PathEndsError(Exception):
    pass


class Planner:
    """A model's Plan for one target, which grows as runs need more of it.

    The first sizes are compiled in. One that is seen to change, or is `dynamic`, becomes a symbol.
    """

    is_general = False  # whether it plans kernels for every size, instead of the quickest for a range

    def __init__(self, graph: Graph, outputs: Sequence[str], options: Options, dynamic: Iterable[str] = ()) -> None:
        self.graph, self.outputs, self.options = graph, tuple(outputs), with_exact_splits(options, graph)
        self.roots: dict[Any, list[Segment]] = {}  # by the inputs' signature
        self._general_roots: dict[Any, list[Segment]] = {}  # likewise
        # The background cannot plan past a graph break before a run has read the values there, which is late.
        self.starts_general = False
        self.bodies: dict[str, dict[Any, Planner]] = {}  # by node, then by the outer constants that the body reads
        self.shelf: Shelf | None = None
        self.lookahead: Lookahead | None = None
        self.examples: deque[Mapping[str, Feed]] = deque(maxlen=MOST_EXAMPLES)  # the inputs that have needed a plan
        self._deferred: deque[tuple[Mapping[str, Feed], Sequence[str], Values]] = deque(maxlen=MOST_DEFERRED)
        self.failed_guards: tuple[Expr, ...] = ()  # under which lowering came to its latest error
        self.store: PlanStore | None = None
        self._place: tuple[object, ...] = ()  # of a body within its model
        self._situations: weakref.WeakKeyDictionary[Segment, str] = weakref.WeakKeyDictionary()  # of first segments
        self.history = InputHistory(dynamic)
        self.lock = threading.RLock()  # held to add plans, of the model or its bodies; finding one needs no lock
        constants = [array for each in all_graphs(graph) for array in each.constants.values()]
        self._files = mapped_files.files_behind(constants)
        self._weights = {id(array): f"weight-{number}" for number, array in enumerate(constants)}
        own = [text for array in constants if array.dtype == object for text in array.flat]
        self.strings = StringTable([*own, *attribute_strings(graph)])

    def symbols(self, feeds: Mapping[str, Feed]) -> dict[str, Number]:
        """The values of the symbols that guards may ask about, for these inputs."""
        return self.history.symbols(feeds)

    def first_segments(self, feeds: Mapping[str, Feed], is_specialised: bool) -> list[Segment]:
        """The segments that a run with these inputs may start with, the oldest first."""
        return self.roots.setdefault((is_specialised, *_signature(feeds)), [])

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
        with self.lock:
            if not is_specialised:
                self.history.observe(feeds)
            roots = self.first_segments(feeds, is_specialised)
            self._trace(self.traced_model, roots, feeds, values, path, run, is_specialised, results)
            self._collect_after_first_plan()

    def _collect_after_first_plan(self) -> None:
        """Frees the IR now. Or the full collection that it brings near would fall in a run at a new size."""
        if self.lookahead is not None and self.store is not None and not self.examples and gc.isenabled():
            gc.collect()

    def start_general_at_a_break(self, feeds: Mapping[str, Feed], first: Segment) -> None:
        """Withdraws the model's very first segment if it reads values back, and raises `StartsGeneralError`."""
        is_due = first.reads and not (self.examples or self.starts_general)
        if is_due and self.lookahead is not None and self.lookahead.plans_whole_runs:
            self.first_segments(feeds, False).remove(first)
            self.starts_general = True
            raise StartsGeneralError

    def extend_general(
        self,
        feeds: Mapping[str, Feed],
        values: dict[str, Number],
        path: Sequence[Segment],
        run: Callable[[Segment], None],
    ) -> None:
        """Does for the general plan what `extend` does."""
        assert self.lookahead is not None
        history = InputHistory(self.history.free | self.lookahead.free_symbols(feeds))
        history.read_inputs = self.history.read_inputs
        model = self.traced_model._replace(history=history, is_general=True)
        with self.lock:
            self._trace(model, self.general_segments(feeds), feeds, values, path, run, False, None)
            self._collect_after_first_plan()
            for name in history.read_inputs.intersection(feeds):
                self.history.note_read(name, feeds[name])
            self._note_example(feeds)

    def _trace(
        self,
        model: TracedModel,
        roots: list[Segment],
        feeds: Mapping[str, Feed],
        values: dict[str, Number],
        path: Sequence[Segment],
        run: Callable[[Segment], None],
        is_specialised: bool,
        results: Mapping[str, Feed] | None,
    ) -> None:
        new: list[tuple[list[Segment], Segment]] = []

        def add_and_run(previous: Segment | None, segment: Segment) -> None:
            mapped_files.check(self._files)
            siblings = roots if previous is None else previous.successors
            _add_sibling(siblings, segment)
            new.append((siblings, segment))
            run(segment)

        trace = Trace(model, feeds, {} if results is None else results, values, path, add_and_run, is_specialised)
        try:
            with mapped_files.unchanged(self._files):
                trace.run()
        except Error as error:
            if new and isinstance(error, CompilerError):
                new[0][0].remove(new[0][1])  # or it would be picked for sizes that another plan has kernels for
            self.failed_guards = trace.assumptions.take_guards()
            raise

    @property
    def traced_model(self) -> TracedModel:
        """What a trace needs of the model and of this planner."""
        known = self.history, tuple(self.examples)
        model = self.graph, self.outputs, self.options, self.strings
        return TracedModel(*model, *known, self.constant_key, self.is_general)

    def follow(
        self,
        feeds: Mapping[str, Feed],
        is_specialised: bool,
        reasons: Sequence[str] = (),
        read: Values | None = None,
        results: Mapping[str, Feed] | None = None,
    ) -> list[Segment]:
        """Finds or plans the path of a run that took place elsewhere, and runs nothing.

        That run's segments ended for these `reasons`, and it came by these values and results. The path stops at the
        first graph break that the run did not have, or that reads more than the run did.
        """
        values = {**(read or {}), **self.history.all_symbols({**feeds, **(results or {})})}
        path: list[Segment] = []

        def enter(segment: Segment) -> None:
            path.append(segment)
            has_reason = list(reasons[len(path) - 1 : len(path)]) == [segment.reason]
            if not segment.is_last and not (has_reason and segment.read_symbols <= values.keys()):
                raise _PathEndsError

        def admitted(candidates: Iterable[Segment]) -> Segment | None:
            return next((x for x in candidates if compiled.all_hold(x.guards)(values)), None)

        candidates = self.first_segments(feeds, is_specialised)
        if self.shelf is not None and admitted(candidates) is None:
            self._take_from_shelf(self.shelf, feeds, is_specialised)
        with contextlib.suppress(_PathEndsError):
            while (segment := admitted(candidates)) is not None:
                enter(segment)
                candidates = segment.successors
            if not path or not path[-1].is_last:
                self.extend(feeds, values, list(path), enter, is_specialised, results)
        return path

    def all_plans(self) -> list[Plan]:
        """Returns the plans of the model, its bodies and the shelf. Of those that admit a run, the first wins."""
        plans: dict[Segment, Plan] = {}
        for plan in (*(self.shelf or ()), *self._own_plans()):
            earlier = plans.get(plan.first, plan)
            plans[plan.first] = earlier._replace(read_inputs=plan.read_inputs | earlier.read_inputs)
        return list(plans.values())

    def _own_plans(self) -> Iterator[Plan]:
        for (is_specialised, *signature), firsts in self.roots.copy().items():
            situation = self._signature_hash(tuple(signature))
            yield from (Plan(situation, is_specialised, frozenset(self.history.read_inputs), first) for first in firsts)
        for planners in list(self.bodies.values()):
            for planner in list(planners.values()):
                yield from planner._own_plans()

    def _signature_hash(self, signature: tuple[object, ...]) -> str:
        return hashlib.sha256(ascii((self._place, signature)).encode()).hexdigest()[:32]

    def _take_from_shelf(self, shelf: Shelf, feeds: Mapping[str, Feed], is_specialised: bool) -> bool:
        found = shelf.take(self._signature_hash(_signature(feeds)), is_specialised, self.history.all_symbols(feeds))
        new = [plan for plan in found if plan.first not in self.first_segments(feeds, is_specialised)]
        for plan in new:
            self._adopt(plan.first, plan.read_inputs, feeds, self.first_segments(feeds, is_specialised))
        return bool(new)

    def _adopt(
        self, segment: Segment, read: frozenset[str], feeds: Mapping[str, Feed], siblings: list[Segment]
    ) -> None:
        self.history.read_inputs.update(read)
        for name in read.intersection(feeds):
            self.history.note_read(name, feeds[name])
        _add_sibling(siblings, segment)

    @property
    def setting(self) -> str:
        """What the plans depend on besides the model and the sizes, as text. Runs add to the free symbols."""
        options = dataclasses.replace(self.options, disabled=frozenset()), sorted(self.options.disabled)
        return ascii((self.outputs, options, sorted(self.history.free)))

    def open_store(self) -> None:
        """Starts saving plans in the disk cache, and loading them from it."""
        self.store = PlanStore.for_model(self.graph, self.setting)

    def _situation(self, feeds: Mapping[str, Feed], is_specialised: bool) -> str:
        """A key for the inputs' types and fixed sizes, so that a size that is fixed now never gets a symbolic plan."""
        free = frozenset() if is_specialised else self.history.free
        sizes = [
            (name, feed.kind, [None if size_name(name, axis) in free else n for axis, n in enumerate(feed.shape)])
            for name, feed in feeds.items()
        ]
        free_values = [x for name, feed in feeds.items() for x in element_values(name, feed) if x in free]
        situation = self._place, is_specialised, sizes, free_values, *_donated(feeds)
        return hashlib.sha256(ascii(situation).encode()).hexdigest()[:32]

    def recall(
        self,
        feeds: Mapping[str, Feed],
        is_specialised: bool,
        path: Sequence[Segment] = (),
        values: Values | None = None,
    ) -> bool:
        """Adopts a segment after `path` that admits this run, from the shelf, the store or the lookahead, if any."""
        if path:
            return not is_specialised and self._take_prepared(feeds, path, values or {})
        if not is_specialised:
            self.history.observe(feeds)
        if self.shelf is not None:
            is_found = self._take_from_shelf(self.shelf, feeds, is_specialised)
        else:
            is_found = self.store is not None and self._take_from_store(self.store, feeds, is_specialised)
        # The first sizes get a plan of their own, which is the quickest.
        may_be_prepared = not is_specialised and (self.examples or self.starts_general)
        if not is_found and may_be_prepared and self._take_prepared(feeds, (), {}):
            is_found = True
        elif not is_specialised:
            self.look_ahead(feeds)
        if is_found:
            self._note_example(feeds)
        return is_found

    def _take_prepared(
        self, feeds: Mapping[str, Feed], path: Sequence[Segment], values: Values, is_general: bool = False
    ) -> bool:
        if self.lookahead is None:
            return False
        siblings = self.general_segments(feeds) if is_general else self.first_segments(feeds, False)
        siblings = path[-1].successors if path else siblings
        situation, values = self._signature_hash(_signature(feeds)), {**values, **self.history.all_symbols(feeds)}
        if (found := self.lookahead.take(situation, is_general, path, values, siblings)) is not None:
            self._adopt(*found, feeds, siblings)
        return found is not None

    def general_segments(self, feeds: Mapping[str, Feed]) -> list[Segment]:
        """The first segments of the general plan, which serves a run while its own is being made."""
        return self._general_roots.setdefault(_signature(feeds), [])

    def recall_general(self, feeds: Mapping[str, Feed], path: Sequence[Segment], values: Values) -> bool:
        """Adopts a segment of the general plan after `path` that admits this run, if the lookahead has one."""
        return self._take_prepared(feeds, path, values, is_general=True)

    @property
    def may_defer(self) -> bool:
        """Whether the background would plan for a run. The first sizes are mostly not left to it."""
        return self.lookahead is not None and self.lookahead.is_open and bool(self.examples or self.starts_general)

    def defer(
        self,
        feeds: Mapping[str, Feed],
        path: Sequence[Segment],
        general: Sequence[Segment],
        values: Values,
        is_typical: bool,
    ) -> None:
        """Has the rest of `path` planned in the background, for a run that has taken the `general` path instead.

        If the run `is_typical`, sizes around it are planned too.
        """
        assert self.lookahead is not None
        situation, reasons = self._signature_hash(_signature(feeds)), [x.reason for x in general]
        run = situation, dict(feeds), frozenset(self.history.free), path, dict(values), reasons
        self.lookahead.expect(*run, is_deferred=True)
        if is_typical:
            self.lookahead.expect(*run, is_deferred=False)
        if not _donated(feeds) and (deferred := (dict(feeds), reasons, dict(values))) not in list(self._deferred):
            self._deferred.append(deferred)

    def plan_deferred(self) -> None:
        """Gives their own plans to the runs that the general plan has served."""
        for feeds, reasons, values in list(self._deferred):
            self.follow(feeds, False, reasons, values)

    def look_ahead(self, feeds: Mapping[str, Feed], path: Sequence[Segment] = (), values: Values | None = None) -> None:
        """Tells the lookahead of a run that has lacked a plan: as it starts, and with its `path` once it is over."""
        if self.lookahead is not None and (not path or path[0].reads):
            situation = self._signature_hash(_signature(feeds))
            free, reasons = frozenset(self.history.free), [x.reason for x in path]
            self.lookahead.expect(situation, dict(feeds), free, path, dict(values or {}), reasons, is_deferred=False)

    def _take_from_store(self, store: PlanStore, feeds: Mapping[str, Feed], is_specialised: bool) -> bool:
        situation = self._situation(feeds, is_specialised)
        if (found := store.take(situation, self.history.all_symbols(feeds))) is None:
            return False
        self._adopt(*found, feeds, self.first_segments(feeds, is_specialised))
        self._situations[found[0]] = situation
        return True

    def _note_example(self, feeds: Mapping[str, Feed]) -> None:
        feeds = without_offers(feeds)
        if feeds not in self.examples and not _donated(feeds):  # a bundle's runs and bindings donate nothing
            self.examples.append(feeds)

    def remember(self, first: Segment, feeds: Mapping[str, Feed], is_specialised: bool) -> None:
        """Stores a first segment that is new, or has new successors."""
        self._note_example(feeds)
        if self.store is not None:
            situation = self._situations.setdefault(first, self._situation(feeds, is_specialised))
            self.store.save(situation, first, frozenset(self.history.read_inputs))

    def outline(self, feeds: Mapping[str, Feed]) -> list[Feed] | None:
        """The outputs' types and shapes, if they can be told without running anything."""
        return Outline(self.traced_model, feeds).outputs()

    def constant_key(self, array: NDArray[Any]) -> str:
        """The name under which the device holds a constant: a weight's number, or else a hash of the contents."""
        return self._weights.get(id(array)) or hashlib.sha256(np.ascontiguousarray(array).tobytes()).hexdigest()[:32]

    def planner_of(self, node: str, body: Body) -> Planner:
        """The body's own planner, which all paths that bring it the same constants share."""
        outer = {name: body.graph.constants[name] for name in body.outer_constants}
        key = tuple((name, x.dtype, x.shape, self.constant_key(x)) for name, x in outer.items())
        known = self.bodies.setdefault(node, {})
        if (planner := known.get(key)) is None:
            counter = [element_name(body.counter, 0)] if body.counter else []
            planner = Planner(body.graph, [info.name for info in body.graph.outputs], self.options, counter)
            planner.lock, planner.shelf, planner.store = self.lock, self.shelf, self.store
            planner._place = (*self._place, node, key)
            planner._weights = self._weights  # the device holds each weight once, under one key
            for oldest in list(known)[: 1 - MOST_PLANS_OF_A_BODY]:
                known.pop(oldest, None)
            planner = known.setdefault(key, planner)
        planner.history.free.update(size_name(*axis) for axis in body.free_axes)
        return planner


def _add_sibling(siblings: list[Segment], segment: Segment) -> None:
    siblings[:] = [*siblings[1 - MOST_SIBLINGS :], segment]


def _signature(feeds: Mapping[str, Feed]) -> tuple[object, ...]:
    dtypes, shapes, _, are_absent, donations = zip(*feeds.values(), strict=True) if feeds else ((),) * 5
    return (*feeds, *dtypes, *map(len, shapes), *are_absent, *(_donated(feeds) if any(donations) else ()))


def _donated(feeds: Mapping[str, Feed]) -> list[object]:
    """Returns all of the donations that a plan depends on: their capacities are symbols."""
    return [(name, x.output, x.axis, x.is_offer) for name, feed in feeds.items() if (x := feed.donation)]
