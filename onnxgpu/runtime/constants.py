"""A session's constants on its device: uploaded or computed by prologues once, and shared by all its plans."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from onnxgpu.plan.arena import aligned
from onnxgpu.plan.data import Buffer, Launch, Segment
from onnxgpu.runtime import arguments
from onnxgpu.runtime.compilers import Progress
from onnxgpu.runtime.device import Device, Memory
from onnxgpu.runtime.faults import FaultRecord

_POOL_BYTES = 64 << 20  # temporaries share allocations of about this size, because each one is slow to make and free


class Constants:
    def __init__(self, device: Device, faults: FaultRecord) -> None:
        self._device, self._faults = device, faults
        self._memory: dict[str, Memory] = {}

    @property
    def nbytes(self) -> int:
        return sum(memory.nbytes for memory in self._memory.values())

    def address(self, buffer: Buffer) -> int:
        return self._memory[buffer.key].address

    def provide(self, segment: Segment, progress: Progress | None) -> None:
        """Loads the segment's kernels, and brings the constants that it reads into being."""
        launches = segment.launches
        wanted = {x.key: x for launch in launches for x in launch.buffers if x.kind == "constant"}
        wanted = {key: buffer for key, buffer in wanted.items() if key not in self._memory}
        prologue = self._steps_toward(segment, wanted)
        self._device.load((launch.kernel for launch in (*launches, *prologue)), progress)
        if wanted:
            self._memory |= self._compute(prologue, wanted)

    def _steps_toward(self, segment: Segment, wanted: Iterable[str]) -> list[Launch]:
        missing, steps = set(wanted), []
        for launch in reversed(segment.prologue):
            if any(buffer.key in missing for buffer in launch.written):
                missing.update(buffer.key for buffer in launch.buffers if buffer.key not in self._memory)
                steps.append(launch)
        return steps[::-1]

    def _compute(self, prologue: list[Launch], wanted: dict[str, Buffer]) -> dict[str, Memory]:
        """Weights that only the prologue reads pass through temporary memory."""
        device = self._device
        block = device.allocate(sum(aligned(buffer.nbytes.attr) for buffer in wanted.values()))
        kept, offset = {}, 0
        for key, buffer in wanted.items():
            kept[key] = block.part(offset, buffer.nbytes.attr)
            offset += aligned(buffer.nbytes.attr)
            if buffer.array is not None:
                device.upload(kept[key].address, buffer.array)

        live = self._memory | kept
        uses = Counter(buffer.key for launch in prologue for buffer in launch.buffers)
        pool = block.part(0, 0)
        temporary_bytes = sum(
            {x.key: aligned(x.nbytes.attr) for step in prologue for x in step.buffers if x.key not in live}.values()
        )
        for launch in prologue:
            for buffer in launch.buffers:
                if buffer.key not in live:
                    nbytes = aligned(buffer.nbytes.attr)
                    if nbytes > pool.nbytes:
                        pool = device.allocate(max(nbytes, min(temporary_bytes, _POOL_BYTES)))
                    live[buffer.key], pool = pool.part(0, nbytes), pool.part(nbytes, pool.nbytes - nbytes)
                    if buffer.array is not None:
                        device.upload(live[buffer.key].address, buffer.array)
            packed = arguments.pack(launch, device, lambda buffer: live[buffer.key].address, self._faults)
            device.prepare(launch.kernel, launch.blocks.attr, packed, overlaps=False)()
            for buffer in launch.buffers:
                uses[buffer.key] -= 1
                if not uses[buffer.key]:
                    del live[buffer.key]
        device.synchronize()
        self._faults.check()
        return kept
