"""Convolutions as matrix products."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxgpu.validation.reference.evaluation import Array
from onnxgpu.validation.reference.overrides.elementwise import named_activation
from onnxgpu.validation.reference.overrides.windows import (
    Ints,
    WindowAxis,
    overlap_add,
    per_channel,
    split_padding,
    taps,
    window_axes,
)
from onnxgpu.validation.reference.registry import microsoft, override

_COLUMN_BYTES = 8 << 20


@override("Conv", "onnx.reference is slow")
def conv(
    x: Array, w: Array, bias: Array | None = None, *, group: int = 1, kernel_shape: Ints = (), **window: Any
) -> Array:
    if x.shape[1] != w.shape[1] * group:
        raise ValueError(f"the input has {x.shape[1]} channels, but the weights expect {w.shape[1] * group}")
    if kernel_shape and tuple(kernel_shape) != w.shape[2:]:
        raise ValueError(f"kernel_shape is {kernel_shape}, but the weights have shape {w.shape}")
    axes = window_axes(x.shape[2:], w.shape[2:], **window)
    counts = [axis.count for axis in axes]
    filters = w.reshape(group, len(w) // group, math.prod(w.shape[1:]))
    y = np.empty((len(x), len(w), *counts), x.dtype)
    # A few rows at a time, because the columns are larger than the image by the size of the kernel.
    row_bytes = group * filters.shape[2] * math.prod(counts[1:]) * x.itemsize
    step = max(1, _COLUMN_BYTES // max(row_bytes, 1))
    for image, result in zip(x, y, strict=True):
        windows = list(taps(image, axes))
        for rows in (slice(start, start + step) for start in range(0, counts[0], step)):
            part, columns = result[:, rows], np.stack([tap[:, rows] for tap in windows], axis=1)
            columns = columns.reshape(group, filters.shape[2], math.prod(part.shape[1:]))
            part[...] = (filters @ columns).reshape(part.shape)
    return y if bias is None else y + per_channel(bias, y.ndim)


@override("ConvTranspose", "onnx.reference misplaces a grouped bias, cannot crop to output_shape and is slow")
def conv_transpose(
    x: Array,
    w: Array,
    bias: Array | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Array:
    rank = x.ndim - 2
    axes = []
    for i, (count, kernel) in enumerate(zip(x.shape[2:], kernel_shape or w.shape[2:], strict=True)):
        stride, dilation = strides[i] if strides else 1, dilations[i] if dilations else 1
        full = (count - 1) * stride + (kernel - 1) * dilation + 1 + (output_padding[i] if output_padding else 0)
        if output_shape or auto_pad.startswith("SAME"):
            size = output_shape[i - rank] if output_shape else min(count * stride, full)
            before, after = split_padding(max(full - size, 0), auto_pad)
        else:
            before, after = (pads[i], pads[i + rank]) if pads and auto_pad != "VALID" else (0, 0)
            size = full - before - after
        axes.append(WindowAxis(size, kernel, stride, dilation, before, after, count))

    depth = len(w) // group
    filters = w.reshape(group, depth, math.prod(w.shape[1:])).swapaxes(1, 2)
    columns = filters @ x.reshape(len(x), group, depth, math.prod(x.shape[2:]))
    y = overlap_add(columns.reshape(len(x), group * w.shape[1], math.prod(w.shape[2:]), *x.shape[2:]), axes)
    return y if bias is None else y + per_channel(bias, y.ndim)


@override("Col2Im", "onnx.reference loops over elements in Python")
def col2im(columns: Array, image_shape: Array, block_shape: Array, **window: Any) -> Array:
    axes = window_axes(image_shape.tolist(), block_shape.tolist(), **window)
    counts = [axis.count for axis in axes]
    if columns.shape[2] != math.prod(counts):
        raise ValueError(f"the image has {math.prod(counts)} blocks, but the input has {columns.shape[2]} columns")
    block = math.prod(block_shape.tolist())
    return overlap_add(columns.reshape(len(columns), columns.shape[1] // block, block, *counts), axes)


@microsoft("FusedConv")
def fused_conv(
    x: Array,
    w: Array,
    bias: Array | None = None,
    addend: Array | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **attributes: Any,
) -> Array:
    y = conv(x, w, bias, **attributes)
    if addend is not None:
        y = y + addend
    return named_activation(activation, *activation_params)(y) if activation else y
