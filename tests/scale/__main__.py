"""Measures what docs/limits.md states, and exits with 1 if a bound does not hold."""

import argparse
import sys
import tempfile
from pathlib import Path

from tests.scale import measure
from tests.scale.chains import CHAINS
from tests.scale.excesses import EXCESSES
from tests.scale.structures import LINEAR, SUPERLINEAR

MOST_REFUSAL_SECONDS = 5
SHORT_CHAIN, LONG_CHAIN, MOST_GROWTH = 5_000, 50_000, 15
FEW, MANY, MOST_STRUCTURE_GROWTH = 200, 800, 8
LARGE_MODEL_BYTES, MOST_LOADING_SHARE = 5 * 10**9, 1.3


def refusals(folder, device):
    for name in EXCESSES:
        refusal = measure.refusal(name, folder)
        holds = not refusal.problem and refusal.seconds < MOST_REFUSAL_SECONDS
        yield holds, f"{name}: {refusal.seconds:.1f} s, {refusal.peak_bytes / 1e6:,.0f} MB {refusal.problem or ''}"


def chains(folder, device):
    for kind in CHAINS:
        short, long = (measure.chain_cost(kind, length, folder) for length in (SHORT_CHAIN, LONG_CHAIN))
        time, memory = (b / a for a, b in zip(short, long, strict=True))
        yield (
            max(time, memory) < MOST_GROWTH,
            f"{kind}: {short[0]:.1f} to {long[0]:.1f} s ({time:.1f} times), "
            f"{short[1] / 1e6:,.0f} to {long[1] / 1e6:,.0f} MB ({memory:.1f} times)",
        )


def structures(folder, device):
    for build in (*LINEAR, *SUPERLINEAR):
        few, many = measure.structure_seconds(build, FEW, MANY)
        bound = MOST_STRUCTURE_GROWTH if build in LINEAR else MOST_STRUCTURE_GROWTH * MANY / FEW
        yield many < bound * few, f"{build.__name__}: {few:.2f} to {many:.2f} s ({many / few:.1f} times)"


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
