"""Fused attention on wgmma, for 16-bit types and enough queries.

Long sequences go to tma_attention.py. Here are the small blocks of kernels/wgmma/wgmma_attention.cuh, which start
sooner, and read any operands that cp.async can.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass

from onnxgpu.codegen.backends.chunks import is_in_chunks
from onnxgpu.codegen.backends.mma.attention import ChunkedAttention
from onnxgpu.codegen.backends.wgmma import tma_attention
from onnxgpu.codegen.backends.wgmma.instruction import write_instruction
from onnxgpu.codegen.pointwise import blocks_for
from onnxgpu.codegen.structs import define_struct
from onnxgpu.codegen.writer import KernelWriter
from onnxgpu.plan.data import Launch

_FEWEST_QUERIES = 32
_TUNED_TMA_TILES = 3
_FEW_STEPS = 4  # of which too few are clear to save time
_STEP_TIME, _LONE_STEP_TIME, _BLOCK_TIME = 307, 660, 420  # nanoseconds on an H200, at a head size of 64
_OTHER_REGISTERS = 40
_PANEL_ALIGNMENT = _RESERVED_FOR_A_BLOCK = 1024


@dataclass(frozen=True)
class Tile:
    """A block's queries, and the keys that it takes in one step."""

    warpgroups: int  # with 64 queries each
    keys: int
    stages: int
    overlaps: bool  # whether a step's second product runs on into the next step

    @property
    def rows(self) -> int:
        return 64 * self.warpgroups

    @property
    def threads(self) -> int:
        return 128 * self.warpgroups

    def __str__(self) -> str:
        return f"{self.rows}x{self.keys} {self.warpgroups}wg {self.stages} stages{' overlapped' * self.overlaps}"


# The usual tile, one for when there are several waves of blocks, and one for a single step. The last is for tuning.
_DEEP, _LEAN, _WIDE = Tile(1, 64, 3, True), Tile(1, 64, 2, False), Tile(1, 128, 2, False)
TILES = (_DEEP, _LEAN, _WIDE, Tile(2, 64, 4, True))


class WgmmaAttention(ChunkedAttention[Tile | tma_attention.Tile]):
    template, headers = "WgmmaAttention", ("mma.cuh", "wgmma_attention.cuh")
    most_score_lanes = 8
    tuned_fallbacks = 2
    starts_successor_at_once = False

    @functools.cached_property
    def _with_tma(self) -> tma_attention.TmaAttention:
        return tma_attention.TmaAttention(self.context, self.problem, self.expressions, self.stores)

    def _shared_bytes(self, tile: Tile) -> int:
        key_panels, value_panels = -(-self.key_chunks // 8), -(-self.value_chunks // 8)
        stages = -(-int(min(self.keys.high, tile.stages * tile.keys)) // tile.keys)
        return 128 * (tile.rows * key_panels + stages * tile.keys * (key_panels + value_panels)) + _PANEL_ALIGNMENT

    def _reused(self, tile: Tile) -> list[int]:
        """Returns the score's reads that are the same in every step. The L2 cache would bound their loads."""
        return self.score.periodic_reads(tile.keys) if self.divides_keys(tile.keys) and not self.key_range else []

    def _blocks_per_sm(self, tile: Tile) -> int:
        """Returns how many blocks fit on a multiprocessor, which may be none."""
        held = tile.keys / 4 * (tile.overlaps or bool(self._reused(tile))) + self.score.registers(2, tile.keys // 4)
        registers = (self.padded_columns + tile.keys) // 2 + int(max(held, 8)) + _OTHER_REGISTERS
        memory = self.context.options.target.shared_memory + _RESERVED_FOR_A_BLOCK
        by_memory = memory // (self._shared_bytes(tile) + _RESERVED_FOR_A_BLOCK)
        return min(by_memory, 65536 // (tile.threads * (registers + -registers % 8))) if registers < 255 else 0

    def _copies_words(self) -> bool:
        """Returns whether no operand's rows are aligned to whole chunks."""
        return not any(is_in_chunks(self.product, i, self.expressions[i]) for i in range(3))

    def _blocks(self, tile: Tile) -> int:
        return self.heads * -(-self.queries // tile.rows)

    def tiles(self) -> list[Tile | tma_attention.Tile]:
        if self.product.element.itemsize != 2 or self.queries < _FEWEST_QUERIES:
            return []
        plain, with_tma = self._plain_tiles(), self._with_tma.tiles()[:_TUNED_TMA_TILES]
        prefers_tma = plain and with_tma and self._is_slower_than(plain[0], with_tma[0])
        return [*with_tma, *plain] if prefers_tma else [*plain, *with_tma]

    def _is_slower_than(self, own: Tile, tile: tma_attention.Tile) -> bool:
        """Returns whether the small blocks should take clearly longer. Their last wave takes at least one's latency."""
        has_clear_keys = bool(self._with_tma.operands.clear)
        if self._with_tma.waits_for_mask and not has_clear_keys:
            return False
        width, steps = self.unit * (self.key_chunks + self.value_chunks), -(-self.typical_keys // 64)
        share = steps * _STEP_TIME * max(0.25 + width / 170, 1) + _BLOCK_TIME  # a small head's softmax is no quicker
        latency = steps * _LONE_STEP_TIME * (0.75 + width / 512) + _BLOCK_TIME
        blocks = self.heads * -(-self.queries // 64) / self.context.options.target.multiprocessors
        last_wave = blocks % self._blocks_per_sm(own)
        time = max(blocks * share, (blocks - last_wave) * share + latency * (last_wave > 0))
        return time * (1.3 if has_clear_keys and steps > _FEW_STEPS else 0.93) > self._with_tma.time(tile)

    def _plain_tiles(self) -> list[Tile]:
        resident = self._blocks_per_sm(_DEEP) * self.context.options.target.multiprocessors
        if not resident:
            return []
        if self.padded_columns > 64:
            first = _DEEP
        elif _DEEP.keys < self.keys.high <= _WIDE.keys:
            first = _WIDE
        else:
            first = _LEAN if self._blocks(_DEEP) > resident else _DEEP
        fitting = filter(self._blocks_per_sm, dict.fromkeys((first, *TILES)))
        return [tile for tile in fitting if tile.keys == 64 or self.keys.high > 64]

    def launch(self, tile: Tile | tma_attention.Tile) -> Launch:
        if isinstance(tile, tma_attention.Tile):
            return self._with_tma.launch(tile)
        writer, element = KernelWriter(self.context), self.product.element
        writer.text.line('#include "hopper.cuh"')
        reused = self._reused(tile)
        with define_struct(
            writer,
            "Tile",
            THREADS=tile.threads,
            KEYS=tile.keys,
            STAGES=tile.stages,
            OVERLAPS=tile.overlaps,
            COPIES_WORDS=self._copies_words(),
            DIVIDES_KEYS=self.divides_keys(tile.keys),
            REUSES=bool(reused),
        ) as struct:
            copies = "".join(f" values.item{i} = first.item{i};" for i in reused)
            struct.line(f"template <class T> static DEVICE void reuse(T& values, const T& first) {{{copies} }}")
            write_instruction(struct, "multiply_keys", element, tile.keys, False)
            write_instruction(struct, "multiply_values", element, self.padded_columns, True, a_is_in_registers=True)
        self.write_parts(writer)
        blocks = self.problem.batches * blocks_for(self.problem.rows, tile.rows)
        shared_bytes = self._shared_bytes(tile)
        return self.launch_of(writer, tile, blocks, tile.threads, self._blocks_per_sm(tile), shared_bytes=shared_bytes)
