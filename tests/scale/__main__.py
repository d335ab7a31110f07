"""Measures what docs/limits.md states, and exits with 1 if a bound does not hold."""

import argparse
import functools
import math
import sys
import tempfile
from pathlib import Path

from tests.scale import measure
from tests.scale.chains import CHAINS
from tests.scale.excesses import EXCESSES
from tests.scale.structures import ALL

MOST_REFUSAL_SECONDS = 5
CHAIN_LENGTHS, STRUCTURE_COUNTS, MOST_GROWTH = (5_000, 50_000), (200, 2_000), 15
MOST_TRIES = 3
LEAST_BYTES = 2 * 10**6  # that the peak of a process can tell from none
LARGE_MODEL_BYTES, MOST_LOADING_SHARE = 5 * 10**9, 1.3


def refusals(folder, device):
    for name in EXCESSES:
        refusal = measure.refusal(name, folder)
        holds = not refusal.problem and refusal.seconds < MOST_REFUSAL_SECONDS
        yield holds, f"{name}: {refusal.seconds:.1f} s, {refusal.peak_bytes / 1e6:,.0f} MB {refusal.problem or ''}"


def growth(name, cost_at, sizes):
    """A busy machine only adds time, and up to half of it. So after a miss, each size's least figures count."""
    small = large = (math.inf, math.inf)
    for _ in range(MOST_TRIES):
        small, large = (
            tuple(map(min, least, cost_at(size))) for least, size in zip((small, large), sizes, strict=True)
        )
        time, memory = large[0] / small[0], large[1] / max(small[1], LEAST_BYTES)
        if time < MOST_GROWTH:
            break
    return (
        max(time, memory) < MOST_GROWTH,
        f"{name}: {small[0]:.2f} to {large[0]:.2f} s ({time:.1f} times), "
        f"{small[1] / 1e6:,.0f} to {large[1] / 1e6:,.0f} MB ({memory:.1f} times)",
    )


def chains(folder, device):
    for kind in CHAINS:
        yield growth(kind, functools.partial(measure.chain_cost, kind, folder=folder), CHAIN_LENGTHS)


def structures(folder, device):
    for build in ALL:
        yield growth(build.__name__, functools.partial(measure.structure_cost, build), STRUCTURE_COUNTS)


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
