"""Drives one run after another through the Plan: picks each segment by its guards, and plans what is missing."""

from __future__ import annotations

import contextlib
import math
import weakref
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxgpu import calls
from onnxgpu.calls.data import Datum, Mover, is_on_device
from onnxgpu.errors import Error, OutOfMemoryError, UsageError
from onnxgpu.ir import compiled, dtypes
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
from onnxgpu.runtime.copies import copy_all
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


class _Formulas:
    """What each new set of values asks of a segment, prepared once."""

    def __init__(self, segment: Segment) -> None:
        self.admit = compiled.all_hold(segment.guards)
        self.results = (*segment.reads, *segment.outputs)
        shapes = {x.shape: None for x in self.results}  # a decoder's many outputs share a few
        self._shapes = [compiled.values_of(shape) for shape in shapes]
        self._shape_numbers = [list(shapes).index(x.shape) for x in self.results]
        self.known = {i: compiled.values_of(x.elements) for i, x in enumerate(self.results) if x.elements is not None}
        is_in_order = all(isinstance(form, int) and form == i for i, form in enumerate(segment.forms))
        self.is_plain = is_in_order and not any(x.dtype is STRING for x in segment.outputs)
        self.draws_numbers = any(x.key == RANDOM_STATE for launch in segment.launches for x in launch.buffers)

    def shapes(self, values: Mapping[str, Number]) -> list[tuple[int, ...]]:
        distinct = [tuple(map(int, shape(values))) for shape in self._shapes]
        return [distinct[number] for number in self._shape_numbers]


_prepared: weakref.WeakKeyDictionary[Segment, _Formulas] = weakref.WeakKeyDictionary()


