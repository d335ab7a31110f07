"""Measures every wgmma tile on an sm_90a GPU, or fits the tile cost model to such times on any machine."""

import argparse
import sys
from pathlib import Path

from benchmarks.tile_costs import data, fit, measure, networks


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tile_costs", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    timing = commands.add_parser("measure", help="time every tile, on an sm_90a GPU")
    timing.add_argument("file", type=Path, help="the CSV file to write")
    timing.add_argument("--networks", nargs="+", default=[*networks.ZOO, *networks.OTHERS], metavar="NAME:BATCH:TYPE")
    timing.add_argument("--seconds", type=float, default=600, help="start no network after this long")
    fitting = commands.add_parser("fit", help="print refitted constants, and how well they and the shipped ones pick")
    fitting.add_argument("file", type=Path, nargs="?", default=data.COMMITTED, help="default: the committed times")
    fitting.add_argument("--layers", action="store_true", help="also score each layer")
    arguments = parser.parse_args()
    if arguments.command == "fit":
        for kind, layers in fit.by_kind(fit.layers_of(*data.read(arguments.file))).items():
            print(f"{kind}\n{fit.report(layers, fit.fit(layers), arguments.layers)}\n")
    elif missing := measure.measure(arguments.file, arguments.networks, arguments.seconds):
        sys.exit(f"not measured: {' '.join(missing)}")


if __name__ == "__main__":
    main()
