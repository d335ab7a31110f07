"""The execution context behind `Session.run`, which borrows the caller's inputs and gives its outputs away."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from onnxgpu.devices.memory.span import Memory
from onnxgpu.devices.queue import CommandQueue
from onnxgpu.devices.views import ArrayView
from onnxgpu.errors import OutOfMemoryError
from onnxgpu.executor.context import ExecutionContext
from onnxgpu.executor.engine import Engine
from onnxgpu.executor.feedback.cache import Buffers, Shape, Version
from onnxgpu.executor.feedback.forecast import Forecast, Forecaster, Inputs
from onnxgpu.executor.feedback.hand_over import appended_shapes, hand_over
from onnxgpu.executor.feedback.offers import NO_OFFERS, Offers
from onnxgpu.executor.steps import Step
from onnxgpu.executor.values import RunValue, is_on_device
from onnxgpu.feeds.check import inputs_by_name
from onnxgpu.plan.arena import aligned
from onnxgpu.planner.lowering.feed import Donation

_TO_BE_LENT = Memory(0, 1 << 63, None)


class Request(NamedTuple):
    """One call of `Session.run`. `values` are its inputs, but for the cache that it offers."""

    values: Mapping[str, RunValue]
    positions: Sequence[int]
    on_device: bool | None
    terminate: Callable[[], bool] | None
    offers: Offers

    def run_in(self, context: ExecutionContext) -> list[Any]:
        assert isinstance(context, RunContext)
        return context.call(self)


class _NoRoomError(Exception):
    """The cache's buffers cannot hold these shapes. Nothing has been written to them."""

    def __init__(self, shapes: Sequence[Shape]) -> None:
        self.shapes = shapes


