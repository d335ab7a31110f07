"""Fused attention on wgmma with a TMA producer and persistent blocks (kernels/wgmma/wgmma_tma_attention.cuh)."""

from __future__ import annotations

import contextlib
import math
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

_OTHER_REGISTERS = 28
_PANEL_ALIGNMENT = _RESERVED_FOR_A_BLOCK = _BOARD_BYTES = 1024
_MOST_STAGES = 4
_FEWEST_HOPEFUL_STEPS = 5  # since a job's first cannot hope
# Nanoseconds on an H200: for a score's share of the tensor cores, by the head's size; for its softmax at a head size
# of 64, by the warpgroups of a multiprocessor; and for a warpgroup's epilogue, a job and a launch.
_PRODUCT_TIME, _SOFTMAX_TIMES = 0.35e-3, {1: 0.092, 2: 0.0586, 3: 0.0477, 4: 0.046}
_EPILOGUE_TIME, _JOB_TIME, _START_TIME = 400, 200, 600
# The registers of a producer's thread and of a consumer's, by the consumer warpgroups.
_REGISTERS = {2: (40, 232), 3: (32, 160), 4: (32, 112)}


@dataclass(frozen=True)
class Tile:
    """A job's queries, and the keys that it takes in one step."""

    warpgroups: int  # with 64 queries each
    keys: int
    holds_queries: bool = False  # in registers
    blocks_per_sm: int = 1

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
        notes = " ping-pong" * (self.warpgroups > 1) + " held queries" * self.holds_queries
        return f"{self.rows}x{self.keys} {self.warpgroups}wg TMA{notes} {self.blocks_per_sm}/SM"


_FOR_LOADED_MASKS = Tile(1, 64, blocks_per_sm=2)  # whose blocks hide each other's loads, and fit a narrow window
TILES = (
    *(Tile(2, 128, holds_queries=True), Tile(2, 128), Tile(2, 96), Tile(2, 64), Tile(2, 32)),
    *(Tile(3, 128), Tile(3, 96), Tile(4, 64), Tile(4, 80)),
    *(Tile(1, 128, holds_queries=True), Tile(1, 64), Tile(1, 32), _FOR_LOADED_MASKS),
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

    def _steps(self, tile: Tile) -> int:
        return -(-self.typical_keys // tile.keys)

    def _is_hopeful(self, tile: Tile) -> bool:
        """Returns whether to take the shorter softmax, which overlaps only other warpgroups' products."""
        return tile.warpgroups > 1 and self.operands.depth <= 128 and self._steps(tile) >= _FEWEST_HOPEFUL_STEPS

    def time(self, tile: Tile) -> float:
        """Estimates a tile's nanoseconds, as if no key were hidden."""
        width, multiprocessors = (
            self.operands.depth + self.operands.columns,
            self.context.options.target.multiprocessors,
        )
        jobs = self.context.guess(self.problem.batches) * -(-typical(self.context, self.problem.rows) // tile.rows)
        warpgroups = tile.warpgroups * tile.blocks_per_sm
        products = (tile.keys + 4) * width * _PRODUCT_TIME
        softmax = (tile.keys + 16) * (0.75 + width / 512) * _SOFTMAX_TIMES[warpgroups]
        job = self._steps(tile) * 64 * warpgroups * max(products, softmax) + warpgroups * _EPILOGUE_TIME + _JOB_TIME
        rounds = jobs / (multiprocessors * tile.blocks_per_sm)
        return job * (max(rounds, 1) if self.key_range else math.ceil(rounds)) + _START_TIME

    @property
    def waits_for_mask(self) -> bool:
        """Whether each query loads a mask of its own, and the head is too small for its products to hide that."""
        return self.operands.depth <= 64 and any(self.problem.row in x.variables for x in reads_in((self.score.value,)))

    def tiles(self) -> list[Tile]:
        tiles = sorted(filter(self._fits, TILES), key=self.time)
        return sorted(tiles, key=lambda tile: (tile is _FOR_LOADED_MASKS) != self.waits_for_mask)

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
            IS_HOPEFUL=self._is_hopeful(tile),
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
