"""GEMMs and convolutions on wgmma, fed by TMA (kernels/wgmma/wgmma_gemm.cuh)."""

from __future__ import annotations

from collections.abc import Sequence

from onnxgpu.codegen.backends.interface import Generator
from onnxgpu.codegen.backends.wgmma import tma
from onnxgpu.codegen.backends.wgmma.gemm_costs import estimate
from onnxgpu.codegen.backends.wgmma.gemm_tiles import MOST_SHORT_WORK, TILES, Tile, Workload
from onnxgpu.codegen.backends.wgmma.instruction import write_instruction
from onnxgpu.codegen.epilogue import Epilogue
from onnxgpu.codegen.epilogue.quads import MOST_FETCHED_AHEAD
from onnxgpu.codegen.group import CodegenContext, Store
from onnxgpu.codegen.pointwise import blocks_for
from onnxgpu.codegen.product import Problem, Product, typical
from onnxgpu.codegen.structs import define_struct
from onnxgpu.codegen.writer import KernelWriter
from onnxgpu.ir import algebra, scalar
from onnxgpu.ir.expr import ONE, Expr
from onnxgpu.plan.data import Launch

_CYCLES_PER_MICROSECOND = 1755
_STRIPED_WEIGHT_BYTES = 8 << 20
_PREFETCHED_BYTES = 96 << 10  # by one block
_MOST_UNSHARED_BYTES = 256 << 10  # that one block of a short product prefetches for the blocks below it
_SPARE_REGISTERS = 52  # for addresses and the epilogue's arithmetic
_SPARED_BY_BYTES = 12  # of those, as a row's results pack into few
_MAIN_LOOP_REGISTERS = 32  # for addresses alone
_MOST_ACCUMULATORS_OF_A_SINGLE_TILE = 96  # with more, the addresses that it works out early would spill
FLOAT8_RUN = 128  # how many float8 products the tensor cores sum, in about 14 bits, before float32 takes over


