"""The public API: a `Session` is a model on a device."""

from __future__ import annotations

import functools
import operator
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from onnxgpu import loader
from onnxgpu.binding import Binding
from onnxgpu.errors import UsageError
from onnxgpu.execution import Execution, Shared, still_open
from onnxgpu.feeds.check import inputs_by_name, unknown_name
from onnxgpu.intake import Intake
from onnxgpu.loader import Graph, Model, Node, ValueInfo
from onnxgpu.plan.options import Options
from onnxgpu.planner.planner import Planner, size_name
from onnxgpu.runtime.arrays import DeviceArray
from onnxgpu.runtime.compilers import Progress
from onnxgpu.runtime.devices import open_device
from onnxgpu.runtime.growth import growth_named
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
        arena_growth: str = "gradual",
        context: Any = None,
        stream: Any = None,
    ) -> None:
        disable, dynamic, fetch, growth = _names(disable), _names(dynamic), _names(fetch), growth_named(arena_growth)
        self._portable_options: dict[str, Any] = {
            "device": device,
            "precision": precision,
            "cuda_graph": cuda_graph,
            "tier": tier,
            "disable": disable,
            "dynamic": dynamic,
            "fetch": fetch,
            "tune": tune,
            "seed": seed,
            "memory_limit": memory_limit,
            "arena_growth": arena_growth,
        }
        seed = _whole_number("seed", seed)
        if memory_limit is not None and _whole_number("memory_limit", memory_limit) < 0:
            raise UsageError(f"memory_limit must be a number of bytes, not {memory_limit}")
        self.model = model if isinstance(model, Model) else loader.load(model)
        self.precision, self.seed = precision, seed
        graph = self.model.graph
        self._outputs = _with_fetched(graph, fetch)
        free_sizes = _dynamic_sizes(graph, dynamic)
        self.device = open_device(device, context, stream)
        self._intake = Intake(graph, self.device)
        options = Options(self.device.target, precision, tier or "wgmma", frozenset(disable), tune)
        names = list(dict.fromkeys(info.name for info in self._outputs))
        self._positions = {name: position for position, name in enumerate(names)}
        self._all_positions = [self._positions[info.name] for info in self._outputs]
        self._planner = Planner(graph, names, options, free_sizes)
        self._planner.open_store()
        with self.device:
            runtime = Runtime(self.device, options, cuda_graph, memory_limit, progress, growth)
        self.statistics: Statistics = runtime.statistics
        self._shared = Shared(seed)
        self._execution: Execution | None = Execution(runtime, self._planner, False, self._shared)
        self._bindings: weakref.WeakSet[Binding] = weakref.WeakSet()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has the model itself, since another machine may lack the file, and a stream of its own."""
        return functools.partial(type(self), **self._portable_options), (self.model,)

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
        with self.device:
            self.device.refuse_capture("Session.run")
            return still_open(self._execution).call(self._intake.all_inputs(input_feed), positions)

    def bind(self, input_feed: Mapping[str, Any], outputs: Mapping[str, Any] | None = None) -> Binding:
        """Plans for exactly these sizes, and runs. Dense, aligned device arrays are used in place.

        `outputs` are the caller's device arrays, by name, which each run then writes.
        """
        with self.device:
            self.device.refuse_capture("Session.bind")
            execution = Execution(still_open(self._execution).runtime, self._planner, True, self._shared)
            binding = Binding(execution, self._intake, self._positions, self._all_positions, input_feed, outputs or {})
            self._bindings.add(binding)
            return binding

    def to_device(self, array: Any) -> DeviceArray:
        """A copy of an array of numbers on the session's device. With such an input, `run` leaves its outputs there."""
        with self.device:
            self.device.refuse_capture("Session.to_device")
            copy: DeviceArray = still_open(self._execution).mover.to_device([self._intake.numbers(array)])[0]
            self._intake.finish_reading([array])
            return copy

    def close(self) -> None:
        """Gives back all that the session took from the device, except for arrays that the caller still holds."""
        if self.device.is_inherited:
            return
        with self.device.lock:
            if (execution := self._execution) is not None:
                self._execution = None
                for binding in list(self._bindings):
                    binding.close()
                execution.close()
                execution.runtime.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _select(self, output_names: Sequence[str] | None) -> list[int]:
        if not output_names:
            return self._all_positions
        names = _names(output_names)
        for name in names:
            if name not in self._positions:
                raise unknown_name("output", name, list(self._positions))
        return [self._positions[name] for name in names]
