"""Estimates a direct convolution's time, and searches for its best tiles. Times are in cycles."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from onnxgpu.codegen.direct.tiles import SLAB, Axis, Geometry, Tile, Warps, Workload, ceil_div
from onnxgpu.plan import rates
from onnxgpu.plan.options import Target

MOST_UNROLLED_MMAS = 640
_MOST_MMAS_OF_A_TURN = 1024
_MOST_EARLY_REGISTERS = 32
MARGIN = 1200  # by which short launches that fill the GPU have been slower than their estimates
_REFINED = 5  # of the arrangements, for which every ring is tried
_CACHED_BYTES = 24 << 20
_RESERVED_BYTES = 1024  # of shared memory, for each block


@dataclass(frozen=True)
class Costs:
    """The model's constants."""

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
    batch_latency: float = 230


COSTS = Costs()


def streaming_cycles(target: Target, nbytes: int) -> float:
    """Returns the time that all multiprocessors take to read and write so much of their tensors."""
    return nbytes / target.multiprocessors / (17 if nbytes < _CACHED_BYTES else 11)


def simple_launch(target: Target, nbytes: int, instructions: int, reduces: bool) -> float:
    """Returns the time of a map or a reduction in a launch of its own."""
    issuing = instructions / (100 * target.multiprocessors)
    return rates.launch_cycles(target) + 300 * reduces + _overlapped(streaming_cycles(target, nbytes), issuing)


def _overlapped(*times: float) -> float:
    return float(sum(x**3 for x in times) ** (1 / 3))


def early_rows(geometry: Geometry) -> int:
    """Returns for how many of a thread's rows the epilogue's reads are under way at once."""
    warps, read_bytes = geometry.tile.warps, geometry.work.finishing.read_bytes
    fitting = _MOST_EARLY_REGISTERS * 16 // max(1, read_bytes * warps.columns)
    return max(1, min(fitting, ceil_div(2 * warps.slabs, warps.along_k)))


