"""The reductions that can follow a direct convolution in its kernel, and their structs for its template."""

from __future__ import annotations

from collections.abc import Sequence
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
from onnxgpu.ir.dtypes import FLOAT32, DType
from onnxgpu.ir.expr import ONE, TRUE, ZERO, Expr, held, index, variable
from onnxgpu.ir.sizes import unflatten
from onnxgpu.ir.tensor import Combiner, Index, Tensor
from onnxgpu.ir.traverse import LoadRewriter, Substitution, loads_in, rebuild, walk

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
    padding: Expr
    term: Expr  # of the placeholders `pixel` and `weights[i]`
    weights: tuple[Expr, ...]  # reads of constants, by channel and tap
    reduction: Reduction
    stored_as: DType  # its input

    def epilogue(self, problem: Problem, stores: Sequence[Store], lanes: int, kept: Expr | None) -> Epilogue:
        place = Substitution([(self.reduction.results[0], held(SUMS, FLOAT32, *self.result.variables))])
        stores, kept = [store.placed(place) for store in stores], None if kept is None else place(kept)
        return Epilogue(Problem(problem.product, self.result), stores, lanes, kept)

    def write(self, writer: KernelWriter, geometry: Geometry, epilogue: Epilogue) -> None:
        (y, x), (height, width), tile = self.axes, last_two(self.result.extents, ONE), geometry.tile
        epilogue.write(writer, "WindowEpilogue")
        rows, columns = geometry.outputs
        constants = {"HEIGHT": rows, "WIDTH": columns, "STRIP": tile.strip, "WEIGHTS": len(self.weights)}
        constants |= {"PLANE": geometry.kept_plane, "PLANE_COLUMNS": geometry.plane_columns, "SKEW": geometry.skew}
        constants["HAS_WHOLE_STRIPS"] = columns % tile.strip == 0 and algebra.content(width) % tile.strip == 0
        sizes = {"height": height, "width": width}
        with define_part(writer, "Window", sizes, IS_THERE=True, **constants, **axis_constants(y, x)) as part:
            part.line(f"using Kept = {cpp.storage_type(self.stored_as)};")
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


def _replaced(root: Expr, replacements: dict[Expr, Expr]) -> Expr:
    def visit(x: Expr) -> Expr:
        if x not in replacements:
            replacements[x] = rebuild(x, tuple(map(visit, x.args))) if x.reads else x
        return replacements[x]

    return visit(root)


def find_window(
    context: CodegenContext, source: Tensor, result: Tensor, columns: Index, reduction: Reduction
) -> SlidingWindow | None:
    """Returns a reduction as a window that slides over each channel of `source`, if it is one."""
    if not _is_single_float(reduction) or result.rank != source.rank or result.extents[:2] != source.extents[:2]:
        return None
    (value,), rows = reduction.values, result.variables
    own = [x for x in loads_in([value]) if x.attr is source]
    if len(own) != 1 or own[0].args[1:3] != rows[:2] or source.dtype.compute is not FLOAT32:
        return None
    (load,) = own
    mask, *position = load.args
    y, x = (_sliding(*pair, columns) for pair in zip(last_two(position, ZERO), last_two(rows, ZERO), strict=True))
    if y is None or x is None or sorted(map(id, columns)) != sorted(id(tap) for _, _, tap in (y, x) if tap is not ZERO):
        return None
    is_inside = scalar.all_of(map(scalar.within, position, source.shape))
    if mask is not is_inside or y[0].kernel * x[0].kernel > MOST_TAPS or context.storages[source].dtype.itemsize < 2:
        return None
    choices = (x for x in walk([value]) if x.op == "where" and x.args[:2] == (mask, load) and x.args[2].is_const)
    padded = next(choices, load)
    others = [x for x in loads_in([value]) if x is not load]
    placeholders = {x: held(f"weights[{i}]", x.dtype) for i, x in enumerate(others)} | {
        padded: held("pixel", load.dtype)
    }
    term, allowed = _replaced(value, dict(placeholders)), {rows[1], *columns}
    are_weights = all(x.attr.is_constant and x.dtype.compute is FLOAT32 and x.variables <= allowed for x in others)
    if not are_weights or len(others) > MOST_WEIGHTS or term.reads or not term.variables <= set(placeholders.values()):
        return None
    axes, pads, taps = (y[0], x[0]), (y[1], x[1]), (y[2], x[2])
    padding = scalar.const(0, load.dtype) if padded is load else padded.args[2]
    weights = tuple(map(context.resolve, others))
    return SlidingWindow(result, axes, pads, taps, padding, term, weights, reduction, context.storages[source].dtype)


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
