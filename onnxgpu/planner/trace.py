"""One lowering of a whole model, split into segments at its graph breaks."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

from numpy.typing import NDArray

from onnxgpu.codegen.group import Storage
from onnxgpu.errors import Error, ModelError
from onnxgpu.ir import build, views
from onnxgpu.ir.dtypes import BOOL, INT64, STRING, UINT64, DType
from onnxgpu.ir.expr import Expr, Number, symbol
from onnxgpu.ir.sizes import Assumptions, Dim, current
from onnxgpu.ir.tensor import Concat, Constant, Input, Tensor
from onnxgpu.loader import Graph, Node
from onnxgpu.ops.context import Held, Strings, Value, tensor_of, tensors_in
from onnxgpu.ops.items import Items
from onnxgpu.plan.data import Body, BufferKind, Call, Form, Result, Segment
from onnxgpu.plan.options import Options
from onnxgpu.plan.strings import StringTable
from onnxgpu.planner.emit import Destination, Emitted, emit_segment
from onnxgpu.planner.history import InputHistory
from onnxgpu.planner.lowering.feed import (
    Donation,
    Feed,
    capacity_name,
    element_name,
    element_values,
    kind_name,
    shown_name,
    size_name,
)
from onnxgpu.planner.lowering.liveness import Liveness
from onnxgpu.planner.lowering.lower import RANDOM_STATE, Lowering
from onnxgpu.planner.schedule.layout import input_storage

_Written = dict[str, Tensor | Strings]  # what a segment writes for the host, by name
_AMONG_CONSTANTS = Destination("constant", "", is_dense=True)  # its key follows from what computes it


class TracedModel(NamedTuple):
    """The model that a trace lowers, with what its planner knows of it."""

    graph: Graph
    outputs: Sequence[str]
    options: Options
    strings: StringTable
    history: InputHistory
    examples: Sequence[Mapping[str, Feed]]  # the latest inputs that have needed a plan
    constant_key: Callable[[NDArray[Any]], str]
    is_general: bool


class Trace:
    """Lowers a model into segments. It retraces those on `path` to find their tensors, and plans the rest.

    `run` is given each new segment, after the one before it, and must bring the values that the segment reads back.
    """

    def __init__(
        self,
        model: TracedModel,
        feeds: Mapping[str, Feed],
        results: Mapping[str, Feed],
        values: dict[str, Number],
        path: Sequence[Segment],
        run: Callable[[Segment | None, Segment], None],
        is_specialised: bool,
    ) -> None:
        self.model, self.feeds, self.path, self.run_segment = model, feeds, path, run
        self.arrived: Mapping[str, Feed] = ChainMap(feeds, results)  # type: ignore[arg-type]
        self._previous: Segment | None = None
        self.assumptions = Assumptions(values, model.is_general)
        self.in_memory: dict[Tensor, Storage] = {}
        self.liveness = Liveness(self.in_memory)
        self.lowering = Lowering(self.assumptions, self, model.strings, model.options)
        self._declared = {info.name: info.shape for info in (*model.graph.inputs, *model.graph.overridable)}
        self._fixed = model.history.all_symbols(feeds) if is_specialised else {}
        self._rewritten = _changed_values(feeds, model.examples) if is_specialised else set()
        self._free: dict[str, bool] = {}  # what `is_free` has answered in this segment
        self.unchecked: list[Expr] = []  # what retracing has assumed, for the next new segment to guard
        self._checked: set[Expr] = set()  # by the segments that have been retraced
        self._donors: dict[str, tuple[Tensor, Donation]] = {}  # by output
        self.depth = 0

    def run(self) -> None:
        with self.assumptions.guarding_overflow():
            self._plan_the_rest()

    def _plan_the_rest(self) -> None:
        written: _Written = {}
        outputs = zip(self.model.outputs, self._lower(), strict=True)
        forms = tuple(_form(name, value, written, is_operand=False) for name, value in outputs)
        emitted, results = self._emit("output", written, ())
        if (state := self.lowering.generator) is not None:
            # It comes last because later segments may compute again what earlier ones drew.
            advanced = build.generate(state.shape, lambda i: state[i] + i.cast(UINT64))
            emitted.launches += self._plan({advanced: Destination("input", RANDOM_STATE, is_dense=True)}).launches
        self._finish(emitted, outputs=results, forms=forms)

    def _lower(self) -> list[Value]:
        return self.lowering.lower(self.model.graph, self._inputs(self.feeds), self.model.outputs)

    def is_free(self, name: str) -> bool:
        earlier = self.path[self.depth].free if self.depth < len(self.path) else {}
        is_free = name in (self._rewritten if name in self._fixed else self.model.history.free)
        return self._free.setdefault(name, earlier.get(name, is_free))

    def _inputs(self, names: Iterable[str]) -> dict[str, Value]:
        shared: dict[tuple[Any, int], tuple[str, Dim]] = {}

        def size(input_name: str, axis: int, value: int) -> Dim:
            name = size_name(input_name, axis)
            if not self.is_free(name):
                return self.assumptions.fixed(name)
            return free_size(name, dict(enumerate(self._declared.get(input_name) or ())).get(axis) or axis, value)

        def free_size(name: str, label: object, value: int) -> Dim:
            if (key := (label, value)) not in shared:
                shared[key] = name, self.assumptions.free_size(name)
            self.assumptions.holds(symbol(name).eq(symbol(shared[key][0])))
            return shared[key][1]

        def value(name: str, feed: Feed) -> Value:
            if feed.dtype is None:
                return None if feed.is_absent else Held(name)
            shape = [size(name, *axis) for axis in enumerate(feed.shape)]
            dtype, donation, whole = INT64 if feed.dtype is STRING else feed.dtype, feed.donation, None
            if donation is not None and donation.axis is not None:
                capacity = free_size(capacity_name(name), None, donation.capacity)
                whole = Tensor(views.resized(tuple(shape), donation.axis, capacity), dtype, Input(name))
            tensor = Tensor(
                shape, dtype, Input(name, whole, whole is not None and donation is not None and donation.is_offer)
            )
            if donation is not None:
                self._donors[donation.output] = tensor, donation
            return Strings(tensor) if feed.dtype is STRING else tensor

        return {name: value(name, self.arrived[name]) for name in names}

    def host_value(self, input_name: str, offset: int) -> str | None:
        if (feed := self.arrived.get(input_name)) is None:
            return None
        self.assumptions.values.update(self.model.history.note_read(input_name, feed))
        # This guard comes before any on the values, which exist only if it holds.
        return element_name(input_name, offset) if self.assumptions.fixed(shown_name(input_name)) else None

    def read(self, wanted: Sequence[Tensor], reason: str) -> Sequence[str]:
        written: _Written = {f"read {self.depth} {number}": x for number, x in enumerate(wanted)}
        self._graph_break(written, "reads", reason=reason)
        return list(written)

    def call(
        self, node: Node, operands: Sequence[Value], count: int, body: Body | None, is_host: bool
    ) -> tuple[Value, ...]:
        written: _Written = {}
        forms = tuple(_form(f"operand {self.depth} {i}", x, written, is_operand=True) for i, x in enumerate(operands))
        call = Call(node, tuple(f"{node.name} result {self.depth} {i}" for i in range(count)), body, is_host)
        why = "runs in Python" if is_host else "repeats its body" if body else "works on a sequence of any length"
        self._graph_break(written, "outputs", reason=f"{node} {why}", call=call, forms=forms)
        self.model.history.observe({name: self.arrived[name] for name in call.results})
        if body is not None and node.op_type == "Loop":  # its count is known only now, as that of NonZero is
            carried = len(operands) - 2 - len(body.captured)
            self.model.history.free.update(size_name(name, 0) for name in call.results[carried:])
        if body is not None:
            self.model.history.free.update(self._axes_like_free_ones(call.results, operands))
        for name in call.results:  # first, since the symbols that other guards ask for exist only if these hold
            self.assumptions.fixed(kind_name(name))
        return tuple(self._inputs(call.results).values())

    def _axes_like_free_ones(self, results: Sequence[str], operands: Sequence[Value]) -> list[str]:
        """Returns the axes of a loop's results that match a symbolic size of its operands, as a batch mostly does."""
        free = {current(size) for x in tensors_in(operands) for size in x.shape if not isinstance(size, int)}
        fixed = {x.shape for x in tensors_in(operands) if x.is_static}
        shapes = {name: shape for name in results if (shape := self.arrived[name].shape) not in fixed}
        return [size_name(name, axis) for name in shapes for axis, size in enumerate(shapes[name]) if size in free]

    def end_segment(self, wanted: Sequence[Tensor], reason: str) -> None:
        self._graph_break({f"result {self.depth} {i}": x for i, x in enumerate(wanted)}, "outputs", reason=reason)

    def _graph_break(self, written: _Written, field: str, **fields: Any) -> None:
        """Ends a segment: retraces it, or plans and runs it. `field` is where the segment lists what it wrote."""
        if self.depth < len(self.path) and self.path[self.depth].reason != fields["reason"]:
            self.path = self.path[: self.depth]  # lowering has gone another way, so the rest is of no use
        if self.depth < len(self.path):
            segment = self.path[self.depth]
            # At other values lowering may assume more than it did then, such as that two sizes are equal.
            self._checked.update(segment.guards)
            self.unchecked += [guard for guard in self.assumptions.take_guards() if guard not in self._checked]
            self.lowering.notes.clear()
        else:
            wanted = [tensor_of(x) for x in written.values()]
            kept = self.liveness.worth_keeping(wanted)
            emitted, fields[field] = self._emit("kept", written, kept)
            stored = [*kept, *(x for x in wanted if x in emitted.storages and not x.is_constant)]
            self.liveness.note_stored(stored)
            where = {x.serial: emitted.storages[x] for x in stored}
            segment = self._finish(emitted, kept=where, numbering=self.lowering.numbering, **fields)
        # An operator may choose its method by the current sizes. Then the numbers differ, and nothing is reused.
        if segment.numbering == self.lowering.numbering:
            self.in_memory.update((self.lowering.tensors[serial], where) for serial, where in segment.kept.items())
        self._previous, self._free = segment, {}
        self.depth += 1

    def _emit(self, kind: BufferKind, written: _Written, kept: Sequence[Tensor]) -> tuple[Emitted, tuple[Result, ...]]:
        destinations: dict[Tensor, Destination] = {}
        roots: dict[str, Tensor] = {}
        donated = self._donors if kind == "output" else {}
        donors = {name: donor for name, x in written.items() if name in donated and (donor := self._donor_of(name, x))}
        for name, value in written.items():
            tensor, donor = tensor_of(value), donors.get(name)
            if donor is not None and (tensor.is_empty or views.is_copy_of(tensor, donor)):
                continue  # it only passes through
            is_given = isinstance(tensor.primitive, Input | Constant) or tensor in self.in_memory
            if is_given or tensor.is_constant or tensor in destinations:
                origin, tensor = tensor.origin, build.stored(tensor)
                tensor.is_constant, tensor.origin = False, origin
            destinations[tensor] = Destination(kind if donor is None else "scratch", name, is_dense=True, donor=donor)
            roots[name] = tensor
        for number, tensor in enumerate(kept):
            slot = Destination("kept", f"kept {self.depth} {number}", is_dense=False)
            destinations.setdefault(tensor, _AMONG_CONSTANTS if tensor.is_constant else slot)
        emitted = self._plan(destinations)
        results = []
        for name, value in written.items():
            dtype = _dtype_of(value)
            known = tensor_of(value).elements if dtype.is_integer or dtype is BOOL else None
            storage = input_storage(donors[name]) if name in donors else emitted.storages[roots[name]]
            results.append(Result(name, storage.buffer, dtype, tensor_of(value).extents, known))
        return emitted, tuple(results)

    def _donor_of(self, name: str, output: Tensor | Strings) -> Tensor | None:
        """Returns the input whose memory an output takes, after checking that it can hold that."""
        (donor, (_, axis, _, is_offer)), shape = self._donors[name], tensor_of(output).shape
        if is_offer:
            return donor if isinstance(output, Tensor) and self._only_appends(output, donor, axis) else None
        assert isinstance(donor.primitive, Input)
        room = (donor.primitive.whole or donor).shape
        fits = _dtype_of(output) is donor.dtype and len(shape) == len(room)
        if not fits or not all(x <= room[i] if i == axis else x == room[i] for i, x in enumerate(shape)):
            raise ModelError(
                f"the output {name!r} is {_dtype_of(output)}{list(shape)}, so it cannot take the place of "
                f"the input {donor.primitive.name!r}, which has room for {donor.dtype}{list(room)}"
            )
        return donor

    def _only_appends(self, output: Tensor, donor: Tensor, axis: int | None) -> bool:
        """Whether the output is the donor, or starts with it along the axis."""
        source = output.primitive
        is_longer = isinstance(source, Concat) and source.axis == axis and views.is_copy_of(source.parts[0], donor)
        return is_longer or views.is_copy_of(output, donor)

    def _plan(self, destinations: Mapping[Tensor, Destination]) -> Emitted:
        model = self.model
        return emit_segment(destinations, self.in_memory, model.options, self.assumptions, model.constant_key)

    def _finish(self, emitted: Emitted, **fields: Any) -> Segment:
        segment = Segment(
            (*self.unchecked, *self.assumptions.take_guards()),
            tuple(emitted.prologue),
            tuple(emitted.launches),
            free=self._free,
            node_notes=dict(self.lowering.notes),
            remarks=tuple(emitted.remarks),
            **fields,
        )
        self.lowering.notes.clear()
        self.unchecked = []
        self.run_segment(self._previous, segment)
        return segment


