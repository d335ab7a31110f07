"""Drives one run after another through the Plan: picks each segment by its guards, and plans what is missing."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxgpu import calls
from onnxgpu.calls.data import Datum, Mover
from onnxgpu.errors import Error, UsageError
from onnxgpu.ir import dtypes
from onnxgpu.ir.dtypes import STRING, DType
from onnxgpu.ir.expr import Number
from onnxgpu.ir.traverse import Evaluator
from onnxgpu.loader import Node
from onnxgpu.plan.data import Body, Form, Result, Segment
from onnxgpu.plan.strings import StringTable
from onnxgpu.planner.feed import Feed
from onnxgpu.planner.lower import RANDOM_STATE, value_name
from onnxgpu.planner.planner import Planner
from onnxgpu.runtime.arrays import Borrowed, DeviceArray
from onnxgpu.runtime.workspace import Instance, Runtime, Slot, Workspace

MOST_REMEMBERED_STEPS = 1024
_VECTOR_BYTES = 16  # kernels assume that every buffer starts on such a boundary


@dataclass(frozen=True)
class Step:
    """A segment, ready for one set of values of the symbols."""

    instance: Instance
    table: bytes
    results: tuple[tuple[Result, tuple[int, ...]], ...]  # its reads or outputs, with their shapes
    values: Mapping[str, Number]  # of the symbols
    known: Mapping[int, NDArray[Any]]  # the results that follow from those, by position
    is_plain: bool  # its forms are just its results, in order, and all of them numbers


@dataclass
class Shared:
    """What all of a session's executions have in common."""

    seed: int = 0
    generators: int = 0  # how many have drawn random numbers
    launches: int = 0  # in all
    host_nodes: dict[str, Node] = field(default_factory=dict)


