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
from onnxgpu.calls.data import Array, Datum, Mover, is_on_device
from onnxgpu.errors import Error, OutOfMemoryError, UsageError
from onnxgpu.ir import compiled, dtypes
from onnxgpu.ir.dtypes import STRING, DType
from onnxgpu.ir.expr import Number
from onnxgpu.loader import Node
from onnxgpu.plan.arena import aligned
from onnxgpu.plan.data import Body, Form, Result, Segment
from onnxgpu.plan.strings import StringTable
from onnxgpu.planner.feed import Feed
from onnxgpu.planner.lower import RANDOM_STATE, value_name
from onnxgpu.planner.planner import Planner
from onnxgpu.runtime.arrays import Borrowed, DeviceArray
from onnxgpu.runtime.copies import copy_all
from onnxgpu.runtime.demand import Demand, Slot
from onnxgpu.runtime.device import Memory
from onnxgpu.runtime.workspace import Instance, Runtime, Workspace

MOST_REMEMBERED_STEPS = 1024
_TO_BE_LENT = Memory(0, 1 << 63, None)
_GENERATOR: Slot = ("input", RANDOM_STATE)


@dataclass(slots=True)
class Step:
    """A segment, ready for one set of values of the symbols."""

    instance: Instance
    demand: Demand
    results: tuple[tuple[Result, tuple[int, ...]], ...]  # its reads or outputs, with their shapes
    values: Mapping[str, Number]  # of the symbols
    known: Mapping[int, NDArray[Any]]  # the results that follow from those, by position
    is_plain: bool  # its forms are just its results, in order, and all of them numbers
    table: bytes = b""
    generation: int | None = None  # of the workspace, while the table holds


