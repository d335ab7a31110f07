"""Finds the window that a reduction slides over its input, and ranks the tiles of outputs that a thread may take."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from onnxgpu.codegen.group import CodegenContext, Reduction, reads_in
from onnxgpu.ir import algebra
from onnxgpu.ir.expr import ONE, Expr
from onnxgpu.ir.sizes import volume
from onnxgpu.ir.tensor import Index

MOST_POINTS = 1024  # in a window, since one thread takes them all
MOST_TAPS = 32
MOST_TERMS = 200  # that are written out in a kernel's source, each for all lanes
MOST_LANES = 8
MOST_OUTPUTS = 8
MOST_REGISTERS = 168
THREADS = 128
SMALL_WINDOW = 9  # is always written out whole
LOAD_CYCLES = 450


@dataclass(frozen=True)
class Stencil:
    """A reduction whose columns are a window that slides over its input."""

    rows: Index  # the one that moves the input least comes last
    columns: Index  # the last one runs along the same axis as `position`
    parts: tuple[int, ...]  # how much of each column is written out, whatever the tile
    channel: Expr  # the row variable that a thread's lanes run along
    position: Expr  # the row variable along which the window slides
    gap: int  # between the nearest positions that read the same elements
    shift: int  # the taps by which their windows differ
    group: int  # how many channels in a row read the same elements
    has_weights: bool
    itemsize: int  # of the input
    total_words: int  # registers for one output's accumulators

    @property
    def points(self) -> int:
        return points_of(self.columns)

    @property
    def is_channels_last(self) -> bool:
        return self.rows[-1] is self.channel


@dataclass(frozen=True)
class Tile:
    """What one thread computes: so many channels, its lanes, at so many output positions."""

    lanes: int
    outputs: int
    is_unrolled: bool  # the whole window: its weights are then fetched before the input is ready

    def __str__(self) -> str:
        return f"tile {self.outputs}x{self.lanes}{' unrolled' * self.is_unrolled}"


def points_of(columns: Index) -> int:
    return math.prod(x.extent.attr for x in columns)


def _steps(context: CodegenContext, offset: Expr) -> tuple[dict[Expr, int], dict[Expr, int]]:
    """Returns each variable's step and divisor, from the terms of the form step * (variable // divisor)."""
    steps, divisors = {}, {}
    for term, coefficient in algebra.terms_of(offset).items():
        factors = algebra.factors_of(term)
        for factor in factors:
            x, divisor = factor.args if factor.op == "floordiv" else (factor, ONE)
            if x.op == "var" and divisor.is_const:
                steps[x] = abs(coefficient) * context.guess(volume(x for x in factors if x.is_uniform))
                divisors[x] = divisor.attr
    return steps, divisors


