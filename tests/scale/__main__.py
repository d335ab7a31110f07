"""Measures what docs/limits.md states, and exits with 1 if a bound does not hold."""

import argparse
import sys
import tempfile
from pathlib import Path

from tests.scale import measure
from tests.scale.chains import CHAINS
from tests.scale.excesses import EXCESSES
from tests.scale.structures import ALL

MOST_REFUSAL_SECONDS = 5
CHAIN_LENGTHS, STRUCTURE_COUNTS, MOST_GROWTH = (5_000, 50_000), (200, 2_000), 15
LEAST_BYTES = 2 * 10**6  # that the peak of a process can tell from none
LARGE_MODEL_BYTES, MOST_LOADING_SHARE = 5 * 10**9, 1.3


def refusals(folder, device):
    for name in EXCESSES:
        refusal = measure.refusal(name, folder)
        holds = not refusal.problem and refusal.seconds < MOST_REFUSAL_SECONDS
        yield holds, f"{name}: {refusal.seconds:.1f} s, {refusal.peak_bytes / 1e6:,.0f} MB {refusal.problem or ''}"


def _growth(name, small, large):
    time, memory = large[0] / small[0], large[1] / max(small[1], LEAST_BYTES)
    return (
        max(time, memory) < MOST_GROWTH,
        f"{name}: {small[0]:.2f} to {large[0]:.2f} s ({time:.1f} times), "
        f"{small[1] / 1e6:,.0f} to {large[1] / 1e6:,.0f} MB ({memory:.1f} times)",
    )


def chains(folder, device):
    for kind in CHAINS:
        yield _growth(kind, *(measure.chain_cost(kind, length, folder) for length in CHAIN_LENGTHS))


def structures(folder, device):
    for build in ALL:
        yield _growth(build.__name__, *(measure.structure_cost(build, count) for count in STRUCTURE_COUNTS))


def loading(folder, device):
    size, peak = measure.loading_peak(LARGE_MODEL_BYTES, folder, device)
    yield (
        peak < MOST_LOADING_SHARE * size,
        f"a {size / 1e9:.2f} GB model: {peak / 1e9:.2f} GB ({peak / size:.2f} times)",
    )


def main():
    parts = {part.__name__: part for part in (refusals, chains, structures, loading)}
    parser = argparse.ArgumentParser(prog="python -m tests.scale", description=__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--device", default="host", help="with cuda, the large model is also run")
    arguments, has_failed = parser.parse_args(), False
    with tempfile.TemporaryDirectory() as folder:
        for name in [arguments.only] if arguments.only else parts:
            for holds, figures in parts[name](Path(folder), arguments.device):
                print("ok  " if holds else "FAIL", figures.strip(), flush=True)
                has_failed |= not holds
    return has_failed


if __name__ == "__main__":
    sys.exit(main())
