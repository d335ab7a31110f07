"""Fused attention (kernels/attention.cuh)."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from onnxgpu.codegen import cpp
from onnxgpu.codegen.group import Context, Store
from onnxgpu.codegen.lanes import Lanes, widest
from onnxgpu.codegen.mma import SHARED_BYTES, write_chunk
from onnxgpu.codegen.pointwise import blocks_for
from onnxgpu.codegen.product import ROW_ALIGNMENT, Epilogue, Problem, Product, typical
from onnxgpu.codegen.writer import PARAMETERS, KernelWriter
from onnxgpu.ir import algebra
from onnxgpu.ir.dtypes import FLOAT32, DType
from onnxgpu.ir.expr import Expr, index, variable
from onnxgpu.ir.sizes import product
from onnxgpu.ir.tensor import Index, Tensor, variables_for
from onnxgpu.ir.traverse import substitute
from onnxgpu.plan.data import Launch

PRODUCTS = "products"  # the name of the placeholder for a query's product with a key
LARGEST_HEAD = 256
_OTHER_REGISTERS = 64
_SUM_REGISTERS = 168  # for outputs, scores and what the scores read


class Attention(Product):
    """softmax(score) v, for q [*batch, m, d], k [*batch, d, n] and v [*batch, n, e].

    `score` is written in `score_variables` and the placeholder PRODUCTS. A row whose softmax is NaN gives zeros instead
    if all its scores are minus infinity and `zeroes_empty_rows` is set, or for any other cause if `zeroes_nan` is.
    """

    def __init__(
        self, operands: Sequence[Tensor], score: Expr, element: DType, zeroes_empty_rows: bool, zeroes_nan: bool
    ) -> None:
        super().__init__(operands, None, 1, "mma", element, others=(score,))
        self.zeroes_empty_rows, self.zeroes_nan = zeroes_empty_rows, zeroes_nan
        self.score_count = product(operands[0].shape[:-1]) * operands[1].shape[-1]

    def contiguous_axes(self, operand: int) -> tuple[int, ...]:
        return (-2,) if operand == 1 else (-1,)


def score_variables(q: Tensor, k: Tensor) -> Index:
    return (*q.variables[:-1], *variables_for(k.extents[-1:], "key"))


@dataclass(frozen=True)
class Tile:
    warps: int  # with different queries
    slabs: int  # of 16 queries, for each warp
    keys: int
    parts: int = 1  # warps with the same queries and different keys

    @property
    def rows(self) -> int:
        return 16 * self.slabs * self.warps

    @property
    def threads(self) -> int:
        return 32 * self.warps * self.parts

    def __str__(self) -> str:
        return f"{self.rows}x{self.keys} {self.warps}x{self.parts} warps"


# Each in order of preference: for when queries alone fill the device, half fill it, leave most of it idle, or are
# so few that one warp takes a head's.
_FOR_MANY = (Tile(4, 2, 32), Tile(4, 1, 32), Tile(4, 1, 64), Tile(8, 1, 32), Tile(4, 2, 64))
_FOR_SOME = (Tile(8, 1, 64), Tile(4, 1, 64), Tile(4, 1, 128), Tile(4, 1, 32, 2))
_FOR_FEW = (Tile(4, 1, 32, 4), Tile(2, 1, 32, 4), Tile(4, 1, 64), Tile(4, 1, 32, 2), Tile(2, 1, 16, 2))
_FOR_ONE_SLAB = (Tile(1, 1, 16, 8), Tile(1, 1, 32, 4), Tile(1, 1, 32, 8), Tile(1, 1, 16, 4))
_FOR_LARGE_HEADS = (Tile(4, 1, 16), Tile(1, 1, 16))
SHAPES = tuple(dict.fromkeys(_FOR_MANY + _FOR_SOME + _FOR_FEW + _FOR_ONE_SLAB + _FOR_LARGE_HEADS))


def _chunks(size: int, multiple: int, element: DType) -> int:
    return (size + -size % multiple) * element.itemsize // ROW_ALIGNMENT


class _Emitter:
    def __init__(
        self, context: Context, problem: Problem, expressions: Sequence[Expr], stores: Sequence[Store]
    ) -> None:
        assert isinstance(problem.product, Attention)
        self.context, self.problem, self.product, self.reads = context, problem, problem.product, expressions[:3]
        q, k, _ = self.product.operands
        element, self.keys = self.product.element, k.extents[-1]
        self.epilogue = Epilogue(problem, stores, problem.lanes)
        self.key_chunks = _chunks(problem.channels.attr, 32 // element.itemsize, element)
        self.value_chunks = _chunks(problem.columns.attr, max(16, 4 * problem.lanes), element)
        self.width = self.value_chunks * ROW_ALIGNMENT // element.itemsize
        self.lanes = Lanes(min(2, widest(self.keys, 1)))
        position = (*problem.batch_position, problem.row, self.lanes.spread("n", self.keys)[1])
        self.score = substitute(expressions[3], score_variables(q, k), position)
        self.score_reads = self.lanes.fetchable((self.score,))

    def _registers(self, tile: Tile) -> int:
        fetched = sum(
            self.lanes.packed_bytes(read) // 4 * (2 * tile.slabs if self.problem.row in read.variables else 1)
            for read in self.score_reads
        )
        return tile.slabs * (self.width + tile.keys) // 2 + fetched * tile.keys // 4 // self.lanes.count

    def _shared_bytes(self, tile: Tile) -> int:
        keys = tile.keys * tile.parts * (1 if self.keys.high <= tile.keys * tile.parts else 2)
        chunks = tile.rows * (self.key_chunks + 1) + keys * (self.key_chunks + self.value_chunks + 2)
        return max(ROW_ALIGNMENT * chunks, (tile.parts - 1) * tile.rows * (self.width + 8) * 4)

    def tiles(self) -> list[Tile]:
        rows = 1 if self.context.assumptions.size(self.problem.rows) <= 16 else typical(self.context, self.problem.rows)
        warps = self.context.guess(self.problem.batches) * -(-rows // 16) / self.context.options.target.multiprocessors
        shapes = _FOR_ONE_SLAB if rows == 1 else _FOR_FEW if warps < 2 else _FOR_SOME if warps < 8 else _FOR_MANY
        fitting = [
            tile
            for tile in (*shapes, Tile(4, 1, 32))
            if self._shared_bytes(tile) <= SHARED_BYTES
            and self._registers(tile) <= _SUM_REGISTERS
            and (tile.slabs == 1 or -rows % tile.rows <= rows // 8)
            and (self.keys.high > tile.keys * tile.parts // 2 or tile.keys * tile.parts <= 32)
        ]
        return list(dict.fromkeys(fitting)) or [x for x in _FOR_LARGE_HEADS if self._shared_bytes(x) <= SHARED_BYTES]

    def _write_operands(self, writer: KernelWriter) -> None:
        problem, unit = self.problem, ROW_ALIGNMENT // self.product.element.itemsize
        key = variable("n", self.keys)
        depth, column = (variable("chunk", index(count)) * unit for count in (self.key_chunks, self.value_chunks))
        places = (
            ("query", "m", (problem.row, depth), problem.channels - depth),
            ("key", "n", (depth, key), problem.channels - depth),
            ("value", "n", (key, column), problem.columns - column),
        )
        for tensor, read, (name, row, position, left) in zip(self.product.operands, self.reads, places, strict=True):
            with writer.text.nested(
                f"DEVICE Chunk chunk_of_{name}({PARAMETERS}, Index batch, Index {row}, int chunk)"
            ) as body:
                write_chunk(body, substitute(read, tensor.variables, (*problem.batch_position, *position)), left)

    def _write_score(self, writer: KernelWriter) -> None:
        where = f"{PARAMETERS}, Index batch, Index m, Index n"
        fetched = self.lanes.define_fetch(writer.text, "Score", where, self.score_reads)
        header = f"DEVICE void score({where}, float* products, const ScoreValues& scores)"
        with writer.text.nested(header, {PRODUCTS: "products[{lane}]"}) as body:
            body.fetched.update(fetched)
            with self.lanes.loop(body, (self.score,)) as lane:
                lane.line(f"products[lane] = {lane.value(self.score)};")

    def launch(self, tile: Tile) -> Launch:
        problem, writer = self.problem, KernelWriter(self.context)
        writer.define_constants(
            WARPS=tile.warps,
            PARTS=tile.parts,
            SHARED_BYTES=self._shared_bytes(tile),
            RESIDENT_BLOCKS=max(1, min(4, 65536 // (tile.threads * (self._registers(tile) + _OTHER_REGISTERS)))),
            SLABS=tile.slabs,
            KEYS=tile.keys,
            KEY_CHUNKS=self.key_chunks,
            VALUE_CHUNKS=self.value_chunks,
            KEYS_ARE_WHOLE=algebra.content(self.keys) % (tile.keys * tile.parts) == 0,
            SCORE_LANES=self.lanes.count,
            ZEROES_EMPTY_ROWS=self.product.zeroes_empty_rows,
            ZEROES_NAN=self.product.zeroes_nan,
        )
        writer.define_sizes(keys=self.keys)
        writer.text.line(f"using Element = {cpp.storage_type(self.product.element)};")
        self._write_operands(writer)
        self._write_score(writer)
        self.epilogue.write(writer, FLOAT32)
        writer.text.line('#include "attention.cuh"')
        blocks = problem.batches * blocks_for(problem.rows, tile.rows)
        writer.allow_for(blocks)
        heads, rows, keys, size = map(self.context.guess, (problem.batches, problem.rows, self.keys, problem.channels))
        return writer.launch(
            "attention",
            blocks,
            tile.threads,
            header="mma.cuh",
            synchronises=True,
            shared_bytes=self._shared_bytes(tile),
            detail=f"{heads} heads of {size}, {rows} queries, {keys} keys, tile {tile}",
            flops=problem.batches * problem.rows * self.keys * (problem.channels + problem.columns) * 2,
        )


def emit(context: Context, problem: Problem, expressions: Sequence[Expr], stores: Sequence[Store]) -> Launch:
    """`expressions` read the queries, keys and values, and then give the score."""
    emitter = _Emitter(context, problem, expressions, stores)
    first, *others = emitter.tiles()
    launch = emitter.launch(first)
    if context.options.tune:
        launch.variants = tuple(map(emitter.launch, others))
    return launch
