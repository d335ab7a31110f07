"""GEMMs and convolutions on mma.sync (kernels/mma/mma_gemm.cuh)."""

from __future__ import annotations

from typing import ClassVar

from onnxgpu.codegen import cpp
from onnxgpu.codegen.backends.chunks import CHUNK_BYTES, is_in_chunks, write_chunk
from onnxgpu.codegen.backends.interface import MOST_SPLITS, may_split
from onnxgpu.codegen.backends.mma.gemm_tiles import START, Tile, Workload, cycles_of_splitting, ranked
from onnxgpu.codegen.backends.mma.instructions import WarpGenerator
from onnxgpu.codegen.epilogue import Epilogue
from onnxgpu.codegen.group import CodegenContext
from onnxgpu.codegen.pointwise import blocks_for
from onnxgpu.codegen.product import Problem, Product, typical
from onnxgpu.codegen.structs import define_part, define_tile
from onnxgpu.codegen.writer import Block, KernelWriter
from onnxgpu.ir import algebra
from onnxgpu.ir.expr import ONE, Expr, index, variable
from onnxgpu.ir.sizes import unflatten
from onnxgpu.ir.traverse import substitute
from onnxgpu.plan import rates
from onnxgpu.plan.data import Launch

_UNMODELLED_CYCLES = 1500  # by which short launches have been slower than their tiles' estimates
_FEWEST_STEPS_OF_A_SPLIT = 3
_MOST_EARLY_REGISTERS = 32  # for what the epilogue loads, if it does so before the main loop
_SIGNATURE = "chunk_of_{}(Index batch, Index {}, Index step, int chunk)"


def _step_k(product: Product) -> int:
    return product.k_bytes // product.element.itemsize


def _steps_per_tap(problem: Problem) -> Expr:
    return algebra.wrap(blocks_for(problem.channels, _step_k(problem.product)), positive=True)


def _all_steps(problem: Problem) -> Expr:
    """Returns the steps along K of all splits together."""
    return problem.taps * _steps_per_tap(problem)


