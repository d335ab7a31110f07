"""The tiles that the wgmma GEMM can take, and which of them suit a workload."""

from __future__ import annotations

from dataclasses import dataclass

from onnxgpu.codegen.epilogue import UNALIGNED_STAGING_BYTES

_RESERVED_BYTES = 1024 + 1024 + 256  # the system's share of a block, the ring's alignment, and the barriers
_MULTIPROCESSOR_BYTES = 228 * 1024
_FEWEST_STEPS_OF_A_LONG_SPLIT = 20
MOST_SHORT_WORK = 5e9  # rows times columns times bytes of K: about 7 microseconds of the tensor cores


@dataclass(frozen=True)
class Workload:
    """All about a GEMM that its choice of tile depends on."""

    batches: int
    rows: int
    columns: int
    steps: int  # along K
    k_bytes: int  # of one step
    lanes: int
    b_is_packed: bool
    b_is_n_major: bool
    has_fixed_k: bool
    uses_im2col: bool
    epilogue_bytes: int  # read and written, for each element of the result
    epilogue_operations: int
    run_steps: int = 0  # after so many steps the tensor cores' sums are added in float32, if they are not exact enough

    @property
    def size(self) -> int:
        """Its rows times its columns times the bytes of K."""
        return self.batches * self.rows * self.columns * self.steps * self.k_bytes

    @property
    def is_short(self) -> bool:
        """Whether it has 16-bit results, and so little work that its start and its end take much of the time."""
        return self.lanes == 8 and not self.run_steps and self.size < MOST_SHORT_WORK


