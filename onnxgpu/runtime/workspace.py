"""The memory of one caller's runs, and segments tied to its addresses."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnxgpu.errors import OutOfMemoryError
from onnxgpu.ir.traverse import Evaluator, Values
from onnxgpu.plan import arena
from onnxgpu.plan.data import Buffer, Kernel, Launch, Segment
from onnxgpu.plan.options import Options
from onnxgpu.plan.user import callback_of, is_capturable, may_start_early
from onnxgpu.runtime import arguments, tuning
from onnxgpu.runtime.callbacks import Resources, Site
from onnxgpu.runtime.capacity import capacity_for
from onnxgpu.runtime.compilers import Progress
from onnxgpu.runtime.constants import Constants
from onnxgpu.runtime.device import Call, Device, Memory, in_sequence, weak_method
from onnxgpu.runtime.faults import FaultRecord
from onnxgpu.runtime.growth import Growth

Slot = tuple[str, str]  # a buffer's kind and key
ARENA: Slot = ("scratch", "")
MOST_INSTANCES = 256
MOST_RECORDINGS = 64  # of one instance, for the shapes that its callbacks have met


@dataclass
class Statistics:
    compiled_kernels: int = 0  # that the cache lacked
    plans: int = 0  # times that the model was lowered
    captures: int = 0
    launches: int = 0  # in the latest run
    segments: int = 0  # in the latest run


class Runtime:
    """What all of a session's workspaces share."""

    def __init__(
        self,
        device: Device,
        options: Options,
        captures: bool,
        memory_limit: int | None,
        progress: Progress | None,
        growth: Growth,
    ) -> None:
        self.device, self.options, self.captures = device, options, captures
        self.memory_limit, self.progress, self.growth = memory_limit, progress, growth
        self.faults = FaultRecord(device)
        self.constants = Constants(device, self.faults)
        self.callback_resources = Resources(device, options, memory_limit)
        self.statistics = Statistics()

    def close(self) -> None:
        self.device.close()
        resources = self.callback_resources  # which a caller's callback may still refer to
        for held in (resources.handles, resources.scratch, resources.retired):
            held.clear()


