"""Searches for a direct convolution's best tiles: the warps, then the shape that covers the images, then the ring."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator

from onnxgpu.codegen.direct.costs import cycles, window_instructions
from onnxgpu.codegen.direct.tiles import SLAB, Axis, Tile, Warps, Workload, ceil_div

_MOST_MMAS_OF_A_TURN = 1024  # which are all written out
_FEWEST_TAPS_OF_A_LARGE_STEM = 10
_REFINED = 5  # of the arrangements, for which every ring is tried


def _needs_warpgroups(work: Workload) -> bool:
    """Returns whether it is a large stem with a pool, whose blocks multiply in step: nothing hides slower products."""
    is_large = work.taps >= _FEWEST_TAPS_OF_A_LARGE_STEM and work.elements > 32768 * work.target.multiprocessors
    return work.has_warpgroups and is_large and work.run_bytes > 0 and work.window is not None


def _arrangements(work: Workload) -> Iterator[Warps]:
    is_small = work.elements <= 4096 * work.target.multiprocessors
    widths = [x for x in (16, 32, 64) if x < 2 * max(work.columns, 9) and (x > 16 or is_small or work.columns < 64)]
    passes = (1, 2, 4) if (work.window or work.run_bytes) and work.outer_taps == 1 and not is_small else (1,)
    for along_m, slabs, columns, count in itertools.product((4, 8), (1, 2, 3, 4), widths, passes):
        if (slabs > 1 or count == 1) and not (columns > 16 and _needs_warpgroups(work)):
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
    is_small = work.elements <= 32768 * work.target.multiprocessors
    tiles = [dataclasses.replace(tile, strip=x, window_lanes=y) for x in sorted(strips) for y in lanes]
    fitting = [x for x in tiles if (x.strip + window.x.reach(x.strip)) * x.window_lanes <= 96]

    def instructions(tile: Tile) -> float:
        all_warps, busiest = window_instructions(work, tile, outputs)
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
    most_elements = math.inf if work.has_totals else max(4096, 6 * work.elements / work.target.multiprocessors)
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
