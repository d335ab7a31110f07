"""The public API: `Session` runs a model, and `Binding` replays it on fixed device buffers."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from onnxgpu import loader
from onnxgpu.errors import InputError, UnsupportedError, UsageError
from onnxgpu.execution import Execution
from onnxgpu.feeds.check import check_names, check_shape, check_tensor, convert, inputs_by_name, unknown_name
from onnxgpu.ir.dtypes import STRING
from onnxgpu.loader import Graph, Model, ValueInfo
from onnxgpu.plan.options import Options
from onnxgpu.planner.planner import Planner, size_name
from onnxgpu.runtime.arrays import Borrowed, DeviceArray, borrow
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
        self.model = model if isinstance(model, Model) else loader.load(model)
        self.precision, self.seed = precision, seed
        graph = self.model.graph
        self._inputs, self._outputs = inputs_by_name(graph), _with_fetched(graph, _names(fetch))
        free_sizes = _dynamic_sizes(graph, _names(dynamic))
        self.device = open_device(device)
        options = Options(self.device.target, precision, tier or "wgmma", frozenset(_names(disable)), tune)
        names = list(dict.fromkeys(info.name for info in self._outputs))
        self._positions = {name: position for position, name in enumerate(names)}
        self._planner = Planner(graph, names, options, free_sizes)
        with self.device:
            runtime = Runtime(self.device, options, cuda_graph, memory_limit, progress)
        self.statistics: Statistics = runtime.statistics
        self._execution: Execution | None = Execution(runtime, self._planner, is_specialised=False)
        self._bindings: weakref.WeakSet[Binding] = weakref.WeakSet()
        self._lock = threading.RLock()

    def get_inputs(self) -> list[TensorInfo]:
        return [TensorInfo(info) for info in self.model.graph.inputs]

    def get_outputs(self) -> list[TensorInfo]:
        return [TensorInfo(info) for info in self._outputs]

    def run(self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any]) -> list[Any]:
        """The named outputs, or all: NumPy arrays, or device arrays if any input is one. Later runs leave them alone."""
        positions = self._select(output_names)
        with self._lock, self.device:
            execution = _still_open(self._execution)
            check_names(input_feed, self.model.graph)
            values = self._accept(input_feed)
            execution.feed(values)
            execution.run()
            if any(isinstance(value, Borrowed) for value in values.values()):
                return list(execution.copies(positions))
            return list(execution.read(positions))

    def bind(self, input_feed: Mapping[str, Any]) -> Binding:
        """Plans for exactly these sizes, and runs once. Dense, aligned device arrays are used in place."""
        with self._lock, self.device:
            execution = Execution(_still_open(self._execution).runtime, self._planner, is_specialised=True)
            check_names(input_feed, self.model.graph)
            values = self._accept(input_feed)
            execution.feed(values, in_place=True)
            execution.run()
            binding = Binding(self, execution, {name: value.shape for name, value in values.items()})
            self._bindings.add(binding)
            return binding

    def close(self) -> None:
        """Frees the device memory, except for arrays that the caller still holds."""
        with self._lock:
            if self._execution is not None:
                self.device.close()
                self._execution = None
                for binding in self._bindings:
                    binding._execution = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _select(self, output_names: Sequence[str] | None) -> list[int]:
        names = _names(output_names) if output_names else [info.name for info in self._outputs]
        for name in names:
            if name not in self._positions:
                raise unknown_name("output", name, list(self._positions))
        return [self._positions[name] for name in names]

    def _accept(self, feeds: Mapping[str, Any]) -> dict[str, NDArray[Any] | Borrowed]:
        """Checked and converted, in the model's order."""
        return {name: self._accept_one(info, feeds[name]) for name, info in self._inputs.items() if name in feeds}

    def _accept_one(self, info: ValueInfo, value: Any) -> NDArray[Any] | Borrowed:
        if not info.is_tensor or info.dtype is STRING:
            raise UnsupportedError(f"input {info.name!r} is a {info.type}, and only tensors of numbers are supported")
        if not isinstance(value, np.ndarray):
            if (borrowed := borrow(info.name, value, self.device)) is not None:
                check_tensor(info, borrowed.dtype, borrowed.shape)
                return borrowed
            try:
                value = np.asarray(value)
            except (TypeError, ValueError, RuntimeError) as error:
                raise InputError(f"input {info.name!r} is not an array: {error}") from None
        array = convert(info, value)
        check_shape(info, array.shape)
        return array


def _still_open(execution: Execution | None) -> Execution:
    if execution is None:
        raise UsageError("the session is closed; open a new one")
    return execution


class Binding:
    """A model tied to input and output buffers on the device. Make one with `Session.bind`."""

    def __init__(self, session: Session, execution: Execution, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self._session, self._shapes = session, shapes
        self._execution: Execution | None = execution
        self._has_new_values = False

    def run(self) -> None:
        """Enqueues one replay, with no copy and no wait. A model of several segments waits at each cut."""
        with self._session._lock, self._session.device:
            execution = _still_open(self._execution)
            if self._has_new_values or len(execution.steps) > 1:
                execution.run()
                self._has_new_values = False
            else:
                execution.steps[0].instance.run(execution.steps[0].table)
                execution.note_run()

    def synchronize(self) -> None:
        """Waits for the device, and raises if an index was out of range."""
        with self._session._lock, self._session.device:
            _still_open(self._execution).synchronize()

    @property
    def outputs(self) -> list[DeviceArray]:
        """The output buffers, which each run overwrites."""
        outputs = _still_open(self._execution).outputs()
        return [outputs[position] for position in self._session._select(None)]

    def write(self, input_feed: Mapping[str, Any]) -> None:
        """Copies new values of the same shapes into some or all of the bound inputs."""
        with self._session._lock, self._session.device:
            for name in input_feed:
                if name not in self._shapes:
                    raise unknown_name("bound input", name, list(self._shapes))
            values = self._session._accept(input_feed)
            for name, value in values.items():
                if value.shape != self._shapes[name]:
                    raise InputError(
                        f"input {name!r} is bound with the shape {list(self._shapes[name])} but has "
                        f"{list(value.shape)}; bind again for other sizes"
                    )
            _still_open(self._execution).feed(values, keep_others=True)
            self._has_new_values = True

    def read(self) -> list[NDArray[Any]]:
        """Waits, and copies the outputs to the host."""
        with self._session._lock, self._session.device:
            return _still_open(self._execution).read(self._session._select(None))