class RunContext(ExecutionContext):
    takes_general_plan = True

    def __init__(self, engine: Engine, queue: CommandQueue) -> None:
        super().__init__(engine, queue, is_specialised=False)
        self._forecaster = Forecaster(self.planner, self._finder, self.operands)
        self._lends_outputs = self._are_inputs_sealed = False
        self._is_idle = True  # no work that is enqueued touches its slots
        self._offers = NO_OFFERS
        self._buffers: Buffers | None = None  # of the cache that is offered

    def call(self, request: Request) -> list[Any]:
        """Does one whole run, as `Session.run` describes. Its outputs are the caller's to keep."""
        values, positions, on_device, self._terminate, self._offers = request
        if on_device is None:
            on_device = self._offers.version is not None or any(map(is_on_device, values.values()))
        self._lends_outputs = on_device
        try:
            if on_device:
                return self._call_on_device(values, positions)
            self.operands.feeds = self.operands.describe(values, lends=True)
            self.run()
            outputs = self.outputs.read(positions)
            self._is_idle = True
            return outputs
        except OutOfMemoryError:
            self.free_buffers()  # or they would last as long as the traceback
            raise
        finally:
            self._terminate, self._offers, self._buffers = None, NO_OFFERS, None
            self.operands.clear()

    def free_buffers(self) -> None:
        self._forecaster.forget()
        super().free_buffers()

    def _describe(self, values: Mapping[str, RunValue]) -> None:
        feeds = self.operands.feeds = self.operands.describe(values, lends=True)
        for name, (link, _) in self._offers.passing.items():
            feeds[name] = feeds[name]._replace(donation=Donation(link.output, is_offer=True))

    def _call_on_device(self, values: Mapping[str, RunValue], positions: Sequence[int]) -> list[Any]:
        self._are_inputs_sealed = not self.engine.device.has_shared_memory or all(map(_is_sealed, values.values()))
        self._describe(values)
        if (version := self._offers.version) is None:
            self._forecaster.forget()
            self.run()
            return self._hand_over(positions, None)
        inputs = Inputs.of(self.planner, self.operands)
        if (forecast := self._forecaster.take(version, inputs)) is None:
            self._append(version, values)
        else:
            self._append_as_forecast(version, forecast)
        return self._hand_over(positions, inputs)

    def _append(self, version: Version, values: Mapping[str, RunValue]) -> None:
        """Runs with the cache in buffers that have room, to which it is moved if need be."""
        operands, pool = self.operands, self.queue.pool
        buffers = version.buffers or version.moved(self._offers.cache, pool, version.shapes)
        while True:
            self._buffers, feeds = buffers, operands.feeds | version.feeds(buffers)
            operands.feeds = {name: feeds[name] for name in inputs_by_name(self.planner.graph) if name in feeds}
            operands.lent.update(buffers.slots)
            try:
                self.run()
                return
            except _NoRoomError as error:
                shapes = error.shapes
            operands.clear()
            self._describe(values)
            buffers = version.moved(self._offers.cache, pool, shapes)

    def _append_as_forecast(self, version: Version, forecast: Forecast) -> None:
        step, operands = forecast.step, self.operands
        self._check_termination()
        self.queue.pool.take_back()  # now, while that has nothing to wait for
        self._is_idle = False
        operands.drop_all_but(step.instance.buffers.used)
        operands.deliver()
        step.instance.run(forecast.table, self._marks_faults(step))
        assert version.buffers is not None
        operands.lent |= version.buffers.slots | forecast.outputs
        self.steps, self.values, self._buffers = [step], forecast.values, version.buffers
        self._note_run(len(step.instance.launches))

    def _launch(self, step: Step) -> None:
        operands, buffers = self.operands, step.instance.buffers
        if operands.lent and not buffers.may_move:
            # Only a graph that reads addresses from the table can use the caller's arrays. A cache has to stay.
            operands.copy_what_is_lent(buffers.used.difference(self._buffers.slots if self._buffers else ()))
        if step.formulas.is_plain and step.instance.segment.is_last:  # a branch that is not taken may have large inputs
            operands.drop_all_but(buffers.used)
        if self._lends_outputs and step.instance.segment.is_last:
            self._place_with_outputs(step)
        elif operands.lent or step.generation != self.workspace.generation:
            self._place(step)
        is_idle, self._is_idle = self._is_idle, False
        if operands.waiting:
            operands.deliver(is_idle)
        step.instance.run(step.table, self._marks_faults(step))

    def _place_with_outputs(self, step: Step) -> None:
        """Allocates for the last step, which writes straight into the arrays that are returned if it can."""
        version, lent, needs = self._offers.version, self.operands.lent, step.output_bytes
        if version and self._buffers and not self._buffers.hold(shapes := appended_shapes(step, version)):
            raise _NoRoomError(shapes)
        spare = sum(aligned(nbytes or 1) for nbytes in needs.values()) if self.engine.memory_limit is not None else 0
        if step.writes_into_results:
            if spare:  # so that a refusal comes first, and names all that is needed
                self._place(step, spare, dict.fromkeys(needs, _TO_BE_LENT))
            lent.update(zip(needs, self.queue.pool.lend(list(needs.values())), strict=True))
            spare = 0
        self._place(step, spare)

    def _may_return_early(self, step: Step) -> bool:
        """Whether the call may return before the step ends, once no index can be out of range any more.

        That is safe if no other library's stream can touch the inputs.
        """
        return self._lends_outputs and step.writes_into_results and self._are_inputs_sealed

    def _marks_faults(self, step: Step) -> bool:
        return step.instance.risky_launches > 0 and self._may_return_early(step)

    def _hand_over(self, positions: Sequence[int], inputs: Inputs | None) -> list[Any]:
        """Returns the outputs as device arrays that the caller owns, after waiting no longer than it must."""
        last, operands = self.steps[-1], self.operands
        arrays, version = hand_over(
            self.engine.device, self.outputs, last, positions, self._offers, self._buffers, operands.feeds
        )
        is_early = len(self.steps) == 1 and self._may_return_early(last)
        if len(self.steps) == 1 and self.engine.memory_limit is None:  # a wrong guess takes a little memory
            with contextlib.suppress(OutOfMemoryError):
                self._prepare_next(version, inputs)
        if not is_early:
            self.queue.finish()
        elif last.instance.risky_launches:
            self.queue.wait_for_mark()
            self.queue.faults.check()
        return arrays

    def _prepare_next(self, version: Version | None, inputs: Inputs | None) -> None:
        if version is None or inputs is None:
            self._forecaster.find_next(self._candidates, self.values)
        elif (forecast := self._forecaster.prepare(self._candidates, version, inputs)) is not None:
            forecast.step.instance.switch_to(forecast.table, self._marks_faults(forecast.step))


def _is_sealed(value: RunValue) -> bool:
    return value.is_sealed if isinstance(value, ArrayView) else value is None or isinstance(value, np.ndarray)
