"""The shapes that the wgmma kernel can take, and a model of their times that picks one."""

from __future__ import annotations

import math
from dataclasses import dataclass

from onnxgpu.plan.options import Target

_RESERVED_BYTES = 1024 + 1024 + 256  # the system's share of a block, the ring's alignment, and the barriers
_MULTIPROCESSOR_BYTES = 228 * 1024


@dataclass(frozen=True)
class Workload:
    batches: int
    rows: int
    columns: int
    steps: int
    row_bytes: int
    lanes: int
    is_packed: bool
    b_is_transposed: bool
    has_fixed_depth: bool
    gathers_pixels: bool
    bytes_per_element: int  # that the epilogue reads and writes
    operations_per_element: int


@dataclass(frozen=True)
class Tile:
    groups: int  # consumer warpgroups
    slabs: int  # of 64 rows, for each of them
    columns: int
    take_turns: bool = False
    split: int = 1
    paired: bool = False
    resident: int = 1  # blocks that fit on a multiprocessor: its own, or the next kernel's

    @property
    def rows(self) -> int:
        return 64 * self.slabs * (1 if self.take_turns else self.groups)

    @property
    def cluster(self) -> int:
        return 2 if self.paired else self.split

    @property
    def sum_registers(self) -> int:
        return self.slabs * self.columns // 2

    @property
    def threads(self) -> int:
        """A whole producer warpgroup can hand its registers to the consumers."""
        return 384 if self.groups == 2 and self.resident == 1 else 128 * self.groups + 32

    @property
    def register_limit(self) -> int:
        if self.threads == 384:
            return 232
        return min(255, 512 // -(-self.threads // 32 * self.resident // 4) // 8 * 8)

    def _partial_bytes(self) -> int:
        return self.rows * self.columns * 4 if self.split > 1 else 0

    def stages(self, work: Workload) -> int:
        room = _MULTIPROCESSOR_BYTES // self.resident - _RESERVED_BYTES - self._partial_bytes()
        most = -(-work.steps // self.split) if self.split > 1 else 12
        return min(room // ((self.rows + self.columns) * work.row_bytes), max(most, 2))

    def shared_bytes(self, work: Workload) -> int:
        return self.stages(work) * (self.rows + self.columns) * work.row_bytes + self._partial_bytes() + 1024

    def count(self, work: Workload) -> int:
        """Of blocks' worth of work."""
        down = -(-work.rows // (self.rows << self.paired))
        return work.batches * down * -(-work.columns // self.columns) * self.cluster

    def __str__(self) -> str:
        notes = ["turns"] * self.take_turns + [f"split {self.split}"] * (self.split > 1) + ["paired"] * self.paired
        return " ".join([f"{self.rows}x{self.columns}", f"{self.groups}wg", *notes, f"{self.resident}/SM"])


def _shapes() -> list[Tile]:
    small = [Tile(1, 1, n, split=split, resident=2) for n in (32, 64, 96, 128) for split in (1, 2, 4, 8)]
    small += [Tile(1, 1, n, resident=3) for n in (32, 64)]
    medium = [Tile(2, 1, n, resident=2) for n in (32, 64)] + [Tile(1, 2, n, resident=2) for n in (32, 64, 96)]
    large = [
        Tile(2, slabs, n, take_turns, paired=paired)
        for take_turns, slabs, widths in (
            (True, 2, (64, 96, 128)),
            (True, 1, (128, 192, 256)),
            (False, 1, (128, 192, 256)),
            (False, 2, (64, 128)),
        )
        for n in widths
        for paired in (False, True)
    ]
    return small + medium + large


SHAPES = _shapes()


def _fits(tile: Tile, work: Workload, target: Target) -> bool:
    if tile.stages(work) < min(3, -(-work.steps // tile.split)) or (work.b_is_transposed and tile.columns % 64):
        return False
    if tile.columns >= 2 * work.columns and tile.columns > (64 if work.b_is_transposed else 32):
        return False
    if tile.paired and not (work.is_packed and work.rows > tile.rows):
        return False
    if tile.split > 1:
        is_allowed = work.is_packed and work.has_fixed_depth and work.steps >= tile.split
        return is_allowed and tile.count(work) <= 2 * target.multiprocessors
    return True


def estimate(tile: Tile, work: Workload, target: Target) -> float:
    """Microseconds, in a chain of dependent launches."""
    blocks = tile.count(work)
    rounds = math.ceil(blocks / target.multiprocessors)
    steps = -(-work.steps // tile.split)
    multiply = tile.rows * max(tile.columns, 64) * work.row_bytes / 4096 / 1750
    copy = (tile.rows + tile.columns / (1 + tile.paired)) * work.row_bytes / 85_000
    main = steps * max(multiply, copy, 0.06)
    elements = tile.rows * tile.columns / tile.split
    epilogue = 0.3 + elements * (work.bytes_per_element / 40_000 + work.operations_per_element / 150_000)
    overlaps = tile.take_turns or tile.resident > 1
    total = (rounds - 1) * (max(main, epilogue) if overlaps else main + epilogue) + main + epilogue
    return total + (0.7 + 0.05 * tile.split) * (tile.split > 1) + 1.5 * (tile.resident == 1) + 0.3 * tile.paired


def ranked(work: Workload, target: Target) -> list[Tile]:
    """Every tile that can do the work, the most promising first."""
    return sorted((x for x in SHAPES if _fits(x, work, target)), key=lambda x: estimate(x, work, target))
