"""Reductions over the same rows, with the maps before and after them: softmax, norms, pools and the like.

Each reduction is one pass over the columns. A thread's lanes run along whichever of rows and columns is contiguous.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from onnxgpu.codegen import cpp
from onnxgpu.codegen.group import CodegenContext, Reduction, Store, reads_in, with_last
from onnxgpu.codegen.lanes import Lanes, widest
from onnxgpu.codegen.pointwise import SECTOR_BYTES, blocks_for
from onnxgpu.codegen.writer import Block, KernelWriter
from onnxgpu.ir import algebra
from onnxgpu.ir.expr import ZERO, Expr
from onnxgpu.ir.sizes import Dim, current, is_small, unflatten, volume
from onnxgpu.ir.tensor import Combiner, Index
from onnxgpu.ir.traverse import Substitution, touches_memory, walk
from onnxgpu.plan.data import Launch

SHORT_ROW = 16  # one thread takes a row this short, whatever its stride
CACHE_BYTES = 320  # of registers a thread, to read a row once for all passes
LIGHT_CACHE_BYTES = 192  # up to which 64 registers suffice
_LIGHT_THREADS = 1024  # that then fit a multiprocessor
UNROLLED_STEPS = 32
LINE_BYTES = 128
THREADS_TO_FILL_A_MULTIPROCESSOR = 512
FULL_WAVE = 4  # times those threads
_MOST_TRANSPOSING_THREADS = 512
_MOST_CACHING_PARTS = 256  # so many threads can each have all the registers


@dataclass(frozen=True)
class RowSplit:
    """How a block's threads share rows: `parts` to each. They are adjacent, or else those of adjacent rows are."""

    threads: int
    parts: int
    parts_are_adjacent: bool

    @property
    def rows_per_block(self) -> int:
        return self.threads // self.parts


