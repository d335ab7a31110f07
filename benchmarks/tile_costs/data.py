"""The file of tile times: CSV, with one row for each tile of each layer, under a comment that names the machine."""

import csv
import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxgpu.codegen.backends.wgmma.gemm_tiles import Tile, Workload

COMMITTED = Path(__file__).with_name("h100.csv")


@dataclass(frozen=True)
class Timing:
    """The time of one tile on one layer, between launches that have their default tiles."""

    network: str
    layer: int  # the number of its first launch
    repeats: int  # how many of the network's launches have the same kernel
    workload: Workload
    tile: Tile
    microseconds: float
    delay: float  # how many microseconds longer the next launch takes than after the default tile


def _header() -> list[str]:
    workload, tile = ([field.name for field in dataclasses.fields(x)] for x in (Workload, Tile))
    return ["network", "layer", "repeats", *workload, *(f"tile_{name}" for name in tile), "microseconds", "delay"]


def start(path: Path, machine: str) -> None:
    path.write_text(f"# {machine}\n{','.join(_header())}\n")


def append(path: Path, timings: Iterable[Timing]) -> None:
    with path.open("a") as file:
        for x in timings:
            numbers = map(int, (x.layer, x.repeats, *dataclasses.astuple(x.workload), *dataclasses.astuple(x.tile)))
            print(x.network, *numbers, f"{x.microseconds:.2f}", f"{x.delay:.2f}", sep=",", file=file)


def read(path: Path) -> tuple[list[Timing], int]:
    """Returns the times, and the number of multiprocessors that the GPU had."""

    def record(kind: Any, row: dict[str, Any], prefix: str = "") -> Any:
        values = ((int(row.get(prefix + x.name, x.default)), x.type) for x in dataclasses.fields(kind))
        return kind(*(bool(value) if annotation == "bool" else value for value, annotation in values))

    machine, *lines = path.read_text().splitlines()
    timings = [
        Timing(
            *(row["network"], int(row["layer"]), int(row["repeats"])),
            *(record(Workload, row), record(Tile, row, "tile_")),
            *(float(row["microseconds"]), float(row["delay"])),
        )
        for row in csv.DictReader(lines)
    ]
    return timings, int(machine.partition(" multiprocessors")[0].split()[-1])
