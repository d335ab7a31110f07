"""Packs a segment's scratch buffers into one block of memory by their lifetimes."""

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
    total = 0
    for buffer in sorted(spans, key=lambda buffer: -sizes[buffer]):
        (first, last), size = spans[buffer], aligned(sizes[buffer])
        cells = range(first // _STRETCH, last // _STRETCH + 1)
        offset = 0 if reuse else total
        for start, end in sorted({x[:2] for cell in cells for x in placed[cell] if x[2] <= last and first <= x[3]}):
            if start - offset >= size:
                break
            offset = max(offset, end)
        for cell in cells:
            placed[cell].append((offset, offset + size, first, last))
        offsets[buffer], total = offset, max(total, offset + size)
    return offsets, total
