"""Estimates the time of a direct convolution, and of the simple launches that it may replace. Times are in cycles."""

from __future__ import annotations

import math
from dataclasses import dataclass

from onnxgpu.codegen.direct.resources import batch_of_chunks, resident_blocks
from onnxgpu.codegen.direct.tiles import SLAB, Geometry, Tile, Workload, ceil_div
from onnxgpu.plan import rates
from onnxgpu.plan.options import Target

_CACHED_BYTES = 24 << 20
_SHORTEST_KERNEL = 900  # that a launch's time includes


@dataclass(frozen=True)
class Costs:
    """The model's constants, which follow timings on an H200."""

    start: float = 700  # of a block, until its first loads are under way
    latency: float = 650  # of the L2 cache
    barrier: float = 120
    most_mma_rate: float = 2500  # FLOPs a cycle
    lone_load_rate: float = 56  # bytes a cycle from the L2 cache: of one multiprocessor, and of each if all load
    load_rate: float = 26
    copy_instructions: float = 10
    block_instructions: float = 190  # of each warp
    lone_issue: float = 3.0  # between the instructions of a warp that has its scheduler to itself
    issue: float = 1.15
    crowding: float = 0.3  # how often two blocks share a multiprocessor although each could have its own
    no_room: float = 400  # when the next kernel cannot start until blocks of this one end
    batch_gap: float = 36  # in the tensor cores' work, for each batch of a warpgroup's products
    batch_latency: float = 230  # from its loads of pixels to its end


COSTS = Costs()


def _streaming(target: Target, nbytes: int) -> float:
    """Returns the time that all multiprocessors take to read and write so much of their tensors."""
    return nbytes / target.multiprocessors / (17 if nbytes < _CACHED_BYTES else 11)


def simple_launch(target: Target, nbytes: int, instructions: int, reduces: bool) -> float:
    """Returns the time of a map or a reduction in a launch of its own."""
    issuing = instructions / (100 * target.multiprocessors)
    return rates.launch_cycles(target) + 300 * reduces + _overlapped(_streaming(target, nbytes), issuing)


def _overlapped(*times: float) -> float:
    return float(sum(x**3 for x in times) ** (1 / 3))


