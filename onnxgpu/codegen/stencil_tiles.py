"""Finds the window that a reduction slides over its input, and ranks the tiles of outputs that a thread may take."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from onnxgpu.codegen.group import Context, Reduction, reads_in
from onnxgpu.ir import algebra
from onnxgpu.ir.expr import Expr
from onnxgpu.ir.sizes import volume
from onnxgpu.ir.tensor import Index

MOST_POINTS = 512  # in a window, since one thread takes them all
MOST_UNROLLED_POINTS = 64
MOST_TERMS = 200  # that are written out in a kernel's source, each for all lanes
MOST_LANES = 8
MOST_OUTPUTS = 8
MOST_REGISTERS = 168
THREADS = 128


@dataclass(frozen=True)
class Stencil:
    rows: Index  # the one that moves the input least comes last
    columns: Index
    channel: Expr  # the row variable that a thread's lanes run along
    position: Expr  # the row variable along which the window slides
    tap: Expr  # the column variable along the same axis
    inner: Index  # the column variables that are always unrolled: the tap, and a group's adjacent channels
    gap: int  # between the nearest positions that read the same elements
    shift: int  # the taps by which their windows differ
    group: int  # how many channels in a row read the same elements
    is_channels_last: bool
    has_weights: bool
    itemsize: int

    @property
    def points(self) -> int:
        return points_of(self.columns)


@dataclass(frozen=True)
class Tile:
    lanes: int
    outputs: int
    is_unrolled: bool  # the whole window: its weights are then fetched before the input is ready

    def __str__(self) -> str:
        return f"tile {self.outputs}x{self.lanes}{' unrolled' * self.is_unrolled}"


def points_of(columns: Index) -> int:
    return math.prod(x.extent.attr for x in columns)


def _steps(context: Context, offset: Expr) -> Iterator[tuple[Expr, int, int]]:
    """For each term that is a multiple of variable // divisor: the variable, the multiple and the divisor."""
    for term, coefficient in algebra.terms_of(offset).items():
        factors = algebra.factors_of(term)
        step = abs(coefficient) * context.guess(volume(x for x in factors if x.is_uniform))
        for x in factors:
            if x.op == "var":
                yield x, step, 1
            elif x.op == "floordiv" and x.args[0].op == "var" and x.args[1].is_const:
                yield x.args[0], step, x.args[1].attr


def find(context: Context, rows: Index, columns: Index, reductions: Sequence[Reduction]) -> Stencil | None:
    """A window overlaps its neighbours, or else is shared by a group of channels."""
    if len(reductions) != 1 or not all(x.extent.is_const for x in columns) or points_of(columns) > MOST_POINTS:
        return None
    rows, tap, main = tuple(x for x in rows if not x.is_const), columns[-1], context.main_read(reductions[0].values)
    if main is None or tap.extent.attr > MOST_UNROLLED_POINTS:
        return None
    terms = list(_steps(context, main.args[1]))
    steps, divisors = {x: step for x, step, _ in terms}, {x: divisor for x, _, divisor in terms}
    weights = [x for x in reads_in(reductions[0].values) if len(x.variables.intersection(rows)) == 1 and x is not main]
    rows = tuple(sorted(rows, key=lambda x: -steps.get(x, 0)))
    channel = next((x for x in rows if weights and x in weights[0].variables), rows[-1] if rows else None)
    sliding = [x for x in rows if x is not channel and steps.get(x) and divisors[x] == 1]
    if channel is None or not sliding or not steps.get(tap):
        return None
    position = min(reversed(sliding), key=lambda x: max(steps[x], steps[tap]) // math.gcd(steps[x], steps[tap]))
    gap, shift = (steps[x] // math.gcd(steps[position], steps[tap]) for x in (tap, position))
    overlaps = shift < tap.extent.attr and gap < context.guess(position.extent)
    if not overlaps and divisors.get(channel, 1) == 1:
        return None
    inner = (*(x for x in columns[:-1] if steps.get(x, math.inf) < steps[tap]), tap)
    return Stencil(
        rows,
        columns,
        channel,
        position,
        tap,
        inner if points_of(inner) <= MOST_UNROLLED_POINTS else (tap,),
        gap if overlaps else 1,
        shift if overlaps else tap.extent.attr,
        divisors.get(channel, algebra.content(channel.extent)),
        rows[-1] is channel,
        bool(weights),
        main.attr.dtype.itemsize,
    )


class _Estimate:
    """One thread's work for a tile, and the time that all threads take."""

    def __init__(self, context: Context, stencil: Stencil, tile: Tile) -> None:
        taps, length = stencil.tap.extent.attr, context.guess(stencil.position.extent)
        unrolled = stencil.points if tile.is_unrolled else points_of(stencil.inner)
        depth = points_of(stencil.inner) // taps
        span, groups = (tile.outputs - 1) * stencil.shift + taps, -(-tile.lanes // stencil.group)
        inputs, weights = span * groups * unrolled // taps, unrolled * tile.lanes * stencil.has_weights
        widest = max(16 // stencil.itemsize, 1)
        input_width = math.gcd(groups * depth, widest) if stencil.is_channels_last else 1
        accesses = (inputs // input_width, input_width), (weights // (width := math.gcd(tile.lanes, widest)), width)
        words = sum(count * -(-width * stencil.itemsize // 4) for count, width in accesses)
        sums = tile.lanes * tile.outputs
        self.terms = unrolled * tile.outputs
        self.registers = words + sums * -(-stencil.itemsize // 4) + 24

        rounds = stencil.points // unrolled
        conversions = (inputs + weights) * (stencil.itemsize < 4)
        per_round = unrolled * sums + conversions + 2 * sum(count for count, _ in accesses) + words // 2
        instructions = rounds * per_round + 60 + 8 * sums
        others = math.prod(context.guess(x.extent) for x in stencil.rows if x is not stencil.position)
        threads = others // tile.lanes * -(-length // (tile.outputs * stencil.gap)) * stencil.gap
        warps = -(-threads // (THREADS * context.options.target.multiprocessors))  # on the busiest scheduler
        resident = max(1, min(512 // self.registers, 16))
        busy, waiting = max(instructions, 4 * rounds * words), 500 * (rounds + 1)
        self.cycles = warps * busy + -(-warps // resident) * waiting


def _outputs(context: Context, stencil: Stencil) -> list[int]:
    """For a length that is known, the fewest outputs that cover it in each number of tiles."""
    length = context.assumptions.size(stencil.position.extent)
    if not isinstance(length, int):  # one guard
        return [1, 2, 4] if length >= 4 * stencil.gap else [1]
    run = -(-length // stencil.gap)
    counts = range(1, min(MOST_OUTPUTS, length // stencil.gap) + 1)
    return [count for count in counts if count == -(-run // -(-run // count))] or [1]


def ranked(context: Context, stencil: Stencil) -> list[Tile]:
    """The tiles that fit in registers, the one expected to be quickest first."""
    channels, group = algebra.content(stencil.channel.extent), stencil.group
    widths = [x for x in range(1, MOST_LANES + 1) if channels % x == 0 and (x % group == 0 or group % x == 0)]
    unrollings = (True,) if len(stencil.inner) == len(stencil.columns) else (False, True)
    tiles = [Tile(x, count, whole) for count in _outputs(context, stencil) for x in widths for whole in unrollings]
    estimates = {tile: _Estimate(context, stencil, tile) for tile in tiles}
    fitting = [tile for tile, x in estimates.items() if x.registers <= MOST_REGISTERS and x.terms <= MOST_TERMS]
    return sorted(fitting, key=lambda tile: estimates[tile].cycles)
