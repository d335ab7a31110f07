"""Turns a segment into launches: runs the passes, and hands each fused group to its code generator."""

from __future__ import annotations

import dataclasses
import hashlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar

from onnxgpu.codegen import backends, pointwise, ragged, rows, scan, scatter, stencil
from onnxgpu.codegen.attention import CacheWrite, DecodeAttention
from onnxgpu.codegen.custom import CustomCall
from onnxgpu.codegen.group import Storage, Store
from onnxgpu.codegen.product import Problem, Product
from onnxgpu.codegen.shared_rows import kernel as shared_rows
from onnxgpu.ir.dtypes import DType
from onnxgpu.ir.expr import ZERO, Expr
from onnxgpu.ir.sizes import Assumptions, volume
from onnxgpu.ir.tensor import ConcatView, Custom, Layout, RaggedReduce, Scan, Scatter, Tensor
from onnxgpu.plan.data import Buffer, BufferKind, FloatValue, Kernel, Launch, TensorMap
from onnxgpu.plan.options import Options
from onnxgpu.planner.pipeline import run_passes
from onnxgpu.planner.prefetches import prefetch_next_weights
from onnxgpu.planner.schedule.fuse import Group
from onnxgpu.planner.schedule.inline import Stage
from onnxgpu.planner.schedule.layout import DENSE, ConstantKey, Destination, input_storage, new_storage, strides_of
from onnxgpu.planner.segment_ir import SegmentIR

__all__ = ["Destination", "Emitted", "emit_segment", "kernel_observer"]

# Is given each kernel as soon as it is written, long before its segment is complete.
kernel_observer: ContextVar[Callable[[Kernel], None]] = ContextVar("kernel_observer", default=lambda kernel: None)


@dataclasses.dataclass
class Emitted:
    """A segment's launches, and where they leave each stored tensor."""

    prologue: list[Launch]
    launches: list[Launch]
    remarks: list[str]
    storages: dict[Tensor, Storage]


class _GroupEmitter:
    """Generates one group's launches: its kernel, after a copy of any operand that the kernel cannot read."""

    def __init__(self, ir: SegmentIR, group: Group) -> None:
        self.ir, self.group, self.context, self.storages = ir, group, ir.context, ir.storages
        self.launches: list[Launch] = []
        self.stores = ir.stores(group)

    def emit(self) -> list[Launch]:
        direct, rival = self.ir.direct.get(self.group), self.ir.rivals.get(self.group)
        if rival is None:
            return direct.emit() if direct else self._by_its_primitive()
        (own,), (gemm,) = rival.emit(), self._by_its_primitive()
        first, second = (own, gemm) if direct else (gemm, own)
        first.variants += (dataclasses.replace(second, variants=()), *second.variants[:2])
        return [first]

    def _by_its_primitive(self) -> list[Launch]:
        if (stage := self.group.anchor) is None:
            return self._maps_and_reductions()
        primitive, values = stage.primitive, list(map(self.context.resolve, stage.expressions))
        if isinstance(primitive, Product):
            self._product(primitive, values)
        elif isinstance(primitive, Scatter):
            self._scatter(primitive, values)
        elif isinstance(primitive, RaggedReduce):
            output = self.storages[stage.result]
            self.launches.append(ragged.emit(self.context, self.group.rows, primitive, values, output))
        elif isinstance(primitive, Scan):
            outputs = [self.storages[x] for x in primitive.outputs]
            self.launches.append(scan.emit(self.context, self.group.rows, values, primitive.combiner, outputs))
        elif not isinstance(primitive, ConcatView):
            assert isinstance(primitive, Custom)
            self._custom(primitive, values)
        return self.launches

    def shares(self) -> tuple[tuple[Buffer, Expr], ...]:
        """Returns the bytes that the group touches of each buffer that it uses only in part."""
        group, nbytes = self.group, defaultdict[Buffer, Expr](lambda: ZERO)
        if group.anchor and isinstance(scatter := group.anchor.primitive, Scatter) and group.overwritten:
            storage = self.storages[group.overwritten]
            return ((storage.buffer, volume(x.extent for x in scatter.over) * storage.dtype.itemsize),)
        tensors = [x for x in (*group.inputs, *group.outputs) if x in self.storages]
        for tensor in tensors:
            nbytes[self.storages[tensor].buffer] += volume(tensor.extents) * self.storages[tensor].dtype.itemsize
        return tuple({(x := self.storages[t].buffer): nbytes[x] for t in tensors if t in self.ir.aliases}.items())

    def _maps_and_reductions(self) -> list[Launch]:
        context, group, stores = self.context, self.group, list(self.stores.values())
        reductions = [x.resolved(context) for x in group.reductions]
        if group.stencil is not None:
            return [stencil.emit(context, group.stencil, group.rows, reductions[0], stores)]
        if not reductions:
            return [pointwise.emit(context, group.rows, stores)]
        row_stores, element_stores = (
            [store for tensor, store in self.stores.items() if group.members[tensor].spans_columns is spans]
            for spans in (False, True)
        )
        work = group.rows, group.columns, reductions, row_stores, element_stores
        if group.tiling is not None:
            return shared_rows.emit(context, group.tiling, *work, self._temporary_kind)
        return [rows.emit(context, *work)]

    @property
    def _temporary_kind(self) -> BufferKind:
        return "constant" if self.group.is_constant else "scratch"

    def _product(self, product: Product, operands: list[Expr]) -> None:
        result, writers = product.outputs[0], dict(self.group.cache_writes)
        product = backends.sparing_copies(self.context, product, operands)
        for i, tensor in enumerate(product.operands):
            if not backends.can_read(product, i, operands[i]):
                self.launches += _GroupEmitter(self.ir, writers.pop(i)).emit() if i in writers else []
                self.ir.remarks.append(f"{result.origin}: an operand is copied, as its strides do not suit")
                layout = Layout(product.contiguous_axes(i)[-1], product.alignment)
                storage = self._copy(tensor, operands[i], layout, product.element_of(i))
                operands[i] = storage.read(tensor.variables, tensor.dtype)
        problem, stores = Problem(product, result), list(self.stores.values())
        if isinstance(product, DecodeAttention):
            writes = [self._cache_write(writers[i].anchor) if i in writers else None for i in (1, 2)]
            self.launches += backends.emit_decode(self.context, problem, operands, stores, writes)
        else:
            self.launches.append(backends.emit(self.context, problem, operands, stores))

    def _cache_write(self, stage: Stage | None) -> CacheWrite:
        assert stage is not None and isinstance(stage.primitive, Scatter)
        value, mask, *target = map(self.context.resolve, stage.expressions[: 2 + stage.primitive.rank])
        cache = self.storages[stage.result]
        return CacheWrite(stage.primitive.over, target[-2], Store(cache, cache.offset(target), value), mask)

    def _scatter(self, primitive: Scatter, values: Sequence[Expr]) -> None:
        (value, mask, *rest), output = values, self.storages[primitive.outputs[0]]
        for initial in () if self.group.overwritten else rest[primitive.rank :]:
            fill = Store(output, output.offset(self.group.rows), initial)
            self.launches.append(pointwise.emit(self.context, self.group.rows, [fill]))
        store = Store(output, output.offset(rest[: primitive.rank]), value)
        self.launches.append(scatter.emit(self.context, primitive.over, store, mask, primitive.reduction))

    def _custom(self, primitive: Custom, values: Sequence[Expr]) -> None:
        inputs, outputs = [], [self.storages[x] for x in primitive.outputs]
        for tensor, value in zip(primitive.operands, values, strict=True):
            storage = self.storages[tensor]
            dense = tensor.dtype, strides_of(tensor, DENSE, tensor.dtype)[0], ZERO
            if (storage.dtype, storage.strides, storage.start) != dense:
                storage = self._copy(tensor, value, DENSE, tensor.dtype)
            inputs.append(storage)
        kind = self._temporary_kind
        self.launches += primitive.emit(CustomCall(self.context, inputs, outputs, lambda size: Buffer(kind, size)))

    def _copy(self, tensor: Tensor, value: Expr, layout: Layout, dtype: DType) -> Storage:
        storage = new_storage(tensor, layout, dtype, self.group.is_constant)
        store = Store(storage, storage.offset(tensor.variables), value)
        self.launches.append(pointwise.emit(self.context, tensor.variables, [store]))
        return storage


