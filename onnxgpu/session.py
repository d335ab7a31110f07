"""The public API: `Session` runs a model, and `Binding` replays it on fixed device buffers."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from onnxgpu import loader
from onnxgpu.calls.data import Datum, is_on_device
from onnxgpu.errors import InputError, OutOfMemoryError, UsageError
from onnxgpu.execution import Execution, Shared
from onnxgpu.feeds.check import inputs_by_name, unknown_name
from onnxgpu.intake import Intake
from onnxgpu.loader import Graph, Model, Node, ValueInfo
from onnxgpu.plan.options import Options
from onnxgpu.planner.planner import Planner, size_name
from onnxgpu.runtime.arrays import DeviceArray, lock_of
from onnxgpu.runtime.compilers import Progress
from onnxgpu.runtime.devices import open_device
from onnxgpu.runtime.workspace import Runtime, Statistics


class TensorInfo:
    """An input's or output's declared name, shape and type, spelled as onnxruntime does."""

    def __init__(self, info: ValueInfo) -> None:
        self.name, self.type = info.name, info.type
        self.shape = None if info.shape is None else list(info.shape)

    def __repr__(self) -> str:
        return f"TensorInfo(name={self.name!r}, type={self.type!r}, shape={self.shape})"


def _names(given: Iterable[str] | str) -> list[str]:
    return [given] if isinstance(given, str) else list(given)


def _whole_number(option: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise UsageError(f"{option} must be an integer, not {value!r}") from None


def _with_fetched(graph: Graph, fetch: Iterable[str]) -> list[ValueInfo]:
    outputs = {info.name: info for info in graph.outputs}
    known = {*inputs_by_name(graph), *graph.constants, *(name for node in graph.nodes for name in node.outputs if name)}
    for name in fetch:
        if name not in known:
            raise unknown_name("tensor", name, sorted(known))
        outputs.setdefault(name, ValueInfo(name, None, None, ""))
    return [*graph.outputs, *list(outputs.values())[len({info.name for info in graph.outputs}) :]]


def _dynamic_sizes(graph: Graph, dynamic: Iterable[str]) -> list[str]:
    """Each entry names a free dimension, an input (all its free dimensions), or an axis of one as NAME:AXIS."""
    sizes: dict[str, list[str]] = {}
    for info in inputs_by_name(graph).values():
        for axis, declared in enumerate(info.shape or ()):
            if not isinstance(declared, int):
                for label in (info.name, f"{info.name}:{axis}", *([declared] if declared else [])):
                    sizes.setdefault(label, []).append(size_name(info.name, axis))
    for label in dynamic:
        if label not in sizes:
            raise unknown_name("free dimension", label, list(sizes))
    return [name for label in dynamic for name in sizes[label]]


class Session:
    """A model on a device. Kernels are planned and compiled at the first run, for the sizes it brings.

    docs/python.md describes the options. A session may be called from several threads; they take turns.
    """

    def __init__(
        self,
        model: loader.Source | Model,
        *,
        device: str = "auto",
        precision: str = "tf32",
        cuda_graph: bool = True,
        tier: str | None = None,
        disable: Iterable[str] = (),
        dynamic: Iterable[str] = (),
        fetch: Iterable[str] = (),
        tune: bool = False,
        seed: int = 0,
        memory_limit: int | None = None,
        progress: Progress | None = None,
    ) -> None:
        seed = _whole_number("seed", seed)
        if memory_limit is not None and _whole_number("memory_limit", memory_limit) < 0:
            raise UsageError(f"memory_limit must be a number of bytes, not {memory_limit}")
        self.model = model if isinstance(model, Model) else loader.load(model)
        self.precision, self.seed = precision, seed
        graph = self.model.graph
        self._outputs = _with_fetched(graph, _names(fetch))
        free_sizes = _dynamic_sizes(graph, _names(dynamic))
        self.device = open_device(device)
        self._intake = Intake(graph, self.device)
        options = Options(self.device.target, precision, tier or "wgmma", frozenset(_names(disable)), tune)
        names = list(dict.fromkeys(info.name for info in self._outputs))
        self._positions = {name: position for position, name in enumerate(names)}
        self._all_positions = [self._positions[info.name] for info in self._outputs]
        self._planner = Planner(graph, names, options, free_sizes)
        self._planner.open_store()
        with self.device:
            runtime = Runtime(self.device, options, cuda_graph, memory_limit, progress)
        self.statistics: Statistics = runtime.statistics
        self._shared = Shared(seed)
        self._execution: Execution | None = Execution(runtime, self._planner, False, self._shared)
        self._bindings: weakref.WeakSet[Binding] = weakref.WeakSet()
        self._lock = lock_of(self.device)

    def get_inputs(self) -> list[TensorInfo]:
        return [TensorInfo(info) for info in self.model.graph.inputs]

    def get_outputs(self) -> list[TensorInfo]:
        return [TensorInfo(info) for info in self._outputs]

    @property
    def host_nodes(self) -> list[Node]:
        """The nodes that have run in Python so far: those on strings and images, and those of ai.onnx.ml."""
        return list(self._shared.host_nodes.values())

    def run(self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any]) -> list[Any]:
        """The named outputs, or all, as new arrays: on the device if any input is there, and otherwise NumPy's."""
        positions = self._select(output_names)
        with self._lock, self.device:
            execution = _still_open(self._execution)
            values = self._intake.all_inputs(input_feed)
            try:
                execution.feed(values)
                execution.run()
            except OutOfMemoryError:
                # Buffers only grow, and those of this run would stand in the way of a smaller one.
                self._execution = Execution(execution.runtime, self._planner, False, self._shared)
                raise
            return execution.copies(positions) if any(map(is_on_device, values.values())) else execution.read(positions)

    def bind(self, input_feed: Mapping[str, Any]) -> Binding:
        """Plans for exactly these sizes, and runs once. Dense, aligned device arrays are used in place."""
        with self._lock, self.device:
            execution = Execution(_still_open(self._execution).runtime, self._planner, True, self._shared)
            values = self._intake.all_inputs(input_feed)
            execution.feed(values, in_place=True)
            execution.run()
            self._finish_reading(input_feed)
            binding = Binding(self, execution, {name: _shape_of(value) for name, value in values.items()})
            self._bindings.add(binding)
            return binding

    def to_device(self, array: Any) -> DeviceArray:
        """A copy of an array of numbers on the session's device. With such an input, `run` leaves its outputs there."""
        with self._lock, self.device:
            mover = _still_open(self._execution).mover
            copy: DeviceArray = mover.to_device([self._intake.numbers(array)])[0]
            self._finish_reading({"array": array})
            return copy

    def close(self) -> None:
        """Frees the device memory, except for arrays that the caller still holds."""
        with self._lock:
            if self._execution is not None:
                self.device.close()
                resources = self._execution.runtime.callback_resources  # which a caller's callback may still refer to
                with self.device:
                    for held in (resources.handles, resources.scratch, resources.retired):
                        held.clear()
                self._execution = None
                for binding in self._bindings:
                    binding._execution = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _finish_reading(self, feeds: Mapping[str, Any]) -> None:
        """Waits for copies from another library's arrays, which it may change or free once the call returns."""
        for value in feeds.values():
            if not isinstance(value, np.ndarray) and not (
                isinstance(value, DeviceArray) and value.device is self.device
            ):
                self.device.synchronize()
                return

    def _select(self, output_names: Sequence[str] | None) -> list[int]:
        if not output_names:
            return self._all_positions
        names = _names(output_names)
        for name in names:
            if name not in self._positions:
                raise unknown_name("output", name, list(self._positions))
        return [self._positions[name] for name in names]


