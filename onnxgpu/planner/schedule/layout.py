"""Gives each stored tensor its buffer, strides and storage type, once fusion has shown which tensors are stored."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from onnxgpu.codegen import stencil_tiles
from onnxgpu.codegen.group import CodegenContext, Storage, steps_by_one
from onnxgpu.codegen.product import Product
from onnxgpu.codegen.shared_rows import tiling
from onnxgpu.ir import algebra
from onnxgpu.ir.dtypes import FLOAT16, DType
from onnxgpu.ir.expr import ONE, ZERO, Expr
from onnxgpu.ir.scalar import to_expr
from onnxgpu.ir.sizes import current, dense_strides, round_up, volume
from onnxgpu.ir.tensor import Constant, Index, Input, Layout, Map, Tensor
from onnxgpu.ir.traverse import Substitution, loads_in
from onnxgpu.ir.views import replaced
from onnxgpu.plan.data import Buffer, BufferKind
from onnxgpu.planner.schedule.fuse import Group
from onnxgpu.planner.schedule.half_storage import stored_in_float16

DENSE = Layout()
ENLARGEMENT = 4  # from which scattered stores of a tensor cost less than scattered reads of it
ConstantKey = Callable[[NDArray[Any]], str]  # names a constant's buffer, alike for equal contents


@dataclass(frozen=True)
class Destination:
    """The buffer for a tensor that outlives the segment."""

    kind: BufferKind
    key: str
    is_dense: bool
    donor: Tensor | None = None  # the input whose memory it ends in. From a scratch buffer, it is copied there


@dataclass(frozen=True)
class Alias:
    """A tensor's place in the buffer of its `host`: the slice that begins at `start` along `axis`."""

    host: Tensor
    axis: int = 0
    start: Expr = ZERO
    is_reshaped: bool = False  # it is all of the host in another shape, so both must be dense