def _power_of_two_from(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


def _choose_split(context: CodegenContext, rows: int, vectors: Dim, along_columns: bool, vector_bytes: int) -> RowSplit:
    wanted = context.options.target.multiprocessors * THREADS_TO_FILL_A_MULTIPROCESSOR
    if not isinstance(vectors, int):  # few and coarse guards
        vectors = 128 if is_small(vectors, 512) else 1024 if is_small(vectors, 16384) else 65536
    to_fill = _power_of_two_from(-(-wanted // rows))
    if along_columns:
        least = min(_power_of_two_from(vectors), 32)
        parts = min(max(least, min(_power_of_two_from(vectors) // 4, max(to_fill, 256))), 1024)
        # A thread with under a sector to load mostly waits, so several waves of such threads become fewer.
        while (
            rows * parts > FULL_WAVE * wanted and vectors * vector_bytes / parts < SECTOR_BYTES <= parts * vector_bytes
        ):
            parts //= 2
        return RowSplit(max(parts, 128 if rows * parts >= wanted else 64), parts, True)
    parts = 1 if vectors <= SHORT_ROW else min(to_fill, _power_of_two_from(vectors) // 4, 128)
    return RowSplit(max(128, parts * min(_power_of_two_from(rows), 4)), parts, False)


def define_total(text: Block, name: str, how: Combiner, width: int) -> None:
    """Writes a struct with `width` of each of a combiner's accumulators."""
    fields = [f"part{k}" for k in range(len(how.identity))]
    with text.nested(f"struct alignas({max(4, *(x.dtype.itemsize for x in how.identity))}) {name}", end="};") as body:
        for field, x in zip(fields, how.identity, strict=True):
            body.line(f"{cpp.value_type(x.dtype)} {field}[{width}];")
        with body.nested(f"static DEVICE {name} identity(const Arguments& p)") as function:
            values = ["{" + ", ".join([function.value(x)] * width) + "}" for x in how.identity]
            function.line(f"return {{{', '.join(values)}}};")
        parameters = ", ".join(f"{cpp.value_type(x.dtype)} {x.attr}" for x in how.right)
        bound = {x.attr: f"{field}[i]" for x, field in zip(how.left, fields, strict=True)}
        with body.nested(f"DEVICE void add(int i, {parameters}, const Arguments& p)", bound) as function:
            for k, x in enumerate(how.combined):
                function.line(f"const {cpp.value_type(x.dtype)} next{k} = {function.value(x)};")
            function.line(" ".join(f"{field}[i] = next{k};" for k, field in enumerate(fields)))
        with body.nested(f"DEVICE void merge(const {name}& other, const Arguments& p)") as function:
            function.line("#pragma unroll")
            function.line(f"for (int i = 0; i < {width}; ++i) add(i, {', '.join(f'other.{x}[i]' for x in fields)}, p);")


def is_weight(x: Expr) -> bool:
    """Returns whether this is a read of a constant, which may start before earlier kernels have ended."""
    return x.op == "read" and x.attr.buffer.kind == "constant" and not any(arg.reads for arg in x.args)


def prefetch_weights(body: Block, values: Sequence[Expr], threads: int) -> None:
    """Has the grid's first threads bring a line of each weight into L2, so that no later step waits for memory."""
    for storage in dict.fromkeys(x.attr for x in reads_in(values) if is_weight(x)):
        if storage.start is ZERO and (nbytes := storage.buffer.nbytes).is_const:
            line, lines = f"uint64(blockIdx.x) * {threads} + threadIdx.x", -(-nbytes.attr // LINE_BYTES)
            address = f"(const char*){body.writer.pointer(storage)} + ({line}) * {LINE_BYTES}"
            body.line(f"if ({line} < {lines}) prefetch_to_l2({address});")


def _is_whole_vectors(read: Expr, columns: Index) -> bool:
    """Returns whether each row of a read is contiguous, and in aligned vectors of at least four elements."""
    column, *others = [x for x in columns if not x.is_const] or [ZERO]
    start, count = read.args[1] - column, widest(column.extent, read.attr.dtype.itemsize) if column.variables else 1
    return not others and count >= 4 and column not in start.variables and algebra.content(start) % count == 0


class _RowKernel:
    """One kernel under construction, with its choice of lanes and threads for the rows and columns."""

    def __init__(self, context: CodegenContext, rows: Index, columns: Index, main: Expr | None) -> None:
        self.context, self.writer = context, KernelWriter(context)
        ranked = [] if main is None else context.by_stride((*rows, *columns), main.args[1])
        rows, columns = (with_last(xs, next((x for x in ranked if x in xs), None)) for xs in (rows, columns))
        row_total, column_total = (volume(x.extent for x in xs) for xs in (rows, columns))
        is_long = context.guess(column_total) > SHORT_ROW or column_total.symbolic
        is_long = is_long or (main is not None and _is_whole_vectors(main, columns))
        self.along_columns = is_long and (not ranked or ranked[0] in columns)
        vectorised = columns if self.along_columns else rows
        count = 1
        if main is not None and ranked and ranked[0] in vectorised:
            extent = column_total if self.along_columns else ranked[0].extent
            count = widest(extent, main.attr.dtype.itemsize)
        self.lanes = Lanes(count)
        self.row, row = (Lanes(1) if self.along_columns else self.lanes).spread("row", row_total)
        self.column, column = (self.lanes if self.along_columns else Lanes(1)).spread("column", column_total)
        digits = (*unflatten(row, [x.extent for x in rows]), *unflatten(column, [x.extent for x in columns]))
        self.place = Substitution(zip((*rows, *columns), digits, strict=True))
        self.inner_row = [x for x in rows if not x.is_const][-1:]
        self.width = 1 if self.along_columns else count
        vectors = context.assumptions.size(self.column.extent)
        vector_bytes = count * (4 if main is None else main.attr.dtype.itemsize)
        self.split = _choose_split(context, context.guess(self.row.extent), vectors, self.along_columns, vector_bytes)
        self.steps = -(-vectors // self.split.parts) if isinstance(vectors, int) else None
        self.cached: dict[Expr, str] = {}
        self.detail = f"{context.guess(row_total)} rows of {current(vectors) * count // self.width}"

    @contextlib.contextmanager
    def sweep(self, body: Block) -> Iterator[Block]:
        """Yields the body of a loop over this thread's columns."""
        parts, limit = self.split.parts, body.value(self.column.extent)
        if self.steps is not None and self.steps <= UNROLLED_STEPS:
            body.line("#pragma unroll")
            with body.nested(f"for (int step = 0; step < {self.steps}; ++step)") as block:
                block.line(f"const Index column = part + step * {parts};")
                if self.steps * parts != self.column.extent.attr:
                    block.line(f"if (column >= {limit}) continue;")
                block.fetched.update({read: f"{name}[step]" for read, name in self.cached.items()})
                yield block
        else:
            body.line("#pragma unroll 4")
            with body.nested(f"for (Index column = part; column < {limit}; column += {parts})") as block:
                yield block

    def cache(self, body: Block, reads: Sequence[Expr]) -> None:
        """Loads this thread's part of these reads into registers, for all later sweeps."""
        if not reads:
            return
        names = {read: self.writer.fresh("cache") for read in reads}
        for read, name in names.items():
            body.line(f"{self.lanes.packed_type(read)} {name}[{self.steps}];")
        with self.sweep(body) as block:
            for read, name in names.items():
                block.line(f"{name}[step] = {self.lanes.fetch(block, read)};")
        self.cached.update(names)

    def _column_reads(self, passes: Sequence[Sequence[Expr]]) -> list[Expr]:
        values = [value for values in passes for value in values]
        return [read for read in self.lanes.fetchable(values) if self.column in read.variables]

    def spread_to_transpose(self, itemsize: int) -> None:
        """Gives adjacent rows to adjacent threads, whose stores across the rows then fill whole sectors."""
        rows, side = self.context.guess(self.row.extent), max(SECTOR_BYTES // itemsize, 8)
        if (
            self.along_columns
            and self.steps is not None
            and 2 * rows >= side * self.context.options.target.multiprocessors
        ):
            vectors = self.column.extent.attr
            parts = min(max(_power_of_two_from(vectors) // 4, 2), _MOST_TRANSPOSING_THREADS // side)
            self.split, self.steps = RowSplit(max(parts * side, 128), parts, False), -(-vectors // parts)

    def spread_to_cache(self, passes: Sequence[Sequence[Expr]]) -> None:
        """Gives few rows more threads, if they can then keep all that the passes read, as the sums of a split K."""
        if self.steps is None or not self.along_columns or len(passes) == 1:
            return
        nbytes, vectors = sum(map(self.lanes.packed_bytes, self._column_reads(passes))), self.column.extent.attr
        wanted = self.context.options.target.multiprocessors * THREADS_TO_FILL_A_MULTIPROCESSOR
        parts = min(_power_of_two_from(vectors), _MOST_CACHING_PARTS)
        steps, rows = -(-vectors // parts), self.context.guess(self.row.extent)
        if steps * nbytes <= CACHE_BYTES < self.steps * nbytes and rows * parts <= wanted:
            self.split, self.steps = RowSplit(max(parts, 64), parts, True), steps

    def least_blocks(self, passes: Sequence[Sequence[Expr]]) -> int:
        """Returns the blocks that must fit a multiprocessor. Unasked, the compiler keeps whole rows converted."""
        values, target = [value for values in passes for value in values], self.context.options.target
        if self.steps is None or not self.along_columns or not 1 < len(passes) <= 3:
            return 1
        reads = [x for x in reads_in(values) if self.column in x.variables]
        is_light = self.steps * sum(map(self.lanes.packed_bytes, reads)) <= LIGHT_CACHE_BYTES
        is_light &= not any(x.dtype.is_float and (x.dtype.itemsize > 4 or cpp.is_bulky(x)) for x in walk(values))
        threads = self.context.guess(self.row.extent) * self.split.parts
        is_crowded = threads > THREADS_TO_FILL_A_MULTIPROCESSOR * target.multiprocessors
        return _LIGHT_THREADS // self.split.threads if is_light and is_crowded else 1

    def begin(self, body: Block, passes: Sequence[Sequence[Expr]], row_values: Sequence[Expr]) -> None:
        """Writes the kernel's start: the thread's row, the early loads of weights, the wait, and the other loads."""
        split, rows = self.split, body.value(self.row.extent)
        own_row, part = ("/", "%") if split.parts_are_adjacent else ("%", "/")
        divisor = split.parts if split.parts_are_adjacent else split.rows_per_block
        body.line("const Sizes s(p);")
        body.line("let_successor_start();")
        body.line(
            f"const Index own_row = Index(blockIdx.x) * {split.rows_per_block} + threadIdx.x {own_row} {divisor};"
        )
        body.line(f"const int part = {f'threadIdx.x {part} {divisor}' if split.parts > 1 else 0};")
        body.line(f"const bool is_live = own_row < {rows};")
        body.line("const Index row = is_live ? own_row : 0;  // spare threads still meet the others at barriers")
        values, reads = [value for values in passes for value in values], self._column_reads(passes)
        if len(passes) == 1:  # nothing is read twice, but weights of its own are still worth a thread's fetching early
            reads = [x for x in reads if is_weight(x) and self.along_columns and self.row in x.variables]
        if (
            self.steps is None
            or self.steps > UNROLLED_STEPS
            or self.steps * sum(map(self.lanes.packed_bytes, reads)) > CACHE_BYTES
        ):
            reads = []
        early = list(filter(is_weight, reads))
        per_row = [x for x in walk((*values, *row_values), touches_memory) if x.variables <= {self.row}]
        self.cache(body, early)
        for x in filter(is_weight, per_row):
            body.value(x)
        body.line("wait_for_inputs();")
        is_spare = "!is_live" if split.parts == 1 else f"Index(blockIdx.x) * {split.rows_per_block} >= {rows}"
        body.line(f"if ({is_spare}) return;")
        for x in per_row:  # such as an embedding's checked index: once a row, not once an element
            body.value(x)
        self.cache(body, [read for read in reads if read not in early])

    def reduce(self, body: Block, number: int, values: Sequence[Expr], results: Sequence[Expr]) -> None:
        total, split = f"total{number}", self.split
        body.line(f"Total{number} {total} = Total{number}::identity(p);")
        with self.sweep(body) as block, self.lanes.loop(block, values) as lane:
            lane.line(f"{total}.add({'lane' if self.width > 1 else 0}, {', '.join(map(lane.value, values))}, p);")
        if split.parts > 1:
            stride = 1 if split.parts_are_adjacent else split.rows_per_block
            body.line(f"combine_parts<{split.threads}, {split.parts}, {stride}>({total}, p);")
        body.bound.update({x.attr: f"{total}.part{k}[{{lane}}]" for k, x in enumerate(results)})


def emit(
    context: CodegenContext,
    rows: Index,
    columns: Index,
    reductions: Sequence[Reduction],
    row_stores: Sequence[Store],
    element_stores: Sequence[Store],
) -> Launch:
    """Returns the launch of the reductions, and of the stores that follow for each row and for each element."""
    kernel = _RowKernel(context, rows, columns, context.main_read(reductions[0].values))
    writer, place = kernel.writer, kernel.place
    across = [x for x in element_stores if context.by_stride((*rows, *columns), x.offset)[:1] == kernel.inner_row]
    row_stores, element_stores = ([store.placed(place) for store in stores] for stores in (row_stores, element_stores))
    passes = [place.all(reduction.values) for reduction in reductions]
    last_pass = [tuple(store.value for store in element_stores)] if element_stores else []
    kernel.spread_to_cache(passes + last_pass)
    if across:
        kernel.spread_to_transpose(across[0].storage.dtype.itemsize)
    split = kernel.split
    if split.parts > 1:
        writer.text.line('#include "collective.cuh"')
    for number, reduction in enumerate(reductions):
        define_total(writer.text, f"Total{number}", reduction.combiner, kernel.width)
    with writer.text.nested(f"KERNEL({split.threads}, {kernel.least_blocks(passes + last_pass)})") as body:
        kernel.begin(body, passes + last_pass, [store.value for store in row_stores])
        for number, reduction in enumerate(reductions):
            kernel.reduce(body, number, passes[number], reduction.results)
        body.line("if (!is_live) return;")
        if element_stores:
            with kernel.sweep(body) as block:
                kernel.lanes.store(block, element_stores)
        if row_stores:
            with body.nested("if (part == 0)") as block:
                lanes = Lanes(1) if kernel.along_columns else kernel.lanes
                lanes.store(block, row_stores)
    blocks = blocks_for(kernel.row.extent, split.rows_per_block)
    detail = f"{kernel.detail}, {len(reductions)} reduction(s), {split.parts} thread(s) a row"
    products = sum(map(is_dot_product, reductions))
    flops = volume(x.extent for x in (*rows, *columns)) * (2 * products) if products else None
    return writer.launch("reduce", blocks, split.threads, synchronises=split.parts > 1, detail=detail, flops=flops)


def is_dot_product(reduction: Reduction) -> bool:
    term = reduction.values[0]
    return term.op == "mul" and term.args[0] is not term.args[1] and all(map(touches_memory, term.args))
