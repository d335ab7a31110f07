"""A session's constants on its device: uploaded or computed by prologues once, and shared by all its plans."""

from __future__ import annotations

import threading
from collections.abc import Iterable
from dataclasses import dataclass

from onnxgpu.devices.memory.span import Memory
from onnxgpu.devices.queue import CommandQueue
from onnxgpu.devices.toolchain.compilers import Progress
from onnxgpu.executor import arguments
from onnxgpu.plan import arena
from onnxgpu.plan.data import Buffer, Launch, Segment
from onnxgpu.support import mapped_files

_LONG_UPLOAD = 64 << 20  # bytes


@dataclass(frozen=True)
class Missing:
    """The constants that a segment reads and the device lacks. Weights that only the prologue reads are temporary."""

    wanted: dict[str, Buffer]
    prologue: list[Launch]
    temporary_offsets: dict[str, int]
    temporary_bytes: int

    @property
    def kept_bytes(self) -> int:
        return sum(arena.aligned(buffer.nbytes.attr) for buffer in self.wanted.values())


class Constants:
    """The constants that are resident on one device, by their keys."""

    def __init__(self) -> None:
        self._computing = threading.RLock()
        self._memory: dict[str, Memory] = {}

    @property
    def nbytes(self) -> int:
        return sum(arena.aligned(memory.nbytes) for memory in self._memory.values())

    def address(self, buffer: Buffer) -> int:
        return self._memory[buffer.key].address

    def close(self) -> None:
        self._memory = {}

    def missing_for(self, segment: Segment) -> Missing:
        wanted = {x.key: x for x in segment.constants if x.key not in self._memory}
        prologue = self._launches_for(segment, wanted)
        temporaries: dict[str, Buffer] = {}
        spans: dict[Buffer, tuple[int, int]] = {}
        for step, launch in enumerate(prologue):
            for key, each in ((x.key, x) for x in launch.buffers if x.key not in wanted and x.key not in self._memory):
                buffer = temporaries.setdefault(key, each)
                spans[buffer] = (spans.get(buffer, (step,))[0], step)
        offsets, total = arena.pack(spans, {buffer: buffer.nbytes.attr for buffer in spans})
        return Missing(wanted, prologue, {buffer.key: offset for buffer, offset in offsets.items()}, total)

    def _launches_for(self, segment: Segment, wanted: Iterable[str]) -> list[Launch]:
        missing, steps = set(wanted), []
        for launch in reversed(segment.prologue):
            if any(buffer.key in missing for buffer in launch.written):
                missing.update(buffer.key for buffer in launch.buffers if buffer.key not in self._memory)
                steps.append(launch)
        return steps[::-1]

    def provide(self, segment: Segment, missing: Missing, queue: CommandQueue, progress: Progress | None) -> None:
        """Loads the segment's kernels, and uploads or computes its missing constants."""
        # Kernels that planning has started go on compiling during a long upload.
        first = missing.prologue if missing.kept_bytes >= _LONG_UPLOAD else (*segment.launches, *missing.prologue)
        queue.load((launch.kernel for launch in first), progress)
        if missing.wanted:
            with queue.stalled(), self._computing:
                if (missing := self.missing_for(segment)).wanted:  # another thread may have brought some meanwhile
                    self._memory |= self._compute(missing, queue)
        queue.load((launch.kernel for launch in segment.launches), progress)

    def _compute(self, missing: Missing, queue: CommandQueue) -> dict[str, Memory]:
        block, kept, offset = queue.allocate(missing.kept_bytes), {}, 0
        for key, buffer in missing.wanted.items():
            kept[key] = block.part(offset, buffer.nbytes.attr)
            offset += arena.aligned(buffer.nbytes.attr)
            _upload(queue, kept[key].address, buffer)

        temporary = queue.allocate(missing.temporary_bytes)
        addresses = {key: memory.address for key, memory in kept.items()}
        for launch in missing.prologue:
            for buffer in launch.buffers:
                if buffer.key in self._memory:
                    addresses[buffer.key] = self.address(buffer)
                elif buffer.key not in addresses:
                    addresses[buffer.key] = temporary.address + missing.temporary_offsets[buffer.key]
                    _upload(queue, addresses[buffer.key], buffer)
            packed = arguments.pack(launch, queue, lambda buffer: addresses[buffer.key])
            queue.prepare(launch.kernel, launch.blocks.attr, packed, overlaps=False)()
        queue.finish()
        return kept


def _upload(queue: CommandQueue, address: int, buffer: Buffer) -> None:
    if buffer.array is not None:
        for offset, piece in mapped_files.pieces_of(buffer.array):
            queue.upload(address + offset, piece)
