"""Writes at positions that come from data. Results never depend on the order in which threads run.

Unless it assigns to a slice, a scatter is seen as rows: row `targets[i]` of the data receives row i of the updates.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onnxgpu.codegen.custom import CustomCall, custom
from onnxgpu.errors import ModelError
from onnxgpu.ir import build, scalar, views
from onnxgpu.ir.dtypes import BOOL, INT64, UINT32, UINT64
from onnxgpu.ir.expr import TRUE, ZERO, Expr
from onnxgpu.ir.sizes import Dim, ceil_div, flatten, product, same, unflatten
from onnxgpu.ir.tensor import Index, Tensor
from onnxgpu.ir.traverse import without_needless_masks
from onnxgpu.ops.complex_parts import complex_product, join_parts, split_parts
from onnxgpu.ops.context import axis_of, checked_index
from onnxgpu.ops.even_indices import Slice, as_slices
from onnxgpu.ops.gathers import check_element_indices
from onnxgpu.ops.indices import (
    check_ahead,
    keeping_checks,
    position_type,
    require_integers,
)
from onnxgpu.ops.lookups import table_row
from onnxgpu.ops.registry import op
from onnxgpu.ops.signatures import require_choice
from onnxgpu.ops.sorting import sort
from onnxgpu.plan.data import Launch

THREADS = 256
FAN_IN = 64  # values that one thread combines in one pass
_OPERATIONS = ("add", "mul", "max", "min")  # as kernels/operators/combine_runs.cuh numbers them


def _targets(shape: Sequence[Dim], bounds: Sequence[Dim], position: Callable[..., Sequence[Expr]]) -> Tensor:
    """Returns, for each point of `shape`, the row at position(*point) within `bounds`."""
    dtype = position_type(product(bounds))

    def row(*at: Expr) -> Expr:
        return keeping_checks(flatten(position(*at), bounds).cast(dtype), position(*at))

    return views.reshape(build.generate(shape, row), (product(shape),))


def _last_writers(targets: Tensor, rows: Dim) -> Tensor:
    """Returns, for each row, the last point that targets it, or -1."""
    (points,) = targets.shape
    dtype = position_type(points)
    if same(points, 1):
        return build.generate((rows,), lambda row: targets[0].eq(row.cast(targets.dtype)).cast(dtype) - 1)
    nobody = build.full((rows,), -1, dtype)
    return build.scatter(
        (rows,), (points,), lambda i: ([checked_index(targets[i], rows)], i.cast(dtype)), nobody, "max"
    )


def _overwrite(data: Tensor, writers: Tensor, updates: Tensor) -> Tensor:
    def element(row: Expr, column: Expr) -> Expr:
        is_written = writers[row] >= 0
        update = updates.load((checked_index(writers[row], updates.shape[0]), column), is_written)
        return scalar.where(is_written, update, data[row, column])

    return build.generate(data.shape, element)


def _combine_atomically(data: Tensor, targets: Tensor, updates: Tensor, reduction: str) -> Tensor:
    """Combines rows of integers, whose arithmetic gives the same in any order."""

    def update(i: Expr, column: Expr) -> tuple[list[Expr], Expr]:
        return [checked_index(targets[i], data.shape[0]), column], updates[i, column]

    return build.scatter(data.shape, updates.shape, update, data, reduction)


def _counts(targets: Tensor, rows: Dim) -> Tensor:
    """Returns how many values each row's mean is of, its own included."""
    ones = [build.full((count, 1), 1, INT64) for count in (rows, targets.shape[0])]
    return _combine_atomically(ones[0], targets, ones[1], "add")


