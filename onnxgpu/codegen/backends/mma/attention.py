"""Fused attention on mma.sync (kernels/mma/mma_attention.cuh), and what it shares with other tensor cores."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from onnxgpu.codegen import cpp
from onnxgpu.codegen.attention import Score
from onnxgpu.codegen.backends import interface
from onnxgpu.codegen.backends.chunks import CHUNK_BYTES, WORD_BYTES, is_in_chunks, write_chunk
from onnxgpu.codegen.backends.mma.instructions import WarpGenerator
from onnxgpu.codegen.epilogue import Epilogue
from onnxgpu.codegen.group import CodegenContext, Store
from onnxgpu.codegen.pointwise import blocks_for
from onnxgpu.codegen.product import Problem, Product, typical
from onnxgpu.codegen.structs import define_tile
from onnxgpu.codegen.writer import Block, KernelWriter
from onnxgpu.ir.expr import Expr, index, variable
from onnxgpu.ir.sizes import is_small
from onnxgpu.ir.tensor import Index
from onnxgpu.ir.traverse import substitute
from onnxgpu.plan.data import Launch

_MOST_ACCUMULATOR_REGISTERS = 192  # for the outputs, the scores, what the scores load, and copies on their way
_OTHER_REGISTERS = 64
_MOST_QUERIES_FOR_WORDS = 256


class ChunkedAttention(interface.AttentionGenerator[interface.Tile]):
    """A generator of attention on tensor cores, whose queries, keys and values come by cp.async."""

    most_score_lanes: ClassVar[int]

    @staticmethod
    def can_read(product: Product, operand: int, read: Expr) -> bool:
        """Rows that are aligned only to words take four times the copies, which is cheap if few blocks read them."""
        is_short = product.operands[0].extents[-2].high <= _MOST_QUERIES_FOR_WORDS
        return is_in_chunks(product, operand, read, WORD_BYTES if is_short else CHUNK_BYTES)

    def __init__(
        self, context: CodegenContext, problem: Problem, expressions: Sequence[Expr], stores: Sequence[Store]
    ) -> None:
        super().__init__(context, problem, expressions, stores)
        self.score = Score(problem, expressions[3], self.most_score_lanes, self.first_key, may_overhang=True)
        self.unit = CHUNK_BYTES // self.product.element.itemsize
        head, columns = int(problem.channels.attr), int(problem.columns.attr)
        self.padded_columns = columns + -columns % max(16, 4 * problem.lanes)
        self.key_chunks, self.value_chunks = 2 * -(-head // (2 * self.unit)), self.padded_columns // self.unit
        self.heads = context.guess(problem.batches)

    @functools.cached_property
    def queries(self) -> int:
        """The number of queries to choose tiles by."""
        is_one_slab = is_small(self.context.assumptions.size(self.problem.rows), 16)
        return 1 if is_one_slab else typical(self.context, self.problem.rows)

    def _write_chunk(self, part: Block, operand: int, function: str, at: Index, left: Expr) -> None:
        variables = self.product.operands[operand].variables
        start = substitute(self.expressions[operand], variables, (*self.problem.batch_position, *at))
        write_chunk(
            part, function, start, left, in_words=not is_in_chunks(self.product, operand, self.expressions[operand])
        )

    def _start_of_chunk(self, chunks: int) -> Expr:
        return variable("chunk", index(chunks)) * self.unit

    def write_queries(self, part: Block) -> None:
        in_head, function = self._start_of_chunk(self.key_chunks), "chunk_of_query(Index batch, Index m, int chunk)"
        self._write_chunk(part, 0, function, (self.problem.row, in_head), self.problem.channels - in_head)

    def write_operands(self, writer: KernelWriter) -> None:
        problem, key = self.problem, variable("n", self.keys) + self.first_key
        in_head, column = map(self._start_of_chunk, (self.key_chunks, self.value_chunks))
        parameters = "(Index batch, Index n, int chunk)"
        with self.define_operands(writer, KEY_CHUNKS=self.key_chunks, VALUE_CHUNKS=self.value_chunks) as part:
            part.line(f"using Element = {cpp.storage_type(self.product.element)};")
            self.write_queries(part)
            self._write_chunk(part, 1, f"chunk_of_key{parameters}", (in_head, key), problem.channels - in_head)
            self._write_chunk(part, 2, f"chunk_of_value{parameters}", (key, column), problem.columns - column)

    def write_parts(self, writer: KernelWriter) -> None:
        """Writes the structs Operands, Score and Epilogue."""
        self.write_operands(writer)
        self.write_score(writer, self.score)
        Epilogue(self.problem, self.stores, self.problem.lanes).write(writer)


@dataclass(frozen=True)
class Tile:
    """A block's queries, and the keys that it takes in one step."""

    warps_m: int  # with different queries
    slabs: int  # of 16 queries, for each warp
    keys: int  # for each warp
    key_splits: int = 1  # warps with the same queries and different keys

    @property
    def rows(self) -> int:
        return 16 * self.slabs * self.warps_m

    @property
    def step_keys(self) -> int:
        return self.keys * self.key_splits

    @property
    def threads(self) -> int:
        return 32 * self.warps_m * self.key_splits

    def __str__(self) -> str:
        return f"{self.rows}x{self.keys} {self.warps_m}x{self.key_splits} warps"