def _name_constants(launches: Sequence[Launch]) -> None:
    """Keys what a group computes by its code and inputs, so that all plans share it."""
    digest = hashlib.sha256()
    for launch in launches:
        scalars = [argument.value for argument in launch.arguments if isinstance(argument, FloatValue)]
        maps = [argument.expressions for argument in launch.arguments if isinstance(argument, TensorMap)]
        digest.update(repr((launch.kernel.source, scalars, maps, [x.key for x in launch.buffers])).encode())
    written = dict.fromkeys(buffer for launch in launches for buffer in launch.written)
    for number, buffer in enumerate(written):
        buffer.key = f"{digest.hexdigest()[:32]}-{number}"


def _copy_to_donor(ir: SegmentIR, output: Tensor) -> Launch:
    """Returns the launch that moves an output from its scratch buffer into the input that is donated to it."""
    place, at = input_storage(ir.donors[output]), output.variables
    launch = pointwise.emit(
        ir.context, at, [Store(place, place.offset(at), ir.storages[output].read(at, output.dtype))]
    )
    launch.nodes = (output.origin,) if output.origin else ()
    return launch


def emit_segment(
    destinations: Mapping[Tensor, Destination],
    in_memory: Mapping[Tensor, Storage],
    options: Options,
    assumptions: Assumptions,
    constant_key: ConstantKey,
) -> Emitted:
    """Returns the launches that compute the tensors of `destinations` from inputs, constants and those `in_memory`."""
    ir = SegmentIR(destinations, in_memory, options, assumptions, constant_key)
    run_passes(ir)
    result = Emitted([], [], ir.remarks, ir.storages)
    fused = {writer for group in ir.groups for writer in group.cache_writes.values()}
    for group in itertools.filterfalse(fused.__contains__, ir.groups):
        emitter = _GroupEmitter(ir, group)
        launches, shares = emitter.emit(), emitter.shares() if ir.aliases or ir.donors else ()
        for launch in launches:
            kernel_observer.get()(launch.kernel)
            for each in (launch, *launch.variants):
                each.nodes = tuple(name for name in reversed(group.origins) if name is not None)
                each.shares = shares
        if group.is_constant:
            _name_constants(launches)
        (result.prologue if group.is_constant else result.launches).extend(launches)
    result.launches += [_copy_to_donor(ir, x) for x in ir.donors if ir.destinations[x].kind != "input"]
    prefetch_next_weights(result.launches)
    return result
