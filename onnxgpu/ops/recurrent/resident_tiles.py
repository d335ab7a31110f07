"""The ways to spread a recurrent layer's weights over a cluster, and how long a step takes with each."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from onnxgpu.plan.options import PORTABLE_CLUSTER

_MOST_WARPS = 16
_ROW_COUNTS = (8, 16, 24, 32, 48, 64)
_EXACT_ROW_COUNTS = (1, 2, 4, 8)
_OTHER_REGISTERS = 36  # for addresses and the cell's arithmetic
_FRAGMENT_BYTES = 512
_STEP_LAUNCH_CYCLES = 4000  # with the trips to memory that follow one another in it


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


@dataclass(frozen=True)
class Workload:
    """All about a layer and the GPU that the choice of tile depends on."""

    width: int
    gates: int
    products: int  # in a step
    directions: int
    batch: int
    has_fixed_batch: bool
    itemsize: int
    is_exact: bool  # whether float32 is multiplied without the tensor cores
    shared_bytes: int  # that a block may use
    multiprocessors: int
    largest_cluster: int


@dataclass(frozen=True)
class Tile:
    """A block's part of a layer. kernels/operators/recurrent_resident.cuh explains the terms."""

    work: Workload
    units: int
    parts: int
    rows: int
    is_stepwise: bool = False

    @property
    def cluster(self) -> int:
        return _ceil_div(self.work.width, self.units)

    @property
    def warps(self) -> int:
        return self.units // 16 * self.parts

    @property
    def slices(self) -> int:
        return _ceil_div(self.cluster * self.units * self.work.itemsize, 32 * self.parts)

    @property
    def _cells(self) -> int:
        return _ceil_div(self.rows * self.units, 32 * self.warps)

    @property
    def _slice_bytes(self) -> int:
        """The bytes of one slice of every warp's weights."""
        return self.warps * self.work.gates * _FRAGMENT_BYTES

    @property
    def _buffer_bytes(self) -> int:
        """The shared memory that holds no weights."""
        vectors = (2 - self.is_stepwise) * self.rows * (self.parts * self.slices | 1) * 32
        partials = self.parts * self.work.gates * self.rows * (self.units + 4) * 4
        return vectors + partials + self._cells * 32 * self.warps * self.work.itemsize + 32

    @property
    def _spare_registers(self) -> int:
        limit, gates = min(255, 512 // _ceil_div(self.warps, 4) // 8 * 8), self.work.gates
        sums = 2 * (gates + 2) * self.rows if self.work.is_exact else 4 * gates * _ceil_div(self.rows, 8)
        return limit - _OTHER_REGISTERS - sums - self._cells * (gates + 7)

    @property
    def fits(self) -> bool:
        return self._buffer_bytes <= self.work.shared_bytes and self._spare_registers >= 8 * self.work.gates

    @property
    def placement(self) -> tuple[int, int, int]:
        """How many of a warp's slices are in registers and in shared memory, and how many others it fetches at once."""
        room = self._spare_registers // (4 * self.work.gates)
        in_shared = (self.work.shared_bytes - self._buffer_bytes) // self._slice_bytes
        if self.slices <= room:
            return self.slices, 0, 1
        if self.slices <= room - 1 + in_shared:  # the loads from shared memory need registers too
            return room - 1, self.slices - room + 1, 1
        in_flight = max(1, min(room - 1, _ceil_div(48 << 10, self._slice_bytes), self.slices - room - in_shared + 1))
        streamed = _ceil_div(self.slices - (room - in_flight) - in_shared, in_flight) * in_flight
        if streamed > self.slices:
            return 0, 0, 1
        in_registers = min(room - in_flight, self.slices - streamed)
        return in_registers, self.slices - streamed - in_registers, in_flight

    @property
    def shared_bytes(self) -> int:
        return self._buffer_bytes + self.placement[1] * self._slice_bytes

    @property
    def streamed_bytes(self) -> int:
        """The weights that a block reads from L2 at each step."""
        return (self.slices - sum(self.placement[:2])) * self._slice_bytes

    @property
    def resident_clusters(self) -> int:
        """How many run at once for each direction. Large ones leave some multiprocessors over."""
        sevenths = 7 if self.cluster <= 2 or self.is_stepwise else 6 if self.cluster <= PORTABLE_CLUSTER else 5
        usable = self.work.multiprocessors * sevenths // 7
        return max(1, usable // self.cluster // self.work.directions)

    @property
    def least_clusters(self) -> int:
        """How many a batch is spread over, though fewer could hold it. Those that read L2 would slow each other."""
        return 1 if self.streamed_bytes or self.is_stepwise else self.resident_clusters

    def cycles(self) -> float:
        """Returns an estimate of the time of one step of the whole batch."""
        work, (_, in_shared, in_flight) = self.work, self.placement
        clusters = min(work.batch, max(self.least_clusters, _ceil_div(work.batch, self.rows)))
        rows = _ceil_div(work.batch, clusters)
        column_tiles, issue = (self.rows, 5) if work.is_exact else (_ceil_div(self.rows, 8), 8)
        products = self.slices * max(_ceil_div(self.warps, 4) * work.gates * column_tiles * issue, 24 * work.products)
        products += products // 4 * (self.warps <= 4)  # a scheduler's lone warp has no other to hide its waits
        loads = (in_shared * self._slice_bytes + self.warps * self.slices * column_tiles * 256 * work.products) / 128
        cells = _ceil_div(rows * self.units, 32 * self.warps) * (120 + 4 * self.parts * work.gates)
        if self.is_stepwise:
            blocks = clusters * self.cluster * work.directions
            nbytes = self.slices * self._slice_bytes + 4 * rows * work.width
            fetching = nbytes / min(48, 2500 / min(blocks, work.multiprocessors))
            waves = _ceil_div(blocks, work.multiprocessors)
            return _STEP_LAUNCH_CYCLES + waves * (fetching + max(products, loads) + cells)
        blocks = min(clusters, self.resident_clusters) * self.cluster * work.directions
        streaming = self.streamed_bytes / min(48, 2500 / blocks, in_flight * self._slice_bytes / 600)
        exchange = 300 + rows * work.width * work.itemsize / 16 if self.cluster > 1 else 0
        step = max(products, loads) + streaming + work.products * (100 + 4 * self.warps + cells + exchange)
        return step * _ceil_div(clusters, self.resident_clusters)

    def __str__(self) -> str:
        blocks = f"{self.cluster} block{'s' * (self.cluster > 1)} of {self.warps} warps"
        return f"{blocks} for {self.rows} sequence{'s' * (self.rows > 1)}{', one step' * self.is_stepwise}"


def _tiles(work: Workload) -> Iterator[Tile]:
    clusters = range(1, work.largest_cluster + 1)
    shapes = itertools.product({16 * _ceil_div(work.width, 16 * x) for x in clusters}, (1, 2, 3, 4, 8))
    tiles = [Tile(work, units, parts, 1) for units, parts in shapes]
    if work.products == 1:
        tiles += [Tile(work, units, 128 // units, 1, is_stepwise=True) for units in (16, 32, 64)]
    for tile in tiles:
        if tile.warps > _MOST_WARPS or (tile.parts > 1 and tile.slices < 2):
            continue
        # A free batch may grow, and spare columns cost the tensor cores little.
        counts = _EXACT_ROW_COUNTS if work.is_exact else _ROW_COUNTS
        unit = 1 if work.has_fixed_batch else 2 if work.is_exact else 8
        spread = min(_ceil_div(work.batch, tile.resident_clusters), counts[-1])
        for rows in {unit * _ceil_div(min(x, work.batch), unit) for x in (*counts, spread)}:
            yield replace(tile, rows=rows)


def tiles_for(work: Workload) -> list[Tile]:
    """Returns the tiles that fit, the likeliest first."""
    return sorted((x for x in _tiles(work) if x.fits), key=lambda x: (x.cycles(), x.cluster, x.warps, x.rows, x.units))
