"""GEMMs and convolutions without tensor cores (kernels/portable/portable_gemm.cuh)."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass

from onnxgpu.codegen import cpp
from onnxgpu.codegen.backends.interface import MOST_SPLITS, Generator, may_split
from onnxgpu.codegen.epilogue import Epilogue
from onnxgpu.codegen.group import CodegenContext, reads_in, steps_by_one
from onnxgpu.codegen.lanes import Lanes, widest
from onnxgpu.codegen.pointwise import blocks_for
from onnxgpu.codegen.product import Problem, Product, typical
from onnxgpu.codegen.structs import define_part, define_tile
from onnxgpu.codegen.writer import Block, KernelWriter
from onnxgpu.ir import algebra
from onnxgpu.ir.expr import Expr, variable
from onnxgpu.ir.sizes import unflatten
from onnxgpu.ir.tensor import variables_for
from onnxgpu.ir.traverse import masked, substitute
from onnxgpu.plan.data import Launch

SIDE = 16  # a block is so many threads along M by so many along N
_SLICE_K = 16  # or a divisor of it
_SHORTEST_SPLIT_K, _FEWEST_K_OF_A_SPLIT = 512, 128


@dataclass(frozen=True)
class Tile:
    """A block's part of the result, given as what one thread accumulates."""

    thread_rows: int
    lanes: int
    vectors: int
    k: int = _SLICE_K  # of a slice, for elements of up to 4 bytes

    @property
    def rows(self) -> int:
        return SIDE * self.thread_rows

    @property
    def columns(self) -> int:
        return SIDE * self.lanes * self.vectors

    def __str__(self) -> str:
        return f"{self.rows}x{self.columns}"


def _in_vectors(value: Expr, along: Expr, ragged: Container[Expr]) -> tuple[Lanes, Expr]:
    """Returns the most lanes for which each read takes one access, and the value with `along` counting vectors."""
    itemsize = max((read.attr.dtype.itemsize for read in reads_in((value,))), default=16)
    count = 1 if along.is_const or along in ragged else widest(along.extent, itemsize)
    while count > 1:
        lanes = Lanes(count)
        vector = substitute(value, (along,), (lanes.spread(along.attr, along.extent)[1],))
        if all(map(lanes.access, reads_in((vector,)))):
            return lanes, vector
        count //= 2
    return Lanes(1), value


def write_reader(
    part: Block, problem: Problem, across: Expr, k: Expr, value: Expr, ragged: Container[Expr] = ()
) -> None:
    """Writes the members of a reader (kernels/portable/slices.cuh), whose element at `across` and `k` is `value`.

    Along a `ragged` variable, the kernel may stop anywhere.
    """
    reads = reads_in((value,))
    is_k_major = any(steps_by_one(read.args[1], k) for read in reads)
    lanes, vector = _in_vectors(value, k if is_k_major else across, ragged)
    part.line(f"static constexpr bool IS_K_MAJOR = {str(is_k_major).lower()};")
    part.line(f"static constexpr int LANES = {lanes.count};")
    place = f"Index batch, Index {'across' if across.is_const else across.attr}, Index k"
    fetched = lanes.define_fetch(part, "Vector", place, lanes.fetchable((vector,)))
    header = f"DEVICE void elements({place}, const VectorValues& vectors, {cpp.value_type(problem.accumulator)}* out)"
    with part.nested(header) as body:
        body.fetched.update(fetched)
        with lanes.loop(body, (vector,)) as lane:
            lane.line(f"out[lane] = {lane.value(vector)};")


class PortableGemm(Generator[Tile]):
    template, headers = "PortableGemm", ("scalar.cuh", "portable_gemm.cuh")
    parts = ("A", "B", "Epilogue")

    @staticmethod
    def can_read(product: Product, operand: int, read: Expr) -> bool:
        return True

    @classmethod
    def splits(cls, context: CodegenContext, problem: Problem) -> int:
        """Returns the fewest splits that give each multiprocessor a tile of middling size, as far as K allows."""
        if not problem.k.is_const or problem.k.attr < _SHORTEST_SPLIT_K or not may_split(context, problem):
            return 1
        k, rows = problem.k.attr, typical(context, problem.rows)
        tiles = problem.batches.attr * -(-rows // 64) * -(-problem.columns.attr // 64)
        wanted = context.options.target.multiprocessors / tiles
        counts = [n for n in range(1, min(MOST_SPLITS, k // _FEWEST_K_OF_A_SPLIT) + 1) if k % (n * _SLICE_K) == 0]
        return next((n for n in counts if n >= wanted), counts[-1]) if counts and wanted > 1.5 else 1

    def tiles(self) -> list[Tile]:
        """Returns the largest tile that still gives every multiprocessor one."""
        problem = self.problem
        batches, rows, columns = map(self.context.guess, (problem.batches, problem.rows, problem.columns))
        lanes = 4 if columns > 32 else 2
        has_room = problem.accumulator.itemsize <= 4 and columns > 64
        for tile in [Tile(8, lanes, 2, 8)] * has_room + [Tile(4, lanes, 1), Tile(2, lanes, 1)]:
            count = batches * -(-rows // tile.rows) * -(-columns // tile.columns)
            if count >= self.context.options.target.multiprocessors and rows > tile.rows // 2:
                return [tile]
        return [Tile(1 if rows <= SIDE else 2, 2, 1)]

    def _write_operands(self, writer: KernelWriter) -> None:
        problem, window = self.problem, self.product.window
        (a, b), (x, *weights) = self.expressions, self.product.operands
        # Quantised weights are no operand, but an expression that decodes one.
        in_b = weights[0].variables if weights else variables_for((problem.k, problem.columns))
        column, k = variable("n", problem.columns), variable("k", problem.k)
        tap, channel = unflatten(k, (problem.taps, problem.channels))
        position, is_inside = problem.source(tap, channel)
        if window is None:
            weight = (*problem.batch_position, channel, column)
        else:
            weight = (problem.group * problem.columns + column, *unflatten(tap, window.kernel), channel)
        depth = problem.k // self.product.splits
        with define_part(writer, "A", {"depth": depth}) as part:
            with part.nested("DEVICE Index first_k(Index batch)") as body:
                body.line(f"return {body.value(problem.split * depth)};")
            write_reader(part, problem, problem.row, k, masked(substitute(a, x.variables, position), is_inside))
        with define_part(writer, "B", {}) as part:
            write_reader(part, problem, column, k, substitute(b, in_b, weight))

    def launch(self, tile: Tile) -> Launch:
        problem, writer = self.problem, KernelWriter(self.context)
        k, depth = tile.k if problem.accumulator.itemsize <= 4 else 8, problem.k // self.product.splits
        divides_k = depth.low > 0 and algebra.content(depth) % k == 0
        define_tile(writer, THREAD_M=tile.thread_rows, VECTORS=tile.vectors, K=k, DIVIDES_K=divides_k)
        self._write_operands(writer)
        Epilogue(problem, self.stores, tile.lanes).write(writer)
        blocks = problem.batches * blocks_for(problem.rows, tile.rows) * blocks_for(problem.columns, tile.columns)
        # Two blocks fit in the registers, and each works while the other waits at a barrier.
        return self.launch_of(
            writer, tile, blocks, SIDE**2, 2 if problem.accumulator.itemsize <= 4 and tile.vectors <= 2 else 1
        )
