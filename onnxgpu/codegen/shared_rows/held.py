"""Generates one launch for tiled rows that fit the registers of a block or a cluster (kernels/common/held_rows.cuh).

Memory is read once. What follows from a row's totals, such as its deviation's reciprocal, is computed by one thread.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from onnxgpu.codegen import cpp, spreading
from onnxgpu.codegen.group import CodegenContext, Reduction, Store, reads_in
from onnxgpu.codegen.lanes import Lanes
from onnxgpu.codegen.rows import define_total, is_weight, prefetch_weights
from onnxgpu.codegen.shared_rows.invariants import hoist, row_values
from onnxgpu.codegen.shared_rows.tiling import Tiling
from onnxgpu.codegen.structs import define_tile
from onnxgpu.codegen.writer import Block, KernelWriter
from onnxgpu.ir.expr import Expr
from onnxgpu.ir.tensor import Index
from onnxgpu.plan.data import Launch
from onnxgpu.plan.options import PORTABLE_CLUSTER

MOST_THREADS = 448  # two such blocks fit a multiprocessor with 72 registers a thread
MOST_HELD_BYTES = 128  # of each thread
MOST_TURNS, MOST_ELEMENTS = 16, 64  # of each thread, whose code is repeated for each
MOST_STATIC_BYTES = 24 * 1024
CLUSTER_COST = 6144  # the elements that a multiprocessor normalises in the time of a cluster's exchanges


@dataclass(frozen=True)
class _Split:
    """How a tile's positions are dealt out: in `turns`, to `cluster` blocks that each take `side` at once."""

    cluster: int
    side: int
    turns: int
    threads: int


def _nbytes(reduction: Reduction) -> int:
    """Returns the size of a reduction's total in C++, but for gaps between fields of different widths."""
    return sum(max(4, x.dtype.compute.itemsize) for x in reduction.results)


