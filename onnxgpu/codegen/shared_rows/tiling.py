"""Decides whether blocks should share a kernel's rows, and views its loop as batches of positions by channels."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from onnxgpu.codegen.group import CodegenContext, Reduction, Store, reads_in
from onnxgpu.codegen.lanes import Lanes, widest
from onnxgpu.codegen.rows import SHORT_ROW
from onnxgpu.codegen.shared_rows.variance import deviations_in
from onnxgpu.ir import algebra
from onnxgpu.ir.expr import ONE, ZERO, Expr, index, variable
from onnxgpu.ir.sizes import is_small, unflatten, volume
from onnxgpu.ir.tensor import Index, Tensor
from onnxgpu.ir.traverse import Substitution, substitute

THREADS = 256
LONG_ROW = 1 << 16  # elements, from which one block is too slow for a contiguous row
LONG_COLUMN = 4096  # and for channels that are rows of their own
ROWS_TO_FILL_A_MULTIPROCESSOR = 16
MOST_SLOTS = 4  # the rows that one thread's vector may lie in
MOST_TOTAL_BYTES = 40  # so that one for each slot of each thread fits shared memory
RUN_BYTES = 64  # that a block should read adjacently


@dataclass(frozen=True)
class Tiling:
    """A loop over batches, positions and channels, which are contiguous. A row is `group` channels at all positions."""

    batch: Expr
    position: Expr
    channel: Expr
    coordinates: tuple[Expr, ...]  # the kernel's rows and columns, in those three variables
    group: int
    lanes: int
    tile: int  # the channels of a block
    orders: tuple[Index, ...]  # like the coordinates, for each way of going through a row

    @property
    def slot_lanes(self) -> int:
        """How many adjacent lanes always lie in one row."""
        return math.gcd(self.lanes, self.group)

    @property
    def slots(self) -> int:
        return self.lanes // self.slot_lanes

    @property
    def vectors(self) -> int:
        return self.tile // self.lanes

    @property
    def rows(self) -> int:
        return self.tile // self.group

    @property
    def units(self) -> Expr:
        """The tiles of all batches. A block takes the rows of one."""
        return self.batch.extent * (self.channel.extent // self.tile)

    @property
    def constants(self) -> dict[str, int]:
        """What a kernel's `Tile` says of the tiling."""
        tiles = int(self.channel.extent.attr) // self.tile
        return {"VECTORS": self.vectors, "SLOTS": self.slots, "ROWS": self.rows, "TILES": tiles}

    def _placing(self, loop: Index, coordinates: Index, channel: Expr, position: Expr) -> Substitution:
        at = Substitution([(self.channel, channel), (self.position, position)])
        return Substitution(zip(loop, at.all(coordinates), strict=True))

    def placing_elements(self, loop: Index, order: Index | None = None) -> Substitution:
        """Returns the substitution that writes the loop in terms of the batch, the position, `vector` and the lane."""
        channel = Lanes(self.lanes).spread("vector", self.channel.extent)[1]
        return self._placing(loop, order or self.coordinates, channel, self.position)

    def placed(self, loop: Index, store: Store) -> Store:
        """Returns a store of elements, in the order with the fewest scattered accesses.

        It needs only its row's totals, and one that follows a transpose counts the row's elements in another order.
        """
        lanes = Lanes(self.lanes)

        def scattered(x: Store) -> int:
            return (lanes.start_of(x.offset) is None) + sum(not lanes.access(read) for read in reads_in((x.value,)))

        if not scattered(first := store.placed(self.placing_elements(loop))):
            return first
        return min((first, *(store.placed(self.placing_elements(loop, x)) for x in self.orders)), key=scattered)

    def placing_rows(self, loop: Index) -> Substitution:
        """Returns the substitution that writes the loop's rows in terms of the batch and `row`."""
        channel = variable("row", self.channel.extent // self.group) * self.group
        return self._placing(loop, self.coordinates, channel, ZERO)

    def describe(self, context: CodegenContext, reductions: int) -> str:
        count, length = context.guess(self.units) * self.rows, context.guess(self.position.extent) * self.group
        return f"{count} rows of {length}, {reductions} reduction(s)"


def _extents(variables: Iterable[Expr]) -> list[Expr]:
    return [x.extent for x in variables]


def total_bytes(reduction: Reduction) -> int:
    """Returns a bound on the size of a reduction's accumulators in C++, and of the moments that may stand for them."""
    return max(8 * len(reduction.results), 4 * reduction.results[0].dtype.itemsize)


class _Finder:
    def __init__(
        self, context: CodegenContext, rows: Index, columns: Index, main: Expr | None, inputs: Iterable[Tensor]
    ) -> None:
        self.context, self.rows, self.columns, self.length = context, rows, columns, volume(_extents(columns))
        self.offset = ZERO if main is None else main.args[1]
        self.itemsize: int = 16 if main is None else main.attr.dtype.itemsize
        read = [x for x in inputs if main is not None and context.storages.get(x) is main.attr][:1]
        axes = [pair for x in read for pair in zip(x.extents, context.storages[x].strides, strict=True)]
        self.run = next((extent for extent, stride in axes if stride is ONE and extent is not ONE), ONE)
        self.row = next(iter(context.by_stride(rows, self.offset)), ZERO)  # whose neighbours are nearest in memory
        self.step = substitute(self.offset, (self.row,), (ONE,)) - substitute(self.offset, (self.row,), (ZERO,))

    def _is_contiguous(self, coordinates: Sequence[Expr], along: Expr) -> bool:
        offset = Substitution(zip((*self.rows, *self.columns), coordinates, strict=True))(self.offset)
        return not along.is_const and along not in (offset - along).variables

    def in_groups(self) -> Tiling | None:
        """Returns the view in which a few contiguous channels make a row, and the next few the next row."""
        row, step = self.row, self.step
        if row is ZERO or not row.extent.is_const or not step.is_const or (group := step.attr) < 1:
            return None
        if (pixels := algebra.exact_quotient(self.length, step)) is None:
            return None
        if pixels is ONE:  # the rows are contiguous, and follow each other
            return None
        others, channels = [x for x in self.rows if x is not row], row.extent.attr * group
        batch, position = variable("batch", volume(_extents(others))), variable("position", pixels)
        channel, lanes = variable("channel", index(channels)), widest(index(channels), self.itemsize)
        while lanes > MOST_SLOTS * math.gcd(lanes, group):
            lanes //= 2
        unit = math.lcm(lanes, group)
        tiles = [n for n in range(unit, min(channels, lanes * THREADS // 2) + 1, unit) if channels % n == 0]
        rows = dict(zip(others, unflatten(batch, _extents(others)), strict=True)) | {row: channel // group}
        orders = tuple(
            (*(rows[x] for x in self.rows), *unflatten(column, _extents(self.columns)))
            for column in ((channel % group * pixels + position, position * group + channel % group) if tiles else ())
        )
        if (coordinates := next((x for x in orders if self._is_contiguous(x, channel)), None)) is None:
            return None
        tile = next((n for n in tiles if n * self.itemsize >= RUN_BYTES), tiles[-1])
        return Tiling(batch, position, channel, coordinates, group, lanes, tile, orders)

    def has_long_runs(self) -> bool:
        """Returns whether each row, in the columns' own order, is made of contiguous runs of whole sectors."""
        run = RUN_BYTES // self.itemsize
        if (runs := algebra.exact_quotient(self.length, index(run))) is None:
            return False
        within = variable("channel", index(run))
        columns = unflatten(variable("position", runs) * run + within, _extents(self.columns))
        return self._is_contiguous((*self.rows, *columns), within)

    def _orders(self, item: Expr) -> Iterator[Index]:
        """Yields the columns of a row's `item`th element: as their strides suggest, and with channels innermost."""
        ranked = self.context.by_stride(self.columns, self.offset)
        ordered = [*(x for x in self.columns if x not in ranked), *reversed(ranked)]
        digits = dict(zip(ordered, unflatten(item, _extents(ordered)), strict=True))
        yield tuple(digits[x] for x in self.columns)
        for run in (x for x in (self.run, self.step) if x.is_const and x.attr > 1):
            if (pixels := algebra.exact_quotient(self.length, run)) is not None:
                yield unflatten(item % run * pixels + item // run, _extents(self.columns))

    def in_vectors(self) -> tuple[Tiling, bool]:
        """Returns the view in which a batch is one row and a position a vector, and whether its order is a new one."""
        batch = variable("batch", volume(_extents(self.rows)))
        rows, lanes = unflatten(batch, _extents(self.rows)), widest(self.length, self.itemsize)
        while True:
            position, channel = Lanes(lanes).spread("position", self.length)[0], variable("channel", index(lanes))
            orders = tuple((*rows, *columns) for columns in self._orders(position * lanes + channel))
            found = [x for x in orders if self._is_contiguous(x, channel)]
            if found or lanes == 1:
                coordinates = (found or orders)[0]
                tiling = Tiling(batch, position, channel, coordinates, lanes, lanes, lanes, orders)
                return tiling, coordinates != orders[0]
            lanes //= 2


def find(
    context: CodegenContext, rows: Index, columns: Index, reductions: Sequence[Reduction], inputs: Iterable[Tensor]
) -> Tiling | None:
    """Returns the tiling of these reductions, unless each row is better left to one block or thread."""
    length = volume(_extents(columns))
    if not reductions or length.high <= SHORT_ROW or max(map(total_bytes, reductions)) > MOST_TOTAL_BYTES:
        return None
    count, multiprocessors = context.guess(volume(_extents(rows))), context.options.target.multiprocessors
    size, has_few_rows = context.assumptions.size(length), count < ROWS_TO_FILL_A_MULTIPROCESSOR * multiprocessors
    is_norm = any(deviations_in(x, columns) for x in reductions)
    if not (is_norm or (has_few_rows and length.high > LONG_COLUMN)):
        return None
    finder = _Finder(context, rows, columns, context.main_read(reductions[0].values), inputs)
    if length.high <= LONG_COLUMN and finder.has_long_runs():
        return None
    tiling = finder.in_groups()
    if tiling is not None and ((is_norm and tiling.group > 1) or (has_few_rows and not is_small(size, LONG_COLUMN))):
        return tiling
    tiling, is_reordered = finder.in_vectors()
    is_wanted = (is_norm and is_reordered) or ((count < multiprocessors or is_norm) and not is_small(size, LONG_ROW))
    return tiling if is_wanted else None
