"""The tiles of the GEMM on mma.sync, what each takes of a multiprocessor, and an estimate of its time on a target."""

from __future__ import annotations

import dataclasses
import functools
import math
from dataclasses import dataclass

from onnxgpu.codegen.backends.interface import WarpInstructions
from onnxgpu.codegen.epilogue import UNALIGNED_STAGING_BYTES
from onnxgpu.plan import rates
from onnxgpu.plan.options import Target

MOST_STAGES = 8
_TURN_BYTES = 32  # along K, that one mma takes
_OTHER_REGISTERS, _DECODING_REGISTERS = 36, 24
_SPARE_REGISTERS = 8  # over the estimate, since the number of resident blocks becomes a bound on the compiler
# In cycles. Memory's latency is that of the L2 cache, with many requests under way.
START, _MEMORY_LATENCY, _BARRIER, _COPY, _STORE = 900, 600, 50, 16, 12
_LONE_LOAD_RATE, _LOAD_RATE = 64, 32  # bytes a cycle from the L2 cache: of one multiprocessor, and of each if all load
_BYTES_WORTH_A_MULTIPROCESSOR = 90 << 10  # their load takes as long as a start that overlaps no earlier block
_INTERLEAVED_SHARE = 0.89  # of their time, which two blocks of large warps take, as each fills the other's waits
_MOST_MMA_RATE = 2560  # where other instructions are the quickest, mma.sync reaches about so many FLOPs a cycle


