"""How TMA reads a GEMM's operands: what a tensor map can describe, the maps, and the copies that use them."""

from __future__ import annotations

from collections.abc import Sequence

from onnxgpu.codegen.backends.wgmma.gemm_tiles import Tile
from onnxgpu.codegen.group import StridedView, as_strided
from onnxgpu.codegen.pointwise import blocks_for
from onnxgpu.codegen.product import ROW_ALIGNMENT, Problem, Product, k_bytes_for
from onnxgpu.codegen.structs import define_part
from onnxgpu.codegen.writer import Block, KernelWriter
from onnxgpu.ir import algebra, scalar, sizes
from onnxgpu.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from onnxgpu.ir.expr import ONE, ZERO, Expr, index, variable
from onnxgpu.ir.sizes import unflatten
from onnxgpu.ir.tensor import Conv, MatMul, Window
from onnxgpu.plan.data import Im2col, TensorMap

# A map of type tf32 rounds to nearest as it copies; wgmma alone would truncate.
_MAP_TYPES = {FLOAT16: "float16", BFLOAT16: "bfloat16", FLOAT32: "tf32"}
_MOST_BATCH_AXES = 3
_MOST_ROWS = 2**31 - 1024  # coordinates have 32 bits


def _fits_im2col(window: Window) -> bool:
    rank = len(window.kernel)
    if rank > 3 or max(window.strides) > 8:
        return False
    limit = (1 << 15, 1 << 7, 1 << 4)[rank - 1]
    return all(
        0 <= window.pads_before[axis] < limit and 0 <= window.pads_after[axis] < limit and window.span(axis) <= limit
        for axis in range(rank)
    )


def obstacle(primitive: MatMul | Conv, element: DType) -> str | None:
    """Returns why no tensor map could describe a product's operands, wherever they stood."""
    shape = primitive.outputs[0].shape
    if isinstance(primitive, MatMul):
        is_too_large = shape[-2] > _MOST_ROWS or len(shape) > 2 + _MOST_BATCH_AXES
        return "it has too many rows or batch axes" if is_too_large else None
    if not _fits_im2col(primitive.window) or shape[0] * sizes.product(shape[2:]) > _MOST_ROWS:
        return "its strides, pads or sizes are too large"
    channels = primitive.weights.shape[1]
    if primitive.groups > 1 and channels * element.itemsize % k_bytes_for(channels, element) != 0:
        return "its groups do not fill whole steps of channels"
    return None


def _contiguous_axis(product: Product, operand: int, view: StridedView) -> int | None:
    axes, extents = product.contiguous_axes(operand), product.operands[operand].extents
    return next((axis % len(extents) for axis in axes if view.strides[axis] is ONE or extents[axis] is ONE), None)


def has_tensor_map(product: Product, operand: int, read: Expr) -> bool:
    """Returns whether a tensor map can describe an operand where it stands."""
    tensor = product.operands[operand]
    view = as_strided(read, tensor.variables)
    if view is None or view.storage.dtype is not product.element_of(operand):
        return False
    inner = _contiguous_axis(product, operand, view)
    others = [
        (axis, stride) for axis, stride in enumerate(view.strides) if axis != inner and tensor.extents[axis] is not ONE
    ]
    may_repeat = range(tensor.rank - 2 if product.window is None and product.packing is None else 0)
    unit = ROW_ALIGNMENT // product.element.itemsize
    return (
        inner is not None
        and algebra.content(view.start) % unit == 0
        and all(
            algebra.content(x) % unit == 0 and (x.low > 0 or (x is ZERO and axis in may_repeat)) for axis, x in others
        )
        and sum(axis in may_repeat and x is not ZERO for axis, x in others) <= _MOST_BATCH_AXES
    )


