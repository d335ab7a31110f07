"""The operators that ONNX Runtime's optimiser leaves in diffusion and vision models."""

from typing import Any

import numpy as np

from onnxgpu.validation.reference.evaluation import Array
from onnxgpu.validation.reference.overrides.convolution import conv
from onnxgpu.validation.reference.overrides.elementwise import gelu, quick_gelu
from onnxgpu.validation.reference.registry import microsoft


@microsoft("NhwcConv")
def channels_last_conv(x: Array, w: Array, bias: Array | None = None, **attributes: Any) -> Array:
    return np.moveaxis(conv(np.moveaxis(x, -1, 1), np.moveaxis(w, -1, 1), bias, **attributes), 1, -1)


@microsoft("GroupNorm")
def group_norm(
    x: Array, scale: Array, shift: Array, *, activation: int, groups: int, channels_last: int = 1, epsilon: float = 1e-5
) -> Array:
    pixels = (x if channels_last else np.moveaxis(x, 1, -1)).astype(np.float64)
    grouped = pixels.reshape(len(x), -1, groups, len(scale) // groups)
    standard = (grouped - grouped.mean((1, 3), keepdims=True)) / np.sqrt(grouped.var((1, 3), keepdims=True) + epsilon)
    y = standard.reshape(pixels.shape) * scale + shift
    y = quick_gelu(y, alpha=1) if activation else y
    return np.asarray(y if channels_last else np.moveaxis(y, -1, 1), x.dtype)


@microsoft("SkipGroupNorm")
def skip_group_norm(
    x: Array, scale: Array, shift: Array, skip: Array, bias: Array | None = None, **attributes: Any
) -> tuple[Array, Array]:
    total = x + (skip[:, None, None] if skip.ndim == 2 else skip) + (0 if bias is None else bias)
    return group_norm(total, scale, shift, **attributes), total


@microsoft("BiasAdd")
def bias_add(x: Array, bias: Array, skip: Array) -> Array:
    return np.asarray(x + bias + skip)


@microsoft("BiasSplitGelu")
def bias_split_gelu(x: Array, bias: Array) -> Array:
    values, gates = np.split(x + bias, 2, axis=-1)
    return np.asarray(values * gelu(gates))
