"""The processes that plan, side by side. They have no device, so values that a run would read back are given."""

from __future__ import annotations

import multiprocessing
import multiprocessing.connection
import os
import pickle
import signal
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from typing import NamedTuple

from onnxgpu.errors import Error
from onnxgpu.ir.expr import Expr, Number
from onnxgpu.lookahead.catalogue import GENERAL, Catalogue, Packed
from onnxgpu.lookahead.job import Job, copied_bytes, pickled
from onnxgpu.planner.lowering.feed import Feed
from onnxgpu.planner.planner import Planner
from onnxgpu.support import system

MOST_PROCESSES = 8
PROCESS_BYTES = 400 << 20  # of memory that planning may take, besides the weights
MEMORY_SHARE = 8  # all the processes together keep within this fraction of the machine's memory

_CAN_FORK = "fork" in multiprocessing.get_all_start_methods()


class Task(NamedTuple):
    """A run to plan for, from the end of the segments that it has already."""

    situation: str
    feeds: Mapping[str, Feed]
    free: frozenset[str]
    values: Mapping[str, Number]
    reasons: Sequence[str]  # of the graph breaks that there are values for
    path: Sequence[tuple[str, bytes]]  # names and contents
    read_inputs: frozenset[str]


class Outcome(NamedTuple):
    segments: Sequence[Packed] = ()
    refusal: tuple[Expr, ...] | None = None  # the guards under which the model cannot take such sizes


class Planners:
    """A pool of processes. It must be made before any thread that takes locks, since it forks where it can."""

    def __init__(self, job: Job) -> None:
        each = PROCESS_BYTES + (0 if _CAN_FORK else 2 * copied_bytes(job.graph))
        room = system.usable_memory() // MEMORY_SHARE // each
        self.count = max(1, min(MOST_PROCESSES, system.processors() // 2, room))
        context = multiprocessing.get_context("fork" if _CAN_FORK else "spawn")
        self._pool = ProcessPoolExecutor(self.count, context, _start, (job if _CAN_FORK else pickled(job),))
        self._pool.submit(int)

    def submit(self, task: Task) -> Future[Outcome]:
        return self._pool.submit(_plan, task)


_model: tuple[Job, Catalogue]


def _start(given: Job | bytes) -> None:
    global _model
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    job: Job = pickle.loads(given) if isinstance(given, bytes) else given
    _model = job, Catalogue(job.graph, job.key)


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    multiprocessing.connection.wait([parent.sentinel])
    os._exit(0)


def _plan(task: Task) -> Outcome:
    job, catalogue = _model
    planner = Planner(job.graph, job.outputs, job.options, task.free)
    planner.is_general = task.situation.endswith(GENERAL)
    planner.history.read_inputs.update(task.read_inputs)
    siblings = planner.first_segments(task.feeds, is_specialised=False)
    for _, contents in task.path:
        siblings.append(segment := catalogue.unpack(contents))
        siblings = segment.successors
    try:
        path = planner.follow(task.feeds, False, task.reasons, task.values)
    except Error:
        guards = list(planner.failed_guards)
        while siblings:  # the segments that were planned before the refusal
            guards, siblings = [*siblings[0].guards, *guards], siblings[0].successors
        return Outcome(refusal=tuple(guards))
    new: list[Packed] = []
    for segment in path[len(task.path) :]:
        previous = new[-1].heading.name if new else task.path[-1][0] if task.path else ""
        new.append(catalogue.pack(segment, previous, task.situation, task.free, planner.history.read_inputs))
    return Outcome(new)
