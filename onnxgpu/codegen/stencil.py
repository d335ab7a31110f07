"""Stencils, in which a small window slides over its input: depthwise convolutions, those with small groups, and pools.

A thread takes a few channels at a few positions along one axis. The taps along that axis are written out for each
position. Equal expressions are one object, so the positions share their loads, masks, conversions and weights.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

from onnxgpu.codegen import cpp, rows, stencil_tiles
from onnxgpu.codegen.group import CodegenContext, Reduction, Store, reads_in, steps_by_one
from onnxgpu.codegen.lanes import Lanes, widest
from onnxgpu.codegen.pointwise import blocks_for
from onnxgpu.codegen.stencil_tiles import THREADS, Stencil, Tile
from onnxgpu.codegen.writer import Block, KernelWriter
from onnxgpu.ir import algebra, scalar
from onnxgpu.ir.expr import ONE, ZERO, Expr, index, make, variable
from onnxgpu.ir.sizes import unflatten, volume
from onnxgpu.ir.traverse import Substitution
from onnxgpu.plan.data import Launch

LARGE_WINDOW = 128
TUNED_TILES = 6
EARLY_BYTES = 256  # of registers, for the epilogue's reads


def _fetch(block: Block, lanes: Lanes, reads: Iterable[Expr]) -> None:
    """Loads the elements that lie at fixed distances from each other in the widest accesses that they fill."""
    each_lane = [Substitution([(lanes.variable, index(lane))]) for lane in range(lanes.count)]
    places: dict[Expr, tuple[Expr, list[int]]] = {}
    needed: dict[Expr, set[int]] = {}
    for read in reads:
        mask, offset = read.args
        if read in block.fetched or mask.reads or offset.reads or lanes.vary(mask):
            continue
        terms = algebra.terms_of(offset)
        base = algebra.from_terms({x: c for x, c in terms.items() if x is not ONE and not lanes.vary(x)})
        distances = [at(offset - base) for at in each_lane] if lanes.vary(offset) else [offset - base]
        if all(x.is_const for x in distances):
            origin = make("read", read.attr.dtype, (mask, base), read.attr)
            places[read] = origin, [x.attr for x in distances]
            needed.setdefault(origin, set()).update(places[read][1])

    names: dict[tuple[Expr, int], str] = {}
    for read, (origin, wanted) in places.items():
        for at in wanted:
            if (origin, at) not in names:
                width = widest(origin.args[1], origin.dtype.itemsize)
                while not needed[origin].issuperset(run := range(at - at % width, at - at % width + width)):
                    width //= 2
                block.writer.allow_for(origin.args[1] + run[0])
                name, start = block.writer.fresh("v"), block.address(origin.attr, origin.args[1])
                block.line(f"const auto {name} = load<{width}>({start} + {run[0]}, {block.value(origin.args[0])});")
                names.update({(origin, x): f"{name}[{i}]" for i, x in enumerate(run)})
        block.fetched[read] = block.writer.fresh("items")
        items = ", ".join(names[origin, at] for at in wanted)
        block.line(f"const {cpp.value_type(origin.dtype)} {block.fetched[read]}[] = {{{items}}};")


class _StencilKernel:
    """One kernel under construction, with each thread's channels and positions."""

    def __init__(self, context: CodegenContext, stencil: Stencil, tile: Tile) -> None:
        self.stencil, self.tile, self.lanes = stencil, tile, Lanes(tile.lanes)
        length = algebra.unwrap(stencil.position.extent)
        gap = stencil.gap if tile.outputs > 1 else 1
        reach = tile.outputs * gap
        tiles = algebra.wrap((length + (reach - 1)) // reach, positive=True) * gap
        vectors = algebra.exact_quotient(stencil.channel.extent, index(tile.lanes))
        assert vectors is not None
        extents = {x: x.extent for x in stencil.rows} | {stencil.position: tiles, stencil.channel: vectors}
        self.items = volume(extents.values())
        self.digits = dict(zip(extents, unflatten(variable("item", self.items), list(extents.values())), strict=True))

        # The last tile moves back until it fits, so that nothing is read for a position that does not exist.
        run, phase = self.digits[stencil.position] // gap * reach, self.digits[stencil.position] % gap
        is_ragged = (length % reach).high > 0
        self.start = (scalar.apply("min", run, length - reach) if is_ragged else run) + phase
        self.first_own = run if is_ragged else None
        self.first = variable("first", algebra.wrap(length - (tile.outputs - 1) * gap, positive=True))
        self.gap, self.writer = gap, KernelWriter(context)

    def at(self, lane: Expr, output: Expr) -> Substitution:
        channel = self.digits[self.stencil.channel] * self.tile.lanes + lane
        position = self.first + output * self.gap
        return Substitution((self.digits | {self.stencil.channel: channel, self.stencil.position: position}).items())

    def terms(self, values: Sequence[Expr], points: Sequence[Sequence[Expr]]) -> list[tuple[int, tuple[Expr, ...]]]:
        """Returns each output's values at each combination of these points of the columns."""
        outputs = [self.at(self.lanes.variable, index(i)).all(values) for i in range(self.tile.outputs)]
        places = (Substitution(zip(self.stencil.columns, x, strict=True)) for x in itertools.product(*points))
        return [(output, place.all(own)) for place in places for output, own in enumerate(outputs)]

    def add(self, block: Block, terms: Sequence[tuple[int, tuple[Expr, ...]]]) -> None:
        values = [value for _, own in terms for value in own]
        _fetch(block, self.lanes, reads_in(values))
        with self.lanes.loop(block, values) as lane:
            for output, own in terms:
                lane.line(f"totals[{output}].add(lane, {', '.join(map(lane.value, own))}, p);")

    def reduce(self, body: Block, values: Sequence[Expr]) -> None:
        columns = self.stencil.columns
        parts = [x.extent.attr for x in columns] if self.tile.is_unrolled else self.stencil.parts
        runs = [x.extent // part for x, part in zip(columns, parts, strict=True)]
        step = variable("step", volume(runs))
        starts = [digit * part for digit, part in zip(unflatten(step, runs), parts, strict=True)]
        terms = self.terms(values, [[start + i for i in range(x)] for start, x in zip(starts, parts, strict=True)])
        if step is ZERO:
            _fetch(body, self.lanes, filter(rows.is_weight, reads_in(x for _, own in terms for x in own)))
        else:
            rows.prefetch_weights(body, values, THREADS)
        body.line("wait_for_inputs();")
        body.line("if (!is_live) return;")
        body.line(f"Total totals[] = {{{', '.join(['Total::identity(p)'] * self.tile.outputs)}}};")
        body.line("#pragma unroll 1")
        with body.nested(f"for (Index step = 0; step < {step.extent.attr}; ++step)") as block:
            self.add(block, terms)

    def store(self, body: Block, results: Sequence[Expr], stores: Sequence[Store]) -> None:
        """Writes the epilogue. The compiler moves no load above a store, so all outputs' reads come first."""
        lanes = Lanes(widest(index(self.tile.lanes), max(x.storage.dtype.itemsize for x in stores)))
        pieces = self.tile.lanes // lanes.count
        slot = variable("slot", index(self.tile.outputs * pieces))
        output, piece = (slot // pieces, slot % pieces) if slot is not ZERO else (ZERO, ZERO)
        stores = [store.placed(self.at(piece * lanes.count + lanes.variable, output)) for store in stores]
        reads = lanes.fetchable(store.value for store in stores)
        counts = {read: slot.extent.attr if slot in read.variables else 1 for read in reads}
        is_early = sum(count * lanes.packed_bytes(read) for read, count in counts.items()) <= EARLY_BYTES
        header = f"for (int slot = 0; slot < {slot.extent.attr}; ++slot)"
        for read in reads if is_early else ():
            name = self.writer.fresh("early")
            body.line(f"{lanes.packed_type(read)} {name}[{counts[read]}];")
            body.line("#pragma unroll")
            with body.nested(f"for (int slot = 0; slot < {counts[read]}; ++slot)") as block:
                block.line(f"{name}[slot] = {lanes.fetch(block, read)};")
            body.fetched[read] = f"{name}[slot % {counts[read]}]"
        total = f"totals[slot / {pieces}].part{{}}[slot % {pieces} * {lanes.count} + {{{{lane}}}}]"
        body.line("#pragma unroll")
        with body.nested(header, {x.attr: total.format(k) for k, x in enumerate(results)}) as block:
            if self.first_own is not None:
                block.line(f"if ({block.value(self.first + output * self.gap < self.first_own)}) continue;")
            lanes.store(block, stores)


def _launch(
    context: CodegenContext, stencil: Stencil, tile: Tile, reduction: Reduction, stores: Sequence[Store]
) -> Launch:
    kernel = _StencilKernel(context, stencil, tile)
    rows.define_total(kernel.writer.text, "Total", reduction.combiner, tile.lanes)
    with kernel.writer.text.nested(f"KERNEL({THREADS}, 1)") as body:
        body.line("const Sizes s(p);")
        body.line("let_successor_start();")
        body.line(f"const Index own_item = Index(blockIdx.x) * {THREADS} + threadIdx.x;")
        body.line(f"const bool is_live = own_item < {body.value(kernel.items)};")
        body.line("const Index item = is_live ? own_item : 0;")
        body.line(f"const Index first = {body.value(kernel.start)};")
        kernel.reduce(body, reduction.values)
        kernel.store(body, reduction.results, stores)
    size = volume(x.extent for x in stencil.rows)
    flops = size * (2 * stencil.points) if rows.is_dot_product(reduction) else None
    detail = f"{context.guess(size)} windows of {stencil.points}, {tile}"
    return kernel.writer.launch("stencil", blocks_for(kernel.items, THREADS), THREADS, detail=detail, flops=flops)


def _is_plain_quicker(context: CodegenContext, stencil: Stencil, store: Store) -> bool:
    windows = context.guess(volume(x.extent for x in stencil.rows))
    if stencil.points > LARGE_WINDOW and windows < context.options.target.multiprocessors * THREADS:
        return True  # its threads share a window
    if stencil.is_channels_last and steps_by_one(store.offset, stencil.channel):
        return not stencil.has_weights and stencil.shift > 1  # a strided pool has little to share
    return not stencil.has_weights or stencil.points <= stencil_tiles.SMALL_WINDOW


def emit(
    context: CodegenContext, stencil: Stencil, all_rows: Sequence[Expr], reduction: Reduction, stores: Sequence[Store]
) -> Launch:
    """Returns the launch of the best tile, or of the plain reduction where that is as quick."""
    is_plain = _is_plain_quicker(context, stencil, stores[0])
    ranked = [] if is_plain and not context.options.tune else stencil_tiles.ranked(context, stencil)[:TUNED_TILES]
    tiles = [None, *ranked] if is_plain else [*ranked, None]
    first, *others = (
        rows.emit(context, tuple(all_rows), stencil.columns, [reduction], stores, [])
        if tile is None
        else _launch(context, stencil, tile, reduction, stores)
        for tile in (tiles if context.options.tune else tiles[:1])
    )
    first.variants = tuple(others)
    return first