@dataclass(frozen=True)
class Tile:
    """A block's part of the result, and how its warpgroups and its cluster share the work."""

    warpgroups: int  # that multiply
    slabs: int  # of 64 rows, for each of them
    columns: int
    ping_pong: bool = False
    split_k: int = 1
    multicast: bool = False
    blocks_per_sm: int = 1  # that fit on a multiprocessor: its own, or the next kernel's

    @property
    def rows(self) -> int:
        return 64 * self.slabs * (1 if self.ping_pong else self.warpgroups)

    @property
    def cluster(self) -> int:
        return 2 if self.multicast else self.split_k

    @property
    def cluster_rows(self) -> int:
        return self.rows << self.multicast

    @property
    def accumulators(self) -> int:
        """How many registers of each consumer thread hold accumulators."""
        return self.slabs * self.columns // 2

    def piece_columns(self, work: Workload) -> int:
        """Returns the width of one instruction."""
        return self.columns // 2 if work.run_steps and self.columns > 192 else self.columns

    def run_registers(self, work: Workload) -> int:
        """Returns how many more registers the main loop takes for the sums of one run."""
        return self.piece_columns(work) // 2 if work.run_steps else 0

    @property
    def threads(self) -> int:
        """The block's size. The producer is a whole warpgroup where it must hand its registers to the consumers."""
        return 128 * self.warpgroups + (128 if self.warpgroups > 1 and self.blocks_per_sm == 1 else 32)

    @property
    def register_limit(self) -> int:
        if self.threads >= 384:
            return 232 if self.warpgroups == 2 else 160
        return min(255, 512 // -(-self.threads // 32 * self.blocks_per_sm // 4) // 8 * 8)

    def _partial_bytes(self) -> int:
        return self.rows * self.columns * 4 // self.split_k * (self.split_k - 1)

    def stages(self, work: Workload) -> int:
        staging = 4 * self.warpgroups * UNALIGNED_STAGING_BYTES if work.lanes == 1 else 0
        room = _MULTIPROCESSOR_BYTES // self.blocks_per_sm - _RESERVED_BYTES - self._partial_bytes() - staging
        most = min(-(-work.steps // self.split_k), 24) if self.split_k > 1 else 12
        return min(room // ((self.rows + self.columns) * work.k_bytes), max(most, 2))

    def shared_bytes(self, work: Workload) -> int:
        return self.stages(work) * (self.rows + self.columns) * work.k_bytes + self._partial_bytes() + 1024

    def fills_a_multiprocessor(self, work: Workload) -> bool:
        """Returns whether a block takes so much that a second one does not fit beside it."""
        return self.threads >= 384 or 2 * (self.shared_bytes(work) - 1024 + _RESERVED_BYTES) > _MULTIPROCESSOR_BYTES

    def count(self, work: Workload) -> int:
        """Returns how many tiles cover the result, counting each split-K slice."""
        return work.batches * -(-work.rows // self.cluster_rows) * -(-work.columns // self.columns) * self.cluster

    def suits(self, work: Workload, multiprocessors: int) -> bool:
        """Returns whether the tile can do the work, and is worth estimating."""
        if self.stages(work) < min(3, -(-work.steps // self.split_k)) or (work.b_is_n_major and self.columns % 64):
            return False
        if self.columns % (4 * work.lanes) or self.stages(work) < work.run_steps:
            return False
        narrowest = 64 if work.b_is_n_major else max(32, 4 * work.lanes)
        if self.columns >= 2 * work.columns and self.columns > narrowest:
            return False
        if self in _DEEP and not (work.is_short and self.count(work) <= multiprocessors):
            return False
        has_long_splits = work.steps >= _FEWEST_STEPS_OF_A_LONG_SPLIT * self.split_k and work.size >= MOST_SHORT_WORK
        if self in _LONG and not (has_long_splits and work.lanes <= 8 and not work.run_steps):
            return False
        if self.multicast:  # keeping two blocks in step pays only in long, plain GEMMs that fill the device
            is_long = work.steps >= 8 and work.lanes > 1 and self.count(work) > multiprocessors * 0.9
            return is_long and work.b_is_packed and not work.uses_im2col and work.rows > self.rows
        if self.split_k > 1:
            is_allowed = work.b_is_packed and work.lanes > 1 and work.has_fixed_k and work.steps >= self.split_k
            return is_allowed and self.count(work) <= (5 if self in _LONG else 2) * multiprocessors
        return True

    def __str__(self) -> str:
        notes = {"ping-pong": self.ping_pong, f"split-K {self.split_k}": self.split_k > 1, "multicast": self.multicast}
        shape = f"{self.rows}x{self.columns} {self.warpgroups}wg"
        return " ".join([shape, *filter(notes.get, notes), f"{self.blocks_per_sm}/SM"])


def _tiles() -> list[Tile]:
    small = [Tile(1, 1, n, split_k=split_k, blocks_per_sm=2) for n in (32, 64, 96, 128) for split_k in (1, 2, 4, 8)]
    small += [Tile(1, 1, n, blocks_per_sm=3) for n in (32, 64)]
    medium = [Tile(2, 1, n, blocks_per_sm=2) for n in (32, 64)] + [Tile(1, 2, n, blocks_per_sm=2) for n in (32, 64, 96)]
    large = [
        Tile(2, slabs, n, ping_pong, multicast=multicast)
        for ping_pong, slabs, widths in (
            (True, 2, (64, 96, 128)),
            (True, 1, (128, 192, 256)),
            (False, 1, (128, 192, 256)),
            (False, 2, (64, 128)),
        )
        for n in widths
        for multicast in (False, True)
        if not multicast or slabs * n * (2 - ping_pong) >= 192
    ]
    return small + medium + large + [Tile(2, 1, 160), Tile(3, 1, 192)]  # for results that the others cover badly


# Small tiles with a multiprocessor's whole shared memory, which holds most of their operands at once.
_DEEP = [
    *(Tile(1, 1, n, split_k=split_k) for n in (32, 64, 96) for split_k in (1, 2, 4)),
    *(Tile(2, 1, n, split_k=split_k) for n in (64, 96) for split_k in (1, 2, 4)),
]
# Large tiles for a long K and too few results to fill the GPU, where small ones would be bound by the L2 cache.
_LONG = [Tile(2, 1, n, split_k=split_k) for n in (128, 160, 192) for split_k in (2, 4)]
TILES = _tiles() + _DEEP + _LONG