class Workspace:
    """Slots only grow. When one moves, every graph here is stale, which `generation` tells."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.slots: dict[Slot, Memory] = {}
        self.generation = 0
        self._instances: list[Instance] = []

    def reserve(self, slot: Slot, nbytes: int) -> Memory:
        """Growing loses the contents, and rounds up so that it is rare."""
        memory = self.slots.get(slot)
        if memory is not None and memory.nbytes >= nbytes:
            return memory
        limit = self.runtime.memory_limit
        if memory is not None:
            self.forget(slot)
            del memory
            nbytes = nbytes if limit is not None else nbytes + min(max(nbytes, 1 << 20), 1 << 28)
        self.check_room(nbytes)
        self.slots[slot] = self.runtime.device.allocate(nbytes)
        return self.slots[slot]

    def check_room(self, nbytes: int) -> None:
        runtime, limit = self.runtime, self.runtime.memory_limit
        if limit is None:
            return
        shared = runtime.constants.nbytes + runtime.callback_resources.nbytes
        if (needed := shared + sum(x.nbytes for x in self.slots.values()) + nbytes) > limit:
            raise OutOfMemoryError(
                f"this needs at least {needed:,} bytes of device memory, over the limit of {limit:,}"
            )

    def forget(self, slot: Slot) -> None:
        self.runtime.device.synchronize()
        self.generation += 1
        self._instances.clear()
        del self.slots[slot]

    def instance(self, segment: Segment, values: Values) -> Instance:
        for instance in reversed(self._instances):
            if instance.segment is segment and instance.capacity.admits(values):
                return instance
        instance = Instance(self, segment, values)
        self._instances = [*self._instances[1 - MOST_INSTANCES :], instance]
        return instance


@dataclass
class _Recording:
    """A callback works on plain numbers, so unlike a kernel it needs another graph for each set of its shapes."""

    sites: dict[Launch, Site]
    run: Call | None = None


class Instance:
    """A segment with its addresses and grids fixed. Plain launches and the captured graph walk the same calls."""

    def __init__(self, workspace: Workspace, segment: Segment, values: Values) -> None:
        self.segment, self.capacity = segment, capacity_for(segment, values, workspace.runtime.memory_limit is not None)
        self.runtime = runtime = workspace.runtime
        runtime.constants.provide(segment, runtime.progress)
        self._addresses = self._place_buffers(workspace)
        self._table = arguments.SizeTable(each for launch in segment.launches for each in (launch, *launch.variants))
        self._table_memory = runtime.device.allocate(self._table.nbytes) if self._table.nbytes else Memory(0, 0, None)
        self._table_contents = b""
        self.launches: Sequence[Launch] = segment.launches
        self._is_tuned, self._check_room = False, weak_method(workspace.check_room)
        self._callbacks = {launch: found for launch in segment.launches if (found := callback_of(launch))}
        self._recordings: dict[tuple[tuple[int, ...], ...], _Recording] = {}
        self._recording: _Recording | None = None

    def _place_buffers(self, workspace: Workspace) -> dict[Buffer, int]:
        segment, limits = self.segment, self.capacity.limits
        spans = arena.lifetimes(segment.launches)
        offsets, total = arena.pack(spans, {x: limits[x.nbytes] for x in spans}, self.runtime.options.allows("reuse"))
        base = workspace.reserve(ARENA, total).address if spans else 0
        results = [result.buffer for result in (*segment.reads, *segment.outputs)]
        for buffer in (*results, *(buffer for launch in segment.launches for buffer in launch.written)):
            if buffer.kind != "scratch":
                workspace.reserve((buffer.kind, buffer.key), limits[buffer.nbytes])
        addresses = {buffer: base + offset for buffer, offset in offsets.items()}
        for buffer in (*results, *(buffer for launch in segment.launches for buffer in launch.buffers)):
            if buffer.kind == "constant":
                addresses[buffer] = self.runtime.constants.address(buffer)
            elif buffer.kind != "scratch":
                addresses[buffer] = workspace.slots[buffer.kind, buffer.key].address
        return addresses

    def address(self, buffer: Buffer) -> int:
        return self._addresses[buffer]

    def table_for(self, evaluate: Evaluator) -> bytes:
        return self._table.contents(self.runtime.device, self.address, evaluate.values)

    def call_for(self, launch: Launch, kernel: Kernel | None = None, prefix: bytes = b"") -> Call:
        """`kernel` stands in for the launch's own, and takes `prefix` before the same arguments."""
        runtime, table_address = self.runtime, self._table_memory.address
        packed = arguments.pack(launch, runtime.device, self.address, runtime.faults, self._table, table_address)
        blocks = self.capacity.limits[launch.blocks]
        overlaps = runtime.options.allows("overlap") and may_start_early(launch)
        call = runtime.device.prepare(kernel or launch.kernel, blocks, prefix + packed, overlaps)
        if launch not in self._callbacks:
            return call
        assert self._recording is not None
        return in_sequence([self._recording.sites[launch], call])

    def capture(self, launches: Sequence[Launch], calls: Sequence[Call]) -> Call:
        """One graph of these launches' calls, but for callbacks that cannot be in one. Any callback has run before."""
        pieces: list[Call] = []
        for in_graph, pairs in itertools.groupby(zip(launches, calls, strict=True), lambda x: is_capturable(x[0])):
            stretch = [call for _, call in pairs]
            pieces += [self.runtime.device.capture(stretch)] if in_graph else stretch
        return pieces[0] if len(pieces) == 1 else in_sequence(pieces)

    def run(self, table: bytes) -> None:
        if table != self._table_contents:
            self.runtime.device.upload(self._table_memory.address, np.frombuffer(table, np.uint8))
            self._table_contents = table
            if self._callbacks:
                self._recording = None
        if self._recording is None:
            self._recording = self._recording_for(table)
        if self._recording.run is None:
            self._recording.run = self._first_run()
        else:
            self._recording.run()

    def _recording_for(self, table: bytes) -> _Recording:
        blocks = [callback.shapes for callback in self._callbacks.values()]
        key = tuple(struct.unpack_from(f"{len(x.sizes)}q", table, self._table.offsets[x]) for x in blocks)
        if key not in self._recordings:
            if len(self._recordings) >= MOST_RECORDINGS:
                del self._recordings[next(iter(self._recordings))]
            sites = {
                launch: Site(callback, sizes, self.address, self.runtime.callback_resources, self._check_room)
                for (launch, callback), sizes in zip(self._callbacks.items(), key, strict=True)
            }
            self._recordings[key] = _Recording(sites)
        return self._recordings[key]

    def _first_run(self) -> Call:
        """Runs the launches, and gives what runs them again."""
        runtime = self.runtime
        if not self._is_tuned:
            self.launches, self._is_tuned = self._tuned_launches(), True
            runtime.device.load((launch.kernel for launch in self.launches), runtime.progress)
            runtime.statistics.compiled_kernels = runtime.device.compiler.compiled
        calls = [self.call_for(launch) for launch in self.launches]
        if self._callbacks:
            self._rehearse(calls)
        is_captured = runtime.captures and any(map(is_capturable, self.launches))
        run = self.capture(self.launches, calls) if is_captured else in_sequence(calls)
        runtime.statistics.captures += is_captured
        if not self._callbacks:
            run()
        return run

    def _rehearse(self, calls: Sequence[Call]) -> None:
        """Callbacks get their memory and handles outside a capture, and the stream is done with both before one."""
        in_sequence(calls)()
        self.runtime.device.synchronize()

    def _tuned_launches(self) -> Sequence[Launch]:
        """Tuning captures what it times, so it stops short of a callback that cannot be captured."""
        head = list(itertools.takewhile(is_capturable, self.launches))
        if self._callbacks and any(launch.variants for launch in head):
            self._rehearse([self.call_for(launch) for launch in head])
        return (*tuning.tuned(self, head), *self.launches[len(head) :])
