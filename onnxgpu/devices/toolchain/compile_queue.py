"""Compiles kernels on all processors, from the moment that they are known."""

from __future__ import annotations

import _thread
import contextlib
import ctypes
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from queue import SimpleQueue

from onnxgpu.devices.toolchain import nvrtc
from onnxgpu.devices.toolchain.nvrtc_process import NvrtcProcess
from onnxgpu.support import system
from onnxgpu.support.interpreter import has_interpreter

Batch = tuple[str, ...]  # the sources that make one binary
Compiled = tuple[bytes, str]  # a binary and its log

IN_PROCESS = 3  # workers, which is as many as NVRTC's lock keeps busy
MOST_PROCESSES = 21
WORTH_PROCESSES = 10  # unfinished kernels; fewer are done before a process has started


class Worker:
    """What one compile at a time runs in. Another thread can tell it to stop, as after Ctrl-C.

    NVRTC asks a C function thousands of times a kernel, too often for Python. So the flag is a string of length 0 or 1,
    and the function is strlen.
    """

    def __init__(self, may_have_process: bool = False) -> None:
        self.busy, self.wants_process = threading.Lock(), False
        self._text = ctypes.create_string_buffer(2)
        self._may_have_process = may_have_process
        self._process: NvrtcProcess | None = None

    @property
    def is_abandoned(self) -> bool:
        return bool(self._text.value)

    def abandon(self) -> None:
        self._text.value = b"!"
        if (process := self._process) is not None:
            process.kill()

    def translate(
        self, library: nvrtc.Library, source: str, headers: Mapping[str, str], flags: Sequence[str], form: str
    ) -> Compiled:
        """Calls NVRTC: in this worker's process if it is to have one, and here if not, or if that fails."""
        if self._may_have_process and self.wants_process:
            with contextlib.suppress(OSError):
                self._process = self._process or NvrtcProcess(library)
                if not self.is_abandoned:
                    return self._process.translate(source, headers, flags, form)
            self._may_have_process = False
        strlen = ctypes.cast(system.c_library().strlen, ctypes.c_void_p).value
        return library.translate(source, headers, flags, form, (strlen, ctypes.addressof(self._text)))

    def close(self) -> None:
        with self.busy:
            if (process := self._process) is not None:
                self._process = None
                process.close()


class CompileQueue:
    """Batches that threads compile in turn. One thread adds them and takes the results.

    A thread ends when nothing waits, and blocks on nothing that the adding thread must release. So an interrupt
    cannot leave one hanging.
    """

    def __init__(self, compile_batch: Callable[[Batch, Worker], Compiled], threads: int) -> None:
        self._compile, self._owner, self._is_closed = compile_batch, threading.get_ident(), False
        with_process = range(IN_PROCESS, IN_PROCESS + MOST_PROCESSES * has_interpreter())
        self._workers = [Worker(number in with_process) for number in range(threads)]
        self._idle, self._lock = self._workers[::-1], threading.Lock()
        self._waiting: deque[Batch] = deque()  # a batch that has been hurried is there twice
        self._added: set[Batch] = set()
        self._begun: set[Batch] = set()
        self._results: dict[Batch, Compiled | BaseException] = {}
        self._finished: SimpleQueue[None] = SimpleQueue()  # only wakes the thread that waits for results

    @property
    def is_open_here(self) -> bool:
        """Whether this thread may add batches."""
        return not self._is_closed and threading.get_ident() == self._owner

    def add(self, batch: Batch) -> None:
        """Has a batch compiled after those that wait."""
        if batch not in self._added:
            self._added.add(batch)
            self._waiting.append(batch)
            self._start_thread()

    def results(self, batches: Sequence[Batch]) -> Iterator[tuple[Batch, Compiled]]:
        """Has these batches compiled first, in order, and yields each as it ends. It raises the first failure."""
        with self._lock:
            self._added.update(batches)
            self._waiting.extendleft(reversed(batches))
        left = set(batches)
        for _ in left:
            self._start_thread()
        while left:
            if not (ready := [batch for batch in left if batch in self._results]):
                self._finished.get()
            for batch in ready:
                left.remove(batch)
                if isinstance(result := self._results[batch], BaseException):
                    raise result
                yield batch, result

    def close(self) -> None:
        """Abandons what is unfinished, and waits for the threads and processes to end."""
        self._is_closed = True
        for worker in self._workers:
            worker.abandon()
        for worker in self._workers:
            worker.close()
        self._results.clear()

    def _start_thread(self) -> None:
        with self._lock:
            if self._idle:
                _thread.start_new_thread(self._work, (self._idle.pop(),))

    def _work(self, worker: Worker) -> None:
        system.ignore_broken_pipes()
        with worker.busy:
            while (batch := self._next_for(worker)) is not None:
                worker.wants_process |= len(self._added) - len(self._results) >= WORTH_PROCESSES
                try:
                    self._results[batch] = self._compile(batch, worker)
                except BaseException as failure:
                    self._results[batch] = failure
                self._finished.put(None)

    def _next_for(self, worker: Worker) -> Batch | None:
        with self._lock:
            while self._waiting and not self._is_closed:
                if (batch := self._waiting.popleft()) not in self._begun:
                    self._begun.add(batch)
                    return batch
            self._idle.append(worker)
            return None