def strides_of(tensor: Tensor, layout: Layout, dtype: DType) -> tuple[tuple[Expr, ...], Expr]:
    """Returns the strides in elements, and the size in bytes."""
    if not tensor.rank or tensor.is_empty:
        return dense_strides(tensor.extents), volume(tensor.extents) * dtype.itemsize
    inner = layout.inner_axis % tensor.rank
    unit, length = max(1, layout.alignment // dtype.itemsize), tensor.extents[inner]
    if (length % unit).high > 0:
        length = to_expr(round_up(tensor.shape[inner], unit))
    extents = [*tensor.extents[:inner], *tensor.extents[inner + 1 :], length]
    strides = list(dense_strides(extents)[:-1])
    strides.insert(inner, ONE)
    return tuple(strides), volume(extents) * dtype.itemsize


def new_storage(tensor: Tensor, layout: Layout, dtype: DType, is_constant: bool) -> Storage:
    """Returns storage for the tensor in a buffer of its own."""
    strides, nbytes = strides_of(tensor, layout, dtype)
    return Storage(Buffer("constant" if is_constant else "scratch", nbytes), dtype, strides)


def input_storage(tensor: Tensor) -> Storage:
    source = tensor.primitive
    assert isinstance(source, Input)
    strides, nbytes = strides_of(source.whole or tensor, DENSE, tensor.dtype)
    return Storage(Buffer("input", nbytes, source.name), tensor.dtype, strides)


def _given_storage(tensor: Tensor, constant_key: ConstantKey) -> Storage:
    """Returns the storage of an input, a constant or an empty tensor."""
    if isinstance(source := tensor.primitive, Input):
        return input_storage(tensor)
    storage = new_storage(tensor, DENSE, tensor.dtype, False)
    buffer = storage.buffer
    if isinstance(source, Constant):
        buffer.kind, buffer.key, buffer.array = "constant", constant_key(source.array), source.array
    else:
        assert tensor.is_empty
    return storage


def _axis_along(position: Index, variable: Expr) -> int | None:
    return next((axis for axis, x in enumerate(position) if steps_by_one(x, variable)), None)


def _natural(group: Group, tensor: Tensor, fastest_first: Iterable[Expr]) -> Layout:
    """Returns the layout in which the group's stores of a member are contiguous."""
    position = group.members[tensor].position
    if group.tiling is not None:
        position = Substitution(zip((*group.rows, *group.columns), group.tiling.coordinates, strict=True)).all(position)
    axes = (_axis_along(position, variable) for variable in fastest_first)
    return next((Layout(axis) for axis in axes if axis is not None), DENSE)


def _outermost_hosts(aliases: Mapping[Tensor, Alias]) -> dict[Tensor, tuple[Tensor, Index]]:
    """Returns, for each tensor in a shared buffer, the tensor that owns the buffer and its first position there."""
    places: dict[Tensor, tuple[Tensor, Index]] = {}
    for tensor in aliases:
        chain = [tensor]
        while chain[-1] in aliases and chain[-1] not in places:
            chain.append(aliases[chain[-1]].host)
        owner, at = places.setdefault(chain[-1], (chain[-1], (ZERO,) * chain[-1].rank))
        for inner in reversed(chain[:-1]):
            alias = aliases[inner]
            at = (ZERO,) * inner.rank if alias.is_reshaped else replaced(at, alias.axis, at[alias.axis] + alias.start)
            places[inner] = owner, at
    return places


def _operand_layouts(product: Product, expressions: Sequence[Expr]) -> Iterator[tuple[Tensor, list[Layout]]]:
    """Yields each stored tensor that a product reads, with the layouts that suit it."""
    for number, (operand, load) in enumerate(zip(product.operands, expressions, strict=False)):
        variables = [operand.variables[axis] for axis in product.contiguous_axes(number) if load.op == "load"]
        steps = {axis: x for x in variables if (axis := _axis_along(load.args[1:], x)) is not None}
        if steps:  # rows are padded for the tensor itself or a slice, but not for a reshape
            is_slice = {axis: (load.args[1 + axis] - x).is_uniform for axis, x in steps.items()}
            yield load.attr, [Layout(axis, product.alignment if is_slice[axis] else 1) for axis in steps]


def _enlarged(group: Group) -> Iterator[tuple[Tensor, Layout]]:
    """Yields each tensor that a map enlarges, as an upsampling does, with the layout that suits dense results."""
    if group.anchor is None and not group.columns and group.rows:
        size = current(next(iter(group.members)).size)
        for load in loads_in(x.value for x in group.members.values()):
            axes = [axis for axis, at in enumerate(load.args[1:]) if group.rows[-1] in at.variables]
            if len(axes) == 1 and not load.attr.is_constant and current(load.attr.size) * ENLARGEMENT <= size:
                yield load.attr, Layout(axes[0])


class _Allocator:
    """A buffer is laid out as a product that reads it wants, or else for contiguous stores from its first kernel."""

    def __init__(
        self,
        groups: Sequence[Group],
        aliases: Mapping[Tensor, Alias],
        destinations: Mapping[Tensor, Destination],
        context: CodegenContext,
    ) -> None:
        self.destinations, self.context, self.places = destinations, context, _outermost_hosts(aliases)
        self.buffers: dict[Tensor, Storage] = {}  # by their owners
        self.reshaped = {alias.host for alias in aliases.values() if alias.is_reshaped}
        halved = stored_in_float16(groups, context.options)
        self.halved = halved - {self._owner(x) for x in self.places if x not in halved}
        self.wanted: dict[Tensor, list[Layout]] = {}
        products = [(x, x.anchor, x.anchor.primitive) for x in groups if x.anchor and x.members]
        for _, stage, product in products:
            assert isinstance(product, Product)
            for tensor, layouts in _operand_layouts(product, stage.expressions):
                self.wanted.setdefault(self._owner(tensor), layouts)
        for group, _, _ in products:  # of all that write into a shared buffer, a product gains most from its layout
            for tensor in filter(self.places.__contains__, group.members):
                self.wanted.setdefault(self._owner(tensor), [_natural(group, tensor, self.loop_order(group))])
        for group in groups:
            if any(x in destinations and destinations[x].is_dense for x in group.members):
                for tensor, layout in _enlarged(group):
                    self.wanted.setdefault(self._owner(tensor), [layout])

    def _owner(self, tensor: Tensor) -> Tensor:
        return self.places[tensor][0] if tensor in self.places else tensor

    def allocate(self, tensor: Tensor, natural: Layout | None, is_constant: bool = False) -> None:
        """Gives the tensor its storage. `natural` is the layout that suits its kernel; None asks for a dense one."""
        owner = self._owner(tensor)
        destination = self.destinations.get(owner)
        if destination is not None and destination.donor is not None and destination.kind == "input":
            self.buffers[owner] = input_storage(destination.donor)
        if owner not in self.buffers:
            is_dense = destination.is_dense if destination else False
            if is_dense or (natural is None and tensor not in self.places):
                layout, dtype = DENSE, owner.dtype
            else:
                layout, dtype = self._choose(owner, natural or DENSE)
            storage = self.buffers[owner] = new_storage(owner, layout, dtype, is_constant)
            if destination is not None:
                storage.buffer.kind, storage.buffer.key = destination.kind, destination.key
        storage = self.buffers[owner]
        if owner in self.reshaped:
            storage = dataclasses.replace(storage, strides=dense_strides(tensor.extents))
        elif tensor is not owner:
            storage = dataclasses.replace(storage, start=algebra.dot(self.places[tensor][1], storage.strides))
        self.context.storages[tensor] = storage

    def _choose(self, tensor: Tensor, natural: Layout) -> tuple[Layout, DType]:
        if isinstance(tensor.primitive, Map) and tensor.primitive.layout is not None:
            return tensor.primitive.layout, tensor.dtype
        dtype = FLOAT16 if tensor in self.halved else tensor.dtype
        if not self.context.options.allows("layout") or tensor in self.reshaped:
            return DENSE, dtype
        wanted = self.wanted.get(tensor, [natural])
        return next((layout for layout in wanted if layout.inner_axis == natural.inner_axis), wanted[0]), dtype

    def loop_order(self, group: Group) -> list[Expr]:
        """Returns the group's variables, fastest first, as its kernel runs through them."""
        if group.anchor is not None:
            assert isinstance(group.anchor.primitive, Product)
            return [group.rows[group.anchor.primitive.column_axis]]
        context, members = self.context, group.members.values()
        reductions = [x.resolved(context) for x in group.reductions]
        if not any(x.spans_columns for x in members):
            group.stencil = stencil_tiles.find(context, group.rows, group.columns, reductions)
        if group.stencil is not None and group.stencil.has_weights and group.stencil.is_channels_last:
            return [group.stencil.channel]
        if group.stencil is None:
            group.tiling = tiling.find(context, group.rows, group.columns, reductions, group.inputs)
        if group.tiling is not None:
            return [group.tiling.channel, group.tiling.position]
        main = context.main_read(reductions[0].values if reductions else [context.resolve(x.value) for x in members])
        if main is None or (main.attr.buffer.kind == "constant" and not group.is_constant):
            return []  # a weight has no say in layouts, and nor has a broadcast
        loop = [x for x in (*group.rows, *group.columns) if not x.is_const]
        is_followed = main.args[1].variables.issuperset(loop[-1:])
        return context.by_stride(loop, main.args[1], is_rough=not reductions) if is_followed else []


def lay_out(
    groups: Sequence[Group],
    aliases: Mapping[Tensor, Alias],
    destinations: Mapping[Tensor, Destination],
    in_memory: Mapping[Tensor, Storage],
    context: CodegenContext,
    constant_key: ConstantKey,
) -> None:
    """Fills `context.storages` with every tensor that a kernel reads or that outlives the segment."""
    allocator, storages = _Allocator(groups, aliases, destinations, context), context.storages
    needed = {*destinations, *(tensor for group in groups for tensor in group.inputs)}
    storages.update((x, in_memory[x]) for x in needed if x in in_memory)
    context.has_free_sizes = any(extent.symbolic for tensor in needed for extent in tensor.extents)
    for tensor in destinations:
        if tensor.is_empty:
            allocator.allocate(tensor, None)
    for group in groups:
        storages.update({x: _given_storage(x, constant_key) for x in group.inputs if x not in storages})
        if not group.members:
            for tensor in group.outputs:
                allocator.allocate(tensor, None, group.is_constant)
            continue
        order = allocator.loop_order(group)
        for tensor in filter(needed.__contains__, group.members):
            allocator.allocate(tensor, _natural(group, tensor, order), group.is_constant)