class MmaGemm(WarpGenerator[Tile]):
    template, headers = "MmaGemm", ("mma.cuh", "mma_gemm.cuh")
    tuned_tiles = 8
    is_encoded: ClassVar[bool] = False

    @staticmethod
    def can_read(product: Product, operand: int, read: Expr) -> bool:
        return is_in_chunks(product, operand, read)

    @classmethod
    def _workload(cls, context: CodegenContext, problem: Problem) -> Workload:
        sizes = context.guess(problem.batches), typical(context, problem.rows), context.guess(problem.columns)
        steps, k_bytes = context.guess(_all_steps(problem)) // problem.product.splits, problem.product.k_bytes
        traits = problem.lanes == 1, cls.is_encoded, problem.taps is not ONE
        return Workload(*sizes, steps, k_bytes, *traits, cls.instructions, context.options.target)

    @classmethod
    def splits(cls, context: CodegenContext, problem: Problem) -> int:
        work = cls._workload(context, problem)
        most = min(MOST_SPLITS, work.steps // _FEWEST_STEPS_OF_A_SPLIT) if may_split(context, problem) else 1
        counts = [n for n in range(2, most + 1) if work.steps % n == 0]
        return min([1, *counts], key=lambda count: cycles_of_splitting(work, count))

    def tiles(self) -> tuple[Tile, ...]:
        return ranked(self._workload(self.context, self.problem))

    def cycles(self, tile: Tile) -> float:
        work = self._workload(self.context, self.problem)
        return rates.launch_cycles(work.target) - START + work.cycles(tile) + _UNMODELLED_CYCLES

    @property
    def stored_columns(self) -> Expr:
        return self.product.operands[1].extents[1] if self.product.packing else self.problem.columns

    def write_b(self, part: Block, step: Expr, chunk: Expr, channel: Expr) -> None:
        """Writes where the chunks of B come from."""
        problem, product, weights = self.problem, self.product, self.product.operands[1]
        column, unit = variable("n", self.stored_columns), CHUNK_BYTES // product.element.itemsize
        position, left = (*problem.batch_position, channel, column), problem.channels - channel
        if product.packing:
            position, left = (problem.group * _all_steps(problem) + step, column, chunk * unit), index(unit)
        part.line(f"using B = {cpp.storage_type(product.element_of(1))};")
        part.line("using Weights = void;")
        write_chunk(
            part, _SIGNATURE.format("b", "n"), substitute(self.expressions[1], weights.variables, position), left
        )

    def _write_operands(self, writer: KernelWriter, steps: Expr) -> None:
        problem, product, (a, b, *_) = self.problem, self.product, self.expressions
        step, chunk = variable("step", _all_steps(problem)), variable("chunk", index(product.k_bytes // CHUNK_BYTES))
        tap, within_tap = unflatten(step, (problem.taps, _steps_per_tap(problem)))
        channel = within_tap * _step_k(product) + chunk * (CHUNK_BYTES // product.element.itemsize)
        position, is_inside = problem.source(tap, channel)
        sizes = {"steps": steps, "stored_columns": self.stored_columns}
        traits = {"B_IS_CONSTANT": b.attr.buffer.kind == "constant", "B_IS_PACKED": product.packing is not None}
        writer.text.line('#include "packed_weights.cuh"')
        with define_part(writer, "Operands", sizes, **traits) as part:
            part.line(f"using A = {cpp.storage_type(product.element_of(0))};")
            with part.nested("DEVICE Index first_step(Index batch)") as body:
                body.line(f"return {body.value(problem.split * steps)};")
            read = substitute(a, product.operands[0].variables, position)
            write_chunk(part, _SIGNATURE.format("a", "m"), read, problem.channels - channel, is_inside)
            self.write_b(part, step, chunk, channel)

    def launch(self, tile: Tile) -> Launch:
        problem, writer, work = self.problem, KernelWriter(self.context), self._workload(self.context, self.problem)
        tile, steps = tile.within(work.k_bytes), _all_steps(problem) // self.product.splits
        stages, epilogue = work.stages(tile), Epilogue(problem, self.stores, problem.lanes)
        shared_bytes, resident = (
            work.shared_bytes(tile, int(min(stages, steps.high))),
            work.resident_blocks(tile, stages),
        )
        early_registers = epilogue.registers(tile.warp_rows // 8) * tile.warp_columns // (4 * problem.lanes)
        room = min(224, 2048 // (resident * tile.warps)) - work.registers(tile) - 16
        row_registers = epilogue.quads.row_registers * tile.warp_rows // 8
        has_room = early_registers + row_registers * (row_registers <= room) <= room
        self._write_operands(writer, steps)
        define_tile(
            writer,
            THREADS=32 * tile.warps,
            WARPS_M=tile.warps_m,
            WARPS_N=tile.warps_n,
            WARPS_K=tile.warps_k,
            WARP_M=tile.warp_rows,
            WARP_N=tile.warp_columns,
            K_BYTES=work.k_bytes,
            STAGES=stages,
            SHARED_BYTES=shared_bytes,
            REFILLS=bool(steps.high >= stages),
            PREFETCHES=work.has_one_wave(tile) and work.steps >= stages,
            FETCHES_EARLY=problem.lanes > 1 and early_registers <= _MOST_EARLY_REGISTERS and has_room,
            FETCHES_ROWS_EARLY=row_registers <= room,
            M_RUNS_FIRST=work.columns > work.rows,
        )
        epilogue.write(writer)
        blocks = problem.batches * blocks_for(problem.rows, tile.rows) * blocks_for(problem.columns, tile.columns)
        shared_bytes = max(shared_bytes, work.reserved_bytes(tile))
        return self.launch_of(writer, tile, blocks, 32 * tile.warps, resident, shared_bytes=shared_bytes)