def _unrolled_parts(columns: Index, steps: Mapping[Expr, int], itemsize: int) -> list[int]:
    """Returns how much of each column is always unrolled: the last one's taps, and a vector of a group's channels."""
    *others, last = columns
    taps = next(x for x in range(MOST_TAPS, 0, -1) if last.extent.attr % x == 0)
    parts = [x.extent.attr if steps.get(x) == 1 else 1 for x in others]
    widest = max(16 // itemsize, 1)
    parts = [math.gcd(x, widest) if x % widest == 0 or x > MOST_LANES else x for x in parts]
    return [*(x if x * taps <= 2 * MOST_TAPS else 1 for x in parts), taps]


def find(context: CodegenContext, rows: Index, columns: Index, reductions: Sequence[Reduction]) -> Stencil | None:
    """Returns a reduction as a stencil, if its window overlaps the next or is shared by a group of channels."""
    if len(reductions) != 1 or not all(x.extent.is_const for x in columns) or points_of(columns) > MOST_POINTS:
        return None
    values, rows = reductions[0].values, tuple(x for x in rows if not x.is_const)
    if (main := context.main_read(values)) is None or len(rows) < 2:
        return None
    steps, divisors = _steps(context, main.args[1])
    rows = tuple(sorted(rows, key=lambda x: -steps.get(x, 0)))
    weights = [x for x in reads_in(values) if len(x.variables.intersection(rows)) == 1 and x is not main]
    channel = next(x for x in rows if x in weights[0].variables) if weights else rows[-1]
    sliding = [x for x in reversed(rows) if x is not channel and divisors.get(x) == 1]
    if not sliding or not (tap_step := steps.get(columns[-1])):
        return None
    position = min(sliding, key=lambda x: max(steps[x], tap_step) // math.gcd(steps[x], tap_step))
    gap, shift = (step // math.gcd(steps[position], tap_step) for step in (tap_step, steps[position]))
    parts = _unrolled_parts(columns, steps, main.attr.dtype.itemsize)
    overlaps = shift < parts[-1] and gap < max(context.guess(position.extent), 2)
    if not overlaps and divisors.get(channel, 1) == 1:
        return None
    return Stencil(
        rows=rows,
        columns=columns,
        parts=tuple(parts),
        channel=channel,
        position=position,
        gap=gap if overlaps else 1,
        shift=shift if overlaps else parts[-1],
        group=divisors.get(channel, algebra.content(channel.extent)),
        has_weights=bool(weights),
        itemsize=main.attr.dtype.itemsize,
        total_words=sum(-(-x.dtype.itemsize // 4) for x in values),
    )


class _Estimate:
    """One thread's work for a tile, and the time that all threads take."""

    def __init__(self, context: CodegenContext, stencil: Stencil, tile: Tile) -> None:
        taps, length = stencil.parts[-1], context.guess(stencil.position.extent)
        unrolled = stencil.points if tile.is_unrolled else math.prod(stencil.parts)
        group_channels = math.prod(stencil.parts) // taps
        span, groups = (tile.outputs - 1) * stencil.shift + taps, -(-tile.lanes // stencil.group)
        inputs, weights = span * groups * unrolled // taps, unrolled * tile.lanes * stencil.has_weights
        widest = max(16 // stencil.itemsize, 1)
        input_width = math.gcd(groups * group_channels, widest) if stencil.is_channels_last else 1
        accesses = (inputs // input_width, input_width), (weights // (width := math.gcd(tile.lanes, widest)), width)
        words = sum(count * -(-width * stencil.itemsize // 4) for count, width in accesses)
        accumulators = tile.lanes * tile.outputs
        self.terms = unrolled * tile.outputs
        self.registers = words + accumulators * stencil.total_words + 24

        # The factors are fitted to timings on an H100.
        rounds, loads = stencil.points // unrolled, sum(count for count, _ in accesses)
        conversions = (inputs + weights) * (stencil.itemsize < 4)
        per_round = unrolled * accumulators + conversions // 2 + 2 * loads + 2 * words
        per_warp = rounds * per_round + self.registers * accumulators // 10 + 64
        others = math.prod(context.guess(x.extent) for x in stencil.rows if x is not stencil.position)
        threads = others // tile.lanes * -(-length // (tile.outputs * stencil.gap)) * stencil.gap
        warps = -(-threads // (THREADS * context.options.target.multiprocessors))  # on the busiest scheduler
        self.cycles = warps * per_warp + rounds * LOAD_CYCLES


def _outputs(context: CodegenContext, stencil: Stencil) -> list[int]:
    """Returns the counts of outputs to try: for a known length, the fewest that cover it in each number of tiles."""
    length = context.assumptions.size(stencil.position.extent)
    if not isinstance(length, int):  # one guard
        return [1, 2, 4] if not context.assumptions.is_general and length >= 4 * stencil.gap else [1]
    run = -(-length // stencil.gap)
    counts = range(1, min(MOST_OUTPUTS, length // stencil.gap) + 1)
    return [count for count in counts if count == -(-run // -(-run // count))] or [1]


def ranked(context: CodegenContext, stencil: Stencil) -> list[Tile]:
    """Returns the tiles that fit in registers, the one expected to be quickest first."""
    channels, group = algebra.content(stencil.channel.extent), stencil.group
    widths = [x for x in range(1, MOST_LANES + 1) if channels % x == 0 and (x % group == 0 or group % x == 0)]
    unrollings = (True,) if stencil.points <= max(math.prod(stencil.parts), SMALL_WINDOW) else (False, True)
    tiles = [Tile(x, count, whole) for count in _outputs(context, stencil) for x in widths for whole in unrollings]
    estimates = {tile: _Estimate(context, stencil, tile) for tile in tiles}
    fitting = [tile for tile, x in estimates.items() if x.registers <= MOST_REGISTERS and x.terms <= MOST_TERMS]
    return sorted(fitting, key=lambda tile: estimates[tile].cycles)