def _integer_mean(data: Tensor, targets: Tensor, updates: Tensor) -> Tensor:
    """Returns the means, rounded down. Quotients and remainders are summed apart, so that no total overflows."""
    wide = UINT64 if data.dtype is UINT64 else INT64
    counts = views.cast(_counts(targets, data.shape[0]), wide)
    shares = build.generate((*targets.shape, 1), lambda i, _: counts[checked_index(targets[i], data.shape[0]), 0])

    def total(name: str) -> Tensor:
        def part(value: Expr, count: Expr) -> Expr:
            return scalar.apply(name, value.cast(wide), count)

        own, given = views.elementwise(part, data, counts), views.elementwise(part, updates, shares)
        return _combine_atomically(own, targets, given, "add")

    mean = views.elementwise(lambda whole, rest, count: whole + rest // count, total("floordiv"), total("mod"), counts)
    return views.cast(mean, data.dtype)


def _run_totals(sorted_targets: Tensor, order: Tensor, updates: Tensor, operation: str) -> Tensor:
    """Returns each run of equal targets' updates combined, at the run's last point. Other points mean nothing."""
    points, columns, parts = updates.shape
    strides = [1]
    while points > strides[-1] * FAN_IN:
        strides.append(strides[-1] * FAN_IN)

    def emit(call: CustomCall) -> list[Launch]:
        return [
            call.launch(
                "combine_runs.cuh",
                ceil_div(points * columns, THREADS),
                THREADS,
                reads=dict(zip(("targets", "order", "updates"), call.inputs, strict=True)),
                writes={"totals": call.outputs[0]},
                sizes={"points": points, "columns": columns, "stride": stride, "span": stride * FAN_IN},
                constants={"PARTS": int(parts), "REDUCTION": _OPERATIONS.index(operation)},
                types={"Real": updates.dtype.compute},
            )
            for stride in strides
        ]

    return custom([sorted_targets, order, updates], [(updates.shape, updates.dtype.compute)], emit)[0]


def _combine_in_order(data: Tensor, totals: Tensor, run_ends: Tensor, operation: str) -> Tensor:
    """Combines each row with the total of its run of points. The last axis holds a value's one or two parts."""
    points, _, parts = totals.shape

    def element(row: Expr, column: Expr, part: Expr) -> Expr:
        is_written, end = run_ends[row] >= 0, checked_index(run_ends[row], points)
        own = data[row, column, part].widen()
        if parts == 2 and operation == "mul":
            total = [totals.load((end, column, k), is_written) for k in (0, 1)]
            combined = scalar.select(part, complex_product([data[row, column, k] for k in (0, 1)], total))
        else:
            combined = scalar.apply(operation, own, totals.load((end, column, part), is_written))
        return scalar.where(is_written, combined, own)

    return build.generate(data.shape, element)


def _combine_floats(
    data: Tensor, sorted_targets: Tensor, order: Tensor, run_ends: Tensor, updates: Tensor, reduction: str
) -> Tensor:
    is_complex, operation = data.dtype.kind == "complex", "add" if reduction == "mean" else reduction
    own, given = (split_parts(x) if is_complex else views.reshape(x, (*x.shape, 1)) for x in (data, updates))
    result = _combine_in_order(own, _run_totals(sorted_targets, order, given, operation), run_ends, operation)
    if reduction == "mean":
        counts = views.reshape(_counts(sorted_targets, data.shape[0]), (data.shape[0], 1, 1))
        result = views.elementwise(lambda total, count: total / count.cast(total.dtype), result, counts)
    return join_parts(result) if is_complex else views.narrow(views.reshape(result, data.shape), data.dtype)


def _scatter_rows(
    data: Tensor, axes: Sequence[int], row_axes: int, targets: Tensor, updates: Tensor, reduction: str
) -> Tensor:
    """The first `row_axes` of the data's `axes` count its rows, and the others its columns."""
    moved, back = views.transpose(data, axes), [axes.index(axis) for axis in range(data.rank)]
    row_shape, column_shape = moved.shape[:row_axes], moved.shape[row_axes:]
    rows = views.reshape(moved, (product(row_shape), product(column_shape)))
    updates = views.reshape(updates, (*targets.shape, rows.shape[1]))

    def row_of(point: Expr) -> Expr:
        return checked_index(targets[point], rows.shape[0])

    def target(point: Expr, column: Expr) -> Index:
        position = (*unflatten(row_of(point), row_shape), *unflatten(column, column_shape))
        return tuple(position[axis] for axis in back)

    def shaped_as_data(result: Tensor) -> Tensor:
        return views.transpose(views.reshape(result, moved.shape), back)

    if reduction == "none":
        writers = _last_writers(targets, rows.shape[0])
        result = _overwrite(rows, writers, updates)
    elif data.dtype.kind in ("float", "complex"):
        targets, order = sort(views.cast(targets, UINT64 if targets.dtype is INT64 else UINT32))
        writers = _last_writers(targets, rows.shape[0])
        result = _combine_floats(rows, targets, order, writers, updates, reduction)
    elif reduction == "mean":
        return shaped_as_data(_integer_mean(rows, targets, updates))
    else:
        return build.scatter(data.shape, updates.shape, lambda *at: (target(*at), updates[at]), data, reduction)

    def changed(point: Expr, column: Expr) -> tuple[Index, Expr]:
        return target(point, column), writers[row_of(point)].eq(point.cast(writers.dtype))

    return build.updated(data, shaped_as_data(result), updates.shape, changed)


def _assign_to_slices(data: Tensor, slices: Sequence[Slice], updates: Tensor) -> Tensor:
    """Returns the data after `data[slices] = updates`."""
    point_axes = updates.rank - data.rank + len(slices)

    def element(*at: Expr) -> Expr:
        point, is_written = [ZERO] * point_axes, TRUE
        for along, position in zip(slices, at, strict=False):
            offset, count = position - along.start, 1 if along.axis is None else updates.shape[along.axis]
            is_written &= scalar.within(offset, count * along.step) & (offset % along.step).eq(0)
            if along.axis is not None:
                point[along.axis] = offset // along.step
        update = updates.load((*point, *at[len(slices) :]), is_written)
        return without_needless_masks(scalar.where(is_written, update, data[at]))

    def changed(*at: Expr) -> tuple[Index, Expr]:
        rows = ((ZERO if x.axis is None else at[x.axis]) * x.step + x.start for x in slices)
        return (*rows, *at[point_axes:]), TRUE

    if element(*data.variables) is data[data.variables]:  # PyTorch ends `x[1:] += y` with `x[1:] = x[1:]`
        return data
    return build.updated(data, build.generate(data.shape, element), updates.shape, changed)


def _check_updates(data: Tensor, updates: Tensor, shape: Sequence[Dim], reduction: str = "none") -> None:
    require_choice("reduction", reduction, "none", "add", "mul", "max", "min", "mean")
    if updates.dtype is not data.dtype:
        raise ModelError(f"its updates must be {data.dtype} like the data, not {updates.dtype}")
    if updates.shape != tuple(shape):
        raise ModelError(f"its updates must have the shape {list(shape)}, not {list(updates.shape)}")
    if (data.dtype.kind == "complex" and reduction in ("max", "min")) or (data.dtype is BOOL and reduction == "mean"):
        raise ModelError(f"the reduction {reduction!r} is not defined on {data.dtype}")


@op("ScatterND")
def scatter_nd(data: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    reduction = reduction or "none"
    require_integers(indices=indices)
    if indices.rank == 0 or indices.shape[-1] > data.rank:
        raise ModelError(f"indices of shape {list(indices.shape)} do not fit data of shape {list(data.shape)}")
    points, bounds = indices.shape[:-1], data.shape[: int(indices.shape[-1])]
    _check_updates(data, updates, (*points, *data.shape[len(bounds) :]), reduction)
    check_ahead(indices, bounds, data.is_empty)
    if data.is_empty or updates.is_empty:
        return data
    if reduction == "none" and (slices := as_slices(indices, bounds)):
        return _assign_to_slices(data, slices, updates)
    targets = _targets(points, bounds, lambda *at: [checked_index(indices[(*at, k)], n) for k, n in enumerate(bounds)])
    return _scatter_rows(data, range(data.rank), len(bounds), targets, updates, reduction)


@op("Scatter", "ScatterElements")
def scatter_elements(
    data: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Tensor:
    axis = axis_of(axis, data.rank)
    check_element_indices(data, indices, axis)
    reduction = reduction or "none"
    _check_updates(data, updates, indices.shape, reduction)
    check_ahead(indices, [data.shape[axis]], data.is_empty)
    if data.is_empty or updates.is_empty:
        return data
    # Indices that were expanded along an axis move whole rows, so there are far fewer points to put in order.
    varying = indices[indices.variables].variables
    columns = [
        i
        for i in range(data.rank)
        if i != axis and indices.variables[i] not in varying and same(indices.shape[i], data.shape[i])
    ]
    rows = [i for i in range(data.rank) if i not in columns]
    order = [*rows, *columns]

    def position(*at: Expr) -> Index:
        chosen = indices[[at[rows.index(i)] if i in rows else 0 for i in range(data.rank)]]
        return views.replaced(at, rows.index(axis), checked_index(chosen, data.shape[axis]))

    targets = _targets([indices.shape[i] for i in rows], [data.shape[i] for i in rows], position)
    return _scatter_rows(data, order, len(rows), targets, views.transpose(updates, order), reduction)


@op("TensorScatter")
def tensor_scatter(
    cache: Tensor, update: Tensor, write_indices: Tensor | None = None, *, axis: int = -2, mode: str = "linear"
) -> Tensor:
    require_choice("mode", mode, "linear", "circular")
    require_integers(write_indices=write_indices)
    axis = axis_of(axis, cache.rank)
    if axis == 0:
        raise ModelError("its axis cannot be the batch axis")
    if update.rank != cache.rank or update.shape[axis] > cache.shape[axis]:
        raise ModelError(f"an update of shape {list(update.shape)} does not fit a cache of shape {list(cache.shape)}")
    capacity, length = cache.shape[axis], update.shape[axis]
    _check_updates(cache, update, views.resized(cache.shape, axis, length))
    starts = build.full(cache.shape[:1], 0, INT64) if write_indices is None else views.cast(write_indices, INT64)
    if starts.shape != cache.shape[:1]:
        raise ModelError(f"its write_indices must have the shape [{cache.shape[0]}], not {list(starts.shape)}")
    if update.is_empty:
        return cache

    def checked_ends(batch: Expr) -> list[Expr]:
        if mode == "circular":
            return [checked_index(starts[batch] % capacity, capacity)]
        return [table_row(starts[batch] + offset, capacity) for offset in (0, length - 1)]

    def element(*at: Expr) -> Expr:
        ends = checked_ends(at[0])
        step = (at[axis] - ends[0] + capacity) % capacity if mode == "circular" else at[axis] - ends[0]
        is_written = scalar.within(step, length)
        value = scalar.where(is_written, update.load(views.replaced(at, axis, step), is_written), cache[at])
        return keeping_checks(value, ends)

    def changed(*at: Expr) -> tuple[Index, Expr]:
        slot = checked_ends(at[0])[0] + at[axis]
        slot = slot % capacity if mode == "circular" else slot
        return views.replaced(at, axis, slot), slot < capacity

    return build.updated(cache, build.generate(cache.shape, element), update.shape, changed)
