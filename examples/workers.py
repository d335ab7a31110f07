"""Spreads batches over threads, which share one session, and over processes, which each get a copy of it.

python examples/workers.py MODEL.onnx [DEVICE]
"""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

import onnxgpu

session: onnxgpu.Session


def use(given: onnxgpu.Session) -> None:
    global session
    session = given


def best_scores(images: NDArray[Any]) -> list[float]:
    scores = session.run(None, {session.get_inputs()[0].name: images})[0]
    return [round(float(x), 6) for x in scores.max(axis=1)]


def main(path: str, device: str = "auto") -> None:
    use(onnxgpu.Session(path, device=device))
    shape = (session.get_inputs()[0].shape or [])[1:]
    batches = np.random.default_rng(0).standard_normal((6, 2, *shape), np.float32)
    with ThreadPoolExecutor(4) as threads:
        print("threads:", *threads.map(best_scores, batches))
    # CUDA does not survive a fork, so the processes are spawned. Each unpickles the session once.
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn"), initializer=use, initargs=(session,)) as pool:
        print("processes:", *pool.map(best_scores, batches))


if __name__ == "__main__":
    main(*sys.argv[1:])
