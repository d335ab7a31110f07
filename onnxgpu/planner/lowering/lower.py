"""Turns each node of a graph into primitives. An operator that needs a value from the device breaks the graph."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from onnxgpu import ops
from onnxgpu.errors import Error, ModelError
from onnxgpu.ir import build
from onnxgpu.ir.dtypes import BOOL, UINT64
from onnxgpu.ir.evaluate import HostEvaluator
from onnxgpu.ir.expr import Expr
from onnxgpu.ir.sizes import Assumptions, Dim, current
from onnxgpu.ir.tensor import Constant, Input, Map, Tensor
from onnxgpu.ir.traverse import walk
from onnxgpu.loader import Graph, Node, limits
from onnxgpu.ops.context import Strings, Value, tensors_in, tracing
from onnxgpu.ops.items import Items
from onnxgpu.plan.data import Body, value_name
from onnxgpu.plan.options import Options
from onnxgpu.plan.strings import StringTable
from onnxgpu.planner.lowering.formulas import Shortener
from onnxgpu.planner.lowering.liveness import Liveness
from onnxgpu.planner.lowering.repeats import Repeats
from onnxgpu.support import mapped_files

T = TypeVar("T")

MOST_KNOWN_ELEMENTS = 64  # of a tensor that was read at a graph break and then counts as known
RANDOM_STATE = "random state of onnxgpu"  # an input that the executor supplies


class Segmenter(Protocol):
    """What lowering asks of the planner."""

    liveness: Liveness

    def is_free(self, name: str) -> bool:
        """Whether an input's size or value may stay a symbol."""

    def host_value(self, input_name: str, offset: int) -> str | None:
        """The name of an input element's symbol, if the host has the value."""

    def read(self, wanted: Sequence[Tensor], reason: str) -> Sequence[str]:
        """Breaks the graph to read tensors back, and gives each one's name among the symbols."""

    def call(
        self, node: Node, operands: Sequence[Value], count: int, body: Body | None, is_host: bool
    ) -> tuple[Value, ...]:
        """Breaks the graph for a call, and gives its results."""

    def end_segment(self, wanted: Sequence[Tensor], reason: str) -> None:
        """Breaks the graph once these tensors are computed, and keeps them on the device."""


@dataclass
class _Frame:
    """One graph's values, each dropped after its last use."""

    values: dict[str, Value]
    constants: Mapping[str, NDArray[Any]]
    nodes: Sequence[Node]
    outputs: Sequence[str]
    last_use: dict[str, int] = field(default_factory=dict)


def live_nodes(graph: Graph, outputs: Sequence[str]) -> list[Node]:
    needed, nodes = set(outputs), []
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.outputs):
            needed.update(name for name in (*node.inputs, *node.captures) if name)
            nodes.append(node)
    return nodes[::-1]


