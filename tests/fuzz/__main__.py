"""Runs random graphs and prints each that fails, shrunk: python -m tests.fuzz --count 500"""

import argparse
import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx

from onnxgpu.plan.options import TIERS
from tests.fuzz.generator import generate
from tests.fuzz.oracle import PLAIN, Oracle, Undecidable
from tests.fuzz.shrinker import shrink


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--tier", choices=TIERS)
    parser.add_argument("--compile-for", metavar="ARCH", help="only plan and compile, for a GPU such as sm_90a")
    parser.add_argument("--optimised-only", action="store_true", help="skip the plan with everything disabled")
    parser.add_argument("--no-shrink", action="store_true")
    parser.add_argument("--save", type=Path, metavar="DIR", help="write each failing model and its inputs here")
    arguments = parser.parse_args()
    tally = Counter()
    with suppress(KeyboardInterrupt):
        for seed in range(arguments.first, arguments.first + arguments.count):
            tally[fuzz(seed, arguments)] += 1
    print(", ".join(f"{count} {outcome}" for outcome, count in tally.most_common()))
    return "failed" in tally


def fuzz(seed, arguments):
    sample = generate(seed)
    try:
        oracle = Oracle(sample)
    except Undecidable as reason:
        print(f"seed {seed} is undecidable: {reason}", flush=True)
        return "undecidable"
    for plan, switches in [("optimised", {}), ("plain", PLAIN)][: 1 if arguments.optimised_only else 2]:
        options = {"device": arguments.device, "tier": arguments.tier, "compile_for": arguments.compile_for, **switches}
        if failure := oracle.check(**options):
            print(f"seed {seed} fails in the {plan} plan: {failure.kind}", flush=True)
            if not arguments.no_shrink:
                sample, failure = shrink(sample, failure, **options)
            print(f"{sample}\n{failure.detail}\n", flush=True)
            if arguments.save:
                save(sample, arguments.save / f"seed-{seed}")
            return "failed"
    return "passed"


def save(sample, folder):
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(sample.model, folder / "model.onnx")
    for run, feeds in enumerate(sample.feeds):
        np.savez(folder / f"inputs_{run}.npz", **feeds)


if __name__ == "__main__":
    sys.exit(main())