def _formulas(segment: Segment) -> _Formulas:
    return _prepared.get(segment) or _prepared.setdefault(segment, _Formulas(segment))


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

    def call(self, values: Mapping[str, Datum], positions: Sequence[int]) -> list[Any]:
        """One whole run, with outputs that are the caller's to keep: on the device if any input is there."""
        try:
            self.feed(values)
            self.run()
        except OutOfMemoryError:
            self.close()  # buffers only grow, and those of this run would stand in the way of a smaller one
            raise
        return self.copies(positions) if any(map(is_on_device, values.values())) else self.read(positions)

    def close(self) -> None:
        """Lets go of all device memory. Another run would take it anew."""
        for body in self.bodies.values():
            body.close()
        self.workspace, self.steps, self._remembered, self._held = Workspace(self.runtime), [], {}, {}

    def feed(
        self,
        values: Mapping[str, Datum],
        *,
        in_place: bool = False,
        keep_others: bool = False,
        hidden: Container[str] = (),
    ) -> None:
        """Brings inputs to the device. With `in_place`, dense and aligned device arrays are used where they stand.

        Planning never sees the values of `hidden` inputs, so their plan is the same whichever side they come from.
        """
        if not keep_others:
            self._feeds, self._held = {}, {}
        self._feeds.update(self._put(values, in_place, hidden))

    def _put(self, values: Mapping[str, Datum], in_place: bool = False, hidden: Container[str] = ()) -> dict[str, Feed]:
        device, workspace, slots = self.runtime.device, self.workspace, self.workspace.slots
        feeds, copies, feed = {}, [], Feed(None, ())
        for name, value in values.items():
            slot = ("input", name)
            if isinstance(value, Borrowed):
                # A decoder brings dozens of these for each token, most of them alike, so this branch calls little.
                if value.shape != feed.shape or value.dtype is not feed.dtype:
                    feed = Feed(value.dtype, value.shape)
                feeds[name], source, memory = feed, value.memory, slots.get(slot)
                if in_place and _is_usable_in_place(value):
                    slots[slot] = source
                    continue
                if memory is None or memory.nbytes < source.nbytes:
                    memory = workspace.reserve(slot, source.nbytes)
                if value.strides is None:
                    copies.append((memory.address, source.address, source.nbytes))
                else:
                    value.copy_to(device, memory.address)
            elif isinstance(value, np.ndarray):
                dtype = dtypes.from_numpy(value.dtype)
                feeds[name] = Feed(dtype, value.shape) if name in hidden else Feed.of(value, dtype)
                if dtype is STRING:
                    self._held[name], value = value, self._strings.encode(value)
                device.upload(workspace.reserve(slot, value.nbytes).address, value)
            else:
                feeds[name], self._held[name] = Feed.describe(value), value
        if copies:
            copy_all(device, copies)
        return feeds

    def run(self) -> None:
        """Enqueues the whole model, waiting only at cuts."""
        launches_before, self.steps, self._results = self.shared.launches, [], {}
        if self._strings.has_grown:  # earlier runs' strings are dropped, so the inputs need new handles
            self._strings.reset()
            self._put({name: self._held[name] for name, feed in self._feeds.items() if feed.dtype is STRING})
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
        if not steps and self.planner.recall(self._feeds, self._is_specialised):
            return self._run_segments()

        def run_new(segment: Segment) -> None:
            steps.append(self._execute(self._prepare(segment, values), values))

        path = [step.instance.segment for step in steps]
        self.runtime.statistics.plans += 1
        self.planner.extend(self._feeds, values, path, run_new, self._is_specialised, self._results)
        self.planner.remember(steps[0].instance.segment, self._feeds, self._is_specialised)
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
        segment = next((x for x in candidates if _formulas(x).admit(values)), None)
        if segment is None:
            return None
        step = self._prepare(segment, values)
        if self._generation != self.workspace.generation or len(self._remembered) >= MOST_REMEMBERED_STEPS:
            self._generation, self._remembered = self.workspace.generation, {}
        self._remembered[key] = step
        return step

    def _prepare(self, segment: Segment, values: dict[str, Number]) -> Step:
        formulas = _formulas(segment)
        if formulas.draws_numbers and (slot := ("input", RANDOM_STATE)) not in self.workspace.slots:
            self._start_generator(slot)
        instance, shapes = self.workspace.instance(segment, values), formulas.shapes(values)
        known = {
            position: np.array(elements(values), formulas.results[position].dtype.numpy).reshape(shapes[position])
            for position, elements in formulas.known.items()
        }
        results = tuple(zip(formulas.results, shapes, strict=True))
        return Step(instance, instance.table_for(Evaluator(values)), results, dict(values), known, formulas.is_plain)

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
            results = self._put(dict(zip(call.results, returned, strict=True)))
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
                memory = self._in_slot((result.buffer.kind, result.buffer.key), result.dtype, shape).memory
                outputs.append(DeviceArray(self.runtime.device, memory, result.dtype, shape))
            else:
                outputs += self.mover.to_device([self._resolve(last, form)])
        return outputs

    def copies(self, positions: Sequence[int]) -> list[Any]:
        """Outputs of the latest run, as new arrays on the device."""
        last, device = self._last_step(), self.runtime.device
        if last.is_plain:
            arrays, transfers = [], []
            for position in positions:
                result, shape = last.results[position]
                memory = device.allocate_recycled(math.prod(shape) * result.dtype.itemsize)
                transfers.append((memory.address, last.instance.address(result.buffer), memory.nbytes))
                arrays.append(DeviceArray(device, memory, result.dtype, shape))
            copy_all(device, transfers)
        else:
            arrays = self.mover.to_device(self.results(positions))
        self.synchronize()
        return arrays

    def synchronize(self) -> None:
        self.runtime.device.synchronize()
        self.runtime.faults.check()


def still_open(execution: Execution | None) -> Execution:
    if execution is None:
        raise UsageError("the session is closed; open a new one")
    return execution


def _is_usable_in_place(array: Borrowed) -> bool:
    return array.strides is None and array.memory.nbytes > 0 and array.memory.address % _VECTOR_BYTES == 0
