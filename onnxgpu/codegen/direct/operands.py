"""A direct convolution's result as images of rows and columns, and where its tiles of input and weights come from."""

from __future__ import annotations

import math

from onnxgpu.codegen import cpp
from onnxgpu.codegen.backends.chunks import CHUNK_BYTES, is_in_chunks, write_chunk
from onnxgpu.codegen.direct.followers import last_two
from onnxgpu.codegen.direct.tiles import Axis, Computing, Geometry, ceil_div
from onnxgpu.codegen.group import CodegenContext, reads_in, steps_by_one
from onnxgpu.codegen.lanes import Lanes
from onnxgpu.codegen.product import Packing, Problem
from onnxgpu.codegen.rows import is_weight
from onnxgpu.codegen.writer import Block
from onnxgpu.ir import algebra, scalar
from onnxgpu.ir.expr import ONE, ZERO, Expr, index, variable
from onnxgpu.ir.sizes import same, unflatten, volume
from onnxgpu.ir.tensor import Index
from onnxgpu.ir.traverse import substitute, walk

_SIGNATURE = "{}(const TileOrigin& at, int step, int {}, int {}, int chunk{})"


def operations_in(values: list[Expr]) -> int:
    """Returns about how many instructions these take, apart from their loads and indices."""
    costly = ("erf", "tanh", "exp", "div", "sin", "cos", "log", "pow", "sqrt")
    nodes = (x for x in walk(values) if x.dtype.is_float and x.op not in ("const", "held", "read", "relabel"))
    return sum(6 if x.op in costly else 1 for x in nodes)