class _Kernel:
    def __init__(
        self,
        context: CodegenContext,
        tiling: Tiling,
        loop: Index,
        reductions: Sequence[Reduction],
        stores: Sequence[Store],
    ) -> None:
        self.context, self.tiling, self.lanes, self.reductions = context, tiling, Lanes(tiling.lanes), reductions
        self.writer, place = KernelWriter(context), tiling.placing_elements(loop)
        self.passes, self.stores = [place.all(x.values) for x in reductions], [tiling.placed(loop, x) for x in stores]
        self.reduced = [x for values in self.passes for x in values]
        self.held: dict[Expr, str] = {}
        self.of_rows: dict[Expr, str] = {}
        self.totals: dict[str, str] = {}  # as a row's team has them

    def _moves(self, read: Expr) -> bool:
        return self.tiling.position in read.variables

    def _held_bytes(self, reads: Sequence[Expr], split: _Split) -> int:
        return split.turns * sum(map(self.lanes.packed_bytes, filter(self._moves, reads)))

    def _static_bytes(self, split: _Split) -> int:
        entries = split.side * self.tiling.vectors * self.tiling.slots
        parcels = self.tiling.rows * split.cluster * (split.cluster > 1)
        return sum(entries * x + parcels * -(-x // 16) * 16 for x in map(_nbytes, self.reductions))

    def splits(self) -> Iterator[_Split]:
        """Yields the splits in which the threads can hold all that the reductions read."""
        tiling, positions = self.tiling, self.tiling.position.extent.attr
        reads = [x for x in self.lanes.fetchable(self.reduced) if not is_weight(x)]
        for cluster in 1, 2, 4, PORTABLE_CLUSTER:
            turns = -(-positions // (cluster * max(1, MOST_THREADS // tiling.vectors)))
            side = -(-positions // (cluster * turns))
            split = _Split(cluster, side, turns, -(-max(side * tiling.vectors, tiling.rows) // 32) * 32)
            if (
                cluster <= self.context.options.target.largest_cluster
                and turns <= min(MOST_TURNS, MOST_ELEMENTS // tiling.lanes)
                and (turns - 1) * cluster * side < positions
                and self._held_bytes(reads, split) <= MOST_HELD_BYTES
                and self._static_bytes(split) <= MOST_STATIC_BYTES
            ):
                yield split

    def cost(self, split: _Split) -> int:
        """Returns the time of the busiest multiprocessor, in elements."""
        blocks = self.context.guess(self.tiling.units) * split.cluster
        waves = -(-blocks // self.context.options.target.multiprocessors)
        return waves * split.turns * split.side * self.tiling.tile + CLUSTER_COST * (split.cluster > 1)

    @contextlib.contextmanager
    def _turns(self, body: Block, split: _Split) -> Iterator[Block]:
        stride, positions = split.cluster * split.side, self.tiling.position.extent.attr
        body.line("#pragma unroll")
        with body.nested(f"for (int turn = 0; turn < {split.turns}; ++turn)") as block:
            block.line(f"const Index position = Own::first() + turn * {stride};")
            if split.turns * stride > positions:
                block.line(f"if (turn == {split.turns - 1} && position >= {positions}) continue;")
            block.fetched.update({read: f"{name}[turn]" for read, name in self.held.items()})
            yield block

    def _hold(self, body: Block, split: _Split, reads: Sequence[Expr]) -> None:
        names = {read: self.writer.fresh("held") for read in reads}
        for read, name in names.items():
            if self._moves(read):
                body.line(f"{self.lanes.packed_type(read)} {name}[{split.turns}];")
            else:
                body.line(f"const auto {name} = {self.lanes.fetch(body, read)};")
                body.fetched[read] = name
        if moving := {read: name for read, name in names.items() if self._moves(read)}:
            with self._turns(body, split) as block:
                for read, name in moving.items():
                    block.line(f"{name}[turn] = {self.lanes.fetch(block, read)};")
            self.held.update(moving)

    def _begin(self, body: Block, split: _Split) -> None:
        """Writes the kernel's start, with all the loads that there are registers for. Weights need no wait."""
        values = [*self.reduced, *(store.value for store in self.stores)]
        reads, needed = self.lanes.fetchable(values), self.lanes.fetchable(self.reduced)
        if self._held_bytes(reads, split) > MOST_HELD_BYTES:
            reads = [x for x in reads if not self._moves(x) or (x in needed and not is_weight(x))]
        body.line("const Sizes s(p);")
        body.line("let_successor_start();")
        body.line("const Index batch = Own::batch(), vector = Own::vector();")
        body.line(f"if (batch >= {body.value(self.tiling.batch.extent)}) return wait_for_inputs();")
        self._hold(body, split, list(filter(is_weight, reads)))
        prefetch_weights(body, [x for x in reads_in(values) if x not in reads], split.threads)
        body.line("wait_for_inputs();")
        self._hold(body, split, [x for x in reads if not is_weight(x)])
        if split.cluster > 1:
            body.line(f"SHARED ClusterRows<Tile, {len(self.passes)}> cluster;")
            body.line("cluster.prepare();")

    def _share(self, body: Block, values: Sequence[Expr]) -> None:
        """Has each row's team compute what these values need of its totals, and hand that to the row's threads."""
        names = {x: self.writer.fresh("of_row") for x in row_values(values) if x not in self.of_rows}
        if not names:
            return
        for x, name in names.items():
            body.line(f"SHARED {cpp.value_type(x.dtype)} all_{name}[Tile::ROWS];")
        with body.nested("if (Own::leads_team())", self.totals) as block:
            for x, name in names.items():
                block.line(f"all_{name}[Own::team_row()] = {block.value(x)};")
        body.line("__syncthreads();")
        for x, name in names.items():
            body.line(f"{cpp.value_type(x.dtype)} {name}[Tile::SLOTS];")
            body.line(f"Own::take({name}, all_{name});")
            self.of_rows[x] = f"{name}[{f'lane / {self.tiling.slot_lanes}' if self.lanes.vary(x) else 0}]"

    @contextlib.contextmanager
    def _sweep(self, body: Block, split: _Split, values: Sequence[Expr], header: str = "") -> Iterator[Block]:
        self._share(body, values)
        with body.nested(header) as scope:
            for x, text in self.of_rows.items():
                scope.remember(x, text)
            hoist(scope, self.lanes, self.tiling.position, values)
            with self._turns(scope, split) as block:
                yield block

    def _reduce(self, body: Block, split: _Split, n: int) -> None:
        values = self.passes[n]
        body.line(f"Total{n} slots{n}[Tile::SLOTS];")
        body.line(f"for (auto& slot : slots{n}) slot = Total{n}::identity(p);")
        with self._sweep(body, split, values) as block, self.lanes.loop(block, values) as lane:
            lane.line(f"slots{n}[lane / {self.tiling.slot_lanes}].add(0, {', '.join(map(lane.value, values))}, p);")
        body.line(f"Total{n} total{n} = Own::merge(slots{n}, p);")
        if split.cluster > 1:
            body.line(f"cluster.merge(total{n}, {n}, p);")
        self.totals.update({x.attr: f"total{n}.part{k}[0]" for k, x in enumerate(self.reductions[n].results)})

    def launch(self, split: _Split, row_stores: Sequence[Store]) -> Launch:
        tiling, writer, target = self.tiling, self.writer, self.context.options.target
        team = min(32, 1 << ((split.threads // tiling.rows).bit_length() - 1))
        define_tile(
            writer, THREADS=split.threads, **tiling.constants, SIDE=split.side, TEAM=team, CLUSTER=split.cluster
        )
        writer.text.line(f'#include "{"cluster" if split.cluster > 1 else "held"}_rows.cuh"')
        writer.text.line("using Own = HeldRows<Tile>;")
        for n, reduction in enumerate(self.reductions):
            define_total(writer.text, f"Total{n}", reduction.combiner, 1)
        writer.allow_for(blocks := tiling.units * split.cluster)
        is_alone = blocks.is_const and spreading.fair_share(target, blocks.attr, split.cluster) == 1
        with writer.text.nested(f"KERNEL({split.threads}, {1 if is_alone else 2})") as body:
            self._begin(body, split)
            for n in range(len(self.passes)):
                self._reduce(body, split, n)
            if self.stores:
                with self._sweep(body, split, [x.value for x in self.stores], "if (!Own::is_spare())") as block:
                    self.lanes.store(block, self.stores)
            if row_stores:
                with body.nested("if (Own::leads_team() && Own::rank() == 0)", self.totals) as block:
                    block.line("const Index row = Own::tile() * Tile::ROWS + Own::team_row();")
                    Lanes(1).store(block, row_stores)
        return writer.launch(
            "reduce",
            blocks,
            split.threads,
            synchronises=True,
            shared_bytes=spreading.reserved_bytes(target, blocks, self._static_bytes(split), split.cluster),
            cluster=split.cluster,
            detail=f"{tiling.describe(self.context, len(self.passes))}, held by {split.cluster} block(s)",
        )


def emit(
    context: CodegenContext,
    tiling: Tiling,
    loop: Index,
    reductions: Sequence[Reduction],
    row_stores: Sequence[Store],
    element_stores: Sequence[Store],
) -> Launch | None:
    """Returns the launch of the reductions and of the stores that follow, unless the rows are too long to hold."""
    if not tiling.position.extent.is_const:
        return None
    kernel = _Kernel(context, tiling, loop, reductions, element_stores)
    split = min(kernel.splits(), key=kernel.cost, default=None)
    place = tiling.placing_rows(loop)
    return None if split is None else kernel.launch(split, [store.placed(place) for store in row_stores])
