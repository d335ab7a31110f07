"""Grows a model's Plan, a path at a time, as runs meet sizes and values that no segment's guards admit."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxgpu.codegen.group import Storage
from onnxgpu.errors import UnsupportedError
from onnxgpu.ir import build
from onnxgpu.ir.dtypes import STRING, DType
from onnxgpu.ir.expr import Number, symbol
from onnxgpu.ir.sizes import Assumptions, Dim
from onnxgpu.ir.tensor import Constant, Input, Map, Tensor
from onnxgpu.loader import Graph
from onnxgpu.plan.data import Result, Segment
from onnxgpu.plan.options import Options
from onnxgpu.planner.cone import Cone
from onnxgpu.planner.emit import Destination, Emitted, emit_segment
from onnxgpu.planner.lower import Lowering, value_name

MOST_HOST_ELEMENTS = 16  # of an input whose values planning may depend on
MOST_SUCCESSORS = 64


@dataclass(frozen=True)
class Feed:
    """What planning may know of an input."""

    dtype: DType
    shape: tuple[int, ...]
    elements: tuple[Number, ...] | None = None  # if it is small and on the host

    @classmethod
    def of(cls, array: NDArray[Any], dtype: DType) -> Feed:
        is_small = array.size <= MOST_HOST_ELEMENTS and dtype.kind != "complex"
        return cls(dtype, array.shape, tuple(array.ravel().tolist()) if is_small else None)

    @property
    def shows_values(self) -> bool:
        return self.elements is not None


def size_name(input_name: str, axis: int) -> str:
    return f"size {input_name} {axis}"


def _element_name(input_name: str, offset: int) -> str:
    return value_name(f"value {input_name}", offset)


class Planner:
    """The first sizes are compiled in. One that is seen to change, or is `dynamic`, becomes a symbol."""

    def __init__(self, graph: Graph, outputs: Sequence[str], options: Options, dynamic: Iterable[str] = ()) -> None:
        self.graph, self.outputs, self.options = graph, tuple(outputs), options
        self.roots: dict[Any, list[Segment]] = {}  # by the inputs' signature
        self._free = set(dynamic)
        self._first_values: dict[str, Number] = {}
        self._read_inputs: set[str] = set()
        self._weights = {id(array): f"weight-{number}" for number, array in enumerate(all_constants(graph))}

    def symbols(self, feeds: Mapping[str, Feed]) -> dict[str, Number]:
        """What guards may ask about these inputs."""
        values: dict[str, Number] = {}
        for name, feed in feeds.items():
            values.update((size_name(name, axis), size) for axis, size in enumerate(feed.shape))
            if name in self._read_inputs and feed.shows_values:
                values.update(_element_values(name, feed))
        return values

    def first_segments(self, feeds: Mapping[str, Feed], is_specialised: bool) -> list[Segment]:
        signature = tuple((name, feed.dtype, len(feed.shape), feed.shows_values) for name, feed in feeds.items())
        return self.roots.setdefault((is_specialised, signature), [])

    def extend(
        self,
        feeds: Mapping[str, Feed],
        values: dict[str, Number],
        path: Sequence[Segment],
        run: Callable[[Segment], None],
        is_specialised: bool = False,
    ) -> None:
        """Plans the segments after `path`, which has run. Each is passed to `run`, which adds its reads to `values`."""
        if not is_specialised:
            first = self._first_values
            self._free.update(
                name for name, value in self.symbols(feeds).items() if first.setdefault(name, value) != value
            )
        free = frozenset(() if is_specialised else self._free)
        _Trace(self, feeds, values, path, run, self.first_segments(feeds, is_specialised), free).run()

    def note_read(self, name: str, feed: Feed) -> dict[str, Number]:
        """Planning has come to depend on an input's values."""
        self._read_inputs.add(name)
        values = _element_values(name, feed)
        self._first_values = values | self._first_values
        return values

    def constant_key(self, array: NDArray[Any]) -> str:
        return self._weights.get(id(array)) or hashlib.sha256(np.ascontiguousarray(array).tobytes()).hexdigest()[:32]


def all_constants(graph: Graph) -> Iterable[NDArray[Any]]:
    yield from graph.constants.values()
    for node in graph.nodes:
        for attribute in node.attributes.values():
            if isinstance(attribute, Graph):
                yield from all_constants(attribute)


def _element_values(name: str, feed: Feed) -> dict[str, Number]:
    return {_element_name(name, offset): value for offset, value in enumerate(feed.elements or ())}