def window_instructions(work: Workload, tile: Tile, outputs: tuple[int, int]) -> tuple[float, float]:
    """Returns the instructions of the window's stage: of all the block's warps, and of the busiest."""
    window = work.window
    assert window is not None
    lanes, span = tile.window_lanes, window.x.reach(tile.strip)
    row = span * (1 + lanes * (window.itemsize < 4)) + window.x.kernel * (window.weights + tile.strip * lanes)
    item = window.y.kernel * row + tile.strip * (lanes * (window.finishing.operations + 0.5 + work.has_totals) + 4) + 25
    warp_items = ceil_div(outputs[0] * ceil_div(outputs[1], tile.strip) * tile.columns // lanes, 32)
    return item * warp_items, item * ceil_div(warp_items, tile.warps.count)


class _Step:
    """What a block's warps do in one step of the main loop. Instructions are those of one warp."""

    def __init__(self, geometry: Geometry) -> None:
        work, tile, warps = geometry.work, geometry.tile, geometry.tile.warps
        turns = warps.count * warps.passes * geometry.turns
        mmas = turns * work.taps * warps.slabs * warps.columns // 8
        pixel_loads = turns * geometry.fragments * (work.x.kernel if geometry.shares_rows else work.taps)
        weight_loads = turns * work.taps * warps.columns // 16
        if warps.are_grouped:
            rate = rates.typical(work.target, "fp16") * min(0.92, 0.3 + warps.columns / 64)
            weight_loads = weight_loads * warps.slabs // 4
            self.multiplying = (pixel_loads + 3 * mmas * 8 / warps.columns) / 4
        else:
            rate = min(rates.typical(work.target, "fp16"), COSTS.most_mma_rate) * min(1, warps.count / 4)
            self.multiplying = (mmas + (pixel_loads + weight_loads) * (5 if work.itemsize == 4 else 1)) / warps.count
        self.batches = warps.are_grouped * pixel_loads / (warps.count * geometry.fragments)
        self.tensor_cycles = mmas * 4096 / rate + self.batches * COSTS.batch_gap * warps.count / 4

        chunks = geometry.weight_chunks * (warps.teams == 1) + geometry.pixel_chunks
        self.shared_bytes = 512 * (pixel_loads + weight_loads) + 24 * chunks
        self.filling, self.loaded_bytes, self.trips = chunks * COSTS.copy_instructions, 16.0 * chunks, 1
        if computing := work.computing:
            self.filling += geometry.pixel_chunks * computing.instructions
            self.loaded_bytes += geometry.pixel_chunks * max(0, computing.new_bytes - 16)
            self.trips = ceil_div(geometry.pixel_chunks, 32 * warps.count * batch_of_chunks(geometry))
            self.shared_bytes += geometry.pixel_chunks * 4 * computing.words
        self.filling /= 32 * warps.count
        self.weights_share = 16 * geometry.weight_chunks / self.loaded_bytes
        self.loaded_bytes *= 1.7 if tile.chunks == 2 < work.chunks else 1  # short rows take more requests


class _Ending:
    """What a block does after its main loop: the epilogue, the window and the totals."""

    def __init__(self, geometry: Geometry) -> None:
        work, tile, warps, window = geometry.work, geometry.tile, geometry.tile.warps, geometry.work.window
        slabs, own = ceil_div(tile.height * tile.width, SLAB), work.finishing
        elements = SLAB * slabs * tile.columns
        self.instructions = elements / 32 * (own.operations + 0.5 + 12 / geometry.lanes)
        self.instructions += warps.count * 40 * work.has_totals
        busiest_share = warps.passes * max(0.5, warps.slabs / warps.along_k) / (warps.along_n * slabs)
        self.longest = self.instructions * busiest_share + 10 * (warps.along_k - 1)  # of one warp
        self.moved_bytes, self.shared_bytes = tile.height * tile.width * tile.columns * own.moved_bytes, 0.0
        self.all_bytes = work.elements * own.moved_bytes  # of the whole launch
        self.barriers = (window is not None) + geometry.reuses_ring + (warps.along_k > 1) + 3 * work.has_totals
        if window:
            all_warps, busiest = window_instructions(work, tile, geometry.outputs)
            self.instructions, self.longest = self.instructions + all_warps, self.longest + busiest
            outputs = math.prod(geometry.outputs) * tile.columns
            self.moved_bytes += outputs * window.finishing.moved_bytes
            self.all_bytes += work.images * window.y.size * window.x.size * work.columns * window.finishing.moved_bytes
            reads = outputs * window.y.kernel * window.x.reach(tile.strip) / tile.strip
            self.shared_bytes = (elements + reads) * window.itemsize


def cycles(work: Workload, tile: Tile) -> float:
    """Returns what the launch adds to a graph's time: by the multiprocessors' throughput, or by its blocks' latency."""
    geometry, warps, target = Geometry(work, tile), tile.warps, work.target
    if not (fitting := resident_blocks(geometry)):
        return math.inf
    step, ending, steps = _Step(geometry), _Ending(geometry), geometry.steps
    tiles = ceil_div(geometry.all_tiles, target.multiprocessors)  # of the busiest multiprocessor
    at_once, shared_rate = min(fitting * warps.teams, tiles), rates.shared_bytes_per_cycle(target)
    load_rate = min(COSTS.lone_load_rate, COSTS.load_rate * target.multiprocessors * tiles / geometry.all_tiles)
    loading, moving = step.loaded_bytes / load_rate, ending.moved_bytes / load_rate

    instructions = warps.count * (COSTS.block_instructions + steps * (step.multiplying + step.filling))
    throughput = _overlapped(
        steps * step.tensor_cycles,
        (steps * step.shared_bytes + ending.shared_bytes) / shared_rate,
        (instructions + ending.instructions) * COSTS.issue / 4,
        steps * loading + moving,
    )

    # The parts of one tile's time, were it alone on its multiprocessor.
    spacing = max(COSTS.lone_issue, COSTS.issue * warps.count / 4)  # of one warp's instructions
    bounds = step.tensor_cycles, step.shared_bytes / shared_rate, step.batches * COSTS.batch_latency
    multiply = _overlapped(*bounds, step.multiplying * spacing) + COSTS.barrier
    waiting, copying = step.trips * COSTS.latency, _overlapped(loading, step.filling * spacing)
    later_step = multiply + waiting + copying
    if tile.stages > 1:
        busy = multiply + step.filling * spacing + (waiting if work.computing else 0)
        later_step = _overlapped(busy, loading, COSTS.latency / (tile.stages - 1))
    begin = COSTS.start + waiting + copying
    end = _overlapped(ending.longest * spacing, moving) + ending.barriers * COSTS.barrier

    rounds = ceil_div(tiles, at_once)
    if warps.teams > 1:
        total = begin + steps * geometry.weight_bytes / load_rate
        total += _overlapped(rounds * (steps * later_step + end), tiles * throughput)
    else:
        total = max(tiles / at_once, rounds - 0.5) * (begin + multiply + (steps - 1) * later_step + end)
        total = total if at_once == 1 else _overlapped(total, COSTS.start + COSTS.latency + tiles * throughput)
    if target.has_dependent_launch and fitting > tiles == 1:  # its weights arrive while the kernel before it runs
        total += COSTS.crowding * throughput - COSTS.start / 2 - 0.875 * step.weights_share * copying
    elif target.has_dependent_launch:
        total += COSTS.no_room
    streaming = _streaming(target, work.input_bytes + ending.all_bytes)
    return rates.launch_cycles(target) - _SHORTEST_KERNEL + _overlapped(total, streaming)
