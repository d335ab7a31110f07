"""The tiles of fused attention, for mma.sync and for wgmma, and which of them suit a problem."""

from __future__ import annotations

from dataclasses import dataclass

from onnxgpu.codegen.mma import SHARED_BYTES
from onnxgpu.codegen.product import ROW_ALIGNMENT
from onnxgpu.ir.expr import Bound
from onnxgpu.plan.options import Target

_OTHER_REGISTERS = 64
_SUM_REGISTERS = 168  # for outputs, scores and what the scores read
_OTHER_GROUP_REGISTERS = 40
_FEWEST_GROUP_ROWS = 32
_SLAB_ALIGNMENT = _RESERVED_FOR_A_BLOCK = 1024


@dataclass(frozen=True)
class Workload:
    heads: int
    rows: int  # 1 stands for up to 16
    most_keys: Bound
    key_chunks: int  # of 16 bytes
    value_chunks: int
    width: int  # of a row of outputs
    suits_wgmma: bool


@dataclass(frozen=True)
class Fetches:
    """Registers for what the scores read, for each key: of what depends on the query too, and of the rest."""

    by_row: float
    shared: float


@dataclass(frozen=True)
class Tile:
    """For mma.sync."""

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

    def registers(self, work: Workload, fetches: Fetches) -> int:
        fetched = (2 * self.slabs * fetches.by_row + fetches.shared) * self.keys / 4
        return self.slabs * (work.width + self.keys) // 2 + int(fetched)

    def resident(self, work: Workload, fetches: Fetches) -> int:
        return max(1, min(4, 65536 // (self.threads * (self.registers(work, fetches) + _OTHER_REGISTERS))))

    def shared_bytes(self, work: Workload) -> int:
        keys = self.keys * self.parts * (1 if work.most_keys <= self.keys * self.parts else 2)
        chunks = self.rows * (work.key_chunks + 1) + keys * (work.key_chunks + work.value_chunks + 2)
        return max(ROW_ALIGNMENT * chunks, (self.parts - 1) * self.rows * (work.width + 8) * 4)

    def __str__(self) -> str:
        return f"{self.rows}x{self.keys} {self.warps}x{self.parts} warps"


@dataclass(frozen=True)
class GroupTile:
    """For wgmma."""

    groups: int  # of four warps, with 64 queries each
    keys: int
    stages: int
    overlaps: bool  # whether a step's second product runs on into the next step

    @property
    def rows(self) -> int:
        return 64 * self.groups

    @property
    def threads(self) -> int:
        return 128 * self.groups

    def registers(self, work: Workload, fetches: Fetches) -> int:
        held = self.keys / 4 * (self.overlaps + 2 * fetches.by_row + fetches.shared)
        return (work.width + self.keys) // 2 + int(max(held, 8)) + _OTHER_GROUP_REGISTERS

    def resident(self, work: Workload, fetches: Fetches, target: Target) -> int:
        """0 if it does not fit."""
        registers = self.registers(work, fetches)
        by_memory = (target.shared_memory + _RESERVED_FOR_A_BLOCK) // (self.shared_bytes(work) + _RESERVED_FOR_A_BLOCK)
        return min(by_memory, 65536 // (self.threads * (registers + -registers % 8))) if registers < 255 else 0

    def shared_bytes(self, work: Workload) -> int:
        key_slabs, value_slabs = -(-work.key_chunks // 8), -(-work.value_chunks // 8)
        stages = -(-int(min(work.most_keys, self.stages * self.keys)) // self.keys)
        return 128 * (self.rows * key_slabs + stages * self.keys * (key_slabs + value_slabs)) + _SLAB_ALIGNMENT

    def __str__(self) -> str:
        return f"{self.rows}x{self.keys} {self.groups}wg {self.stages} stages{' overlapped' * self.overlaps}"


# Each in order of preference: for when queries alone fill the device, half fill it, leave most of it idle, or are
# so few that one warp takes a head's.
_FOR_MANY = (Tile(4, 2, 32), Tile(4, 1, 32), Tile(4, 1, 64), Tile(8, 1, 32), Tile(4, 2, 64))
_FOR_SOME = (Tile(8, 1, 64), Tile(4, 1, 64), Tile(4, 1, 128), Tile(4, 1, 32, 2))
_FOR_FEW = (Tile(4, 1, 32, 4), Tile(2, 1, 32, 4), Tile(4, 1, 64), Tile(4, 1, 32, 2), Tile(2, 1, 16, 2))
_FOR_ONE_SLAB = (Tile(1, 1, 16, 8), Tile(1, 1, 32, 4), Tile(1, 1, 32, 8), Tile(1, 1, 16, 4))
_FOR_LARGE_HEADS = (Tile(4, 1, 16), Tile(1, 1, 16))
SHAPES = tuple(dict.fromkeys(_FOR_MANY + _FOR_SOME + _FOR_FEW + _FOR_ONE_SLAB + _FOR_LARGE_HEADS))


# For wgmma: the usual one; one for blocks that must wait their turn, and one for a single step; and one for tuning.
_DEEP, _LEAN, _WIDE = GroupTile(1, 64, 3, True), GroupTile(1, 64, 2, False), GroupTile(1, 128, 2, False)
GROUP_SHAPES = (_DEEP, _LEAN, _WIDE, GroupTile(2, 64, 4, True))


def for_mma(work: Workload, fetches: Fetches, target: Target) -> list[Tile]:
    rows = work.rows
    warps = work.heads * -(-rows // 16) / target.multiprocessors
    shapes = _FOR_ONE_SLAB if rows == 1 else _FOR_FEW if warps < 2 else _FOR_SOME if warps < 8 else _FOR_MANY
    fitting = [
        tile
        for tile in (*shapes, Tile(4, 1, 32))
        if tile.shared_bytes(work) <= SHARED_BYTES
        and tile.registers(work, fetches) <= _SUM_REGISTERS
        and (tile.slabs == 1 or -rows % tile.rows <= rows // 8)
        and (work.most_keys > tile.keys * tile.parts // 2 or tile.keys * tile.parts <= 32)
    ]
    return list(dict.fromkeys(fitting)) or [x for x in _FOR_LARGE_HEADS if x.shared_bytes(work) <= SHARED_BYTES]


def for_wgmma(work: Workload, fetches: Fetches, target: Target) -> list[GroupTile]:
    if (
        not work.suits_wgmma
        or work.rows < _FEWEST_GROUP_ROWS
        or not (resident := _DEEP.resident(work, fetches, target))
    ):
        return []
    is_crowded = work.heads * -(-work.rows // _DEEP.rows) > resident * target.multiprocessors
    if work.width > 64:
        first = _DEEP
    else:
        first = _LEAN if is_crowded else _WIDE if _DEEP.keys < work.most_keys <= _WIDE.keys else _DEEP
    tiles = dict.fromkeys((first, *GROUP_SHAPES))
    return [x for x in tiles if x.resident(work, fetches, target) and (x.keys == 64 or work.most_keys > 64)]
