"""Worker processes for jobs that may crash or hang. Each keeps to one processor."""

import multiprocessing
import os
import signal
import time
from dataclasses import dataclass
from multiprocessing.connection import wait

LONGEST_JOB_S = 600


@dataclass(frozen=True)
class Lost:
    """Stands for the result of a job that ended its worker."""

    reason: str


class _Worker:
    def __init__(self, prepare):
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(prepare, theirs), daemon=True)
        self._process.start()
        theirs.close()

    def give(self, job):
        self.job, self.since = job, time.monotonic()
        self.pipe.send(job)

    def result(self):
        if not self.pipe.poll():
            return Lost(f"it ran for over {LONGEST_JOB_S} s")
        try:
            return self.pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join()
            return Lost(f"its process ended with the status {self._process.exitcode}")

    def stop(self):
        self._process.kill()
        self._process.join()
        self.pipe.close()


def _serve(prepare, pipe):
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with prepare() as perform:
        while True:
            pipe.send(perform(pipe.recv()))


def results(prepare, next_job, workers, seconds, is_clean):
    """Yields each job with its result, until `next_job()` gives None or `seconds` have passed.

    `prepare()` is a context that gives the function for a job. After a result that is not clean, its worker is
    replaced, since an error on a GPU can outlast the session.
    """
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    busy, deadline = [], time.monotonic() + seconds
    try:
        while len(busy) < workers and (job := next_job()) is not None:
            busy.append(_Worker(prepare))
            busy[-1].give(job)
        while busy and time.monotonic() < deadline:
            ready = wait([worker.pipe for worker in busy], timeout=0.5)
            for worker in [x for x in busy if x.pipe in ready or time.monotonic() > x.since + LONGEST_JOB_S]:
                result = worker.result()
                yield worker.job, result
                job = next_job()
                if job is None or isinstance(result, Lost) or not is_clean(result):
                    busy.remove(worker)
                    worker.stop()
                    if job is None:
                        continue
                    busy.append(worker := _Worker(prepare))
                worker.give(job)
    finally:
        for worker in busy:
            worker.stop()
