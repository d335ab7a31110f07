"""Drives one run after another through the Plan: picks each segment by its guards, and plans what is missing."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxgpu.ir import dtypes
from onnxgpu.ir.expr import Number
from onnxgpu.ir.traverse import Evaluator
from onnxgpu.plan.data import Result, Segment
from onnxgpu.planner.lower import value_name
from onnxgpu.planner.planner import Feed, Planner
from onnxgpu.runtime.arrays import Borrowed, DeviceArray
from onnxgpu.runtime.workspace import Instance, Runtime, Workspace

MOST_REMEMBERED_STEPS = 1024
_VECTOR_BYTES = 16  # kernels assume that every buffer starts on such a boundary


@dataclass(frozen=True)
class Step:
    """A segment, ready for one set of values of the symbols."""

    instance: Instance
    table: bytes
    results: tuple[tuple[Result, tuple[int, ...]], ...]  # its reads or outputs, with their shapes


class Execution:
    """Not thread-safe, and the device must be current."""

    def __init__(self, runtime: Runtime, planner: Planner, is_specialised: bool) -> None:
        self.runtime, self.planner, self.workspace = runtime, planner, Workspace(runtime)
        self.steps: list[Step] = []  # of the latest run
        self._is_specialised = is_specialised
        self._feeds: dict[str, Feed] = {}
        self._remembered: dict[Any, Step] = {}
        self._generation = 0

    def feed(
        self, values: Mapping[str, NDArray[Any] | Borrowed], *, in_place: bool = False, keep_others: bool = False
    ) -> None:
        """Brings inputs to the device. With `in_place`, dense and aligned device arrays are used where they stand."""
        device, workspace = self.runtime.device, self.workspace
        self._feeds = self._feeds if keep_others else {}
        for name, value in values.items():
            slot = ("input", name)
            if isinstance(value, Borrowed):
                self._feeds[name] = Feed(value.dtype, value.shape)
                if in_place and value.strides is None and value.memory.address % _VECTOR_BYTES == 0:
                    workspace.slots[slot] = value.memory
                else:
                    value.copy_to(device, workspace.reserve(slot, value.memory.nbytes).address)
            else:
                self._feeds[name] = Feed.of(value, dtypes.from_numpy(value.dtype))
                device.upload(workspace.reserve(slot, value.nbytes).address, value)

    def run(self) -> None:
        """Enqueues the whole model, waiting only at cuts."""
        values, steps = self.planner.symbols(self._feeds), []
        candidates = self.planner.first_segments(self._feeds, self._is_specialised)
        while (step := self._find(candidates, values)) is not None:
            steps.append(self._execute(step, values))
            if not step.instance.segment.reads:
                break
            candidates = step.instance.segment.successors
        else:

            def run_new(segment: Segment) -> None:
                steps.append(self._execute(self._prepare(segment, values, Evaluator(values)), values))

            path = [step.instance.segment for step in steps]
            self.runtime.statistics.plans += 1
            self.planner.extend(self._feeds, values, path, run_new, self._is_specialised)
        self.steps = steps
        self.note_run()

    def note_run(self) -> None:
        statistics = self.runtime.statistics
        statistics.segments, statistics.launches = len(self.steps), sum(len(x.instance.launches) for x in self.steps)

    def _find(self, candidates: list[Segment], values: dict[str, Number]) -> Step | None:
        key = (id(candidates), *values.values())
        if self._generation == self.workspace.generation and (step := self._remembered.get(key)) is not None:
            if step.instance.segment in candidates:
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
        instance = self.workspace.instance(segment, values, evaluate)
        results = tuple((x, tuple(map(evaluate.integer, x.shape))) for x in (*segment.reads, *segment.outputs))
        return Step(instance, instance.table_for(evaluate), results)

    def _execute(self, step: Step, values: dict[str, Number]) -> Step:
        step.instance.run(step.table)
        if step.instance.segment.reads:
            for (result, _), array in zip(step.results, self._download(step, step.results), strict=True):
                values.update((value_name(result.name, i), x) for i, x in enumerate(array.ravel().tolist()))
        return step

    def _download(self, step: Step, results: Sequence[tuple[Result, tuple[int, ...]]]) -> list[NDArray[Any]]:
        transfers = [(step.instance.address(x.buffer), np.empty(shape, x.dtype.numpy)) for x, shape in results]
        self.runtime.device.download(transfers)
        self.runtime.faults.check()
        return [array for _, array in transfers]

    def read(self, positions: Sequence[int]) -> list[NDArray[Any]]:
        """Outputs of the latest run, as new arrays on the host."""
        last = self.steps[-1]
        return self._download(last, [last.results[position] for position in positions])

    def outputs(self) -> list[DeviceArray]:
        """Outputs of the latest run where they stand, which the next run overwrites."""
        device, slots = self.runtime.device, self.workspace.slots
        return [
            DeviceArray(device, slots[x.buffer.kind, x.buffer.key], x.dtype, shape)
            for x, shape in self.steps[-1].results
        ]

    def copies(self, positions: Sequence[int]) -> list[DeviceArray]:
        """Outputs of the latest run, as new arrays on the device."""
        device, outputs, copies = self.runtime.device, self.outputs(), []
        for output in (outputs[position] for position in positions):
            memory = device.allocate(output.nbytes)
            device.copy(memory.address, output.memory.address, output.nbytes)
            copies.append(DeviceArray(device, memory, dtypes.from_numpy(output.dtype), output.shape))
        self.synchronize()
        return copies

    def synchronize(self) -> None:
        self.runtime.device.synchronize()
        self.runtime.faults.check()
