"""Rearrangements and elementwise functions of tensors. A view costs nothing: it only changes how others index."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onnxgpu.errors import ModelError
from onnxgpu.ir import scalar
from onnxgpu.ir.build import generate
from onnxgpu.ir.dtypes import DType
from onnxgpu.ir.expr import TRUE, ZERO, Expr, Operand
from onnxgpu.ir.sizes import Dim, Shape, Size, flatten, product, same, settled, unflatten, volume
from onnxgpu.ir.tensor import Concat, Index, Map, Tensor, variables_for
from onnxgpu.ir.traverse import substitute

CONCAT_FAN_IN = 16  # keeps one kernel's arguments and branches few


def replaced(items: Sequence[Expr], axis: int, item: Expr) -> Index:
    return (*items[:axis], item, *items[axis + 1 :])


def is_copy_of(x: Tensor, source: Tensor) -> bool:
    """Returns whether a tensor is another one, or an unchanged view of it."""
    return x is source or (x.extents == source.extents and not x.is_empty and x[x.variables] is source[x.variables])


def resized(shape: Shape, axis: int, size: Dim) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def broadcast_shapes(*shapes: Sequence[Dim]) -> Shape:
    rank = max(map(len, shapes), default=0)
    result: list[Dim] = [1] * rank
    for shape in shapes:
        for axis, size in enumerate(shape, rank - len(shape)):
            known = result[axis]
            if same(known, 1):
                result[axis] = size
            elif same(size, 1) or same(size, known):
                continue
            elif size == known:
                result[axis] = known if isinstance(size, Size) else size
            elif known == 1:
                result[axis] = size
            elif size != 1:
                raise ModelError(f"shapes {' and '.join(str(list(shape)) for shape in shapes)} do not broadcast")
    return tuple(result)


def broadcast_index(x: Tensor, position: Sequence[Expr], shape: Sequence[Dim]) -> Index:
    """Returns where `position` in a tensor of `shape` falls in x, which broadcasts to that shape."""
    skipped = len(shape) - x.rank
    return tuple(
        at if same(own, size) or (not same(own, 1) and own == size) else ZERO
        for at, own, size in zip(position[skipped:], x.shape, shape[skipped:], strict=True)
    )


def elementwise(function: Callable[..., Operand], *operands: Tensor) -> Tensor:
    shape = broadcast_shapes(*(x.shape for x in operands))
    return generate(shape, lambda *at: function(*(x[broadcast_index(x, at, shape)] for x in operands)))


def cast(x: Tensor, dtype: DType) -> Tensor:
    return x if x.dtype is dtype else elementwise(lambda value: value.cast(dtype), x)


def widen(x: Tensor) -> Tensor:
    return x if x.dtype.compute is x.dtype else elementwise(Expr.widen, x)


def narrow(x: Tensor, dtype: DType) -> Tensor:
    return x if x.dtype is dtype else elementwise(lambda value: value.narrow(dtype), x)


def broadcast_to(x: Tensor, shape: Sequence[Dim]) -> Tensor:
    if len(shape) == x.rank and all(map(same, x.shape, shape)):
        return x
    if x.rank > len(shape) or broadcast_shapes(x.shape, shape) != tuple(shape):
        raise ModelError(f"shape {list(x.shape)} does not broadcast to {list(shape)}")
    return generate(shape, lambda *at: x[broadcast_index(x, at, shape)])


def transpose(x: Tensor, order: Sequence[int]) -> Tensor:
    inverse = sorted(range(x.rank), key=order.__getitem__)
    return generate([x.shape[axis] for axis in order], lambda *at: x[[at[axis] for axis in inverse]])


def move_axis(x: Tensor, source: int, destination: int) -> Tensor:
    order = [axis for axis in range(x.rank) if axis != source % x.rank]
    order.insert(destination % x.rank, source % x.rank)
    return transpose(x, order)


def reshape(x: Tensor, shape: Sequence[Dim]) -> Tensor:
    shape = tuple(map(settled, shape))
    if x.size != product(shape):
        raise ModelError(f"shape {list(x.shape)} has {x.size} elements, and cannot be reshaped to {list(shape)}")
    extents = [scalar.to_expr(size) for size in shape]
    if tuple(extents) == x.extents:
        return x

    def element(*at: Expr) -> Expr:
        # Runs of axes with equal volumes map to each other alone, which keeps the indices simple.
        position: list[Expr] = []
        done = 0
        for end in range(1, len(shape) + 1):
            part = volume(extents[done:end])
            stops = range(len(position), x.rank + 1)
            stop = next((stop for stop in stops if volume(x.extents[len(position) : stop]) is part), None)
            if stop is not None and end < len(shape):
                position += unflatten(flatten(at[done:end], extents[done:end]), x.extents[len(position) : stop])
                done = end
        return x[(*position, *unflatten(flatten(at[done:], extents[done:]), x.extents[len(position) :]))]

    return generate(shape, (lambda *_: scalar.const(0, x.dtype)) if x.is_empty else element)


def slice_axis(x: Tensor, axis: int, start: Dim, count: Dim, step: int = 1) -> Tensor:
    return generate(resized(x.shape, axis, count), lambda *at: x[replaced(at, axis, at[axis] * step + start)])


def padded_load(x: Tensor, position: Sequence[Expr], fill: Operand = 0) -> Expr:
    """Returns the element at a position, or `fill` outside the tensor."""
    inside = scalar.all_of(scalar.within(at, size) for at, size in zip(position, x.shape, strict=True))
    value, filler = x.load(position, inside), scalar.to_expr(fill, x.dtype)
    return value if filler is scalar.const(0, x.dtype) else scalar.where(inside, value, filler)


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    parts = [part for part in parts if not same(part.shape[axis], 0)] or parts[:1]
    joined = (len(parts) == 2 and _rotated(parts[0], parts[1], axis)) or _joined(parts, axis)
    definition = joined.primitive
    if len(parts) == 1 or joined.elements is not None or not isinstance(definition, Map) or definition.is_free:
        return joined
    return Tensor(joined.shape, joined.dtype, Concat(definition.value, parts, axis % joined.rank))


def _rotated(first: Tensor, second: Tensor, axis: int) -> Tensor | None:
    """Returns a tensor's end followed by its start, which is how exporters write a roll, as one view."""
    lengths = first.shape[axis], second.shape[axis]
    if not all(isinstance(x, int) for x in lengths) or first.elements is not None:
        return None
    shape = resized(first.shape, axis, sum(lengths))
    at = variables_for(shape)
    head, tail = second[at], first[replaced(at, axis, at[axis] - lengths[1])]
    if head is not tail or head.op != "load" or head.args[0] is not TRUE or min(lengths) < 2:
        return None
    return generate(shape, lambda *at: substitute(head, (at[axis],), ((at[axis] + lengths[1]) % shape[axis],)))


def _joined(parts: Sequence[Tensor], axis: int) -> Tensor:
    if len(parts) == 1:
        return parts[0]
    if len(parts) > CONCAT_FAN_IN:
        return _joined([_joined(parts[i : i + CONCAT_FAN_IN], axis) for i in range(0, len(parts), CONCAT_FAN_IN)], axis)
    starts: list[Dim] = [0]
    for part in parts:
        starts.append(settled(starts[-1] + part.shape[axis]))

    def element(*at: Expr) -> Expr:
        result = None
        for part, start, stop in reversed(list(zip(parts, starts, starts[1:], strict=False))):
            before_end = at[axis] < stop
            value = part.load(replaced(at, axis, at[axis] - start), (at[axis] >= start) & before_end)
            result = value if result is None else scalar.where(before_end, value, result)
        assert result is not None
        return result

    return generate(resized(parts[0].shape, axis, starts[-1]), element)
