"""Gives onnxgpu damaged models or inputs, and prints each that ends in anything but success or a named error."""

import argparse
import resource
import sys
from pathlib import Path

from tests.badfiles.inputs import InputMutant
from tests.badfiles.models import ModelMutant, node_tests
from tests.conformance.workers import run_all

MEMORY_CAP = 2 * 10**9


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.badfiles", description=__doc__)
    parser.add_argument("kind", choices=("models", "inputs"))
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=2000)
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--timeout", type=float, default=30, help="seconds after which a file counts as a hang")
    parser.add_argument("--corpus", type=Path, metavar="DIR", help="mutate the models here")
    parser.add_argument("--compile", action="store_true", help="go on to compile, run and validate")
    parser.add_argument("--save", type=Path, metavar="DIR", help="write each failing file here")
    arguments = parser.parse_args()
    seeds = range(arguments.first, arguments.first + arguments.count)
    if arguments.kind == "inputs":
        mutants = list(map(InputMutant, seeds))
    else:
        corpus = tuple(sorted(arguments.corpus.glob("*.onnx"))) if arguments.corpus else ()
        mutants = [ModelMutant(seed, corpus, arguments.compile) for seed in seeds]
        node_tests()  # once, for all workers
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_CAP, MEMORY_CAP))
    failures = 0
    for mutant, failure in run_all(mutants, "host", arguments.workers, arguments.timeout):
        if failure:
            failures += 1
            print(f"seed {mutant.seed}: {ascii(failure)[1:-1]}", flush=True)
            if arguments.save:
                arguments.save.mkdir(parents=True, exist_ok=True)
                mutant.save(arguments.save)
    print(f"{failures} of {len(mutants):,} failed")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
