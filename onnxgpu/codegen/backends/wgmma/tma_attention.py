"""Fused attention on wgmma with a TMA producer and persistent blocks (kernels/wgmma/wgmma_tma_attention.cuh)."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from onnxgpu.codegen.attention import MaskedAttention, Score, score_variables
from onnxgpu.codegen.backends.chunks import is_in_chunks
from onnxgpu.codegen.backends.interface import AttentionGenerator
from onnxgpu.codegen.backends.wgmma.attention_operands import PANEL, PILES, Operands, head_rows
from onnxgpu.codegen.backends.wgmma.instruction import write_instruction
from onnxgpu.codegen.epilogue import Epilogue
from onnxgpu.codegen.group import CodegenContext, Store, reads_in
from onnxgpu.codegen.lanes import widest
from onnxgpu.codegen.pointwise import blocks_for
from onnxgpu.codegen.product import Problem, typical
from onnxgpu.codegen.structs import define_part, define_struct
from onnxgpu.codegen.writer import Block, KernelWriter
from onnxgpu.ir import scalar
from onnxgpu.ir.expr import ZERO, Expr
from onnxgpu.plan.data import Launch

_OTHER_REGISTERS = 30
_PANEL_ALIGNMENT = _RESERVED_FOR_A_BLOCK = _BOARD_BYTES = 1024
_MOST_STAGES = 4
_STEP_CYCLES, _JOB_CYCLES = 200, 800  # beyond the arithmetic
# The registers of a producer's thread and of a consumer's, by the consumer warpgroups.
_REGISTERS = {2: (40, 232), 3: (32, 160), 4: (32, 112)}


@dataclass(frozen=True)
class Tile:
    """A job's queries, and the keys that it takes in one step."""

    warpgroups: int  # with 64 queries each
    keys: int
    holds_queries: bool = False  # in registers
    takes_turns: bool = True
    polynomial_share: int = 0  # of every 16 exponentials
    blocks_per_sm: int = 1
    is_hopeful: bool = False  # that no maximum rises. Such a softmax is shorter, but overlaps no product of its own

    @property
    def rows(self) -> int:
        return 64 * self.warpgroups

    @property
    def threads(self) -> int:
        """With several warpgroups the producer has one too, since only a whole one can give up its registers."""
        return 128 * self.warpgroups + (128 if self.warpgroups > 1 else 32)

    @property
    def registers(self) -> tuple[int, int]:
        """The most for each of the producer's threads, and for each consumer."""
        warps_of_a_scheduler = -(-self.threads // 32 * self.blocks_per_sm // 4)
        return _REGISTERS.get(self.warpgroups) or (min(512 // warps_of_a_scheduler // 8 * 8, 248),) * 2

    def __str__(self) -> str:
        notes = " ping-pong" * (self.takes_turns and self.warpgroups > 1) + " held queries" * self.holds_queries
        notes += " hopeful" * self.is_hopeful
        share = f" {self.polynomial_share}/16 polynomial" * bool(self.polynomial_share)
        return f"{self.rows}x{self.keys} {self.warpgroups}wg TMA{notes}{share} {self.blocks_per_sm}/SM"


TILES = (
    Tile(2, 128, holds_queries=True),
    Tile(2, 128),
    Tile(3, 128),
    Tile(3, 96),
    Tile(2, 96),
    Tile(2, 96, is_hopeful=True),
    Tile(2, 64),
    Tile(2, 32),
    Tile(1, 32),
)


class TmaAttention(AttentionGenerator[Tile]):
    """Its blocks find each job's keys themselves, so its score counts keys from 0."""

    template, headers = "WgmmaTmaAttention", ("hopper.cuh", "wgmma_tma_attention.cuh")
    can_read = staticmethod(is_in_chunks)

    def __init__(
        self, context: CodegenContext, problem: Problem, expressions: Sequence[Expr], stores: Sequence[Store]
    ) -> None:
        super().__init__(context, problem, expressions, stores)
        key = score_variables(*self.product.operands[:2])[-1]
        reads_along_keys = any(key in x.variables for x in reads_in(expressions[3:4]))
        lanes = min(8 if widest(self.keys, 1) >= PILES else 2, widest(self.key_range[0] if self.key_range else ZERO, 1))
        self.score = Score(
            problem, expressions[3], lanes if reads_along_keys else min(lanes, 2), ZERO, may_overhang=True
        )
        described = [x for i in range(3) if (x := head_rows(context, problem, i, expressions[i]))]
        self.is_possible = len(described) == 3 and self.product.element.itemsize == 2 and self.keys.low > 0
        self.operands = Operands(problem, described, self.score, expressions[4:])

    def divides_keys(self, step: int) -> bool:
        may_be_empty = self.key_range and not isinstance(self.product, MaskedAttention)
        return super().divides_keys(step) and not may_be_empty

    def _memory(self, tile: Tile) -> tuple[int, int, int]:
        """Returns the stages for queries, those for keys and values, and the bytes of all."""
        key_bytes, value_bytes = (2 * (x + -x % PANEL) for x in (self.operands.depth, self.operands.columns))
        queries, stage = tile.rows * key_bytes, tile.keys * (key_bytes + value_bytes)
        share = (self.context.options.target.shared_memory + _RESERVED_FOR_A_BLOCK) // tile.blocks_per_sm
        room = share - _RESERVED_FOR_A_BLOCK - _PANEL_ALIGNMENT - _BOARD_BYTES
        query_stages = 2 if 2 * queries + (2 + tile.holds_queries) * stage <= room else 1
        stages = min((room - query_stages * queries) // stage, _MOST_STAGES)
        return query_stages, stages, query_stages * queries + stages * stage + _PANEL_ALIGNMENT

    def _fits(self, tile: Tile) -> bool:
        """Returns whether a tile can do the work, within its registers and shared memory."""
        fetched = self.score.registers(2, tile.keys // 4) if self.score.has_mask else 0
        held = self.operands.columns // 2 + 3 * tile.keys // 4 + self.operands.depth // 4 * tile.holds_queries
        return (
            self.is_possible
            and held + fetched + _OTHER_REGISTERS <= tile.registers[1]
            and self._memory(tile)[1] >= 2
            and not (self.operands.deals_keys and tile.keys % (8 * PILES))
        )

    def _jobs(self, tile: Tile) -> int:
        return self.context.guess(self.problem.batches) * -(-typical(self.context, self.problem.rows) // tile.rows)

    def cycles(self, tile: Tile) -> float:
        """Estimates a tile's time from that of the products and of the exponentials, which overlap in part."""
        scores, operands = tile.rows * tile.keys, self.operands
        shares = scores * (operands.depth + operands.columns) / 2048, scores / 16
        step = max(shares) + min(shares) / tile.warpgroups / 2 + _STEP_CYCLES - 20 * tile.holds_queries
        job = -(-typical(self.context, self.keys) // tile.keys) * step + _JOB_CYCLES
        return -(-self._jobs(tile) // self.context.options.target.multiprocessors) * job

    def tiles(self) -> list[Tile]:
        return sorted(filter(self._fits, TILES), key=self.cycles)

    def pays(self, tile: Tile) -> bool:
        """Returns whether there is enough work for it to beat the many small blocks of the kernel without TMA."""
        fills_device = 4 * self._jobs(tile) >= 3 * self.context.options.target.multiprocessors
        return fills_device and typical(self.context, self.keys) > 256 and typical(self.context, self.problem.rows) > 64

    @contextlib.contextmanager
    def define_keyed_part(
        self, writer: KernelWriter, name: str, sizes: Mapping[str, Expr], **constants: int | bool
    ) -> Iterator[Block]:
        with define_part(writer, name, sizes, **constants) as part:
            yield part

    def _initialisers(self, body: Block, tile: Tile) -> list[str]:
        return ["{p, s}"] * len(self.parts)

    def launch(self, tile: Tile) -> Launch:
        writer, problem, element = KernelWriter(self.context), self.problem, self.product.element
        query_stages, stages, shared_bytes = self._memory(tile)
        with define_struct(
            writer,
            "Tile",
            WARPGROUPS=tile.warpgroups,
            KEYS=tile.keys,
            STAGES=stages,
            QUERY_STAGES=query_stages,
            HOLDS_QUERIES=tile.holds_queries,
            TAKES_TURNS=tile.takes_turns and tile.warpgroups > 1,
            IS_HOPEFUL=tile.is_hopeful,
            POLYNOMIAL_SHARE=tile.polynomial_share,
            PRODUCER_REGISTERS=tile.registers[0],
            CONSUMER_REGISTERS=tile.registers[1],
            DIVIDES_KEYS=self.divides_keys(tile.keys),
        ) as struct:
            write_instruction(struct, "multiply_keys", element, tile.keys, False, a_is_in_registers=tile.holds_queries)
            write_instruction(struct, "multiply_values", element, self.operands.columns, True, a_is_in_registers=True)
        self.operands.write(writer, tile.rows, tile.keys)
        self.write_score(writer, self.score)
        Epilogue(problem, self.stores, problem.lanes).write(writer)
        jobs = problem.batches * blocks_for(problem.rows, tile.rows)
        writer.allow_for(2 * jobs)
        blocks = scalar.minimum(jobs, self.context.options.target.multiprocessors * tile.blocks_per_sm)
        return self.launch_of(writer, tile, blocks, tile.threads, tile.blocks_per_sm, shared_bytes=shared_bytes)
