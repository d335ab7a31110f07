"""The reductions that can follow a direct convolution in its kernel, and their structs for its template."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from onnxgpu.codegen import cpp
from onnxgpu.codegen.direct.tiles import Axis, Geometry
from onnxgpu.codegen.epilogue import Epilogue
from onnxgpu.codegen.group import CodegenContext, Reduction, Store
from onnxgpu.codegen.lanes import Lanes
from onnxgpu.codegen.product import SUMS, Problem
from onnxgpu.codegen.structs import define_part
from onnxgpu.codegen.writer import Block, KernelWriter
from onnxgpu.ir import algebra, scalar
from onnxgpu.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from onnxgpu.ir.expr import FALSE, ONE, TRUE, ZERO, Expr, held, index, variable
from onnxgpu.ir.sizes import unflatten
from onnxgpu.ir.tensor import Combiner, Index, Tensor
from onnxgpu.ir.traverse import LoadRewriter, Substitution, loads_in, rebuild, walk
from onnxgpu.plan.options import Target

MOST_TAPS = 81
MOST_WEIGHTS = 3


def last_two(items: Sequence[Expr], filler: Expr) -> tuple[Expr, Expr]:
    """Returns what an image has for its y and x, given all its axes. One of a single row has `filler` for y."""
    *_, y, x = filler, filler, *items[2:]
    return y, x


def _is_single_float(reduction: Reduction) -> bool:
    return len(reduction.values) == 1 and reduction.values[0].dtype is FLOAT32


def _write_combiner(part: Block, how: Combiner) -> None:
    with part.nested("DEVICE float identity()") as body:
        body.line(f"return {body.value(how.identity[0])};")
    with part.nested(f"DEVICE float combine(float {how.left[0].attr}, float {how.right[0].attr})") as body:
        body.line(f"return {body.value(how.combined[0])};")


@dataclass(frozen=True)
class SlidingWindow:
    """A pool or a depthwise convolution: each output combines a `term` of the pixels under its window."""

    result: Tensor  # whose variables are the reduction's rows
    axes: tuple[Axis, Axis]  # without their sizes
    pads: tuple[Expr, Expr]  # before the input
    taps: tuple[Expr, Expr]  # the variables that run over the window
    pixel: Expr  # what the convolution's epilogue keeps for it
    kept_as: DType
    padding: Expr
    term: Expr  # of the placeholders `pixel` and `weights[i]`
    weights: tuple[Expr, ...]  # reads of constants, by channel and tap
    reduction: Reduction

    def epilogue(self, problem: Problem, stores: Sequence[Store], lanes: int, kept: Expr | None) -> Epilogue:
        place = Substitution([(self.reduction.results[0], held(SUMS, FLOAT32, *self.result.variables))])
        stores, kept = [store.placed(place) for store in stores], None if kept is None else place(kept)
        return Epilogue(Problem(problem.product, self.result), stores, lanes, kept)

    def takes_pairs(self, target: Target) -> bool:
        """Returns whether it is a plain maximum of 16-bit values, of which the GPU compares two at once."""
        how, term = self.reduction.combiner, self.term
        while term.op == "relabel":
            term = term.args[0]
        is_maximum = how.combined[0] is scalar.maximum(how.left[0], how.right[0]) and how.identity[0].attr == -math.inf
        return is_maximum and term.op == "held" and self.kept_as.itemsize == 2 and not 0 < target.capability < 80

    def write(self, writer: KernelWriter, geometry: Geometry, epilogue: Epilogue) -> None:
        (y, x), (height, width), tile = self.axes, last_two(self.result.extents, ONE), geometry.tile
        epilogue.write(writer, "WindowEpilogue")
        rows, columns = geometry.outputs
        constants = {"HEIGHT": rows, "WIDTH": columns, "STRIP": tile.strip, "WEIGHTS": len(self.weights)}
        constants |= {"PLANE": geometry.kept_plane, "PLANE_COLUMNS": geometry.plane_columns, "SKEW": geometry.skew}
        constants |= {"FRAME_HEIGHT": geometry.frame_height, "FRAME_WIDTH": geometry.frame_width}
        constants |= {"TOP": geometry.top, "LEFT": geometry.left}
        constants["HAS_WHOLE_STRIPS"] = columns % tile.strip == 0 and algebra.content(width) % tile.strip == 0
        constants["TAKES_PAIRS"] = self.takes_pairs(geometry.work.target)
        sizes = {"height": height, "width": width}
        with define_part(writer, "Window", sizes, IS_THERE=True, **constants, **axis_constants(y, x)) as part:
            part.line(f"using Kept = {cpp.storage_type(self.kept_as)};")
            part.line("using Epilogue = WindowEpilogue;")
            part.line("DEVICE Epilogue epilogue() { return {p, s}; }")
            _write_combiner(part, self.reduction.combiner)
            with part.nested("DEVICE float padding()") as body:
                body.line(f"return {body.value(self.padding)};")
            with part.nested("DEVICE float add(float total, float pixel, const float* weights)") as body:
                body.line(f"return combine(total, {body.value(self.term)});")
            problem = epilogue.problem
            channel = problem.group * problem.columns + variable("column", problem.columns)
            tap = unflatten(variable("tap", index(y.kernel * x.kernel)), (y.kernel, x.kernel))
            place = Substitution(zip((self.result.variables[1], *self.taps), (channel, *tap), strict=True))
            with part.nested("DEVICE void weight(Index batch, Index column, int tap, float* weights)") as body:
                for i, read in enumerate(self.weights):
                    body.line(f"weights[{i}] = {body.value(place(read))};")


def axis_constants(y: Axis, x: Axis) -> dict[str, int]:
    pairs = {"KERNEL": (y.kernel, x.kernel), "STRIDE": (y.stride, x.stride), "DILATION": (y.dilation, x.dilation)}
    return {f"{name}_{axis}": value for name, pair in pairs.items() for axis, value in zip("YX", pair, strict=True)}


def _sliding(position: Expr, row: Expr, columns: Index) -> tuple[Axis, Expr, Expr] | None:
    """Returns a position of the form row * stride + tap * dilation - pad as its axis, pad and tap."""
    terms, taps = algebra.terms_of(position), [x for x in columns if x in position.variables]
    tap = taps[0] if taps else ZERO
    stride, dilation = (1 if x.is_const else terms.get(x, 0) for x in (row, tap))
    pad = row * stride + tap * dilation - position
    if min(stride, dilation) < 1 or not pad.is_uniform or not (tap.is_const or tap.extent.is_const):
        return None
    return Axis(1, tap.extent.attr if taps else 1, stride, dilation), pad, tap


def _replaced(root: Expr, replacements: Mapping[Expr, Expr]) -> Expr:
    done = dict(replacements)

    def visit(x: Expr) -> Expr:
        if x not in done:
            done[x] = rebuild(x, tuple(map(visit, x.args))) if x.reads else x
        return done[x]

    return visit(root)


def _once_a_pixel(value: Expr, load: Expr, computed: Expr, channel: Expr) -> tuple[Expr, Expr, Expr] | None:
    """Returns the largest part of a term that no tap changes, what it is inside the image, and the padding outside."""
    mask, element = load.args[0], held("element", load.dtype)
    parts = [x for x in walk([value]) if x.dtype.compute is FLOAT32 and load in loads_in([x])]
    for part in sorted(parts, key=lambda x: -x.depth):
        inside = _replaced(part, {mask: TRUE, load: element})
        padding = scalar.const(0, part.dtype) if mask is TRUE else _replaced(part, {mask: FALSE})
        if inside.variables <= {element, channel} and padding.is_const:
            return part, Substitution([(element, computed)])(inside), padding
    return None


def find_window(
    context: CodegenContext, source: Tensor, computed: Expr, result: Tensor, columns: Index, reduction: Reduction
) -> SlidingWindow | None:
    """Returns a reduction as a window over each channel of `source`, if it is one. Its kernel has it as `computed`."""
    if not _is_single_float(reduction) or result.rank != source.rank or result.extents[:2] != source.extents[:2]:
        return None
    (value,), rows = reduction.values, result.variables
    load, *others = [x for x in loads_in([value]) if x.attr is source]
    mask, *position = load.args
    y, x = (_sliding(*pair, columns) for pair in zip(last_two(position, ZERO), last_two(rows, ZERO), strict=True))
    if y is None or x is None or others or load.args[1:3] != rows[:2]:
        return None
    axes, pads, taps = (y[0], x[0]), (y[1], x[1]), (y[2], x[2])
    is_window = tuple(tap for tap in taps if tap is not ZERO) == columns and y[0].kernel * x[0].kernel <= MOST_TAPS
    is_padded = mask is scalar.all_of(map(scalar.within, position, source.shape))
    if not (is_window and is_padded and (found := _once_a_pixel(value, load, computed, rows[1]))):
        return None
    part, pixel, padding = found
    term = _replaced(value, {part: held("pixel", part.dtype)})
    weights = loads_in([term])
    term = _replaced(term, {x: held(f"weights[{i}]", x.dtype) for i, x in enumerate(weights)})
    are_known = all(x.attr.is_constant and x.variables <= {rows[1], *columns} for x in weights)
    are_known &= all(x.dtype.compute is FLOAT32 for x in weights)
    if not are_known or len(weights) > MOST_WEIGHTS or any(x.op != "held" for x in term.variables):
        return None
    stored_as = context.storages[source].dtype
    is_exact = pixel in (computed, computed.widen()) and (padding.attr == 0 or math.isinf(padding.attr))
    kept_as = stored_as if is_exact and stored_as in (FLOAT16, BFLOAT16) else FLOAT32
    pixel, reads = context.resolve(pixel), tuple(map(context.resolve, weights))
    return SlidingWindow(result, axes, pads, taps, pixel, kept_as, padding, term, reads, reduction)


@dataclass(frozen=True)
class ChannelTotals:
    """A reduction over all pixels of each image and channel, as in a global pool."""

    rows: Index  # the image, the channel, and axes of size 1
    value: Expr  # in the variables of the kernel that computes it
    reduction: Reduction

    def write(self, writer: KernelWriter, problem: Problem, image: Expr, stores: Sequence[Store]) -> None:
        channel = problem.group * problem.columns + variable("column", problem.columns)
        place = Substitution(zip(self.rows, (image, channel), strict=False))
        with define_part(writer, "Totals", {}, IS_THERE=True) as part:
            _write_combiner(part, self.reduction.combiner)
            bound = ORIGIN | {self.reduction.results[0].attr: "total"}
            with part.nested("DEVICE void finish(const TileOrigin& at, Index column, float total)", bound) as body:
                Lanes(1).store(body, [store.placed(place) for store in stores])


ORIGIN = {name: f"at.{name}" for name in ("batch", "image", "down", "across", "slice")}


def find_totals(
    context: CodegenContext, source: Tensor, computed: Expr, rows: Index, columns: Index, reduction: Reduction
) -> ChannelTotals | None:
    """Returns a reduction as totals over the pixels of `source`, if it is that. Its kernel has it as `computed`."""
    pixels = [x for x in source.variables[2:] if not x.is_const]
    if not _is_single_float(reduction) or rows[:2] != source.variables[:2] or not all(x.is_const for x in rows[2:]):
        return None
    if [x.extent for x in columns] != [x.extent for x in pixels]:
        return None
    value = Substitution(zip(columns, pixels, strict=True))(reduction.values[0])
    if {x.args for x in loads_in([value]) if x.attr is source} != {(TRUE, *source.variables)}:
        return None
    inlined = LoadRewriter(lambda load, args: computed if load.attr is source else rebuild(load, args))
    return ChannelTotals(rows, context.resolve(inlined(value)), reduction)
