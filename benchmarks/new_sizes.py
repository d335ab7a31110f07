"""Times how long a program that has been up for ten seconds waits for sizes that it has not brought before.

Each model gets a process with an empty cache, which repeats one shape until that time is up. A wait is the time of a
new shape's first run less that of its second. `python -m models.fetch` gets the files.
"""

import argparse
import multiprocessing
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import onnxgpu
from benchmarks.published.files import find_models
from benchmarks.tables import markdown
from models import FILES
from models.published_inputs import WORKLOADS

NEW_SHAPES = 24
MOST_GROWTH = 8  # of the size that changes, over the first


def waits(name: str, path: Path, device: str, seconds: float) -> list[str]:
    """Returns a model's row of the table."""
    started, workload = time.perf_counter(), WORKLOADS[name]
    most_steps = max(NEW_SHAPES, (MOST_GROWTH - 1) * workload.first_size // workload.growth)
    first, waited = workload.feeds(0), []
    with onnxgpu.Session(path, device=device, plan_ahead=True) as session:
        session.run(None, first)
        while time.perf_counter() < started + seconds:
            session.run(None, first)
            time.sleep(0.01)
        is_done, plans = session.wait_for_plans(0), session.statistics.plans
        for step in np.random.default_rng(0).permutation(most_steps)[:NEW_SHAPES]:
            feeds, times = workload.feeds(1 + int(step)), [time.perf_counter()]
            for _ in range(2):
                session.run(None, feeds)
                times.append(time.perf_counter())
            waited.append(1e3 * (2 * times[1] - times[0] - times[2]))
        figures = f"{statistics.median(waited):.1f}", f"{max(waited):.1f}", str(session.statistics.plans - plans)
    return [name, *figures, "yes" if is_done else "no"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.new_sizes", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(WORKLOADS)} (default: all)")
    parser.add_argument("--device", default="cuda", help="cuda (the default), cuda:N or host")
    parser.add_argument("--folder", type=Path, default=FILES, help="where the models are")
    parser.add_argument("--seconds", type=float, default=10, help="that the program is up before the sizes change")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in WORKLOADS]:
        parser.error(f"no model is called {unknown[0]}; choose from {', '.join(WORKLOADS)}")
    rows = [["model", "median wait (ms)", "longest wait (ms)", "plans made in runs", "background done in time"]]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        for name, path in find_models(arguments.names or list(WORKLOADS), arguments.folder, Path(scratch)).items():
            os.environ["ONNXGPU_CACHE_DIR"] = os.path.join(scratch, f"cache of {name}")
            os.environ["CUDA_CACHE_DISABLE"] = "1"  # where NVRTC keeps kernels too
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                rows.append(process.submit(waits, name, path, arguments.device, arguments.seconds).result())
            print(*rows[-1], flush=True)
    print(markdown(rows))


if __name__ == "__main__":
    main()