class Lowering:
    """Lowers the nodes of a model and its subgraphs. Operators see it as their `Tracer`."""

    def __init__(self, assumptions: Assumptions, segmenter: Segmenter, strings: StringTable, options: Options) -> None:
        self.assumptions, self.options = assumptions, options
        self.tensors: list[Tensor] = []  # by serial number
        self.notes: dict[str, str] = {}
        self.numbering = 0  # a checksum of those tensors
        self.generator: Tensor | None = None  # the random state, once a node has asked for it
        self.largest: tuple[int, Node | None] = 0, None  # the bytes of the largest result, and its node
        self._segmenter, self._strings, self._fuses = segmenter, strings, options.allows("fusion")
        self._liveness, self._shortener = segmenter.liveness, Shortener(assumptions, self._read_formula)
        self._draws: Counter[str] = Counter()
        self._repeats, self._breaks, self._total_draws = Repeats(), 0, 0
        self._shared: dict[Hashable, Any] = {}
        self._frames: list[_Frame] = []
        self._nodes: list[tuple[Node, Sequence[Value]]] = []
        self._input_values: set[str] = set()
        self._origin: str | None = None
        self._calls: dict[Node, str] = {}  # the note for a node that is being lowered and has made a call

    @property
    def node(self) -> Node:
        return self._nodes[-1][0]

    @property
    def origin(self) -> str:
        """The name of the model's node that is being lowered, which its function body's nodes go by too."""
        return self._origin or self.node.name

    def lower(self, graph: Graph, inputs: Mapping[str, Value], outputs: Sequence[str]) -> list[Value]:
        nodes = live_nodes(graph, outputs)
        self.notes.update(dict.fromkeys({node.name for node in graph.nodes} - {node.name for node in nodes}, "unused"))
        frame = _Frame({}, graph.constants, nodes, outputs)
        self._define(frame, inputs)
        for step, node in enumerate(nodes):
            frame.last_use.update(dict.fromkeys((*node.inputs, *node.captures, *node.outputs), step))
        frame.last_use.update(dict.fromkeys(outputs, len(nodes)))
        self._frames.append(frame)
        try:
            with tracing(self):
                for step, node in enumerate(nodes):
                    results = self._lower_node(node, [self.value(name) if name else None for name in node.inputs])
                    self._define(frame, {name: x for name, x in zip(node.outputs, results, strict=False) if name})
                    for name in (*node.inputs, *node.captures, *node.outputs):
                        if frame.last_use[name] == step and name in frame.values:
                            self._liveness.dropped.append(frame.values.pop(name))
                values = [self.value(name) for name in outputs]
        finally:
            self._liveness.dropped += self._frames.pop().values.values()
        self.adopt(_fresh_tensors(values))
        return values

    def _define(self, frame: _Frame, values: Mapping[str, Value]) -> None:
        frame.values.update(values)
        self._liveness.held += values.values()

    def subgraph(self, graph: Graph, inputs: Sequence[Value], *, is_function_body: bool = False) -> list[Value]:
        if len(inputs) != len(graph.inputs):
            raise ModelError(f"its subgraph takes {len(graph.inputs)} inputs but is given {len(inputs)}")
        outer = self._origin
        self._origin = self.origin if is_function_body else outer
        try:
            named = {info.name: x for info, x in zip(graph.inputs, inputs, strict=True)}
            return self.lower(graph, named, [info.name for info in graph.outputs])
        finally:
            self._origin = outer

    def value(self, name: str) -> Value:
        for frame in reversed(self._frames):
            if name in frame.values:
                return frame.values[name]
            if name in frame.constants:
                self._define(frame, {name: self._constant(frame.constants[name])})
                return frame.values[name]
        raise ModelError(f"the value {name!r} is used but never defined")

    def readers(self, name: str) -> list[Node] | None:
        frame = self._frames[-1]
        return None if name in frame.outputs else [x for x in frame.nodes if name in (*x.inputs, *x.captures)]

    def handles(self, strings: NDArray[Any]) -> NDArray[np.int64]:
        return self._strings.encode(strings)

    def _constant(self, array: NDArray[Any]) -> Value:
        mapped_files.check(mapped_files.files_behind([array]))  # reading past a shortened file is fatal
        return Strings(build.constant(self.handles(array))) if array.dtype == object else build.constant(array)

    def _lower_node(self, node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        key = self._repeats.key(node, inputs) if self._fuses else None
        if (earlier := self._repeats.reusable(key)) is not None:
            if _are_known(tensors_in(earlier)):
                self.notes[node.name] = "folded"
            return earlier
        breaks, draws = self._breaks, self._total_draws
        self._nodes.append((node, inputs))
        try:
            results = ops.apply(node, list(map(self._shortener.value, inputs)))
            if not self._fuses and self._origin is None:
                results = [_materialised(x) for x in results]
            tensors = _fresh_tensors(results)
            for x in tensors:
                if x.serial is None:
                    self._check_result(x)
            made = self.adopt(tensors)
        except Error as error:
            if self._origin is None:
                error.blame(node.name, str(node))
            raise
        finally:
            self._nodes.pop()
        if key is not None and self._total_draws == draws:
            self._repeats.record(key, results, self._breaks > breaks)
        if node in self._calls:
            self.notes[node.name] = self._calls.pop(node)
        elif _are_known(tensors):
            self.notes[node.name] = "folded"
        elif all(isinstance(x.primitive, Map) and x.primitive.is_free for x in made):
            self.notes[node.name] = "view"
        return results

    def _check_result(self, x: Tensor) -> None:
        shape = list(map(current, x.shape))
        limits.check_sizes(shape, "its result")
        nbytes = math.prod(shape) * x.dtype.itemsize
        if x.is_constant:
            limits.check_folded_bytes(nbytes, shape)
        if nbytes > self.largest[0]:
            self.largest = nbytes, self.node

    def adopt(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        """Numbers the new tensors among these and their ancestors, and notes where they came from."""
        first, pending = len(self.tensors), list(tensors)
        while pending:
            tensor = pending.pop()
            if tensor.serial is None:
                tensor.serial = -1
                self.tensors.append(tensor)
                pending.extend((*tensor.primitive.inputs, *tensor.primitive.outputs))
        self.tensors[first:] = made = self.tensors[first:][::-1]
        for serial, tensor in enumerate(made, first):
            is_given = isinstance(tensor.primitive, Input | Constant)
            tensor.serial, tensor.origin = serial, self.origin if self._nodes and not is_given else None
            traits = (len(tensor.primitive.inputs), tensor.dtype.code, *(x.order[0] for x in tensor.extents))
            self.numbering = hash((self.numbering, traits))
        return made

    def elements(self, tensor: Tensor, keep: Sequence[Tensor] = ()) -> tuple[Expr, ...]:
        most = max(limits.MAX_PARAMETER_ELEMENTS, len(self.node.outputs))  # Split takes a length for each output
        if (count := math.prod(map(current, tensor.shape))) > most:
            raise ModelError(
                f"it takes {count:,} sizes, axes or other parameters from one input; the limit is {most:,}"
            )
        known = self._evaluate(tensor)
        if known is not None:
            return known
        # The node's other small operands are probably wanted next, and would each cost a graph break of their own.
        small = (x for x in tensors_in(self._nodes[-1][1]) if _is_small_integer(x) and x is not tensor)
        wanted = [tensor, *dict.fromkeys(x for x in small if not x.is_constant and x.elements is None)]
        values = self._read(wanted, keep, "needs a value that is computed on the device")
        for x, elements in zip(wanted, values, strict=True):
            if not x.dtype.is_float and x.is_static and 0 < len(elements) <= MOST_KNOWN_ELEMENTS:
                x.elements = elements
        return values[0]

    def _read_formula(self, tensor: Tensor) -> Expr:
        return self._read([tensor], (), "takes a size whose formula has grown too long")[0][0]

    def _read(self, wanted: Sequence[Tensor], keep: Sequence[Tensor], why: str) -> list[tuple[Expr, ...]]:
        self.adopt([*wanted, *keep])
        self._breaks += 1
        self._liveness.held += keep
        names = self._segmenter.read(wanted, f"{self.node} {why}")
        self._liveness.dropped += keep
        return [
            tuple(self.assumptions.free_value(value_name(name, i), x.dtype) for i in range(x.size))
            for x, name in zip(wanted, names, strict=True)
        ]

    def call(
        self, operands: Sequence[Value], count: int, *, body: Body | None = None, is_host: bool = False
    ) -> tuple[Value, ...]:
        self.adopt(tensors_in(operands))
        self._breaks += 1
        self.notes[self.node.name] = self._calls[self.node] = "host" if is_host else "call"
        return self._segmenter.call(self.node, operands, count, body, is_host)

    def end_segment(self, tensors: Sequence[Tensor], reason: str) -> None:
        self.adopt(tensors)
        self._breaks += 1
        self._segmenter.end_segment(tensors, reason)

    def shared(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self._shared or not self._fuses:
            self._shared[key] = make()
        return self._shared[key]  # type: ignore[no-any-return]

    def random_state(self) -> tuple[Tensor, int]:
        self.generator = self.generator or Tensor((2,), UINT64, Input(RANDOM_STATE))
        self._draws[self.origin] += 1
        self._total_draws += 1
        return self.generator, self._draws[self.origin] - 1

    def size(self, x: Expr) -> Dim:
        """Returns x as a size. One that follows from input values stays fixed until one of those is seen to change."""
        names = {node.attr for node in walk((x,), lambda node: node.symbolic) if node.op == "symbol"}
        for_inputs = names & self._input_values
        is_fixed = for_inputs and for_inputs == {name for name in names if not self._segmenter.is_free(name)}
        return self.assumptions.size(self.assumptions.pin(x) if is_fixed else self._shortener.formula(x))

    def _evaluate(self, tensor: Tensor) -> tuple[Expr, ...] | None:
        def input_element(source: Tensor, offset: int) -> Expr | None:
            assert isinstance(source.primitive, Input)
            if (name := self._segmenter.host_value(source.primitive.name, offset)) is None:
                return None
            self._input_values.add(name)
            return self.assumptions.free_value(name, source.dtype)

        return HostEvaluator(input_element).elements(tensor)


def _fresh_tensors(values: Iterable[Value]) -> list[Tensor]:
    """Returns the values' tensors. Of a sequence it gives only new ones, or each operator would cost its length."""
    return [x for value in values for x in tensors_in(value.take_fresh() if isinstance(value, Items) else (value,))]


def _are_known(tensors: Iterable[Tensor]) -> bool:
    return all(x.is_constant or x.elements is not None for x in tensors)


def _is_small_integer(x: Tensor) -> bool:
    return (x.dtype.is_integer or x.dtype is BOOL) and x.is_static and 0 < x.size <= build.EAGER_ELEMENTS


def _materialised(x: Value) -> Value:
    """Forces a node's result into memory, for when fusion is off."""
    is_computed = isinstance(x, Tensor) and x.serial is None and not x.is_constant and x.elements is None
    return build.stored(x) if is_computed and isinstance(x, Tensor) else x
