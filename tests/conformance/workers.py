"""Runs cases in other processes, so that one that crashes or hangs costs only itself."""

import gc
import multiprocessing
import signal
import time
import traceback
from collections import deque
from multiprocessing.connection import wait
from pathlib import Path

import onnxgpu

_FORK = multiprocessing.get_context("fork")  # the parent never starts CUDA


def describe(error):
    """One line. An error that is not meant for users also says where it was raised."""
    text = " ".join(str(error).split())[:360]
    if isinstance(error, AssertionError) and text:
        return text
    if isinstance(error, onnxgpu.Error):
        return f"{type(error).__name__}: {text}"
    frames = traceback.extract_tb(error.__traceback__)[-2:]
    where = " < ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in reversed(frames))
    return f"{type(error).__name__}: {text} ({where})"


def _serve(connection, cases, device):
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    gc.freeze()  # a library's object in the parent's garbage may own threads, which a fork lacks
    while True:
        case = cases[connection.recv()]
        try:
            case.check(device)
        except Exception as error:
            connection.send((describe(error), type(error) is onnxgpu.DeviceError))
        else:
            connection.send((None, False))


class _Worker:
    def __init__(self, cases, device):
        self.connection, theirs = _FORK.Pipe()
        self.process = _FORK.Process(target=_serve, args=(theirs, cases, device), daemon=True)
        self.process.start()
        theirs.close()

    def start(self, number, timeout):
        self.number, self.deadline = number, time.monotonic() + timeout
        self.connection.send(number)

    def outcome(self):
        """The failure if any, and whether this process is of no more use."""
        if not self.connection.poll():
            return "no answer within the time limit", True
        try:
            return self.connection.recv()
        except (EOFError, ConnectionError):
            self.process.join()
            return f"the process died with exit code {self.process.exitcode}", True

    def stop(self):
        self.process.kill()
        self.process.join()
        self.connection.close()


def run_all(cases, device, workers, timeout):
    """Yields each case with its failure, which is None if it passed."""
    pending, idle, busy = deque(range(len(cases))), [], []
    try:
        while pending or busy:
            while pending and len(busy) < workers:
                busy.append(idle.pop() if idle else _Worker(cases, device))
                busy[-1].start(pending.popleft(), timeout)
            ready = wait([x.connection for x in busy], max(0, min(x.deadline for x in busy) - time.monotonic()))
            for worker in [x for x in busy if x.connection in ready or x.deadline <= time.monotonic()]:
                failure, is_spent = worker.outcome()
                busy.remove(worker)
                if is_spent:
                    worker.stop()
                else:
                    idle.append(worker)
                yield cases[worker.number], failure
    finally:
        for worker in (*idle, *busy):
            worker.stop()