class Operands:
    """A and B of one GEMM, as tensor maps describe them."""

    def __init__(self, problem: Problem, reads: Sequence[Expr]) -> None:
        self.problem, self.product, self.reads = problem, problem.product, reads
        a, b, *_ = (as_strided(read, x.variables) for read, x in zip(reads, self.product.operands, strict=True))
        assert a is not None and b is not None
        self.a, self.b = a, b
        self.step_k = self.product.k_bytes // self.product.element.itemsize
        self.steps_per_tap = algebra.wrap(blocks_for(problem.channels, self.step_k), positive=True)
        self.steps = problem.taps * self.steps_per_tap
        self.step = variable("step", self.steps)
        self.b_is_n_major = not self.product.packing and _contiguous_axis(self.product, 1, b) == len(b.strides) - 1
        self.row_stride = self._row_stride()

    def write(self, writer: KernelWriter, tile: Tile) -> None:
        traits = {
            "IS_BATCHED": self.problem.batches is not ONE,
            "B_IS_CONSTANT": self.b.storage.buffer.kind == "constant",
            "B_IS_PACKED": self.product.packing is not None,
            "B_IS_N_MAJOR": self.b_is_n_major,
        }
        with define_part(writer, "Operands", {"steps": self.steps}, **traits) as part:
            for name in "ab":
                part.line(f"DEVICE const TensorMap* map_of_{name}() {{ return acquire_map(p.{name}); }}")
            part.line(f"DEVICE NextWeights next_weights() {{ return {writer.next_weights()}; }}")
            start = "const TensorMap* map, Destination to, Index batch"
            with part.nested(f"DEVICE void copy_a({start}, Index m, Index step)") as body:
                writer.tensor_map("a", self._copy_a(body, tile))
            for name in "copy_b", "prefetch_b":
                with part.nested(f"DEVICE void {name}({start}, Index n, Index step)") as body:
                    writer.tensor_map("b", self._copy_b(body, name == "prefetch_b", tile))

    def _row_stride(self) -> Expr | None:
        """Returns the stride between the rows of A, or None if they are pixels that im2col must gather."""
        window = self.product.window
        if window is None:
            return self.a.strides[-2]
        pads = (*window.pads_before, *window.pads_after)
        if self.problem.taps is not ONE or not all(isinstance(pad, int) and pad == 0 for pad in pads):
            return None
        strides = [self.a.strides[0], *(x * step for x, step in zip(self.a.strides[2:], window.strides, strict=True))]
        offset = algebra.dot(self.problem.row_position, strides)
        stride = algebra.exact_quotient(offset, self.problem.row) if self.problem.row is not ZERO else ZERO
        return stride if stride is not None and stride.is_uniform else None

    def _map(
        self, view: StridedView, axes: Sequence[tuple[Expr, Expr]], box: Sequence[int], im2col: Im2col | None = None
    ) -> TensorMap:
        """Returns a tensor map whose `axes` are these extents and strides, innermost first."""
        size = self.product.element.itemsize
        strides = tuple(index(ROW_ALIGNMENT) if extent is ONE else stride * size for extent, stride in axes[1:])
        box = tuple(box) if im2col else (*box, *[1] * (len(axes) - len(box)))
        extents = tuple(extent for extent, _ in axes)
        element = "uint8" if size == 1 else _MAP_TYPES[self.product.element]
        return TensorMap(view.storage.buffer, view.start * size, element, extents, strides, box, box[0] * size, im2col)

    def _batch_axes(self, view: StridedView) -> tuple[list[tuple[Expr, Expr]], list[Expr]]:
        """Returns the extents and strides of the batch axes that are not broadcast, and the position along them."""
        problem = self.problem
        axes = zip(problem.batch_extents, view.strides, problem.batch_position, strict=False)
        moving = [axis for axis in axes if axis[1] is not ZERO] if self.product.window is None else []
        return [(extent, stride) for extent, stride, _ in moving], [position for _, _, position in moving]

    def _copy_a(self, body: Block, tile: Tile) -> TensorMap:
        """Writes the copy of one stage of A, and returns the map that it uses."""
        problem, window, x = self.problem, self.product.window, self.product.operands[0]
        tap, within_tap = unflatten(self.step, (problem.taps, self.steps_per_tap))
        channel = within_tap * self.step_k + (ZERO if window is None else problem.batch * problem.channels)
        channels = (x.extents[self.product.column_axis], ONE)
        if self.row_stride is not None:
            axes, position = self._batch_axes(self.a)
            _call(body, "copy_tile(to, map", channel, problem.row, *position)
            return self._map(self.a, [channels, (problem.rows, self.row_stride), *axes], (self.step_k, tile.rows))
        assert window is not None
        spatial = list(reversed(range(len(window.kernel))))
        image, *pixel = problem.row_position
        corner, offsets = window.source(pixel, [ZERO] * len(pixel)), unflatten(tap, window.kernel)
        shifts = [offsets[axis] * window.dilations[axis] for axis in spatial]
        _call(body, "copy_im2col(to, map", channel, *(corner[axis] for axis in spatial), image, *shifts)
        im2col = Im2col(
            tuple(scalar.to_expr(-window.pads_before[axis]) for axis in spatial),
            tuple(scalar.to_expr(window.pads_after[axis] - window.span(axis) + 1) for axis in spatial),
            (1, *(window.strides[axis] for axis in spatial), 1),
        )
        axes = [(x.extents[axis], self.a.strides[axis]) for axis in (*(2 + axis for axis in spatial), 0)]
        return self._map(self.a, [channels, *axes], (self.step_k, tile.rows), im2col)

    def _copy_b(self, body: Block, prefetch: bool, tile: Tile) -> TensorMap:
        """Writes the copy of one stage of B, or its prefetch into L2, and returns the map that it uses."""
        problem, b, step_k = self.problem, self.b, self.step_k
        column = variable("n", problem.columns + tile.columns)
        if self.product.packing is not None:
            rows = tile.columns >> tile.multicast
            if tile.multicast:
                body.line(
                    f"n += cluster_rank() * {rows}, to.address += cluster_rank() * {rows * self.product.k_bytes};"
                )
            call = ("multicast_tile" if tile.multicast else "copy_tile") + "(to, map"
            _call(body, "prefetch_tile(map" if prefetch else call, ZERO, column, problem.batch * self.steps + self.step)
            extents = self.product.operands[1].extents
            return self._map(b, list(zip(extents[::-1], b.strides[::-1], strict=True)), (step_k, rows))
        axes, position = self._batch_axes(b)
        down, across = (problem.channels, b.strides[-2]), (problem.columns, b.strides[-1])
        if not self.b_is_n_major:
            if not prefetch:
                _call(body, "copy_tile(to, map", self.step * step_k, column, *position)
            return self._map(b, [down, across, *axes], (step_k, tile.columns))
        for panel in range(0 if prefetch else tile.columns // 64):
            to = f"{{to.address + {panel * step_k * 128}, to.barrier}}"
            _call(body, f"copy_tile({to}, map", column + 64 * panel, self.step * step_k, *position)
        return self._map(b, [across, down, *axes], (64, step_k))


def _call(body: Block, start: str, *coordinates: Expr) -> None:
    body.line(f"{start}, {', '.join([f'int({body.value(x)})' for x in coordinates])});")
