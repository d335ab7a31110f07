"""Packs a segment's scratch buffers into one block of memory by their lifetimes."""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence

from onnxgpu.plan.data import Buffer, Launch

ALIGNMENT = 256
_STRETCH = 32  # launches in one cell of the index of placed buffers, which keeps packing about linear


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def lifetimes(launches: Sequence[Launch]) -> dict[Buffer, tuple[int, int]]:
    """The first and last launch that touch each scratch buffer."""
    spans: dict[Buffer, tuple[int, int]] = {}
    for step, launch in enumerate(launches):
        for buffer in launch.buffers:
            if buffer.kind == "scratch":
                spans[buffer] = (spans.get(buffer, (step,))[0], step)
    return spans


def pack(
    spans: Mapping[Buffer, tuple[int, int]], sizes: Mapping[Buffer, int], reuse: bool = True
) -> tuple[dict[Buffer, int], int]:
    """Offsets and the total size. The largest buffer goes first, each into the lowest gap that its lifetime allows."""
    offsets: dict[Buffer, int] = {}
    placed: defaultdict[int, list[tuple[int, int, int, int]]] = defaultdict(list)
    starting: defaultdict[int, list[tuple[int, int, int, int]]] = defaultdict(list)  # in their first cell alone
    total = 0
    for buffer in sorted(spans, key=lambda buffer: -sizes[buffer]):
        (first, last), size = spans[buffer], aligned(sizes[buffer])
        cells = range(first // _STRETCH, last // _STRETCH + 1)
        offset = 0 if reuse else total
        near = itertools.chain(placed[cells[0]], *map(starting.__getitem__, cells[1:]))
        for start, end in sorted({x[:2] for x in near if x[2] <= last and first <= x[3]}):
            if start - offset >= size:
                break
            offset = max(offset, end)
        starting[cells[0]].append(place := (offset, offset + size, first, last))
        for cell in cells:
            placed[cell].append(place)
        offsets[buffer], total = offset, max(total, offset + size)
    return offsets, total


def most_live(spans: Sequence[tuple[int, int]], sizes: Sequence[int]) -> int:
    """The bytes of the largest set of buffers that are live together, which no packing can go below."""
    changes = [0] * (max((last for _, last in spans), default=0) + 2)
    for (first, last), size in zip(spans, sizes, strict=True):
        changes[first] += size
        changes[last + 1] -= size
    return max(itertools.accumulate(changes))


class Stacking:
    """Which buffers of a packing rest on which. That gives a packing for other sizes far sooner than `pack` does."""

    def __init__(self, spans: Sequence[tuple[int, int]], offsets: Sequence[int], sizes: Sequence[int]) -> None:
        order = sorted(range(len(spans)), key=lambda number: (offsets[number], sizes[number]))
        heights = {number: height for height, number in enumerate(order)}
        starts = [(first, False, heights[number]) for number, (first, _) in enumerate(spans)]
        ends = [(last, True, heights[number]) for number, (_, last) in enumerate(spans)]
        self._beneath: dict[int, list[int]] = {number: [] for number in order}
        live: list[int] = []
        for _, is_end, height in sorted(starts + ends):
            at = bisect.bisect_left(live, height)
            if is_end:
                del live[at]
                continue
            live.insert(at, height)
            for lower, upper in itertools.pairwise(live[max(at - 1, 0) : at + 2]):  # the rest follows from these
                self._beneath[order[upper]].append(order[lower])

    def offsets_for(self, sizes: Sequence[int]) -> tuple[list[int], int]:
        """For aligned sizes: the offsets, and the total."""
        offsets, ends = [0] * len(sizes), [0] * len(sizes)
        for number, beneath in self._beneath.items():
            offsets[number] = max(map(ends.__getitem__, beneath), default=0)
            ends[number] = offsets[number] + sizes[number]
        return offsets, max(ends, default=0)
