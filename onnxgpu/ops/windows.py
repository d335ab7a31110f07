"""The attributes that convolutions and pools share."""

from __future__ import annotations

from collections.abc import Sequence

from onnxgpu.errors import ModelError
from onnxgpu.ir.sizes import Dim, ceil_div
from onnxgpu.ir.tensor import Tensor, Window


def window_for(
    x: Tensor,
    kernel: Sequence[int],
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    pads: Sequence[Dim] | None = None,
    auto_pad: str = "NOTSET",
) -> Window:
    rank = len(kernel)
    strides, dilations, pads = strides or [1] * rank, dilations or [1] * rank, pads or [0] * 2 * rank
    if not x.rank - 2 == rank == len(strides) == len(dilations) == len(pads) / 2 or rank < 1:
        raise ModelError(f"its kernel, strides, dilations or pads do not fit an input of shape {list(x.shape)}")
    if min(*kernel, *strides, *dilations) < 1:
        raise ModelError("its kernel sizes, strides and dilations must be positive")
    before, after = list(pads[:rank]), list(pads[rank:])
    if auto_pad in ("SAME_UPPER", "SAME_LOWER"):
        for axis, size in enumerate(x.shape[2:]):
            span = (kernel[axis] - 1) * dilations[axis] + 1
            total = max((ceil_div(size, strides[axis]) - 1) * strides[axis] + span - size, 0)
            before[axis] = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
            after[axis] = total - before[axis]
    elif auto_pad == "VALID":
        before, after = [0] * rank, [0] * rank
    elif auto_pad not in ("NOTSET", ""):
        raise ModelError(f"unknown auto_pad {auto_pad!r}")
    return Window(tuple(kernel), tuple(strides), tuple(dilations), tuple(before), tuple(after))