class WgmmaGemm(Generator[Tile]):
    template, headers = "WgmmaGemm", ("hopper.cuh", "wgmma_gemm.cuh")
    tuned_tiles = 8
    starts_successor_at_once = False
    operands_type = tma.Operands

    @staticmethod
    def can_read(product: Product, operand: int, read: Expr) -> bool:
        return tma.has_tensor_map(product, operand, read)

    def __init__(
        self, context: CodegenContext, problem: Problem, expressions: Sequence[Expr], stores: Sequence[Store]
    ) -> None:
        super().__init__(context, problem, expressions, stores)
        self.operands = self.operands_type(problem, expressions)
        self.epilogue = Epilogue(problem, stores, problem.lanes)
        self.work = Workload(
            context.guess(problem.batches),
            typical(context, problem.rows),
            context.guess(problem.columns),
            context.guess(self.operands.steps),
            self.product.k_bytes,
            problem.lanes,
            self.product.packing is not None,
            self.operands.b_is_n_major,
            self.operands.steps.is_const,
            self.operands.row_stride is None,
            self.epilogue.element_bytes,
            self.epilogue.element_operations,
            self._run_steps(),
        )

    def _run_steps(self) -> int:
        element, steps = self.product.element, FLOAT8_RUN // self.product.k_bytes
        return steps if element.is_float and element.itemsize == 1 and self.operands.steps.high > steps else 0

    def _free_registers(self, tile: Tile) -> tuple[int, int]:
        """Returns how many registers are left for what the epilogue loads: during the main loop, and after it."""
        free = tile.register_limit - tile.accumulators - len(self.epilogue.quads.row_values) * 2 * tile.slabs
        return free - max(
            _SPARE_REGISTERS, _MAIN_LOOP_REGISTERS + tile.run_registers(self.work)
        ), free - _SPARE_REGISTERS

    def _held_at_once(self, tile: Tile) -> tuple[int, int]:
        """Returns how many rows a thread finishes, and the fewest registers that must hold what its epilogue loads."""
        rows = 2 * tile.slabs
        if tile.split_k == 1:
            return rows, self.epilogue.registers(rows)
        vectors = -(-tile.columns // (4 * self.work.lanes) * rows // tile.split_k)
        return vectors, (self.epilogue.registers(1) + 3) * vectors

    def _has_registers_for(self, tile: Tile) -> bool:
        during, after = self._free_registers(tile)
        return during >= 0 and self._held_at_once(tile)[1] <= (during if tile.split_k > 1 else after)

    def _late_registers(self, tile: Tile) -> int:
        """Returns how many registers hold the terms of the rows' sums during the main loop, or 0 if they do not fit.

        Those loads queue behind the first stages' copies, so adding them up first would hold the main loop back.
        """
        (rows, others), quads = self._held_at_once(tile), self.epilogue.quads
        terms = rows * quads.row_registers
        return (
            terms
            if quads.row_registers <= MOST_FETCHED_AHEAD and terms + others <= self._free_registers(tile)[0]
            else 0
        )

    def _holds_elements(self, tile: Tile) -> bool:
        """Returns whether a residual of bytes is fetched whole. Its bands would otherwise each wait for memory."""
        columns, bands = self.epilogue.registers(0), tile.columns // (4 * self.work.lanes)
        needed = columns + bands * (self.epilogue.registers(2 * tile.slabs) - columns)
        is_integer = self.work.lanes == 16 and not self.product.element.is_float
        return is_integer and needed <= self._free_registers(tile)[0] + _SPARED_BY_BYTES

    def tiles(self) -> list[Tile]:
        count = self.context.options.target.multiprocessors
        tiles = sorted((x for x in TILES if x.suits(self.work, count)), key=lambda x: estimate(x, self.work, count))
        return list(filter(self._has_registers_for, tiles)) or [min(tiles, key=lambda x: x.accumulators)]

    def cycles(self, tile: Tile) -> float:
        return estimate(tile, self.work, self.context.options.target.multiprocessors) * _CYCLES_PER_MICROSECOND

    def _is_persistent(self, tile: Tile) -> bool:
        """Returns whether a block may take several tiles."""
        resident = self.context.options.target.multiprocessors * tile.blocks_per_sm
        may_grow = tile.blocks_per_sm == 1 and not self._clusters(tile).is_const  # and no second block would overlap
        is_small = tile.accumulators <= _MOST_ACCUMULATORS_OF_A_SINGLE_TILE and tile.count(self.work) <= resident
        return tile.split_k == 1 and (may_grow or not is_small)

    def _clusters(self, tile: Tile) -> Expr:
        problem = self.problem
        return problem.batches * blocks_for(problem.rows, tile.cluster_rows) * blocks_for(problem.columns, tile.columns)

    def _prefetches(self, tile: Tile) -> tuple[int, int]:
        """Returns how many rows of tiles take turns to bring weights into L2 at the start, and for how many steps.

        A block's own copies queue behind its prefetches, so in a long product each takes only a few. So it does in
        a short one with large weights, unless so few blocks read each of them that memory sets the pace anyway.
        """
        work = self.work
        own_bytes = (work.steps // tile.split_k - tile.stages(work)) * tile.columns * work.k_bytes
        if work.size < MOST_SHORT_WORK and (own_bytes <= _MOST_UNSHARED_BYTES or work.rows <= 2 * tile.cluster_rows):
            return 1, work.steps
        resident = self.context.options.target.multiprocessors * tile.blocks_per_sm // tile.cluster
        rows = max(1, min(-(-work.rows // tile.cluster_rows), resident // -(-work.columns // tile.columns)))
        return rows, rows * (_PREFETCHED_BYTES // (tile.columns * work.k_bytes))

    def _keeps_b(self, tile: Tile) -> bool:
        """Returns whether B can stay in the ring. All multiprocessors would queue for the few lines of a small one."""
        problem, steps = self.problem, self.operands.steps
        is_whole = problem.batches is ONE and problem.columns.high <= tile.columns and tile.cluster == 1
        return is_whole and steps.is_const and tile.stages(self.work) % steps.attr == 0

    def _more_constants(self, tile: Tile) -> dict[str, int]:
        return {}

    def _write_tile(self, writer: KernelWriter, tile: Tile) -> None:
        problem, work = self.problem, self.work
        band_registers, bands = max(1, self.epilogue.registers(2 * tile.slabs)), tile.columns // (4 * work.lanes)
        (during, after), parts = self._free_registers(tile), self._late_registers(tile)
        early, ahead = (max(0, min(free // band_registers, bands)) for free in (during - parts, after))
        is_striped = work.columns * work.steps * work.k_bytes > _STRIPED_WEIGHT_BYTES
        prefetchers, prefetched_steps = self._prefetches(tile)
        with define_struct(
            writer,
            "Tile",
            THREADS=tile.threads,
            WARPGROUPS=tile.warpgroups,
            SLABS=tile.slabs,
            N=tile.columns,
            PIECE_N=tile.piece_columns(work),
            K_BYTES=work.k_bytes,
            RUN_STEPS=work.run_steps,
            STAGES=tile.stages(work),
            PING_PONG=tile.ping_pong,
            SPLIT_K=tile.split_k,
            PERSISTENT=self._is_persistent(tile),
            MULTICAST=tile.multicast,
            STRIPE=2048 // tile.cluster_rows if is_striped else 1,
            PREFETCHERS=prefetchers,
            PREFETCHED_STEPS=prefetched_steps,
            KEEPS_B=self._keeps_b(tile),
            EARLY=early,
            HOLDS_ELEMENTS=self._holds_elements(tile),
            SUMS_LATE=parts > 0,
            AHEAD=max(1, ahead),
            PACE=2 if band_registers <= 2 * tile.slabs * work.lanes else 1,
            DIVIDES_M=algebra.content(problem.rows) % tile.cluster_rows == 0,
            DIVIDES_N=algebra.content(problem.columns) % tile.columns == 0,
            **self._more_constants(tile),
        ) as struct:
            a, b = map(self.product.element_of, range(2))
            write_instruction(struct, "multiply", a, tile.piece_columns(work), work.b_is_n_major, b_element=b)

    def launch(self, tile: Tile) -> Launch:
        writer = KernelWriter(self.context)
        self._write_tile(writer, tile)
        self.operands.write(writer, tile)
        self.epilogue.write(writer)

        clusters = self._clusters(tile)
        writer.allow_for(clusters)
        if self._is_persistent(tile):
            resident = self.context.options.target.multiprocessors * tile.blocks_per_sm
            clusters = scalar.minimum(clusters, resident // tile.cluster)
        options = {"shared_bytes": tile.shared_bytes(self.work), "cluster": tile.cluster}
        return self.launch_of(writer, tile, clusters * tile.cluster, tile.threads, tile.blocks_per_sm, **options)