class Operands:
    """The input is the load `pixels` in the operand's variables. If its tensor is not stored, it is `computed`."""

    def __init__(
        self,
        context: CodegenContext,
        problem: Problem,
        pixels: Expr,
        weights: Expr,
        computed: Expr | None,
        needs_rows: bool,
        needs_images: bool,
    ) -> None:
        """What follows the convolution may need tiles that are rectangles of one image, or lie within one."""
        product, window = problem.product, problem.product.window
        assert window is not None and product.packing is not None
        self.context, self.problem, self.window, self.packing = context, problem, window, product.packing
        self.tensor, self.pixels, self.weights, self.computed = product.operands[0], pixels, weights, computed
        self.unit, self.channels = CHUNK_BYTES // product.element.itemsize, int(problem.channels.attr)
        element = self._element(self.tensor.variables)
        main, self.is_copied = context.main_read([element]), is_in_chunks(product, 0, element)
        self.is_channels_first = main is not None and not self._has_close_channels(main.args[1])
        self.run_step = self._run_step()

        extents, kernel = problem.result.extents, window.kernel
        self.is_flat = math.prod(kernel) == 1 and not needs_rows and not self.run_step
        self.image_extents = (extents[0], *extents[2:-2])
        self.height, self.width = last_two(extents, ONE)
        if self.is_flat:
            self.image_extents, self.height = (extents[0],) * needs_images, ONE
            self.width = volume(problem.row_extents[needs_images:])
        self.images = volume(self.image_extents)
        self.outer_kernel = kernel[:-2]

        # The tile leaves out pixels that no tap reads: it takes every `gap`-th.
        axes = [(1, 1, 1), *zip(kernel, window.strides, window.dilations, strict=True)][-2:]
        self.gaps = [math.gcd(stride, dilation * (size > 1)) for size, stride, dilation in axes]
        self.y, self.x = (
            Axis(1, size, stride // gap, dilation // gap if size > 1 else 1)
            for (size, stride, dilation), gap in zip(axes, self.gaps, strict=True)
        )
        self.chunks = ceil_div(self.channels, self.unit)
        if self.run_step:
            self.x, self.chunks = Axis(1, ceil_div(self.chunks, 2), self.run_step // self.unit, 2), 2

    def _element(self, position: Index) -> Expr:
        value = substitute(self.pixels, self.tensor.variables, position)
        if self.computed is not None:
            value = substitute(self.computed, self.pixels.attr.variables, value.args[1:])
        return self.context.resolve(value)

    def _has_close_channels(self, offset: Expr) -> bool:
        """Returns whether a pixel's channels lie together in memory, even if they are shuffled."""
        variables = self.tensor.variables
        closest = self.context.by_stride(variables, offset, is_rough=True)[:1]
        return steps_by_one(offset, variables[1]) or closest == [variables[1]]

    def _run_step(self) -> int:
        """Returns how far apart the pixels start, if they are overlapping runs of one row. Otherwise it is 0."""
        (_, channel, *_, x), window = self.tensor.variables, self.window
        pads = (window.pads_before[-1], window.pads_after[-1])
        is_plain = (window.kernel[-1], window.strides[-1]) == (1, 1) and all(same(x, 0) for x in pads)
        *others, last = self.pixels.args
        step = algebra.terms_of(last).get(x, 0)
        if not is_plain or last is not x * step + channel or any({x, channel} & each.variables for each in others):
            return 0
        is_aligned = step % self.unit == 0 and algebra.content(self.pixels.attr.extents[-1]) % self.unit == 0
        is_read = self.is_copied or self.computed is not None
        return step if 0 < step < self.channels and is_aligned and is_read and self.problem.batches is ONE else 0

    def _source(self, image: Expr, y: Expr, x: Expr, outer_tap: Expr, channel: Expr) -> tuple[list[Expr], list[Expr]]:
        """Returns a position in the operand, and the size that each coordinate must be within.

        `y` and `x` count the tiles' input, padding included.
        """
        window, rank, sizes = self.window, len(self.window.kernel), list(self.tensor.extents)
        number, *outer = unflatten(image, self.image_extents) or (ZERO,)
        if self.is_flat:
            rows = unflatten(x, self.problem.row_extents[len(self.image_extents) :])
            number, *pixel = (number, *rows)[-1 - rank :]
            at = list(window.source(pixel, [ZERO] * rank))
        else:
            taps = (*unflatten(outer_tap, self.outer_kernel), ZERO, ZERO)
            at = list(window.source((*outer, ZERO, ZERO)[:rank], taps[:rank]))
            for axis, offset in zip((-1, -2)[:rank], (x * self.gaps[1], y * self.gaps[0]), strict=False):
                at[axis] += offset
        if self.run_step:
            at[-1], sizes[-1] = x, self.pixels.attr.extents[-1] // self.unit
        sizes[1] = index(ceil_div(self.channels, self.unit))
        return [number, channel, *at], sizes

    def _may_overrun(self) -> bool:
        """Returns whether the operand is the first channels of a tensor that has the rest of their last chunk too."""
        is_start = self.pixels.args[1:] == self.tensor.variables and self.problem.batches is ONE
        return is_start and self.pixels.attr.extents[1].low >= ceil_div(self.channels, self.unit) * self.unit

    def _chunk_at(self, position: list[Expr], lane: Expr) -> Expr:
        """Returns an element of a chunk, whose position counts the channels, or a run's row, in chunks."""
        image, chunk, *at = position
        if self.run_step:
            return self._element((image, at[-1] * self.unit + lane, *at[:-1], ZERO))
        channel = chunk * self.unit + lane
        if lane is not ZERO and not self._may_overrun():
            channel = scalar.minimum(channel, self.channels - 1)
        return self._element((image, self.problem.group * self.channels + channel, *at))

    def _computed_chunk(self, position: list[Expr], sizes: list[Expr], lanes: Lanes) -> Expr:
        """Outside the operand it is computed at the border and then dropped, so that its reads need no masks."""
        value = self._chunk_at(
            [scalar.clamp(x, 0, size - 1) for x, size in zip(position, sizes, strict=True)], lanes.variable
        )
        is_inside = scalar.all_of(map(scalar.within, position, sizes))
        pads = (*self.window.pads_before, *self.window.pads_after)
        if all(same(pad, 0) for pad in pads) and not self.run_step:  # only results that are dropped read outside it
            is_inside = position[1] < sizes[1]
        if self.channels % self.unit and not self.run_step:
            is_inside &= position[1] * self.unit + lanes.variable < self.channels
        return scalar.where(is_inside, value, scalar.const(0, value.dtype))

    def keeps_channels(self, geometry: Geometry) -> bool:
        """Returns whether each thread computes the same channels of all its pixels."""
        return not self.is_channels_first and not self.run_step and geometry.chunks <= 32 * geometry.tile.warps.count

    @staticmethod
    def _channel_reads(value: Expr, lanes: Lanes) -> list[Expr]:
        """Returns the reads of constants that all pixels share, which need not wait for the inputs."""
        return [x for x in lanes.fetchable([value]) if is_weight(x) and not {"y", "x"} & {v.attr for v in x.variables}]

    def computing(self) -> Computing | None:
        """Returns about what it takes to compute a chunk, unless chunks are copied."""
        if self.is_copied:
            return None
        lanes, wide = Lanes(self.unit), index(1 << 16)
        at = variable("image", self.images), variable("y", wide), variable("x", wide)
        value = self._computed_chunk(*self._source(*at, ZERO, variable("chunk", index(self.chunks))), lanes)
        shared = [] if self.is_channels_first or self.run_step else self._channel_reads(value, lanes)
        own = [x for x in reads_in([value]) if x not in shared]
        loading = sum(6 + self.unit if lanes.access(x) else 6 * self.unit for x in own)
        own_words, shared_words = (sum(map(lanes.packed_bytes, reads)) // 4 for reads in (own, shared))
        all_bytes = sum(self.context.guess(buffer.nbytes) for buffer in {x.attr.buffer for x in own})
        new_bytes = min(4 * own_words, all_bytes * self.unit // self.context.guess(volume(self.pixels.attr.extents)))
        return Computing(loading + self.unit * operations_in([value]), own_words, shared_words, new_bytes)

    def write_pixels(self, part: Block, geometry: Geometry, image: Expr, top: Expr, left: Expr) -> None:
        """`top` and `left` are the tile's first pixel of the result."""
        y = top * self.y.stride + variable("y", index(geometry.input_height))
        x = left * self.x.stride + variable("x", index(geometry.input_width))
        outer_tap, chunk = self._step(geometry, geometry.chunks)
        position, sizes = self._source(image, y, x, outer_tap, chunk)
        if self.is_copied:
            is_inside = scalar.all_of(map(scalar.within, position, sizes))
            remaining = index(self.unit) if self.run_step else self.channels - chunk * self.unit
            read, signature = self._chunk_at(position, ZERO), _SIGNATURE.format("chunk_of_a", "y", "x", "")
            along_k = chunk - variable("chunk", index(geometry.chunks))
            write_chunk(
                part, signature, read, remaining, is_inside, step=ZERO if self.run_step else along_k * self.unit
            )
            return
        lanes = Lanes(self.unit)
        value = self._computed_chunk(position, sizes, lanes)
        shared = self._channel_reads(value, lanes) if self.keeps_channels(geometry) else []
        fetched = lanes.define_fetch(part, "Channel", "const TileOrigin& at, int step, int chunk", shared)
        more = f", const ChannelValues& channels, {cpp.value_type(value.dtype)}* values"
        with part.nested("DEVICE void " + _SIGNATURE.format("compute_a", "y", "x", more)) as body:
            body.fetched.update(fetched)
            with lanes.loop(body, [value]) as lane:
                lane.line(f"values[lane] = {lane.value(value)};")

    def _step(self, geometry: Geometry, chunks: int) -> tuple[Expr, Expr]:
        """Returns the tap along the outer axes, and the chunk of the channels."""
        step = variable("step", index(geometry.steps))
        outer_tap, part = unflatten(step, (geometry.work.outer_taps, geometry.steps_per_tap))
        return outer_tap, part * chunks + variable("chunk", index(chunks))

    def write_weights(self, part: Block, geometry: Geometry, first_column: Expr) -> None:
        """The packed weights are permuted anew if the tile's threads take other lanes than a GEMM's would."""
        problem, packing, packed = self.problem, self.packing, self.problem.product.operands[1]
        outer_tap, chunk = self._step(geometry, geometry.tile.chunks)
        tap, taps = variable("tap", index(geometry.work.taps)), geometry.work.taps
        if self.run_step:
            tap, chunk, taps = tap // self.x.kernel, tap % self.x.kernel * 2 + chunk, self.y.kernel
        place = first_column + variable("place", index(geometry.tile.columns))
        if max(packing.lanes, 2) != geometry.lanes:
            place = packing.place_of(Packing(geometry.lanes, 1).column_at(place))
        step_k, channel = int(packed.shape[-1]), chunk * self.unit
        step = ((problem.group * geometry.work.outer_taps + outer_tap) * taps + tap) * packing.steps_per_tap
        read = substitute(self.weights, packed.variables, (step + channel // step_k, place, channel % step_k))
        is_there = (place < packed.extents[1]) & (channel < packing.steps_per_tap * step_k)
        write_chunk(part, _SIGNATURE.format("chunk_of_b", "tap", "place", ""), read, index(self.unit), is_there)