def _shape_of(value: Datum) -> tuple[int, ...] | None:
    return getattr(value, "shape", None)


def _still_open(execution: Execution | None) -> Execution:
    if execution is None:
        raise UsageError("the session is closed; open a new one")
    return execution


class Binding:
    """A model tied to input and output buffers on the device. Make one with `Session.bind`."""

    def __init__(self, session: Session, execution: Execution, shapes: Mapping[str, tuple[int, ...] | None]) -> None:
        self._session, self._shapes = session, shapes
        self._execution: Execution | None = execution
        self._has_new_values = False

    def run(self) -> None:
        """Enqueues one replay, with no copy and no wait. A model of several segments waits at each cut."""
        with self._session._lock, self._session.device:
            execution = _still_open(self._execution)
            if self._has_new_values:
                execution.run()
                self._has_new_values = False
            else:
                execution.replay()

    def synchronize(self) -> None:
        """Waits for the device, and raises if an index was out of range."""
        with self._session._lock, self._session.device:
            _still_open(self._execution).synchronize()

    @property
    def outputs(self) -> list[Any]:
        """The output buffers, as `DeviceArray`s, which each run overwrites. Sequences and strings are copies."""
        with self._session._lock, self._session.device:
            outputs = _still_open(self._execution).outputs()
        return [outputs[position] for position in self._session._select(None)]

    def write(self, input_feed: Mapping[str, Any]) -> None:
        """Copies new values of the same shapes into some or all of the bound inputs."""
        with self._session._lock, self._session.device:
            for name in input_feed:
                if name not in self._shapes:
                    raise unknown_name("bound input", name, list(self._shapes))
            values = self._session._intake.some_inputs(input_feed)
            for name, value in values.items():
                bound, given = self._shapes[name], _shape_of(value)
                if bound is not None and given is not None and bound != given:
                    raise InputError(
                        f"input {name!r} is bound with the shape {list(bound)} but has {list(given)}; "
                        "bind again for other sizes"
                    )
            self._has_new_values = True
            _still_open(self._execution).feed(values, keep_others=True)
            self._session._finish_reading(input_feed)

    def read(self) -> list[Any]:
        """Waits, and copies the outputs to the host."""
        with self._session._lock, self._session.device:
            return _still_open(self._execution).read(self._session._select(None))
