"""The time loop: with its weights on the chip where that is possible, and otherwise by the portable kernel."""

from __future__ import annotations

import functools

from onnxgpu.ir import views
from onnxgpu.ir.build import stored
from onnxgpu.ir.dtypes import DType
from onnxgpu.ir.tensor import Custom, Layout, Tensor
from onnxgpu.ops.context import tracer
from onnxgpu.ops.recurrent.portable_loop import PortableLoop
from onnxgpu.ops.recurrent.recurrence import Recurrence
from onnxgpu.ops.recurrent.resident_loop import resident_loop_for


def time_loop(layer: Recurrence, dtype: DType, writes_sequence: bool) -> tuple[Tensor, list[Tensor]]:
    """Each step's hidden state as [time, direction, batch, unit], if it is wanted, and the last states."""
    steps, batch, directions, _, width = layer.projected.shape
    shape = (directions, batch, width)
    kernel = resident_loop_for(layer, tracer().options) or PortableLoop(layer)
    initial = views.concat([views.reshape(x, (1, *shape)) for x in layer.initial], 0)
    operands = [stored(x, Layout()) for x in (layer.projected, kernel.arranged_weights(), initial)]
    operands += [x for x in (*layer.parameters, layer.lengths, layer.weight_scales) if x is not None]
    loop = Custom(operands, functools.partial(kernel.emit, operands, writes_sequence))
    sequence = Tensor((steps if writes_sequence else 1, *shape), dtype, loop)
    states = Tensor(initial.shape, initial.dtype, loop)
    return sequence, [views.reshape(views.slice_axis(states, 0, k, 1), shape) for k in range(len(layer.initial))]
