"""Attention for few queries on mma.sync (kernels/mma/mma_decode.cuh), with the keys split across blocks."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from onnxgpu.codegen.attention import CacheWrite
from onnxgpu.codegen.backends.chunks import CHUNK_BYTES, is_in_chunks
from onnxgpu.codegen.backends.interface import DecodeGenerator
from onnxgpu.codegen.backends.mma.attention import ChunkedAttention
from onnxgpu.codegen.backends.mma.instructions import WarpGenerator
from onnxgpu.codegen.epilogue import Epilogue
from onnxgpu.codegen.group import Storage
from onnxgpu.codegen.pointwise import blocks_for
from onnxgpu.codegen.product import Product
from onnxgpu.codegen.structs import define_part, define_tile
from onnxgpu.codegen.writer import Block, KernelWriter
from onnxgpu.ir.dtypes import FLOAT32
from onnxgpu.ir.expr import ONE, ZERO, Expr, index, variable
from onnxgpu.ir.sizes import flatten, is_small, volume
from onnxgpu.ir.traverse import Substitution, substitute
from onnxgpu.plan.data import Buffer, Launch

MOST_UNSPLIT_BYTES = 128 << 10  # of a head's keys and values, which one block reads in the time of a second launch
MOST_SPLITS = 128
_SLAB = 16  # the queries of a block, and the keys of a warp's step
_LANES = 2
_MERGE_THREADS, _MERGE_SHARERS = 128, 8


@dataclass(frozen=True)
class Tile:
    """How the keys of one head are divided."""

    warps: int
    stages: int  # of each warp
    splits: int  # blocks
    rows: int = _SLAB

    def __str__(self) -> str:
        return f"{self.splits} splits of {self.warps} warps {self.stages} stages"


class MmaDecode(ChunkedAttention[Tile], DecodeGenerator[Tile], WarpGenerator[Tile]):
    template, headers = "MmaDecode", ("mma.cuh", "mma_decode.cuh")
    parts = ("Operands", "Score", "Epilogue", "NewKeys", "NewValues", "Partials")
    most_score_lanes = 2

    @staticmethod
    def can_read(product: Product, operand: int, read: Expr) -> bool:
        return operand == 0 or is_in_chunks(product, operand, read)

    def _blocks_per_tile(self, tile: Tile) -> int:
        return tile.splits

    def _shared_bytes(self, warps: int, stages: int) -> int:
        return CHUNK_BYTES * _SLAB * (self.key_chunks + 1 + warps * stages * (self.key_chunks + self.value_chunks + 2))

    def _room(self, splits: int) -> int:
        """Returns a block's most shared memory. One that streams a split has a multiprocessor to itself."""
        instructions = self.instructions
        return instructions.shared_bytes(self.context.options.target) if splits > 1 else instructions.least_shared_bytes

    def tiles(self) -> list[Tile]:
        multiprocessors = self.context.options.target.multiprocessors
        units = self.heads * -(-self.context.guess(self.problem.rows) // _SLAB)
        splits = min(multiprocessors // units, MOST_SPLITS, -(-int(self.keys.high) // (4 * _SLAB)))
        most_unsplit = MOST_UNSPLIT_BYTES // (CHUNK_BYTES * (self.key_chunks + self.value_chunks))
        if splits < 2 or is_small(self.context.assumptions.size(self.keys), most_unsplit):
            splits = 1
        preferred = (8, 4, 2, 1) if units <= multiprocessors else (4, 2, 1)
        room = self._room(splits)
        return [Tile(next(warps for warps in preferred if self._shared_bytes(warps, 2) <= room), 2, splits)]

    def write_queries(self, part: Block) -> None:
        problem = self.problem
        at = (*problem.batch_position, problem.row, variable("d", problem.channels))
        part.line(f"static constexpr int HEAD_SIZE = {problem.channels.attr};")
        with part.nested("DEVICE float query(Index batch, Index m, int d)") as body:
            body.line(f"return {body.value(substitute(self.expressions[0], self.product.operands[0].variables, at))};")

    def _write_new_entries(self, writer: KernelWriter, name: str, write: CacheWrite | None) -> None:
        count, size = (x.extent for x in write.points[-2:]) if write else (ZERO, ONE)
        with self.define_keyed_part(writer, name, {"count": count}, SIZE=size.attr) as part:
            if write is None:
                part.line("DEVICE Index position(Index batch, Index i) { return 0; }")
                part.line("DEVICE void write(Index batch, Index i, int d) {}")
                return
            at = (*self.problem.batch_position, variable("i", count), variable("d", size))
            place = Substitution(zip(write.points, at, strict=True))
            store = write.store.placed(place)
            with part.nested("DEVICE Index position(Index batch, Index i)") as body:
                body.line(f"return {body.value(place(write.position))} - {body.value(self.first_key)};")
            with part.nested("DEVICE void write(Index batch, Index i, int d)") as body:
                body.line(f"if (!{body.value(place(write.mask))}) return;")
                body.line(f"const float value = {body.value(store.value)};")
                body.line(f"store<1>({body.address(store.storage, store.offset, is_written=True)}, &value);")

    def _write_partials(self, writer: KernelWriter, tile: Tile, is_written: bool) -> None:
        problem = self.problem
        extents = problem.batches, problem.rows, index(tile.splits), index(self.padded_columns + _LANES)
        with define_part(writer, "Partials", {}) as part:
            if tile.splits > 1:
                new = Storage(Buffer("scratch", volume(extents) * FLOAT32.itemsize), FLOAT32, (ONE,))
                partials = self._partials.setdefault(tile, new)
                offset = flatten((problem.batch, problem.row, variable("split", extents[2]), ZERO), extents)
                with part.nested("DEVICE auto row(Index batch, Index m, int split)") as body:
                    body.line(f"return {body.address(partials, offset, is_written=is_written)};")

    @functools.cached_property
    def _partials(self) -> dict[Tile, Storage]:
        """The buffer through which each tile's two launches hand on their partial results."""
        return {}

    def launch(self, tile: Tile) -> Launch:
        problem, writer, threads = self.problem, KernelWriter(self.context), 32 * tile.warps
        shared_bytes = self._shared_bytes(tile.warps, tile.stages)
        rows = int(min(problem.rows.high, _SLAB))
        define_tile(
            writer, THREADS=threads, STAGES=tile.stages, SPLITS=tile.splits, ROWS=rows, SHARED_BYTES=shared_bytes
        )
        self.write_operands(writer)
        self.write_score(writer, self.score)
        Epilogue(problem, self.stores if tile.splits == 1 else (), _LANES).write(writer)
        self._write_new_entries(writer, "NewKeys", self.cache_writes[0])
        self._write_new_entries(writer, "NewValues", self.cache_writes[1])
        self._write_partials(writer, tile, is_written=True)
        blocks = problem.batches * blocks_for(problem.rows, _SLAB) * tile.splits
        return self.launch_of(writer, tile, blocks, threads, shared_bytes=shared_bytes)

    def merge(self, tile: Tile) -> Launch | None:
        if tile.splits == 1:
            return None
        problem, writer = self.problem, KernelWriter(self.context)
        constants = {"THREADS": _MERGE_THREADS, "SHARERS": _MERGE_SHARERS, "N": self.padded_columns}
        define_tile(writer, SPLITS=tile.splits, **constants, **self.score.zeroed_rows)
        self._write_partials(writer, tile, is_written=False)
        Epilogue(problem, self.stores, _LANES).write(writer)
        writer.text.line('#include "merge_splits.cuh"')
        with writer.text.nested("KERNEL(Tile::THREADS, 1)") as body:
            body.line("const Sizes s(p);")
            body.line("let_successor_start();")
            body.line("MergeSplits<Tile, Partials, Epilogue>{{p, s}, {p, s}}.run();")
        items = problem.batches * problem.rows * (self.padded_columns // _LANES * _MERGE_SHARERS)
        writer.allow_for(items)
        blocks, detail = blocks_for(items, _MERGE_THREADS), f"merges {tile.splits} splits"
        return writer.launch("attention", blocks, _MERGE_THREADS, synchronises=True, detail=detail)
