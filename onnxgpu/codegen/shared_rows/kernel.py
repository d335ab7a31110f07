"""Generates the launches of a tiled group of reductions (kernels/common/shared_rows.cuh).

Blocks take turns at the positions, in `chunks`. Each launch but the last leaves every chunk's totals in memory, and the
blocks of the later ones merge those that they need, in a fixed order.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from onnxgpu.codegen import cpp, spreading
from onnxgpu.codegen.group import CodegenContext, Reduction, Storage, Store, reads_in
from onnxgpu.codegen.lanes import Lanes
from onnxgpu.codegen.pointwise import blocks_for
from onnxgpu.codegen.rows import define_total, is_dot_product, is_weight, prefetch_weights
from onnxgpu.codegen.shared_rows import held as held_rows
from onnxgpu.codegen.shared_rows.invariants import hoist
from onnxgpu.codegen.shared_rows.tiling import LONG_COLUMN, THREADS, Tiling, total_bytes
from onnxgpu.codegen.shared_rows.variance import deviations_in, results_in
from onnxgpu.codegen.structs import define_tile
from onnxgpu.codegen.writer import Block, KernelWriter
from onnxgpu.ir import scalar
from onnxgpu.ir.dtypes import UINT32
from onnxgpu.ir.expr import ONE, Expr, held
from onnxgpu.ir.sizes import is_small, volume
from onnxgpu.ir.tensor import Combiner, Index
from onnxgpu.ir.traverse import Substitution
from onnxgpu.plan.data import Buffer, BufferKind, Launch

BLOCKS_A_MULTIPROCESSOR = 4
MOST_UNSPLIT_TURNS = 16  # of a thread, up to which a second launch costs more than it saves
MOST_TURNS = 256  # which keeps a thread's sums short, and so accurate
MOST_CHUNKS = 256  # that are made only to fill the GPU, since every later block merges them
BYTES_IN_FLIGHT = 64  # of each thread
MOST_CACHED_BYTES = 8192


@dataclass(frozen=True)
class _Total:
    """One reduction as the kernel does it. Without a combiner, it gathers moments: a count, a mean and squares."""

    number: int
    values: tuple[Expr, ...]
    combiner: Combiner | None
    results: tuple[Expr, ...]
    level: int  # how many passes over the rows it has to wait for
    nbytes: int


def _totals(reductions: Sequence[Reduction], rows: Index, columns: Index) -> tuple[list[_Total], Substitution]:
    """Returns the totals, and the substitution that writes the reductions' results in terms of theirs."""
    totals: list[_Total] = []
    replacements: list[tuple[Expr, Expr]] = []
    for number, reduction in enumerate(reductions):
        known, results, how = Substitution(replacements), reduction.results, reduction.combiner
        if (deviations := deviations_in(reduction, columns)) is not None:
            count, mean, squares = results = tuple(
                held(f"moment{number}_{k}", results[0].dtype, *rows) for k in range(3)
            )
            distance = mean - known(deviations.centre)
            replacements.append((reduction.results[0], squares + count * distance * distance))
        values = known.all(reduction.values) if deviations is None else (deviations.value,)
        needed = results_in(values)
        level = max((x.level + 1 for x in totals if any(result.attr in needed for result in x.results)), default=0)
        totals.append(_Total(number, values, None if deviations else how, results, level, total_bytes(reduction)))
    return totals, Substitution(replacements)


