"""Generates a direct convolution with all that is fused into it (kernels/direct/direct_conv.cuh)."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

from onnxgpu.codegen import backends, cpp, rows
from onnxgpu.codegen.direct import resources, search
from onnxgpu.codegen.direct.followers import ORIGIN, ChannelTotals, SlidingWindow, axis_constants, last_two
from onnxgpu.codegen.direct.operands import Operands, operations_in
from onnxgpu.codegen.direct.tiles import Axis, Finishing, Geometry, Tile, WindowWork, Workload, ceil_div
from onnxgpu.codegen.epilogue import Epilogue
from onnxgpu.codegen.group import CodegenContext, Reduction, Storage, Store, reads_in
from onnxgpu.codegen.pointwise import blocks_for
from onnxgpu.codegen.product import Problem, typical
from onnxgpu.codegen.structs import define_part, define_struct
from onnxgpu.codegen.writer import KernelWriter
from onnxgpu.ir import algebra, scalar
from onnxgpu.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT8, UINT8
from onnxgpu.ir.expr import ONE, ZERO, Expr, index, variable
from onnxgpu.ir.sizes import dense_strides, unflatten, volume
from onnxgpu.ir.tensor import Index
from onnxgpu.plan import rates
from onnxgpu.plan.data import Buffer, Launch

_TUNED_TILES = 6
_MOST_UNROLLED_MMAS = 640
_MOST_BOUNDED_ROWS = 8192  # that `typical` gives for a range with an end
_UNROUNDED = (FLOAT16, BFLOAT16, INT8, UINT8)  # that warpgroups take as they are; TF32 and float8 need more steps


@dataclass(frozen=True)
class Chain:
    """The work of one kernel: a convolution, the map that it may compute its input by, and what may follow it."""

    problem: Problem
    operands: Sequence[Expr]  # their loads
    stores: Sequence[Store]
    computed_input: Expr | None = None  # the tensor that the first loads, in its own variables
    window: SlidingWindow | None = None
    window_stores: Sequence[Store] = ()
    totals: ChannelTotals | None = None
    total_stores: Sequence[Store] = ()


def _finishing(epilogue: Epilogue) -> Finishing:
    values, problem = [*(store.value for store in epilogue.stores), *epilogue.kept], epilogue.problem
    widest = max((store.storage.dtype.itemsize for store in epilogue.stores), default=2)
    lanes = max(2, math.gcd(algebra.content(problem.columns), max(4, 16 // widest)))
    moving = [x for x in reads_in(values) if problem.row in x.variables]
    scattered = sum(epilogue.lanes.start_of(store.offset) is None for store in epilogue.stores)
    return Finishing(
        lanes,
        operations_in(values) + 3 * scattered,
        sum(x.attr.dtype.itemsize for x in moving),
        sum(store.storage.dtype.itemsize for store in epilogue.stores),
        sum(x.attr.dtype.itemsize for x in epilogue.column_reads),
    )


def _positive(size: Expr) -> Expr:
    return algebra.wrap(size, positive=True)


class DirectConv:
    """The kernels for one chain: one for each tile."""

    def __init__(self, context: CodegenContext, chain: Chain) -> None:
        self.context, self.chain, self.problem = context, chain, chain.problem
        product, options = chain.problem.product, context.options
        needs = chain.window is not None, chain.totals is not None
        (pixels, weights), computed = chain.operands, chain.computed_input
        self.operands = Operands(context, self.problem, pixels, context.resolve(weights), computed, *needs)
        usable = [x for x in backends.candidates(product.element, options) if x.uses_tensor_cores]
        self.instructions = next(x.instructions for x in usable if x.instructions)
        self.grouped = usable[0].warpgroup_instructions if product.element in _UNROUNDED else None
        self.work = self._workload()

    def _epilogue(self, lanes: int) -> Epilogue:
        chain = self.chain
        kept = chain.window.pixel if chain.window else chain.totals.value if chain.totals else None
        return Epilogue(self.problem, chain.stores, lanes, kept)

    def _window_epilogue(self, lanes: int) -> Epilogue:
        chain = self.chain
        assert chain.window is not None
        kept = chain.totals.value if chain.totals else None
        return chain.window.epilogue(self.problem, chain.window_stores, lanes, kept)

    def _sized(self, axis: Axis, extent: Expr) -> Axis:
        """A free size counts as a round one, so that no tile is cut to what it happens to be now."""
        size = self.context.guess(extent)
        return dataclasses.replace(axis, size=size if extent.is_const else size + -size % 16)

    def _workload(self) -> Workload:
        context, chain, problem, operands = self.context, self.chain, self.problem, self.operands
        y, x = self._sized(operands.y, operands.height), self._sized(operands.x, operands.width)
        pixels, element = typical(context, problem.rows), problem.product.element
        if operands.images is ONE and operands.height is ONE:
            x = dataclasses.replace(x, size=pixels)
        window = None
        if chain.window is not None:
            extents = last_two(chain.window.result.extents, ONE)
            down, across = map(self._sized, chain.window.axes, extents)
            sizes = len(chain.window.weights), chain.window.kept_as.itemsize
            top, left = (
                pad.attr if pad.is_const and pad.attr >= 0 and before.is_const and after.is_const else None
                for pad, before, after in zip(
                    chain.window.pads, (operands.height, operands.width), extents, strict=True
                )
            )
            takes_pairs = chain.window.takes_pairs(context.options.target)
            window = WindowWork(down, across, *sizes, (top, left), _finishing(self._window_epilogue(2)), takes_pairs)
        return Workload(
            images=context.guess(problem.batches) * max(1, round(pixels / (y.size * x.size))),
            y=y,
            x=x,
            outer_taps=math.prod(operands.outer_kernel),
            chunks=operands.chunks,
            columns=problem.columns.attr,
            itemsize=element.itemsize,
            run_bytes=operands.channels * element.itemsize if operands.run_step else 0,
            computing=operands.computing(),
            input_bytes=min(context.guess(volume(x.extents)) for x in (operands.tensor, operands.pixels.attr))
            * element.itemsize,
            finishing=_finishing(self._epilogue(2)),
            window=window,
            has_totals=chain.totals is not None,
            growth=1 if problem.rows.is_const else 2 if pixels <= _MOST_BOUNDED_ROWS else 64,
            instructions=self.instructions,
            has_warpgroups=self.grouped is not None,
            target=context.options.target,
        )

    def _timed_tiles(self) -> list[tuple[float, Tile]]:
        """Returns the tiles that fit with their cycles, the quickest first. Totals of several tiles take a launch."""
        timed = list(search.ranked(self.work))
        if self.chain.totals is not None:
            merging = rates.launch_cycles(self.work.target)
            timed = [
                (time + merging * (volume(self._counts(Geometry(self.work, x))) is not ONE), x) for time, x in timed
            ]
        return sorted(timed, key=lambda pair: pair[0])

    def cycles(self) -> float:
        """Returns a cautious estimate of the best tile's time."""
        return next((time for time, _ in self._timed_tiles()), math.inf)

    def tiles(self) -> list[Tile]:
        return [tile for _, tile in self._timed_tiles()]

    def _counts(self, geometry: Geometry) -> list[Expr]:
        """Returns the tiles along each axis. If the convolution's result is stored too, they cover all of that."""
        sizes, window = (self.operands.height, self.operands.width), self.chain.window
        if window is None:
            return [_positive(blocks_for(*pair)) for pair in zip(sizes, geometry.outputs, strict=True)]
        counts = list(map(blocks_for, last_two(window.result.extents, ONE), geometry.outputs))
        for i, (axis, outputs) in enumerate(zip(window.axes, geometry.outputs, strict=True)):
            rest = sizes[i] + window.pads[i] - (geometry.frame_height, geometry.frame_width)[i]
            covering = blocks_for(rest, outputs * axis.stride) + 1
            counts[i] = scalar.maximum(counts[i], covering) if self.chain.stores else counts[i]
        return list(map(_positive, counts))

    def _kinds(self, tile: Tile) -> int:
        """Returns how many different sets of weights a persistent kernel's blocks have."""
        return 1 if tile.warps.teams == 1 else self.problem.product.groups * ceil_div(self.work.columns, tile.columns)

    def _write_tile(self, writer: KernelWriter, geometry: Geometry, epilogues: Sequence[Epilogue]) -> None:
        work, tile, warps = self.work, geometry.tile, geometry.tile.warps
        is_unrolled = geometry.turns * work.taps * warps.slabs * warps.columns // 8 <= _MOST_UNROLLED_MMAS
        with define_struct(
            writer,
            "Tile",
            THREADS=32 * warps.count,
            TEAMS=warps.teams,
            KINDS=self._kinds(tile),
            WARPS_M=warps.along_m,
            WARPS_K=warps.along_k,
            SLABS=warps.slabs,
            PASSES=warps.passes,
            WARP_N=warps.columns,
            N=tile.columns,
            HEIGHT=tile.height,
            WIDTH=tile.width,
            **axis_constants(work.y, work.x),
            CHUNKS=tile.chunks,
            RUN_BYTES=work.run_bytes,
            STEPS=geometry.steps,
            STAGES=tile.stages,
            UNROLLED_TURNS=geometry.turns if is_unrolled or warps.are_grouped else 1,
            BATCH=resources.batch_of_chunks(geometry),
            EARLY_ROWS=resources.early_rows(geometry),
            SHARES_ROWS=geometry.shares_rows,
            DIVIDES_N=work.columns % tile.columns == 0,
            HAS_CONSTANT_COLUMNS=all(rows.is_weight(x) for each in epilogues for x in each.column_reads),
            KEEPS_CHANNELS=self.operands.keeps_channels(geometry),
            STORES=bool(self.chain.stores),
            REUSES_RING=geometry.reuses_ring,
            INPUT_HEIGHT=geometry.input_height,
            INPUT_WIDTH=geometry.input_width,
            PHASES=geometry.phases,
            PHASE_PITCH=geometry.phase_pitch,
            PITCH=geometry.pitch,
            SLAB_ROWS=geometry.slab_rows,
            PANEL_ROWS=geometry.panel_rows,
            ROW_CHUNKS=geometry.row_chunks,
            WEIGHT_BYTES=geometry.weight_bytes,
            PIXEL_BYTES=geometry.pixel_bytes,
            PIXELS_START=geometry.pixels_start,
            KEPT_START=geometry.kept_start,
            WINDOW_WEIGHTS_START=geometry.window_weights_start,
            TOTALS_START=geometry.totals_start,
            SHARED_BYTES=geometry.shared_bytes,
        ) as struct:
            if self.grouped and warps.are_grouped:
                product = self.problem.product
                self.grouped.write(struct, product.element_of(0), product.element_of(1), warps.columns)

    def _write_operands(self, writer: KernelWriter, geometry: Geometry, origin: Index, tiles: Expr) -> None:
        operands, window, (image, down, across, _, part) = self.operands, self.chain.window, origin
        corner = [down * geometry.outputs[0], across * geometry.outputs[1]]
        if window is not None:
            starts = zip(corner, window.axes, window.pads, (geometry.top, geometry.left), strict=True)
            corner = [at * axis.stride - pad + inset for at, axis, pad, inset in starts]
        sizes = {"tiles": tiles, "height": operands.height, "width": operands.width}
        writer.allow_for(self.problem.rows * 2)
        with define_part(writer, "Operands", sizes, COMPUTES_A=not operands.is_copied) as struct:
            for number, name in enumerate("AB"):
                struct.line(f"using {name} = {cpp.storage_type(self.problem.product.element_of(number))};")
            with struct.nested("DEVICE TileOrigin origin(Index tile)") as body:
                digits = unflatten(variable("tile", tiles), [x.extent for x in origin])
                body.line("TileOrigin at;")
                for name, digit in zip(("image", "down", "across", "batch", "slice"), digits, strict=True):
                    body.line(f"at.{name} = {body.value(digit)};")
                body.bound.update(ORIGIN)
                body.line(f"at.top = {body.value(corner[0])}, at.left = {body.value(corner[1])};")
                body.line("return at;")
            struct.bound.update(ORIGIN)
            operands.write_pixels(struct, geometry, image, *corner)
            operands.write_weights(struct, geometry, part * geometry.tile.columns)

    def _write_totals(self, writer: KernelWriter, origin: Index) -> list[Launch]:
        """Writes the struct Totals. If an image has several tiles, it returns the launch that merges their totals."""
        totals, stores, (image, down, across, *_) = self.chain.totals, self.chain.total_stores, origin
        assert totals is not None
        if down is ZERO and across is ZERO:
            totals.write(writer, self.problem, image, stores)
            return []
        extents = (totals.rows[0].extent, down.extent * across.extent, totals.rows[1].extent)
        parts = Storage(Buffer("scratch", volume(extents) * 4), FLOAT32, dense_strides(extents))
        offset = parts.offset((totals.rows[0], down * across.extent + across, totals.rows[1]))
        totals.write(writer, self.problem, image, [Store(parts, offset, totals.reduction.results[0])])
        part = variable("r0", extents[1])
        read = parts.read((totals.rows[0], part, totals.rows[1]), FLOAT32)
        merged = Reduction((read,), totals.reduction.combiner, totals.reduction.results)
        return [rows.emit(self.context, totals.rows, (part,), [merged], stores, [])]

    def launches(self, tile: Tile) -> list[Launch]:
        chain, problem, work, writer = self.chain, self.problem, self.work, KernelWriter(self.context)
        geometry, grouped = Geometry(work, tile), self.grouped if tile.warps.are_grouped else None
        slices = blocks_for(problem.columns, tile.columns)
        extents = self.operands.images, *self._counts(geometry), problem.batches, slices
        origin = tuple(map(variable, ("image", "down", "across", "batch", "slice"), extents))
        blocks = tiles = volume(extents)
        if (teams := tile.warps.teams) > 1:
            kinds, most = self._kinds(tile), max(1, work.target.multiprocessors // self._kinds(tile))
            blocks = scalar.minimum(blocks_for(volume(extents[:3]), teams), most) * kinds
            writer.allow_for(tiles + 2 * teams * most * kinds)

        self.instructions.choose(writer)
        for header in "direct_conv.cuh", *([grouped.header] if grouped else []):
            writer.text.line(f'#include "{header}"')
        epilogues = [
            self._epilogue(geometry.lanes),
            *([self._window_epilogue(tile.window_lanes)] if chain.window else []),
        ]
        self._write_tile(writer, geometry, epilogues)
        self._write_operands(writer, geometry, origin, tiles)
        epilogues[0].write(writer)
        if chain.window is not None:
            chain.window.write(writer, geometry, epilogues[1])
        merging = self._write_totals(writer, origin) if chain.totals else []
        parts = ["Operands", "Epilogue", "Window" if chain.window else "Absent", "Totals" if chain.totals else "Absent"]
        threads, wanted = 32 * tile.warps.count * teams, ceil_div(geometry.all_tiles, work.target.multiprocessors) + 1
        with writer.text.nested(f"KERNEL({threads}, {min(resources.resident_blocks(geometry), wanted)})") as body:
            body.line("const Sizes s(p);")
            body.line("let_successor_start();")
            values = ", ".join("{}" if part == "Absent" else "{p, s}" for part in parts)
            multiplier = grouped.struct if grouped else "WarpMultiplier"
            body.line(f"DirectConv<{multiplier}, Tile, {', '.join(parts)}>{{{values}}}.run();")
        sizes = problem.batches, problem.rows, problem.columns, problem.k
        flops, shape = volume(sizes) * 2, "x".join(str(self.context.guess(x)) for x in sizes).removeprefix("1x")
        notes = {"computed input": not self.operands.is_copied, "totals": chain.totals is not None}
        if (window := chain.window) is not None:
            taps = window.axes[0].kernel * window.axes[1].kernel
            notes[f"windows of {taps}"] = True
            flops += volume(window.result.extents) * index(2 * taps * bool(window.weights))
        launch = writer.launch(
            "direct",
            blocks,
            threads,
            header=self.instructions.header,
            synchronises=True,
            shared_bytes=resources.claimed_bytes(geometry),
            detail=", ".join([shape, *filter(notes.get, notes), f"tile {tile}"]),
            flops=flops,
        )
        return [launch, *merging]

    def emit(self) -> list[Launch]:
        """Returns the best tile's launches. With tuning, the next best are its variants, unless it has totals."""
        best, *others = self.tiles()
        launches = self.launches(best)
        if self.context.options.tune and self.chain.totals is None:
            launches[0].variants = tuple(self.launches(tile)[0] for tile in others[: _TUNED_TILES - 1])
        return launches
