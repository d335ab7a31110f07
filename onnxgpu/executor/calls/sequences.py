"""Operators on a sequence whose length only the run knows. The list is on the host; its arrays stay where they are."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np

from onnxgpu.devices.views import ArrayView
from onnxgpu.errors import ModelError
from onnxgpu.executor.values import Array, Copier, Maps, RunValue, as_array, dtype_of
from onnxgpu.ir.dtypes import STRING
from onnxgpu.ops.items import Items
from onnxgpu.ops.sequences import joined_shape, position_in, split_lengths
from onnxgpu.plan.data import Call


def _items(value: RunValue) -> list[RunValue] | Items[RunValue]:
    if isinstance(value, Maps):
        return [*value.as_dicts()]
    if not isinstance(value, list | Items):
        raise ModelError("it takes a sequence where it is given a map")
    return value


def _editable(value: RunValue) -> Items[RunValue]:
    return value if isinstance(value, Items) else Items(_items(value))


def length(copier: Copier, call: Call, operands: Sequence[RunValue]) -> list[RunValue]:
    return [np.array(len(_items(operands[0])), np.int64)]


def at(copier: Copier, call: Call, operands: Sequence[RunValue]) -> list[RunValue]:
    items = _items(operands[0])
    return [items[position_in(len(items), copier.number(operands[1]))]]


def insert(copier: Copier, call: Call, operands: Sequence[RunValue]) -> list[RunValue]:
    items, item, position = _editable(operands[0]), as_array(operands[1]), operands[2]
    if items and dtype_of(as_array(items[0])) is not dtype_of(item):
        raise ModelError("the tensors of a sequence must have one type")
    place = position_in(len(items), len(items) if position is None else copier.number(position), may_append=True)
    return [items.inserted(place, copier.owned(item))]


def erase(copier: Copier, call: Call, operands: Sequence[RunValue]) -> list[RunValue]:
    items, position = _editable(operands[0]), operands[1]
    place = position_in(len(items), -1 if position is None else copier.number(position))
    return [items.erased(place)]


def _part(x: Array, axis: int, start: int, count: int | None) -> Array:
    if isinstance(x, ArrayView):
        return x.part(axis, start, count)
    return x[(*[slice(None)] * axis, start if count is None else slice(start, start + count), ...)]


def split(copier: Copier, call: Call, operands: Sequence[RunValue]) -> list[RunValue]:
    """Splits a tensor into a sequence, whose parts are views of one copy."""
    whole, (given,) = as_array(copier.owned(operands[0])), copier.to_host(operands[1:])
    axis = call.node.attributes.get("axis", 0) % len(whole.shape)
    lengths = list(map(int, split_lengths(whole.shape[axis], 1 if given is None else given.tolist())))
    keeps_axis = given is not None or call.node.attributes.get("keepdims", 1)
    starts = itertools.accumulate(lengths, initial=0)
    return [[_part(whole, axis, start, n if keeps_axis else None) for start, n in zip(starts, lengths, strict=False)]]


def _end_to_end(copier: Copier, parts: Sequence[Array], starts: Sequence[int]) -> Array:
    dtype = dtype_of(parts[0])
    if dtype is STRING:
        return np.concatenate([x.ravel() for x in copier.to_host(parts)])
    memory = copier.allocate(starts[-1] * dtype.itemsize)
    copier.write_all((memory.address + start * dtype.itemsize, x) for x, start in zip(parts, starts, strict=False))
    return ArrayView(memory, dtype, (starts[-1],))


def concat(copier: Copier, call: Call, operands: Sequence[RunValue]) -> list[RunValue]:
    """Returns the operands of the one kernel that joins any number of parts. The lowering describes them."""
    parts, attributes = list(map(as_array, _items(operands[0]))), call.node.attributes
    axis, sizes = joined_shape([x.shape for x in parts], attributes["axis"], bool(attributes.get("new_axis")))
    shapes = [tuple(map(int, shape)) for shape in sizes]
    starts, inner = list(itertools.accumulate(map(math.prod, shapes), initial=0)), math.prod(shapes[0][axis + 1 :])
    places = [
        (start + position * inner, shape[axis] * inner)
        for start, shape in zip(starts, shapes, strict=False)
        for position in range(shape[axis])
    ]
    table = copier.copy(np.array(places, np.int64).reshape(-1, 2))
    example = np.empty((0, *shapes[0][:axis], 1, *shapes[0][axis + 1 :]), np.uint8)
    return [_end_to_end(copier, parts, starts), table, example]


ROUTINES = {
    "ConcatFromSequence": concat,
    "SequenceAt": at,
    "SequenceErase": erase,
    "SequenceInsert": insert,
    "SequenceLength": length,
    "SplitToSequence": split,
}