class _Kernels:
    def __init__(self, context: CodegenContext, tiling: Tiling, loop: Index, kind: BufferKind) -> None:
        self.context, self.tiling, self.kind, self.lanes = context, tiling, kind, Lanes(tiling.lanes)
        self.loop, self.positions, self.units = loop, tiling.position.extent, tiling.units
        self.side = THREADS // tiling.vectors  # the positions that a block takes at once
        self.chunks = self._chunks()
        self.place, self.place_row = tiling.placing_elements(loop), tiling.placing_rows(loop)
        self._partials: dict[int, Storage] = {}

    def _chunks(self) -> Expr:
        context, turns = self.context, blocks_for(self.positions, self.side)
        wanted = BLOCKS_A_MULTIPROCESSOR * context.options.target.multiprocessors // context.guess(self.units)
        if turns.is_const:
            is_unsplit = turns.attr <= (MOST_UNSPLIT_TURNS if wanted > 2 else MOST_TURNS)
        else:
            is_unsplit = is_small(context.assumptions.size(self.positions * self.tiling.group), LONG_COLUMN)
        to_fill = scalar.minimum(blocks_for(turns, 4), min(wanted, MOST_CHUNKS))
        return ONE if is_unsplit else scalar.maximum(to_fill, blocks_for(turns, MOST_TURNS))

    def _partials_of(self, body: Block, total: _Total, is_written: bool = False) -> str:
        nbytes = self.units * self.tiling.rows * self.chunks * total.nbytes
        storage = self._partials.setdefault(total.number, Storage(Buffer(self.kind, nbytes), UINT32, (ONE,)))
        body.writer.allow_for(nbytes)
        return body.writer.pointer(storage, is_written=is_written)

    @contextlib.contextmanager
    def _sweep(self, body: Block, values: Sequence[Expr], merged: Sequence[_Total]) -> Iterator[Block]:
        """Yields the body of a loop over the thread's positions, which loads several before it uses the first.

        Earlier launches' totals are `merged` while the first loads are under way.
        """
        lanes, position, first = self.lanes, self.tiling.position, body.writer.fresh("first")
        reads = lanes.fetchable(values)
        fixed = {read: body.writer.fresh("fixed") for read in reads if position not in read.variables}
        moving = {x: body.writer.fresh("ahead") for x in reads if x not in fixed and not self._stays_cached(x)}
        ahead = max(1, min(8, BYTES_IN_FLIGHT // max(1, sum(map(lanes.packed_bytes, moving)))))
        limit, stride = body.value(self.positions), body.value(self.chunks * self.side)
        body.writer.allow_for(self.positions + self.chunks * self.side * 2 * ahead)

        @contextlib.contextmanager
        def each(block: Block) -> Iterator[Block]:
            block.line("#pragma unroll")
            with block.nested(f"for (int turn = 0; turn < {ahead}; ++turn)") as inner:
                inner.line(f"const Index position = {first} + turn * {stride};")
                inner.line(f"if (position >= {limit}) continue;")
                yield inner

        def fetch(block: Block) -> None:
            with each(block) as inner:
                for read, name in moving.items():
                    inner.line(f"{name}[turn] = {lanes.fetch(inner, read)};")

        for read, name in fixed.items():
            body.line(f"const auto {name} = {lanes.fetch(body, read)};")
            body.fetched[read] = name
        for read, name in moving.items():
            body.line(f"{lanes.packed_type(read)} {name}[{ahead}];")
        body.line(f"Index {first} = own.has_positions() ? own.first() : {limit};")
        fetch(body)
        self._merge(body, merged)
        hoist(body, lanes, position, values)
        body.line("#pragma unroll 1")
        with body.nested(f"while ({first} < {limit})") as loop:
            with each(loop) as block:
                block.fetched.update({read: f"{name}[turn]" for read, name in moving.items()})
                yield block
            loop.line(f"{first} += {ahead} * {stride};")
            fetch(loop)

    def _stays_cached(self, read: Expr) -> bool:
        """Returns whether a read is of a few weights, which are not worth the registers to load them ahead."""
        return is_weight(read) and self.context.guess(read.attr.buffer.nbytes) <= MOST_CACHED_BYTES

    def _merge(self, body: Block, totals: Sequence[_Total]) -> None:
        for total in totals:
            body.line(f"own.merge_chunks({self._partials_of(body, total)}, rows{total.number}, {total.number});")
        for total in totals:
            self._take_results(body, total)

    def _reduce(self, body: Block, totals: Sequence[_Total], merged: Sequence[_Total]) -> None:
        """Writes one pass over the block's chunk, and the merging of its threads' totals."""
        values = [self.place.all(total.values) for total in totals]
        every_value, slot = [x for each in values for x in each], f"lane / {self.tiling.slot_lanes}"
        for n in (total.number for total in totals):
            body.line(f"Total{n} total{n}[Tile::SLOTS];")
            body.line(f"own.clear(total{n});")
        with self._sweep(body, every_value, merged) as block, self.lanes.loop(block, every_value) as lane:
            for total, terms in zip(totals, values, strict=True):
                place = 0 if total.combiner else f"lane % {self.tiling.slot_lanes}"
                lane.line(f"total{total.number}[{slot}].add({place}, {', '.join(map(lane.value, terms))}, p);")
        for total in totals:
            if total.combiner is None:
                body.line(f"for (auto& moments : total{total.number}) moments.settle();")
            if self.chunks is ONE:
                body.line(f"own.merge_threads(total{total.number}, entries, rows{total.number});")
                self._take_results(body, total)
            else:
                body.line(f"own.save_chunk(total{total.number}, entries, {self._partials_of(body, total, True)});")

    def _take_results(self, body: Block, total: _Total) -> None:
        n = total.number
        body.line(f"Total{n} result{n}[Tile::SLOTS];")
        body.line(f"own.take(result{n}, rows{n});")
        slot = f"{{lane}} / {self.tiling.slot_lanes}"
        body.bound.update({x.attr: f"result{n}[{slot}].part{k}[0]" for k, x in enumerate(total.results)})

    def _store_elements(self, body: Block, elements: Sequence[Store], merged: Sequence[_Total]) -> None:
        if elements := [self.tiling.placed(self.loop, store) for store in elements]:
            with self._sweep(body, [store.value for store in elements], merged) as block:
                self.lanes.store(block, elements)
        else:
            self._merge(body, merged)

    def _store_rows(self, body: Block, totals: Sequence[_Total], rows: Sequence[Store]) -> None:
        if rows:
            bound = {x.attr: f"rows{y.number}[i].part{k}[0]" for y in totals for k, x in enumerate(y.results)}
            with body.nested(
                "for (int i = threadIdx.x; i < Tile::ROWS && own.chunk == 0; i += Tile::THREADS)", bound
            ) as block:
                block.line("const Index row = own.tile * Tile::ROWS + i;")
                Lanes(1).store(block, [store.placed(self.place_row) for store in rows])

    def launch(
        self,
        merged: Sequence[_Total],
        passes: Sequence[Sequence[_Total]],
        rows: Sequence[Store],
        elements: Sequence[Store],
    ) -> Launch:
        """Returns a launch that merges earlier launches' totals, makes passes of its own, and then stores."""
        tiling, writer, totals = (
            self.tiling,
            KernelWriter(self.context),
            [*merged, *(x for each in passes for x in each)],
        )
        is_first, chunk_blocks = not merged, self.chunks if passes or elements else ONE
        entry_bytes = THREADS * tiling.slots * max((x.nbytes for each in passes for x in each), default=0)
        define_tile(writer, THREADS=THREADS, **tiling.constants)
        writer.text.line('#include "shared_rows.cuh"')
        for total in totals:
            if total.combiner is None:
                writer.text.line(f"using Total{total.number} = Moments<{cpp.value_type(total.results[0].dtype)}>;")
            else:
                define_total(writer.text, f"Total{total.number}", total.combiner, 1)
        with writer.text.nested(f"KERNEL({THREADS}, 1)") as body:
            body.line("const Sizes s(p);")
            body.line("let_successor_start();")
            body.line(f"const SharedRows<Tile> own(p, {body.value(chunk_blocks)}, {body.value(self.chunks)});")
            body.line("const Index batch = own.batch, vector = own.vector();")
            cached = filter(self._stays_cached, reads_in(store.value for store in elements))
            prefetch_weights(body, list(cached), THREADS)
            body.line("wait_for_inputs();")
            body.line(f"if (batch >= {body.value(tiling.batch.extent)}) return;")
            for total in totals:
                body.line(f"SHARED Total{total.number} rows{total.number}[Tile::ROWS];")
            if passes:
                body.line(f"alignas(16) SHARED uint32 entries[{entry_bytes // 4}];")
            for each in passes:
                self._reduce(body, each, merged)
                merged = ()
            self._store_elements(body, elements, merged)
            self._store_rows(body, totals, rows)
        writer.allow_for(blocks := self.units * chunk_blocks)
        detail = f"{tiling.describe(self.context, len(totals))}, {self.context.guess(self.chunks)} block(s) a row"
        # Once the first launch is spread out, later ones find equal room everywhere.
        reserved = spreading.reserved_bytes(self.context.options.target, blocks, entry_bytes) if is_first else 0
        return writer.launch("reduce", blocks, THREADS, synchronises=True, shared_bytes=reserved, detail=detail)


def _in_chunks(
    kernels: _Kernels, totals: Sequence[_Total], row_stores: Sequence[Store], element_stores: Sequence[Store]
) -> list[Launch]:
    passes = [[x for x in totals if x.level == level] for level in range(1 + max(x.level for x in totals))]
    if kernels.chunks is ONE:
        return [kernels.launch((), passes, row_stores, element_stores)]
    launches = [kernels.launch([x for x in totals if x.level < n], [each], (), ()) for n, each in enumerate(passes)]
    return [*launches, kernels.launch(totals, (), row_stores, element_stores)]


def emit(
    context: CodegenContext,
    tiling: Tiling,
    rows: Index,
    columns: Index,
    reductions: Sequence[Reduction],
    row_stores: Sequence[Store],
    element_stores: Sequence[Store],
    kind: BufferKind,
) -> list[Launch]:
    """Returns the launches of the reductions and of the stores that follow. `kind` is that of the chunks' totals."""
    if launch := held_rows.emit(context, tiling, (*rows, *columns), reductions, row_stores, element_stores):
        launches = [launch]
    else:
        totals, known = _totals(reductions, rows, columns)
        stores = [[x.placed(known) for x in each] for each in (row_stores, element_stores)]
        launches = _in_chunks(_Kernels(context, tiling, (*rows, *columns), kind), totals, *stores)
    if products := sum(map(is_dot_product, reductions)):
        launches[0].flops = volume(x.extent for x in (*rows, *columns)) * (2 * products)
    return launches