class _Formulas:
    """What each new set of values asks of a segment, prepared once."""

    def __init__(self, segment: Segment) -> None:
        self.admit = compiled.all_hold(segment.guards)
        self.results = (*segment.reads, *segment.outputs)
        self.result_slots = [(x.buffer.kind, x.buffer.key) for x in self.results]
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
        self._waiting: dict[Slot, Array] = {}  # inputs that are copied once the memory for the whole run is there
        self._lent: dict[Slot, Memory] = {}  # the caller's arrays, which stand in for slots during one call
        self._lends_outputs = False

    def execution_of(self, node: str, body: Body) -> Execution:
        planner = self.planner.planner_of(node, body)
        if node not in self.bodies:
            self.bodies[node] = Execution(self.runtime, planner, False, self.shared)
        self.bodies[node].planner = planner  # a body's planners differ in numbers only, so they can share buffers
        return self.bodies[node]

    def call(self, values: Mapping[str, Datum], positions: Sequence[int]) -> list[Any]:
        """One whole run, with outputs that are the caller's to keep: on the device if any input is there."""
        self._lends_outputs = any(map(is_on_device, values.values()))
        may_be_crowded = bool(self.workspace.slots)
        try:
            self._feeds, self._held = {}, {}
            self._feeds = self._describe(values, lends=True)
            self.run()
            return self._hand_over(positions) if self._lends_outputs else self.read(positions)
        except OutOfMemoryError:
            self.close()  # buffers only grow, so those of other runs may stand in the way
            if not may_be_crowded:
                raise
        finally:
            self._waiting, self._lent, self._lends_outputs = {}, {}, False
        return self.call(values, positions)

    def close(self) -> None:
        """Lets go of all device memory. Another run would take it anew."""
        for body in self.bodies.values():
            body.close()
        self.workspace.clear()
        self.steps, self._remembered, self._held, self._waiting, self._lent = [], {}, {}, {}, {}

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
        for name, value in values.items() if in_place else ():
            if isinstance(value, Borrowed) and value.is_usable_in_place:
                self.workspace.adopt(("input", name), value.memory)
        self._feeds.update(self._describe(values, hidden))
        if in_place:
            self._waiting = {slot: x for slot, x in self._waiting.items() if slot not in self.workspace.slots}
        else:
            self._deliver()

    def _put(self, values: Mapping[str, Datum]) -> dict[str, Feed]:
        feeds = self._describe(values)
        self._deliver()
        return feeds

    def _describe(
        self, values: Mapping[str, Datum], hidden: Container[str] = (), lends: bool = False
    ) -> dict[str, Feed]:
        """What planning may know of each value. Arrays wait to be delivered, unless they can be lent."""
        feeds, feed, waiting, lent = {}, Feed(None, ()), self._waiting, self._lent
        for name, value in values.items():
            if isinstance(value, Borrowed):
                # A decoder brings dozens of these for each token, most of them alike, so this branch calls little.
                if value.shape != feed.shape or value.dtype is not feed.dtype:
                    feed = Feed(value.dtype, value.shape)
                feeds[name] = feed
                if lends and value.is_usable_in_place:
                    lent["input", name] = value.memory
                else:
                    waiting["input", name] = value
            elif isinstance(value, np.ndarray):
                dtype = dtypes.from_numpy(value.dtype)
                feeds[name] = Feed(dtype, value.shape) if name in hidden else Feed.of(value, dtype)
                if dtype is STRING:
                    self._held[name], value = value, self._strings.encode(value)
                waiting["input", name] = value
            else:
                feeds[name], self._held[name] = Feed.describe(value), value
        return feeds

    def _deliver(self) -> None:
        waiting, self._waiting, reserve = self._waiting, {}, self.workspace.reserve
        self.mover.write_all([(reserve(slot, array.nbytes).address, array) for slot, array in waiting.items()])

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
        """Repeats a run of one segment, on inputs that the host has not touched, so there is nothing to decide."""
        self.steps[0].instance.run(self.steps[0].table)
        self.note_run()

    @property
    def is_planned_for_inputs(self) -> bool:
        """Whether the latest run was one segment, which inputs that have been written since would choose again."""
        step = self.steps[0] if len(self.steps) == 1 else None
        return step is not None and step.values == self.planner.symbols(self._feeds)

    def note_run(self) -> None:
        self.runs += 1
        self.runtime.statistics.segments, self.runtime.statistics.launches = len(self.steps), self._launches

    def _find(self, candidates: list[Segment], values: dict[str, Number]) -> Step | None:
        key = (id(candidates), *values.values())
        step = self._remembered.get(key)
        if step is not None and step.instance.segment in candidates and step.values == values:
            return step
        segment = next((x for x in candidates if _formulas(x).admit(values)), None)
        if segment is None:
            return None
        step = self._prepare(segment, values)
        if len(self._remembered) >= MOST_REMEMBERED_STEPS:
            self._remembered = {}
        self._remembered[key] = step
        return step

    def _prepare(self, segment: Segment, values: dict[str, Number]) -> Step:
        formulas = _formulas(segment)
        instance, shapes = self.workspace.instance(segment, values), formulas.shapes(values)
        known = {
            position: np.array(elements(values), formulas.results[position].dtype.numpy).reshape(shapes[position])
            for position, elements in formulas.known.items()
        }
        results = tuple(zip(formulas.results, shapes, strict=True))
        return Step(instance, self.workspace.demand(instance, values), results, dict(values), known, formulas.is_plain)

    def _start_generator(self) -> None:
        """Each execution counts its runs from a start of its own, so that no two draw the same numbers."""
        state = np.array([self.shared.seed % 2**64, (self.shared.generators << 40) % 2**64], np.uint64)
        self.shared.generators += 1
        self._waiting[_GENERATOR] = state

    def _place(self, step: Step) -> None:
        """Only a graph that reads its addresses from the table can work in the caller's arrays."""
        instance, lent, spare = step.instance, self._lent, 0
        segment, may_move = instance.segment, instance.layout.may_move
        formulas = _formulas(segment)
        if formulas.draws_numbers and _GENERATOR not in self.workspace.slots:
            self._start_generator()
        if lent and not may_move:
            self._waiting |= {slot: Borrowed(memory, dtypes.UINT8, (memory.nbytes,)) for slot, memory in lent.items()}
            lent.clear()
        arriving = {slot: array.nbytes for slot, array in self._waiting.items()}
        if self._lends_outputs and segment.is_last:
            sizes = step.demand.slot_bytes[: len(step.results)]
            spare = sum(aligned(nbytes or 1) for nbytes in sizes) if self.runtime.memory_limit is not None else 0
            if may_move and step.is_plain:
                slots = formulas.result_slots
                if spare:  # so that a refusal comes first, and names all that is needed
                    self.workspace.place(
                        instance, step.demand, step.values, lent | dict.fromkeys(slots, _TO_BE_LENT), arriving, spare
                    )
                lent.update(zip(slots, self.runtime.device.pool.lend(sizes), strict=True))
                spare = 0
        step.table = self.workspace.place(instance, step.demand, step.values, lent, arriving, spare)
        step.generation = None if lent else self.workspace.generation

    def _may_return_early(self, step: Step) -> bool:
        """Only our stream touches our own arrays, so their caller need wait only until no index can be out of range."""
        is_whole = step.is_plain and step.instance.layout.may_move and step.instance.segment.is_last
        return self._lends_outputs and is_whole and not self.runtime.device.has_shared_memory

    def _execute(self, step: Step, values: dict[str, Number]) -> Step:
        if self._lends_outputs or step.generation != self.workspace.generation:
            self._place(step)
        if self._waiting:
            self._deliver()
        segment = step.instance.segment
        step.instance.run(step.table, self._may_return_early(step) and step.instance.risky_launches > 0)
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
        memory = self._lent.get(slot) or self.workspace.slots[slot]
        return Borrowed(memory.part(0, math.prod(shape) * dtype.itemsize), dtype, shape)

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

    def write_in_place(self, position: int, array: Borrowed) -> None:
        """Has later runs write an output straight into a caller's array, if it has a buffer of its own to replace."""
        last = self._last_step()
        form, slots = last.instance.segment.forms[position], self.workspace.slots
        if len(self.steps) == 1 and isinstance(form, int) and array.is_usable_in_place:
            slot = _formulas(last.instance.segment).result_slots[form]
            if not any(array.memory.overlaps(memory) for memory in slots.values()):
                self.workspace.adopt(slot, array.memory)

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
        for position, form in enumerate(last.instance.segment.forms):
            if isinstance(form, int) and last.results[form][0].dtype is not STRING:
                array = self.buffer_of(position)
                outputs.append(DeviceArray(self.runtime.device, array.memory, array.dtype, array.shape))
            else:
                outputs += self.mover.to_device([self._resolve(last, form)])
        return outputs

    def buffer_of(self, position: int) -> Borrowed:
        """Of an output that is a tensor of numbers."""
        last = self._last_step()
        form = last.instance.segment.forms[position]
        assert isinstance(form, int)
        result, shape = last.results[form]
        return self._in_slot((result.buffer.kind, result.buffer.key), result.dtype, shape)

    def _hand_over(self, positions: Sequence[int]) -> list[Any]:
        """Outputs of the latest run, as arrays on the device that no later run touches."""
        last, device = self._last_step(), self.runtime.device
        if last.is_plain:
            results = [last.results[position] for position in positions]
            if last.instance.layout.may_move:
                slots = _formulas(last.instance.segment).result_slots
                blocks = [self._lent[slots[position]] for position in positions]
            else:
                blocks = device.pool.lend([math.prod(shape) * x.dtype.itemsize for x, shape in results])
                sources = [last.instance.address(x.buffer) for x, _ in results]
                copy_all(device, [(to.address, source, to.nbytes) for to, source in zip(blocks, sources, strict=True)])
            arrays = [DeviceArray(device, at, x.dtype, shape) for at, (x, shape) in zip(blocks, results, strict=True)]
        else:
            arrays = self.mover.to_device(self.results(positions))
        if not self._may_return_early(last) or len(self.steps) > 1:
            self.synchronize()
        elif last.instance.risky_launches:
            device.wait_for_mark()
            self.runtime.faults.check()
        return arrays

    def synchronize(self) -> None:
        self.runtime.device.synchronize()
        self.runtime.faults.check()


def still_open(execution: Execution | None) -> Execution:
    if execution is None:
        raise UsageError("the session is closed; open a new one")
    return execution
