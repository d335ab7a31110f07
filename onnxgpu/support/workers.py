"""Worker threads for the host device's launches and for hashing."""

from __future__ import annotations

import _thread
import contextlib
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from typing import TypeVar

from onnxgpu.support.system import processors as processors

Job = Callable[[], object]
T = TypeVar("T")
R = TypeVar("R")


class Workers:
    """A thread pool that an interrupt cannot wedge.

    `threading`'s events, semaphores and futures take locks in Python, which Ctrl-C can leave held. These are all C.
    """

    def __init__(self) -> None:
        self._inboxes: list[SimpleQueue[Job | None]] = []
        self._made: list[SimpleQueue[Job | None]] = []
        self._failures: list[BaseException] = []
        self._are_busy = False
        weakref.finalize(self, _dismiss, self._made).atexit = False

    def run(self, jobs: Sequence[Job]) -> None:
        """Does the first job in this thread and each other in one of its own, and waits for them all."""
        own, *others = jobs
        while len(self._inboxes) < len(others):
            inbox: SimpleQueue[Job | None] = SimpleQueue()
            self._made.append(inbox)  # first, so that the thread is dismissed even if it is never used
            _thread.start_new_thread(_serve, (inbox, self._failures))
            self._inboxes.append(inbox)
        self._are_busy = bool(others)
        try:
            for inbox, job in zip(self._inboxes, others, strict=False):
                inbox.put(job)
            own()
        finally:
            self.wait()
        if self._failures:
            failure = self._failures.pop()
            self._failures.clear()
            raise failure

    def wait(self) -> None:
        """Returns once no worker has a job. It may be called again after an interrupt."""
        for inbox in self._inboxes if self._are_busy else ():
            reached = _thread.allocate_lock()
            reached.acquire()
            inbox.put(reached.release)
            reached.acquire()
        self._are_busy = False

    def close(self) -> None:
        self._inboxes = []
        _dismiss(self._made)


def _serve(inbox: SimpleQueue[Job | None], failures: list[BaseException]) -> None:
    while (job := inbox.get()) is not None:
        try:
            job()
        except BaseException as failure:
            failures.append(failure)
        del job  # which keeps its kernel's library loaded


def _dismiss(inboxes: list[SimpleQueue[Job | None]]) -> None:
    for inbox in inboxes:
        inbox.put(None)


def map_in_threads(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Returns the function's result for each item, computed in order on all processors."""
    waiting, results = deque(enumerate(items)), dict[int, R]()
    finished: SimpleQueue[int | None] = SimpleQueue()

    def work() -> None:
        try:
            while True:
                try:
                    number, item = waiting.popleft()
                except IndexError:
                    return
                results[number] = function(item)
                finished.put(number)
        except BaseException as failure:
            failures.append(failure)
            finished.put(None)

    def collect() -> None:
        try:
            for _ in items:
                if finished.get() is None:
                    raise failures[0]
        finally:
            waiting.clear()

    failures: list[BaseException] = []
    with contextlib.closing(Workers()) as workers:
        workers.run([collect, *[work] * min(processors(), len(items))])
    return [results[number] for number in range(len(items))]