class _Trace:
    """One lowering of the whole model. It retraces the segments that have run, to learn where they left tensors."""

    def __init__(
        self,
        planner: Planner,
        feeds: Mapping[str, Feed],
        values: dict[str, Number],
        path: Sequence[Segment],
        run: Callable[[Segment], None],
        siblings: list[Segment],
        free: frozenset[str],
    ) -> None:
        self.planner, self.feeds, self.path, self.run_segment = planner, feeds, path, run
        self.siblings, self.free = siblings, free
        self.assumptions = Assumptions(values)
        self.lowering = Lowering(self.assumptions, self._host_value, self._cut, planner.options.allows("fusion"))
        self.in_memory: dict[Tensor, Storage] = {}
        self.depth = 0

    def run(self) -> None:
        self._enter_segment()
        names = self.planner.outputs
        outputs = []
        for name, value in zip(names, self.lowering.lower(self.planner.graph, self._inputs(), names), strict=True):
            if not isinstance(value, Tensor) or value.dtype is STRING:
                raise UnsupportedError(f"output {name!r} is not a tensor of numbers")
            outputs.append(value)
        emitted, results = self._emit("output", names, outputs, ())
        self._finish(emitted, outputs=results)

    def _enter_segment(self) -> None:
        self.lowering.free = self.path[self.depth].free if self.depth < len(self.path) else self.free

    def _inputs(self) -> dict[str, Any]:
        declared = {info.name: info.shape for info in (*self.planner.graph.inputs, *self.planner.graph.overridable)}
        shared: dict[tuple[Any, int], tuple[str, Dim]] = {}

        def size(input_name: str, axis: int, value: int) -> Dim:
            name = size_name(input_name, axis)
            if name not in self.lowering.free:
                return self.assumptions.fixed(name)
            label = (declared[input_name] or {axis: None})[axis]  # type: ignore[index]
            if (key := (label or axis, value)) not in shared:
                shared[key] = name, self.assumptions.free_size(name)
            self.assumptions.holds(symbol(name).eq(symbol(shared[key][0])))
            return shared[key][1]

        return {
            name: Tensor([size(name, *axis) for axis in enumerate(feed.shape)], feed.dtype, Input(name))
            for name, feed in self.feeds.items()
        }

    def _host_value(self, name: str, offset: int) -> str | None:
        if not self.feeds[name].shows_values:
            return None
        self.assumptions.values.update(self.planner.note_read(name, self.feeds[name]))
        return _element_name(name, offset)

    def _cut(self, wanted: Sequence[Tensor], live: Iterable[Tensor], reason: str) -> Sequence[str]:
        names = [f"read {self.depth} {number}" for number in range(len(wanted))]
        if self.depth < len(self.path):
            segment = self.path[self.depth]
            self.assumptions.take_guards()
            self.lowering.notes.clear()
        else:
            kept = self._worth_keeping(wanted, live)
            emitted, results = self._emit("kept", names, wanted, kept)
            where = {
                x.serial: emitted.storages[x] for x in (*kept, *wanted) if x in emitted.storages and not x.is_constant
            }
            segment = self._finish(emitted, reads=results, reason=reason, kept=where)
        self.in_memory.update((self.lowering.tensors[serial], storage) for serial, storage in segment.kept.items())
        self.siblings = segment.successors
        self.depth += 1
        self._enter_segment()
        return names

    def _worth_keeping(self, wanted: Sequence[Tensor], live: Iterable[Tensor]) -> list[Tensor]:
        """What this segment computes and later ones may read. Anything else that they need, they compute again."""
        cone = Cone(wanted, self.in_memory)
        computed = {tensor for primitive in cone.primitives() for tensor in primitive.outputs}
        kept, seen, pending = [], set(), list(live)
        while pending:
            tensor = pending.pop()
            if tensor in seen or tensor.is_constant or cone.is_given(tensor):
                continue
            seen.add(tensor)
            if tensor in computed and not (isinstance(tensor.primitive, Map) and tensor.primitive.is_free):
                kept.append(tensor)
            else:
                pending.extend(tensor.primitive.inputs)
        return sorted(kept, key=lambda tensor: tensor.serial or 0)

    def _emit(
        self, kind: Any, names: Sequence[str], tensors: Sequence[Tensor], kept: Sequence[Tensor]
    ) -> tuple[Emitted, tuple[Result, ...]]:
        destinations: dict[Tensor, Destination] = {}
        for name, tensor in zip(names, tensors, strict=True):
            is_given = isinstance(tensor.primitive, Input | Constant) or tensor in self.in_memory
            if is_given or tensor.is_constant or tensor in destinations:
                origin, tensor = tensor.origin, build.stored(tensor)
                tensor.is_constant, tensor.origin = False, origin
            destinations[tensor] = Destination(kind, name, is_dense=True)
        roots = list(destinations)
        for number, tensor in enumerate(kept):
            destinations.setdefault(tensor, Destination("kept", f"kept {self.depth} {number}", is_dense=False))
        planner = self.planner
        emitted = emit_segment(destinations, self.in_memory, planner.options, self.assumptions, planner.constant_key)
        results = (
            Result(name, emitted.storages[x].buffer, x.dtype, x.extents) for name, x in zip(names, roots, strict=True)
        )
        return emitted, tuple(results)

    def _finish(self, emitted: Emitted, **fields: Any) -> Segment:
        segment = Segment(
            self.assumptions.take_guards(),
            tuple(emitted.prologue),
            tuple(emitted.launches),
            free=self.lowering.free,
            node_notes=dict(self.lowering.notes),
            remarks=tuple(emitted.remarks),
            **fields,
        )
        self.lowering.notes.clear()
        self.siblings.append(segment)
        del self.siblings[:-MOST_SUCCESSORS]
        self.run_segment(segment)
        return segment
