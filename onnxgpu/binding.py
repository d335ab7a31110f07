"""A model tied to input and output buffers on the device, for replays that copy nothing."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from onnxgpu.calls.data import Datum
from onnxgpu.errors import InputError
from onnxgpu.execution import Execution, still_open
from onnxgpu.feeds.check import unknown_name
from onnxgpu.intake import Intake


class Binding:
    """Make one with `Session.bind`."""

    def __init__(
        self,
        execution: Execution,
        intake: Intake,
        positions: Mapping[str, int],
        declared_positions: Sequence[int],
        input_feed: Mapping[str, Any],
        outputs: Mapping[str, Any],
    ) -> None:
        self._execution: Execution | None = execution
        self._device, self._intake, self._positions = execution.runtime.device, intake, declared_positions
        self._has_new_values = False
        values = intake.all_inputs(input_feed)
        self._shapes = {name: _shape_of(value) for name, value in values.items()}
        execution.feed(values, in_place=True)
        execution.run()
        intake.finish_reading(input_feed.values())

    def run(self) -> None:
        """Enqueues one replay, with no copy and no wait. A model of several segments waits at each cut."""
        with self._device:
            execution = still_open(self._execution)
            if self._has_new_values:
                execution.run()
                self._has_new_values = False
            else:
                execution.replay()

    def synchronize(self) -> None:
        """Waits for the device, and raises if an index was out of range."""
        with self._device:
            still_open(self._execution).synchronize()

    @property
    def outputs(self) -> list[Any]:
        """The output buffers, as `DeviceArray`s, which each run overwrites. Sequences and strings are copies."""
        with self._device:
            outputs = still_open(self._execution).outputs()
        return [outputs[position] for position in self._positions]

    def write(self, input_feed: Mapping[str, Any]) -> None:
        """Copies new values of the same shapes into some or all of the bound inputs."""
        with self._device:
            for name in input_feed:
                if name not in self._shapes:
                    raise unknown_name("bound input", name, list(self._shapes))
            values = self._intake.some_inputs(input_feed)
            for name, value in values.items():
                bound, given = self._shapes[name], _shape_of(value)
                if bound is not None and given is not None and bound != given:
                    raise InputError(
                        f"input {name!r} is bound with the shape {list(bound)} but has {list(given)}; "
                        "bind again for other sizes"
                    )
            self._has_new_values = True
            still_open(self._execution).feed(values, keep_others=True)
            self._intake.finish_reading(input_feed.values())

    def read(self) -> list[Any]:
        """Waits, and copies the outputs to the host."""
        with self._device:
            return still_open(self._execution).read(self._positions)

    def close(self) -> None:
        """Frees the binding's buffers, except for outputs that the caller still holds."""
        with self._device.lock:
            if (execution := self._execution) is not None:
                self._execution = None
                execution.close()


def _shape_of(value: Datum) -> tuple[int, ...] | None:
    return getattr(value, "shape", None)