@dataclass(frozen=True)
class Tile:
    """A block's part of the result, as a grid of warps that each accumulate so many rows and columns."""

    warps_m: int
    warps_n: int
    warp_rows: int
    warp_columns: int
    warps_k: int = 1  # that share each such part, and take turns along K

    @property
    def warps(self) -> int:
        return self.warps_m * self.warps_n * self.warps_k

    @property
    def rows(self) -> int:
        return self.warps_m * self.warp_rows

    @property
    def columns(self) -> int:
        return self.warps_n * self.warp_columns

    def within(self, k_bytes: int) -> Tile:
        """Returns the tile with no more warps along K than a step has turns."""
        return dataclasses.replace(self, warps_k=min(self.warps_k, k_bytes // _TURN_BYTES))

    def __str__(self) -> str:
        return f"{self.rows}x{self.columns} {self.warps} warps" + f", {self.warps_k} along K" * (self.warps_k > 1)


TILES = (
    Tile(2, 4, 64, 64),
    Tile(4, 2, 64, 64),
    Tile(4, 2, 32, 96),  # sizes between the powers of two fill a last wave better
    Tile(2, 4, 48, 32),
    Tile(2, 2, 64, 64),
    Tile(2, 4, 64, 32),
    Tile(2, 2, 64, 32),
    Tile(4, 2, 32, 32),
    Tile(2, 2, 32, 64),
    Tile(2, 2, 32, 32),
    Tile(2, 2, 32, 32, 2),
    Tile(4, 1, 32, 32),
    Tile(4, 1, 16, 32),
    Tile(2, 1, 32, 32, 4),
    Tile(1, 2, 32, 32, 4),
    Tile(2, 1, 16, 32, 4),
    Tile(1, 2, 16, 32, 4),
    Tile(1, 1, 16, 32, 4),
)


@dataclass(frozen=True)
class Workload:
    """All that a tile's time depends on."""

    batches: int
    rows: int
    columns: int
    steps: int
    k_bytes: int
    is_unaligned: bool  # whether its epilogue goes through shared memory
    is_encoded: bool
    has_window: bool
    instructions: WarpInstructions
    target: Target

    def blocks(self, tile: Tile) -> int:
        return self.batches * -(-self.rows // tile.rows) * -(-self.columns // tile.columns)

    def stage_bytes(self, tile: Tile) -> int:
        return (tile.rows + tile.columns) * self.k_bytes

    def registers(self, tile: Tile) -> int:
        """Returns an estimate of a thread's: its sums, two turns' fragments, and its copies or their addresses."""
        copies = -(-self.stage_bytes(tile) // (16 * 32 * tile.warps))
        operands = (tile.warp_rows + tile.warp_columns) // 2 + copies * (1 if self.instructions.copies_by_itself else 5)
        pixels = 2 * copies * tile.rows // (tile.rows + tile.columns) * self.has_window
        others = _OTHER_REGISTERS + _DECODING_REGISTERS * self.is_encoded + pixels
        return tile.warp_rows * tile.warp_columns // 32 + operands + others

    def _static_bytes(self, tile: Tile) -> int:
        return UNALIGNED_STAGING_BYTES * tile.warps_m * tile.warps_n * self.is_unaligned

    def shared_bytes(self, tile: Tile, stages: int) -> int:
        """Returns the room for the ring, or for adding up the warps along K if that takes more."""
        return max(stages * self.stage_bytes(tile), (tile.warps_k - 1) * tile.rows * tile.columns * 4)

    def reserved_bytes(self, tile: Tile) -> int:
        """Returns the least shared memory to ask for, so that the blocks of a small grid spread out.

        With dependent launch, blocks are placed while earlier kernels hold most multiprocessors. As many as fit then
        crowd onto the few that have room, and share their way to the L2 cache.
        """
        weight = self.steps * self.stage_bytes(tile) / _BYTES_WORTH_A_MULTIPROCESSOR
        if not self.target.has_dependent_launch or not self.has_one_wave(tile) or weight < 1 / 3:
            return 0
        most = 1 if weight >= 1 else 2
        nbytes = self.target.shared_memory // (most + 1) + 1024
        return nbytes if nbytes + self._static_bytes(tile) <= self.instructions.shared_bytes(self.target) else 0

    def has_one_wave(self, tile: Tile) -> bool:
        return self.blocks(tile) <= self.target.multiprocessors

    def _fitting(self, tile: Tile, stages: int) -> int:
        """Returns how many blocks a multiprocessor can hold."""
        nbytes = self.shared_bytes(tile, min(stages, self.steps)) + self._static_bytes(tile)
        registers, by_memory = self.registers(tile), self.instructions.blocks_in_shared_memory(self.target, nbytes)
        allotted = min(256, registers + _SPARE_REGISTERS + -registers % 8)
        return min(by_memory, 2048 // (tile.warps * allotted)) if registers < 256 else 0

    def fits(self, tile: Tile) -> bool:
        """Returns whether the tile can run with any number of steps."""
        return dataclasses.replace(self, steps=2)._fitting(tile, 2) > 0

    def stages(self, tile: Tile) -> int:
        """Returns the length of the ring that is quickest, and of equals the shortest."""
        most = min(MOST_STAGES, self.steps + 1) if self.instructions.copies_by_itself else 2
        longer = (n for n in range(3, most + 1) if dataclasses.replace(self, steps=n)._fitting(tile, n))
        return min((2, *longer), key=functools.partial(self._cycles, tile))

    def resident_blocks(self, tile: Tile, stages: int) -> int:
        """Returns how many blocks the busiest multiprocessor has at once."""
        return max(1, min(self._fitting(tile, stages), -(-self.blocks(tile) // self.target.multiprocessors)))

    def cycles(self, tile: Tile) -> float:
        return self._cycles(tile, self.stages(tile))

    def _cycles(self, tile: Tile, stages: int) -> float:
        """Returns the busiest multiprocessor's time: by its throughput, or by its blocks' latency."""
        target, nbytes, resident = self.target, self.stage_bytes(tile), self.resident_blocks(tile, stages)
        blocks = -(-self.blocks(tile) // target.multiprocessors)
        # A step has as many FLOPs of float16 as the time of its TF32 or 8-bit ones would allow.
        arithmetic = tile.rows * tile.columns * self.k_bytes / min(rates.typical(target, "fp16"), _MOST_MMA_RATE)
        fragments = tile.warps_m * tile.warps_n * (tile.warp_rows + tile.warp_columns) * self.k_bytes
        shared = (fragments + nbytes) / rates.shared_bytes_per_cycle(target)
        load_rate = min(_LONE_LOAD_RATE, _LOAD_RATE * target.multiprocessors * blocks / self.blocks(tile))
        throughput = _overlapped(arithmetic, shared, nbytes / load_rate)
        of_a_warp = _BARRIER + _COPY * nbytes / (16 * 32 * tile.warps) + arithmetic * 4 / tile.warps
        latency = _overlapped(of_a_warp, _MEMORY_LATENCY / (stages - 1))
        ends = START + _STORE * tile.warp_rows * tile.warp_columns / 32 + 4 * _BARRIER * (tile.warps_k > 1)
        stores = 2 * tile.rows * tile.columns / load_rate
        waves = math.ceil(blocks / resident)
        if resident == 1:
            return blocks * (ends + stores + self.steps * _overlapped(throughput, latency))
        share = _INTERLEAVED_SHARE if tile.warp_rows * tile.warp_columns > 64 * 32 else 1
        busy = ends + blocks * (self.steps * throughput + stores) * share
        return _overlapped(busy, waves * (ends + self.steps * latency))


def _overlapped(*times: float) -> float:
    """Returns the time of activities that go on at once, and get in each other's way when they take about as long."""
    return float(sum(x**4 for x in times) ** 0.25)


@functools.lru_cache(maxsize=4096)
def ranked(work: Workload) -> tuple[Tile, ...]:
    """Returns the tiles that fit, the quickest first."""
    return tuple(sorted(filter(work.fits, dict.fromkeys(x.within(work.k_bytes) for x in TILES)), key=work.cycles))


def cycles_of_splitting(work: Workload, splits: int) -> float:
    """Returns the time of the best tile, with that of adding up the splits' sums in another launch."""
    part = dataclasses.replace(work, batches=work.batches * splits, steps=work.steps // splits)
    sums = part.batches * part.rows * part.columns * 4
    merging = rates.launch_cycles(work.target) + 2 * sums / (_LOAD_RATE * work.target.multiprocessors)
    return part.cycles(ranked(part)[0]) + merging * (splits > 1)