def batch_of_chunks(geometry: Geometry) -> int:
    """Returns how many chunks a thread has under way at once, where they wait in registers."""
    work = geometry.work
    return max(1, min(8 if geometry.steps == 1 else 6, 72 // max(4, work.computing.words if work.computing else 0)))


def registers(geometry: Geometry) -> int:
    """Returns an estimate of a thread's registers."""
    work, tile, warps, finishing = geometry.work, geometry.tile, geometry.tile.warps, geometry.work.finishing
    copies = (geometry.pixel_chunks + geometry.weight_chunks) // (32 * warps.count)
    staged = 32 * (not work.instructions.copies_by_itself)
    if computing := work.computing:
        staged = max(32, computing.words + 2 * computing.shared_words)
    filling = (geometry.steps * warps.teams > 1) * (min(copies, 16) + staged)
    operands = geometry.fragments * (8 if warps.are_grouped else 4) + 8 + min(12, work.taps)
    early = (finishing.column_bytes + early_rows(geometry) * finishing.read_bytes) * warps.columns // 16
    count = warps.slabs * warps.columns // 2 + operands + filling + early
    if window := work.window:
        count = max(count, (tile.strip + window.x.reach(tile.strip) + 4) * tile.window_lanes)
    return max(count, staged, 36) + 28


def resident_blocks(geometry: Geometry) -> int:
    """Returns how many blocks a multiprocessor can hold."""
    work, count = geometry.work, registers(geometry)
    by_memory = work.instructions.blocks_in_shared_memory(work.target, geometry.shared_bytes)
    teams, warps = geometry.tile.warps.teams, geometry.tile.warps.count
    most = 1 if teams > 1 else 32 // warps
    return min(by_memory, 2048 // (teams * warps * (count + -count % 8)), most) if count <= 248 else 0


def claimed_bytes(geometry: Geometry) -> int:
    """Returns the shared memory to launch with, which may be more than the kernel uses.

    A dependent launch's blocks go wherever there is room first, and would crowd onto a few multiprocessors. So they
    claim enough that no more fit than an even share; or two, which leaves room for the next kernel.
    """
    work, target = geometry.work, geometry.work.target
    share = max(2, ceil_div(work.growth * geometry.all_tiles, target.multiprocessors))
    if not target.has_dependent_launch or share > max(2, resident_blocks(geometry)):
        return geometry.shared_bytes
    return max(geometry.shared_bytes, ((target.shared_memory + _RESERVED_BYTES) // share - _RESERVED_BYTES) & -128)


def _window_instructions(work: Workload, tile: Tile, outputs: tuple[int, int]) -> tuple[float, float]:
    """Returns the instructions of the window's stage: of all the block's warps, and of the busiest."""
    window = work.window
    assert window is not None
    lanes, span = tile.window_lanes, window.x.reach(tile.strip)
    row = span * (1 + lanes * (window.itemsize < 4)) + window.x.kernel * (window.weights + tile.strip * lanes)
    item = window.y.kernel * row + tile.strip * (lanes * (window.finishing.operations + 0.5 + work.has_totals) + 4) + 25
    warp_items = ceil_div(outputs[0] * ceil_div(outputs[1], tile.strip) * tile.columns // lanes, 32)
    return item * warp_items, item * ceil_div(warp_items, tile.warps.count)


def cycles(work: Workload, tile: Tile, costs: Costs = COSTS) -> float:
    """Returns what the launch adds to a graph's time: by the multiprocessors' throughput, or by its blocks' latency."""
    geometry, warps, target, window = Geometry(work, tile), tile.warps, work.target, work.window
    if not (fitting := resident_blocks(geometry)):
        return math.inf
    blocks, steps = ceil_div(geometry.all_tiles, target.multiprocessors), geometry.steps
    resident, shared_rate = min(fitting * warps.teams, blocks), rates.shared_bytes_per_cycle(target)
    load_rate = min(costs.lone_load_rate, costs.load_rate * target.multiprocessors * blocks / geometry.all_tiles)
    spacing = max(costs.lone_issue, costs.issue * warps.count / 4)  # of one warp's instructions

    # One step of the main loop.
    turns = warps.count * warps.passes * geometry.turns
    mmas = turns * work.taps * warps.slabs * warps.columns // 8
    pixel_loads = turns * geometry.fragments * (work.x.kernel if geometry.shares_rows else work.taps)
    weight_loads = turns * work.taps * warps.columns // 16
    rate = min(rates.typical(target, "fp16"), costs.most_mma_rate) * min(1, warps.count / 4)
    multiplying = (mmas + (pixel_loads + weight_loads) * (5 if work.itemsize == 4 else 1)) / warps.count
    if warps.are_grouped:
        rate = rates.typical(target, "fp16") * min(0.92, 0.3 + warps.columns / 64)
        weight_loads, multiplying = weight_loads * warps.slabs // 4, (pixel_loads + 3 * mmas * 8 / warps.columns) / 4
    filled = 16 * (geometry.weight_chunks * (warps.teams == 1) + geometry.pixel_chunks)
    tensor, shared = mmas * 4096 / rate, (512 * (pixel_loads + weight_loads) + 1.5 * filled) / shared_rate
    batches = warps.are_grouped * pixel_loads / (warps.count * geometry.fragments)  # of one warpgroup's products
    tensor += batches * costs.batch_gap * warps.count / 4
    filling, fetched, trips = filled / 16 * costs.copy_instructions, filled, 1
    if computing := work.computing:
        filling += geometry.pixel_chunks * computing.instructions
        fetched += geometry.pixel_chunks * max(0, computing.new_bytes - 16)
        trips = ceil_div(geometry.pixel_chunks, 32 * warps.count * batch_of_chunks(geometry))
        shared += geometry.pixel_chunks * 4 * computing.words / shared_rate
    filling /= 32 * warps.count
    loading = fetched * (1.7 if tile.chunks == 2 < work.chunks else 1) / load_rate  # short rows take more requests

    # The epilogue, and what follows it.
    live_slabs = ceil_div(tile.height * tile.width, SLAB)
    elements, finishing = SLAB * live_slabs * tile.columns, work.finishing
    ending = elements / 32 * (finishing.operations + 0.5 + 12 / geometry.lanes) + warps.count * 40 * work.has_totals
    longest_ending = ending / live_slabs * warps.passes * max(0.5, warps.slabs / warps.along_k) / warps.along_n
    longest_ending += 10 * (warps.along_k - 1)
    moved, ending_shared = tile.height * tile.width * (finishing.read_bytes + finishing.written_bytes), 0.0
    nbytes = work.y.size * work.x.size * (finishing.read_bytes + finishing.written_bytes)
    if window:
        all_warps, busiest = _window_instructions(work, tile, geometry.outputs)
        ending, longest_ending = ending + all_warps, longest_ending + busiest
        each = window.finishing.read_bytes + window.finishing.written_bytes
        moved, nbytes = moved + math.prod(geometry.outputs) * each, nbytes + window.y.size * window.x.size * each
        reads = math.prod(geometry.outputs) * window.y.kernel * window.x.reach(tile.strip) / tile.strip
        ending_shared = (elements + reads * tile.columns) * window.itemsize / shared_rate
    moving = moved * tile.columns / load_rate

    issue = (warps.count * (costs.block_instructions + steps * (multiplying + filling)) + ending) * costs.issue / 4
    throughput = _overlapped(steps * tensor, steps * shared + ending_shared, issue, steps * loading + moving)
    arithmetic = _overlapped(tensor, shared, multiplying * spacing, batches * costs.batch_latency) + costs.barrier
    fill = trips * costs.latency + _overlapped(loading, filling * spacing)
    if tile.stages == 1:
        later_step = arithmetic + fill
    else:
        wait = trips * costs.latency if computing else 0
        later_step = _overlapped(arithmetic + filling * spacing + wait, loading, costs.latency / (tile.stages - 1))
    barriers = (window is not None) + geometry.reuses_ring + (warps.along_k > 1) + 3 * work.has_totals
    end = _overlapped(longest_ending * spacing, moving) + barriers * costs.barrier
    alone = costs.start + fill + arithmetic + (steps - 1) * later_step + end
    total = max(blocks / resident, ceil_div(blocks, resident) - 0.5) * alone
    if warps.teams > 1:
        total = _overlapped(ceil_div(blocks, resident) * (steps * later_step + end), blocks * throughput)
        total += costs.start + fill + steps * geometry.weight_bytes / load_rate
    elif resident > 1:
        total = _overlapped(total, costs.start + costs.latency + blocks * throughput)
    if target.has_dependent_launch and fitting > blocks == 1:  # its weights arrive while the kernel before it runs
        total += costs.crowding * throughput - costs.start / 2
        total -= (fill - trips * costs.latency) * 14 * geometry.weight_chunks / fetched
    elif target.has_dependent_launch:
        total += costs.no_room
    streaming = streaming_cycles(target, work.input_bytes + nbytes * work.images * work.columns)
    return rates.launch_cycles(target) - 900 + _overlapped(total, streaming)


def margin(work: Workload, tile: Tile) -> float:
    """Returns what the kernel must be expected to save before it takes the place of others."""
    return MARGIN * min(1, 0.2 + 2 * Geometry(work, tile).all_tiles / work.target.multiprocessors)


def _arrangements(work: Workload) -> Iterator[Warps]:
    pixels = work.images * work.y.size * work.x.size
    is_small = pixels * work.columns <= 4096 * work.target.multiprocessors
    widths = [x for x in (16, 32, 64) if x < 2 * max(work.columns, 9) and (x > 16 or is_small or work.columns < 64)]
    passes = (1, 2, 4) if (work.window or work.run_bytes) and work.outer_taps == 1 and not is_small else (1,)
    for along_m, slabs, columns, count in itertools.product((4, 8), (1, 2, 3, 4), widths, passes):
        if slabs > 1 or count == 1:
            yield Warps(along_m, 1, 1, slabs, columns, count)
        if work.has_warpgroups and columns > 16 and slabs != 3 and (work.taps > 1 or work.chunks > 8):
            yield Warps(along_m, 1, 1, slabs, columns, count, are_grouped=True)
    if work.columns > 64:
        yield from (Warps(along_m, 2, 1, slabs, 64) for along_m in (2, 4) for slabs in (2, 4))
        if work.has_warpgroups:
            yield from (Warps(along_m, 1, 1, slabs, 128, 1, True) for along_m in (4, 8) for slabs in (1, 2))
    if work.has_warpgroups and work.taps > 1 and not (work.window or work.has_totals or is_small):
        teamed = (4, 32, 2), (4, 32, 3), (4, 64, 2), (2, 64, 2), (2, 64, 3), (2, 128, 2)
        yield from (
            Warps(4, 1, 1, slabs, x, 1, True, teams) for slabs, x, teams in teamed if x < 2 * max(work.columns, 17)
        )
    if is_small:
        shares = ((1, 8), (2, 4), (4, 2), (1, 4), (2, 2))
        for (along_m, along_k), slabs, columns in itertools.product(shares, (1, 2, 4), widths[:2]):
            if work.chunks >= 2 * along_k:
                yield Warps(along_m, 1, along_k, slabs, columns)


def _lengths(work: Workload, axis: int, most: int) -> Iterator[int]:
    """Yields the lengths up to `most` that cover an axis evenly, the longest first."""
    own = (work.y, work.x)[axis]
    after = (work.window.y, work.window.x)[axis] if work.window else Axis(own.size)
    if own.size <= most and work.is_whole(axis, own.size):
        yield own.size
    outputs = min(after.outputs(most), after.size)
    while outputs > 0:
        outputs = ceil_div(after.size, ceil_div(after.size, outputs))
        yield after.reach(outputs)
        outputs -= 1


def _shapes(work: Workload, pixels: int) -> list[tuple[int, int]]:
    """Returns heights and widths with at most so many pixels: the one that covers best, and one with rows of a slab."""
    y, x = work.y, work.x
    down, across = (work.window.y, work.window.x) if work.window else (y, x)

    def cost(shape: tuple[int, int]) -> int:
        count = ceil_div(down.size, work.outputs(0, shape[0])) * ceil_div(across.size, work.outputs(1, shape[1]))
        return count * (pixels + math.prod(shape) + y.reach(shape[0]) * (x.reach(shape[1]) + 1))

    widths = _lengths(work, 1, min(pixels, 64)) if y.size > 1 else itertools.islice(_lengths(work, 1, pixels), 1)
    found = [(height, width) for width in widths for height in itertools.islice(_lengths(work, 0, pixels // width), 1)]
    shapes = [min(found, key=cost)] if found else []
    if y.kernel > y.stride and y.size > 1 and min(work.outputs(0, pixels // SLAB), work.outputs(1, SLAB)) > 0:
        shapes.append((pixels // SLAB, SLAB))
    return [x for x in dict.fromkeys(shapes) if 2 * math.prod(x) > pixels or pixels == SLAB]


def _with_strips(work: Workload, tile: Tile) -> Tile:
    if (window := work.window) is None:
        return tile
    outputs = work.outputs(0, tile.height), work.outputs(1, tile.width)
    strips = {ceil_div(outputs[1], ceil_div(outputs[1], most)) for most in (1, 2, 4, 8)}
    lanes = [x for x in (2, 4) if x <= window.finishing.lanes and tile.columns <= 32 * x]
    is_small = work.images * work.y.size * work.x.size * work.columns <= 32768 * work.target.multiprocessors
    tiles = [dataclasses.replace(tile, strip=x, window_lanes=y) for x in sorted(strips) for y in lanes]
    fitting = [x for x in tiles if (x.strip + window.x.reach(x.strip)) * x.window_lanes <= 96]

    def instructions(tile: Tile) -> float:
        all_warps, busiest = _window_instructions(work, tile, outputs)
        return all_warps + busiest * tile.warps.count * (2 if is_small else 0.5)

    return min(fitting, key=instructions, default=tile)


def _rings(work: Workload, warps: Warps) -> list[tuple[int, int]]:
    """Returns the chunks of a step and the stages to try, the likeliest first."""
    unit = 2 * warps.along_k
    whole = ceil_div(work.chunks, unit) * unit
    if warps.teams > 1:
        return [(x, stages) for x in dict.fromkeys(min(whole, x) for x in (8, 4, 2)) for stages in (2, 3)]
    rings = [(whole, 1)] if work.outer_taps == 1 else []
    if warps.passes == 1:
        sizes = [x for x in (2 * unit, 4 * unit, unit, 8 * unit) if x < whole + (work.outer_taps > 1)]
        rings += itertools.product(sizes, (2, 3, 4, 1) if work.instructions.copies_by_itself else (1,))
    return [(x, stages) for x, stages in rings if stages == 1 or stages <= work.outer_taps * ceil_div(whole, x)]


@functools.lru_cache(maxsize=1024)
def ranked(work: Workload) -> tuple[tuple[float, Tile], ...]:
    """Returns tiles that fit with their times, the quickest first."""
    shapes = functools.cache(functools.partial(_shapes, work))
    # A tile that leaves most of the GPU idle is worth estimating only if it may save the launch that merges totals.
    elements = work.images * work.y.size * work.x.size * work.columns
    most_elements = math.inf if work.has_totals else max(4096, 6 * elements / work.target.multiprocessors)
    times: dict[Tile, float] = {}
    best_rings: list[Tile] = []
    for warps in _arrangements(work):
        is_too_large = warps.pixels * warps.along_n * warps.columns > most_elements
        if is_too_large or work.taps * warps.slabs * warps.columns // 8 > _MOST_MMAS_OF_A_TURN:
            continue
        rings = _rings(work, warps)
        for height, width in shapes(warps.pixels) if rings else ():
            shaped = _with_strips(work, Tile(height, width, warps, *rings[0]))
            if work.window is None or shaped.window_lanes > 1:
                likely = [x for x in rings[1:] if x[1] == min(2, max(stages for _, stages in rings))]
                tiles = [dataclasses.replace(shaped, chunks=x, stages=y) for x, y in (rings[0], *likely[:3])]
                times.update((tile, cycles(work, tile)) for tile in tiles)
                best_rings.append(min(tiles, key=times.__getitem__))
    for tile in sorted(best_rings, key=times.__getitem__)[:_REFINED]:
        others = (dataclasses.replace(tile, chunks=x, stages=y) for x, y in _rings(work, tile.warps))
        times.update((other, cycles(work, other)) for other in others if other not in times)
    return tuple(sorted(((time, tile) for tile, time in times.items() if time < math.inf), key=lambda x: x[0]))
