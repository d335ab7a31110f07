"""Pools."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onnxgpu.errors import ModelError
from onnxgpu.ir import build, scalar, views
from onnxgpu.ir.expr import ONE, Expr
from onnxgpu.ir.sizes import Dim, Shape, ceil_div
from onnxgpu.ir.tensor import Index, Tensor, Window
from onnxgpu.ops.reductions import mean, reduce_axes
from onnxgpu.ops.registry import op
from onnxgpu.ops.windows import window_for


def _pooled_shape(x: Tensor, window: Window, ceil_mode: int) -> Shape:
    sizes: list[Dim] = []
    for axis, size in enumerate(x.shape[2:]):
        before, stride = window.pads_before[axis], window.strides[axis]
        room = size + before + window.pads_after[axis] - window.span(axis)
        count = (ceil_div(room, stride) if ceil_mode else room // stride) + 1
        if ceil_mode and (count - 1) * stride >= size + before:  # no window starts in the padding
            count -= 1
        if count < 0:
            raise ModelError(f"the kernel {list(window.kernel)} is larger than the padded input {list(x.shape)}")
        sizes.append(count)
    return (*x.shape[:2], *sizes)


def _pool(name: str, x: Tensor, window: Window, ceil_mode: int, element: Callable[[Index], Expr]) -> Tensor:
    shape = _pooled_shape(x, window, ceil_mode)
    return build.reduce(name, shape, window.kernel, lambda at, tap: element((*at[:2], *window.source(at[2:], tap))))


@op("MaxPool")
def max_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    storage_order: int = 0,
    strides: Sequence[int] | None = None,
) -> Tensor:
    window = window_for(x, kernel_shape, strides, dilations, pads, auto_pad)
    lowest = build.simple_combiner("max", x.dtype).identity[0]
    return views.narrow(_pool("max", x, window, ceil_mode, lambda at: views.padded_load(x, at, lowest)), x.dtype)


def _taps_inside(x: Tensor, window: Window, position: Index, with_pads: bool) -> Expr:
    count = ONE
    for axis, start in enumerate(window.source(position, [scalar.to_expr(0)] * len(position))):
        low = -window.pads_before[axis] if with_pads else 0
        high = x.shape[2 + axis] + (window.pads_after[axis] if with_pads else 0)
        step = window.dilations[axis]
        first = scalar.maximum((low - start + step - 1) // step, 0)
        count *= scalar.maximum(scalar.minimum((high - start + step - 1) // step, window.kernel[axis]) - first, 0)
    return count


@op("AveragePool")
def average_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    window = window_for(x, kernel_shape, strides, dilations, pads, auto_pad)
    totals = _pool("add", x, window, ceil_mode, lambda at: views.padded_load(x, at))

    def average(*at: Expr) -> Expr:
        return (totals[at] / _taps_inside(x, window, at[2:], bool(count_include_pad)).cast(totals.dtype)).narrow(
            x.dtype
        )

    return build.generate(totals.shape, average)


@op("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return views.narrow(mean(x, range(2, x.rank)), x.dtype)


@op("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return views.narrow(reduce_axes("max", x, range(2, x.rank)), x.dtype)
