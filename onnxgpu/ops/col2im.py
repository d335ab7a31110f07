"""Col2Im. Each pixel gathers the columns that cover it, so its sum needs no atomics and repeats bit for bit."""

from __future__ import annotations

from collections.abc import Sequence

from onnxgpu.errors import ModelError
from onnxgpu.ir import build, scalar, views
from onnxgpu.ir.expr import Expr
from onnxgpu.ir.sizes import Shape, flatten, product
from onnxgpu.ir.tensor import Index, Tensor, Window
from onnxgpu.ops.context import integers, sizes
from onnxgpu.ops.registry import op
from onnxgpu.ops.sampling import by_parts
from onnxgpu.ops.windows import Phases, window_over


def _overlap_add(columns: Tensor, shape: Shape, window: Window, counts: Shape) -> Tensor:
    axes = [Phases.of(window, axis) for axis in range(len(counts))]

    def term(at: Index, overlap: Index) -> Expr:
        taps, blocks, conditions = [], [], []
        for axis, (geometry, k) in enumerate(zip(axes, overlap, strict=True)):
            is_hit, phase, start = geometry.locate(at[2 + axis] + window.pads_before[axis])
            taps.append(phase + k * geometry.stride)
            blocks.append(start - k * geometry.dilation)
            conditions += [is_hit, taps[-1] < geometry.kernel, scalar.within(blocks[-1], counts[axis])]
        row = flatten((at[1], *taps), (shape[1], *window.kernel))
        return columns.load((at[0], row, flatten(blocks, counts)), scalar.all_of(conditions))

    return views.narrow(build.reduce("add", shape, [geometry.taps(0) for geometry in axes], term), columns.dtype)


@op("Col2Im")
def col2im(
    columns: Tensor,
    image_shape: Tensor,
    block_shape: Tensor,
    *,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    if any(x.rank != 1 or not x.dtype.is_integer or x.is_empty for x in (image_shape, block_shape)):
        raise ModelError("image_shape and block_shape must be vectors of integers, one for each spatial axis")
    image, block = sizes(image_shape), integers(block_shape)
    window = window_over(image, block, strides, dilations, pads)
    counts = window.output_sizes(image)
    if any(size < 0 for size in image) or any(count < 1 for count in counts):
        raise ModelError(f"a block of shape {block} does not fit the padded image of shape {image}")
    if columns.rank != 3 or columns.shape[1] % product(block) != 0:
        raise ModelError(
            f"its input must be [batch, channels * {product(block)}, columns] for blocks of shape {block}, "
            f"not {list(columns.shape)}"
        )
    if columns.shape[2] != product(counts):
        raise ModelError(
            f"an image of shape {image} holds {' x '.join(map(str, counts))} = {product(counts)} blocks of shape "
            f"{block}, but the input has {columns.shape[2]} columns"
        )
    shape = (columns.shape[0], columns.shape[1] // product(block), *image)
    return by_parts(columns, lambda part, _: _overlap_add(part, shape, window, counts))
