"""Times a ResNet-50 in int8 and a BERT in fp8, both in Q/DQ form, beside the same models in fp16.

The distance is the relative L2 error against the unquantised model in float64, which is mostly the quantisation's own.
So each model is then validated node by node, as `onnxgpu validate --per-node` does.
"""

from argparse import BooleanOptionalAction
from pathlib import Path

import onnxgpu
from benchmarks.timing import median_us
from benchmarks.turns import Column, Figures, exit_with_failures, script_parser, table_of, take_turns
from benchmarks.zoo.cliffs import cliff_finder
from benchmarks.zoo.comparison import record_of
from models.cells import Cell, add_folder_argument, load_samples, relative_error
from models.quantised import RECIPES, quantised_path, source_cell
from models.workers import Steps
from models.zoo import export_missing
from onnxgpu.validation import validate

COLUMNS: dict[str, Column] = {
    "fp16, µs": "{fp16_us:.0f}",
    "Quantised, µs": "{quantised_us:.0f}",
    "Ratio": lambda x: f"{x['fp16_us'] / x['quantised_us']:.2f}x",
    "Launches": "{launches}",
    "Distance": "{distance:.1e}",
    "Nodes found right": "{right_nodes}",
}


def _in_fp16(name: str, batch: int) -> Cell:
    return Cell(RECIPES[name].architecture, batch, "float16")


def timing_steps(name: str, batch: int, folder: Path, device: str) -> Steps:
    path, half = quantised_path(name, batch, folder), _in_fp16(name, batch)
    sample, half_sample = (load_samples(cell.samples_path(folder))[0] for cell in (source_cell(name, batch), half))
    baseline = onnxgpu.Session(half.model_path(folder), device=device).bind(half_sample.feeds)
    session = onnxgpu.Session(path, device=device)
    binding, find_cliffs = session.bind(sample.feeds), cliff_finder(path, sample.feeds, {"device": device})

    def quantised() -> Figures:
        return {
            "quantised_us": median_us(binding.run, binding.synchronize),
            "launches": session.statistics.launches,
            "distance": relative_error(binding.read()[0], sample.expected),
        }

    return {
        "fp16": lambda: {"fp16_us": median_us(baseline.run, baseline.synchronize)},
        "quantised": quantised,
        "cliffs": lambda: record_of(find_cliffs()),
    }


def validation_steps(name: str, batch: int, folder: Path, device: str) -> Steps:
    """Validates at once: nothing is timed, so it need not wait for its turn."""
    feeds = load_samples(source_cell(name, batch).samples_path(folder))[0].feeds
    report = validate(quantised_path(name, batch, folder), feeds, per_node=True, device=device)
    checks = report.nodes or []
    judged, wrong = sum(not check.skipped for check in checks), [check.name for check in checks if not check.passed]

    def verdict() -> Figures:
        if not (report.passed and judged):
            raise ValueError(f"{report.verdict}: {len(wrong)} of {judged} judged nodes are wrong: {wrong[:5]}")
        return {"right_nodes": f"{judged} of {len(checks)}"}

    return {"validating": verdict}


def main() -> None:
    parser = script_parser("benchmarks.quantised", __doc__)
    parser.add_argument(
        "names", nargs="*", default=list(RECIPES), metavar="NAME", help=f"of {', '.join(RECIPES)} (all)"
    )
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--time", action=BooleanOptionalAction, default=True)
    parser.add_argument("--validate", action=BooleanOptionalAction, default=True)
    add_folder_argument(parser)
    parser.set_defaults(prepare_timeout=900)  # the reference takes minutes at batch 32
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in RECIPES]:
        parser.error(f"no model is called {unknown[0]}; choose from {', '.join(RECIPES)}")
    names, batch = arguments.names, arguments.batch
    export_missing([cell(name, batch) for name in names for cell in (source_cell, _in_fp16)], arguments.folder)

    results: dict[str, Figures] = {name: {} for name in names}
    for prepare, is_wanted in (("timing_steps", arguments.time), ("validation_steps", arguments.validate)):
        jobs = {x: (f"benchmarks.quantised:{prepare}", x, batch, arguments.folder, arguments.device) for x in names}
        for name, figures in take_turns(jobs if is_wanted else {}, arguments).items():
            results[name] |= figures
    print(f"\nAt batch {batch}:\n\n{table_of(results, COLUMNS)}")
    exit_with_failures(results)


if __name__ == "__main__":
    main()