# Each in order of preference: for when queries alone fill the device, half fill it, leave most of it idle, or are
# so few that one warp takes a head's.
_FOR_MANY = (Tile(4, 2, 32), Tile(4, 1, 32), Tile(4, 1, 64), Tile(8, 1, 32), Tile(4, 2, 64))
_FOR_SOME = (Tile(8, 1, 64), Tile(4, 1, 64), Tile(4, 1, 128), Tile(4, 1, 32, 2))
_FOR_FEW = (Tile(4, 1, 32, 4), Tile(2, 1, 32, 4), Tile(4, 1, 64), Tile(4, 1, 32, 2), Tile(2, 1, 16, 2))
_FOR_FEW_IN_TF32 = (Tile(2, 1, 16, 8), *_FOR_FEW)  # whose warps have twice the products, and round their operands
_FOR_ONE_SLAB = (Tile(1, 1, 16, 8), Tile(1, 1, 32, 4), Tile(1, 1, 32, 8), Tile(1, 1, 16, 4))
_FOR_FEW_KEYS = (Tile(1, 1, 16), Tile(1, 1, 32), Tile(2, 1, 32))  # and as few queries, so that no warp idles
_FOR_LARGE_HEADS = (Tile(4, 1, 16), Tile(2, 1, 16), Tile(1, 1, 16))
TILES = tuple(
    dict.fromkeys(_FOR_MANY + _FOR_SOME + _FOR_FEW_IN_TF32 + _FOR_ONE_SLAB + _FOR_FEW_KEYS + _FOR_LARGE_HEADS)
)


class MmaAttention(ChunkedAttention[Tile], WarpGenerator[Tile]):
    template, headers = "MmaAttention", ("mma.cuh", "mma_attention.cuh")
    most_score_lanes = 2

    def _registers(self, tile: Tile) -> int:
        loaded = self.score.registers(2 * tile.slabs, tile.keys // 4)
        if not self.instructions.copies_by_itself:
            loaded += 4 * tile.step_keys * (self.key_chunks + self.value_chunks) / tile.threads
        return tile.slabs * (self.padded_columns + tile.keys) // 2 + int(loaded)

    def _shared_bytes(self, tile: Tile) -> int:
        """Returns the room for the queries and two stages, or for merging the splits if that takes more."""
        keys = tile.step_keys * (1 if self.keys.high <= tile.step_keys else 2)
        chunks = tile.rows * (self.key_chunks + 1) + keys * (self.key_chunks + self.value_chunks + 2)
        partials = tile.key_splits * tile.rows if tile.key_splits > 1 else 0
        return max(CHUNK_BYTES * chunks, partials * (self.padded_columns + 8) * 4)

    def _blocks_per_sm(self, tile: Tile) -> int:
        """Returns how many blocks fit on a multiprocessor, which may be none."""
        by_memory = self.instructions.blocks_in_shared_memory(self.context.options.target, self._shared_bytes(tile))
        return min(by_memory, max(1, min(4, 65536 // (tile.threads * (self._registers(tile) + _OTHER_REGISTERS)))))

    def tiles(self) -> list[Tile]:
        rows = self.queries
        warps = self.heads * -(-rows // 16) / self.context.options.target.multiprocessors
        preferred: Sequence[Tile]
        for_few = _FOR_FEW_IN_TF32 if self.product.element.itemsize == 4 else _FOR_FEW
        preferred = _FOR_ONE_SLAB if rows == 1 else for_few if warps < 2 else _FOR_SOME if warps < 8 else _FOR_MANY
        if rows <= 32 and self.keys.high <= 32:
            preferred = tuple(x for x in _FOR_FEW_KEYS if x.rows >= rows and x.keys >= self.keys.high)
        fitting = [
            tile
            for tile in dict.fromkeys((*preferred, Tile(4, 1, 32)))
            if self._blocks_per_sm(tile)
            and self._registers(tile) <= min(_MOST_ACCUMULATOR_REGISTERS, 65536 // tile.threads - _OTHER_REGISTERS // 2)
            and (tile.slabs == 1 or -rows % tile.rows <= rows // 8)
            and (self.keys.high > tile.step_keys // 2 or tile.step_keys <= 32)
        ]
        if preferred is _FOR_MANY:  # a lone block of four warps would leave the tensor cores idle during its softmax
            fitting.sort(key=lambda tile: self._blocks_per_sm(tile) * tile.threads < 256)
        return fitting or list(filter(self._blocks_per_sm, _FOR_LARGE_HEADS))

    def launch(self, tile: Tile) -> Launch:
        writer, shared_bytes = KernelWriter(self.context), self._shared_bytes(tile)
        define_tile(
            writer,
            THREADS=tile.threads,
            WARPS_M=tile.warps_m,
            SLABS=tile.slabs,
            KEYS=tile.keys,
            KEY_SPLITS=tile.key_splits,
            SHARED_BYTES=shared_bytes,
            DIVIDES_KEYS=self.divides_keys(tile.step_keys),
        )
        self.write_parts(writer)
        blocks = self.problem.batches * blocks_for(self.problem.rows, tile.rows)
        return self.launch_of(
            writer, tile, blocks, tile.threads, self._blocks_per_sm(tile) or 1, shared_bytes=shared_bytes
        )