def _changed_values(feeds: Mapping[str, Feed], examples: Iterable[Mapping[str, Feed]]) -> set[str]:
    """Returns the symbols of the input elements that had other values at the same sizes, as a binding's may."""
    changed: set[str] = set()
    for example in examples:
        if example.keys() == feeds.keys() and all(example[name].shape == feed.shape for name, feed in feeds.items()):
            for name, feed in feeds.items():
                changed.update(dict(element_values(name, feed).items() - element_values(name, example[name]).items()))
    return changed


def _dtype_of(value: Value) -> DType:
    return STRING if isinstance(value, Strings) else tensor_of(value).dtype


def _form(name: str, value: Value, written: _Written, is_operand: bool) -> Form:
    """Where the host will find a value. Tensors that the segment has to write for that are added to `written`."""
    if value is None or isinstance(value, Held):
        return None if value is None else value.name
    if isinstance(value, Items):
        return tuple(_form(f"{name}[{i}]", item, written, is_operand) for i, item in enumerate(value))
    source = tensor_of(value).primitive
    if isinstance(source, Input) and source.whole is None and (is_operand or isinstance(value, Strings)):
        return source.name
    if isinstance(source, Constant) and is_operand and isinstance(value, Tensor):
        return source.array
    if name in written:  # a body may give one value as two outputs
        return list(written).index(name)
    written[name] = value
    return len(written) - 1


class _NeedsARunError(Exception):
    pass


class Outline(Trace):
    """Lowers a model for its outputs' types and shapes alone."""

    def __init__(self, model: TracedModel, feeds: Mapping[str, Feed]) -> None:
        super().__init__(model, feeds, {}, model.history.symbols(feeds), (), lambda *_: None, is_specialised=True)

    def _graph_break(self, *_: Any, **__: Any) -> NoReturn:
        raise _NeedsARunError

    def outputs(self) -> list[Feed] | None:
        try:
            with self.assumptions.guarding_overflow():
                values = self._lower()
        except (_NeedsARunError, Error):
            return None
        return [
            Feed(_dtype_of(x), tuple(map(current, tensor_of(x).shape)))
            if isinstance(x, Tensor | Strings)
            else Feed(None, (), is_absent=x is None)
            for x in values
        ]
