"""Convolutions."""

from __future__ import annotations

from collections.abc import Sequence

from onnxgpu.errors import ModelError
from onnxgpu.ir import products
from onnxgpu.ir.tensor import Tensor
from onnxgpu.ir.views import elementwise
from onnxgpu.ops.arithmetic import require_one_type
from onnxgpu.ops.normalization import per_channel
from onnxgpu.ops.registry import op
from onnxgpu.ops.windows import window_for


def with_bias(x: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None:
        return x
    require_one_type(x, bias)
    return elementwise(lambda v, b: v + b, x, per_channel(bias, x))


@op("Conv")
def conv(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    require_one_type(x, weights)
    kernel = [int(size) for size in weights.shape[2:]]
    if kernel_shape and list(kernel_shape) != kernel:
        raise ModelError(f"kernel_shape {list(kernel_shape)} does not match weights of shape {list(weights.shape)}")
    return with_bias(products.conv(x, weights, window_for(x, kernel, strides, dilations, pads, auto_pad), group), bias)