class Execution:
    """Not thread-safe, and the device must be current."""

    def __init__(self, runtime: Runtime, planner: Planner, is_specialised: bool, shared: Shared | None = None) -> None:
        self.runtime, self.planner, self.workspace = runtime, planner, Workspace(runtime)
        self.shared, self.mover = shared or Shared(), Mover(runtime)
        self.steps: list[Step] = []  # of the latest run, if it ended
        self.bodies: dict[str, Execution] = {}  # of loops, by node
        self.runs = 0
        self._is_specialised, self._launches = is_specialised, 0
        self._feeds: dict[str, Feed] = {}
        self._results: dict[str, Feed] = {}  # of this run's calls
        self._held: dict[str, Datum] = {}  # those of both that are not numbers
        self._strings = StringTable(planner.strings.permanent)
        self._remembered: dict[Any, Step] = {}
        self._generation = 0

    def execution_of(self, node: str, body: Body) -> Execution:
        planner = self.planner.planner_of(node, body)
        if node not in self.bodies:
            self.bodies[node] = Execution(self.runtime, planner, False, self.shared)
        self.bodies[node].planner = planner  # a body's planners differ in numbers only, so they can share buffers
        return self.bodies[node]

    def feed(self, values: Mapping[str, Datum], *, in_place: bool = False, keep_others: bool = False) -> None:
        """Brings inputs to the device. With `in_place`, dense and aligned device arrays are used where they stand."""
        if not keep_others:
            self._feeds, self._held = {}, {}
        for name, value in values.items():
            if in_place and isinstance(value, Borrowed) and _is_usable_in_place(value):
                self.workspace.slots["input", name], self._feeds[name] = value.memory, Feed(value.dtype, value.shape)
            else:
                self._feeds[name] = self._put(name, value)

    def feed_one(self, name: str, value: Datum, *, shows_values: bool) -> None:
        """Without `shows_values`, a plan is the same whether the value comes from the host or from the device."""
        feed = self._put(name, value)
        self._feeds[name] = feed if shows_values or feed.elements is None else Feed(feed.dtype, feed.shape)

    def _put(self, name: str, value: Datum) -> Feed:
        device = self.runtime.device
        if isinstance(value, np.ndarray):
            feed = Feed.of(value, dtypes.from_numpy(value.dtype))
            if feed.dtype is STRING:
                self._held[name], value = value, self._strings.encode(value)
            device.upload(self.workspace.reserve(("input", name), value.nbytes).address, value)
            return feed
        if isinstance(value, Borrowed):
            value.copy_to(device, self.workspace.reserve(("input", name), value.memory.nbytes).address)
            return Feed(value.dtype, value.shape)
        self._held[name] = value
        return Feed.describe(value)

    def run(self) -> None:
        """Enqueues the whole model, waiting only at cuts."""
        launches_before, self.steps, self._results = self.shared.launches, [], {}
        if self._strings.has_grown:  # earlier runs' strings are dropped, so the inputs need new handles
            self._strings.reset()
            for name in [name for name, feed in self._feeds.items() if feed.dtype is STRING]:
                self._put(name, self._held[name])
        try:
            self.steps = self._run_segments()
        except Error:
            self.synchronize()  # an index out of range, if there was one, is the likelier cause
            raise
        except BaseException:
            with contextlib.suppress(Error):
                self.synchronize()  # which leaves no fault for the next run to report
            raise
        self._launches = self.shared.launches - launches_before
        self.note_run()

    def _run_segments(self) -> list[Step]:
        values, steps = self.planner.symbols(self._feeds), []
        candidates = self.planner.first_segments(self._feeds, self._is_specialised)
        while (step := self._find(candidates, values)) is not None:
            steps.append(self._execute(step, values))
            if step.instance.segment.is_last:
                return steps
            candidates = step.instance.segment.successors

        def run_new(segment: Segment) -> None:
            steps.append(self._execute(self._prepare(segment, values, Evaluator(values)), values))

        path = [step.instance.segment for step in steps]
        self.runtime.statistics.plans += 1
        self.planner.extend(self._feeds, values, path, run_new, self._is_specialised, self._results)
        return steps

    def replay(self) -> None:
        """Runs again on inputs that the host has not touched. With one segment, there is nothing to decide."""
        if len(self.steps) != 1:
            self.run()
            return
        self.steps[0].instance.run(self.steps[0].table)
        self.note_run()

    def note_run(self) -> None:
        self.runs += 1
        self.runtime.statistics.segments, self.runtime.statistics.launches = len(self.steps), self._launches

    def _find(self, candidates: list[Segment], values: dict[str, Number]) -> Step | None:
        key = (id(candidates), *values.values())
        step = self._remembered.get(key) if self._generation == self.workspace.generation else None
        if step is not None and step.instance.segment in candidates and step.values == values:
            return step
        evaluate = Evaluator(values)
        segment = next((x for x in candidates if all(map(evaluate, x.guards))), None)
        if segment is None:
            return None
        step = self._prepare(segment, values, evaluate)
        if self._generation != self.workspace.generation or len(self._remembered) >= MOST_REMEMBERED_STEPS:
            self._generation, self._remembered = self.workspace.generation, {}
        self._remembered[key] = step
        return step

    def _prepare(self, segment: Segment, values: dict[str, Number], evaluate: Evaluator) -> Step:
        if (slot := ("input", RANDOM_STATE)) not in self.workspace.slots and _draws_numbers(segment):
            self._start_generator(slot)
        instance = self.workspace.instance(segment, values, evaluate)
        results = tuple((x, tuple(map(evaluate.integer, x.shape))) for x in (*segment.reads, *segment.outputs))
        known = {
            position: np.array(list(map(evaluate, x.elements)), x.dtype.numpy).reshape(shape)
            for position, (x, shape) in enumerate(results)
            if x.elements is not None
        }
        is_plain = all(isinstance(form, int) and form == i for i, form in enumerate(segment.forms)) and not any(
            x.dtype is STRING for x in segment.outputs
        )
        return Step(instance, instance.table_for(evaluate), results, dict(values), known, is_plain)

    def _start_generator(self, slot: Slot) -> None:
        """Each execution counts its runs from a start of its own, so that no two draw the same numbers."""
        state = np.array([self.shared.seed % 2**64, (self.shared.generators << 40) % 2**64], np.uint64)
        self.shared.generators += 1
        self.runtime.device.upload(self.workspace.reserve(slot, state.nbytes).address, state)

    def _execute(self, step: Step, values: dict[str, Number]) -> Step:
        step.instance.run(step.table)
        segment = step.instance.segment
        self.shared.launches += len(segment.launches)
        if segment.reads:
            for (result, _), array in zip(step.results, self._download(step, step.results), strict=True):
                values.update((value_name(result.name, i), x) for i, x in enumerate(array.ravel().tolist()))
        elif (call := segment.call) is not None:
            if call.is_host:
                self.shared.host_nodes[call.node.name] = call.node
            returned = calls.perform(self, call, [self._resolve(step, form) for form in segment.forms])
            results = {name: self._put(name, x) for name, x in zip(call.results, returned, strict=True)}
            self._results.update(results)
            values.update(self.planner.result_symbols(results))
        return step

    def _download(self, step: Step, results: Sequence[tuple[Result, tuple[int, ...]]]) -> list[NDArray[Any]]:
        transfers = [(step.instance.address(x.buffer), np.empty(shape, x.dtype.numpy)) for x, shape in results]
        self.runtime.device.download(transfers)
        self.runtime.faults.check()
        return [array for _, array in transfers]

    def _in_slot(self, slot: Slot, dtype: DType, shape: tuple[int, ...]) -> Borrowed:
        return Borrowed(self.workspace.slots[slot].part(0, math.prod(shape) * dtype.itemsize), dtype, shape)

    def _resolve(self, step: Step, form: Form) -> Datum:
        """The value where it stands; on the host if it is known there, which spares its user a wait."""
        if isinstance(form, int):
            result, shape = step.results[form]
            if form in step.known:
                return step.known[form]
            slot = (result.buffer.kind, result.buffer.key)
            if result.dtype is STRING:
                return self._strings.decode(*self.mover.to_host([self._in_slot(slot, dtypes.INT64, shape)]))
            return self._in_slot(slot, result.dtype, shape)
        if isinstance(form, str):
            feed = self._feeds[form] if form in self._feeds else self._results[form]
            if feed.dtype is None or feed.dtype is STRING:
                return self._held[form]
            if feed.elements is not None and not feed.dtype.is_float:
                return np.array(feed.elements, feed.dtype.numpy).reshape(feed.shape)
            return self._in_slot(("input", form), feed.dtype, feed.shape)
        if isinstance(form, tuple):
            return [self.mover.owned(self._resolve(step, item)) for item in form]
        return form

    def _last_step(self) -> Step:
        if not self.steps:
            raise UsageError("the latest run failed, so there are no outputs; run again")
        return self.steps[-1]

    def results(self, positions: Sequence[int] | None = None) -> list[Datum]:
        """Outputs of the latest run where they stand."""
        last = self._last_step()
        forms = last.instance.segment.forms
        return [self._resolve(last, form) for form in (forms if positions is None else [forms[i] for i in positions])]

    def read(self, positions: Sequence[int]) -> list[Any]:
        """Outputs of the latest run, as new arrays on the host."""
        last = self._last_step()
        if last.is_plain:
            return self._download(last, [last.results[position] for position in positions])
        self.synchronize()
        return self.mover.to_host(self.results(positions))

    def outputs(self) -> list[Any]:
        """Outputs of the latest run. Tensors of numbers are the buffers themselves, which the next run overwrites."""
        last, outputs = self._last_step(), []
        for form in last.instance.segment.forms:
            if isinstance(form, int) and last.results[form][0].dtype is not STRING:
                result, shape = last.results[form]
                memory = self.workspace.slots[result.buffer.kind, result.buffer.key]
                outputs.append(DeviceArray(self.runtime.device, memory, result.dtype, shape))
            else:
                outputs.append(self.mover.for_caller(self._resolve(last, form)))
        return outputs

    def copies(self, positions: Sequence[int]) -> list[Any]:
        """Outputs of the latest run, as new arrays on the device."""
        copies = list(map(self.mover.for_caller, self.results(positions)))
        self.synchronize()
        return copies

    def synchronize(self) -> None:
        self.runtime.device.synchronize()
        self.runtime.faults.check()


def _is_usable_in_place(array: Borrowed) -> bool:
    return array.strides is None and array.memory.nbytes > 0 and array.memory.address % _VECTOR_BYTES == 0


def _draws_numbers(segment: Segment) -> bool:
    return any(buffer.key == RANDOM_STATE for launch in segment.launches for buffer in launch.buffers)
