"""The time loop with a block for each sequence, which takes any type and size (kernels/operators/recurrent.cuh)."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from onnxgpu.codegen import cpp
from onnxgpu.codegen.custom import CustomCall
from onnxgpu.ir import views
from onnxgpu.ir.build import generate
from onnxgpu.ir.dtypes import INT32
from onnxgpu.ir.scalar import to_expr
from onnxgpu.ir.sizes import round_up
from onnxgpu.ir.tensor import Tensor
from onnxgpu.ops.recurrent.layer_source import start_kernel
from onnxgpu.ops.recurrent.recurrence import Recurrence
from onnxgpu.plan.data import Launch

LANES = 4  # adjacent weights that a thread reads at once
MOST_THREADS = 1024
LEAST_DEPTH = 16  # of a thread's share of a product
SHARED_BYTES = 44 * 1024


@dataclass(frozen=True)
class PortableLoop:
    layer: Recurrence

    def arranged_weights(self) -> Tensor:
        weights = self.layer.weights
        return generate(
            (*weights.shape[:3], round_up(weights.shape[3], LANES)), lambda *at: views.padded_load(weights, at)
        )

    def emit(self, operands: Sequence[Tensor], writes_sequence: bool, call: CustomCall) -> list[Launch]:
        layer, (directions, width, gates, pitch) = self.layer, map(int, operands[1].shape)
        is_quantised = layer.weight_scales is not None
        total = INT32 if is_quantised else layer.projected.dtype
        vectors = gates * pitch // LANES
        parts = max(min(MOST_THREADS // vectors, width // LEAST_DEPTH), 1)
        threads = min(max(1 << (parts * vectors - 1).bit_length(), 32), MOST_THREADS)
        workspace = pitch * (1 + parts * gates)
        is_shared = workspace * total.itemsize <= SHARED_BYTES
        # A quantised state has one scale for the whole batch, and blocks cannot wait for each other.
        blocks = directions if is_quantised else directions * layer.projected.shape[1]

        writer = start_kernel(call, layer, operands, writes_sequence)
        writer.define_constants(
            THREADS=threads,
            LANES=LANES,
            PARTS=parts,
            PITCH=pitch,
            QUANTISED=is_quantised,
            WORKSPACE=workspace,
            IN_SHARED=is_shared,
        )
        writer.define_sizes(blocks=to_expr(blocks))
        writer.text.line(f"using Sum = {cpp.value_type(total)};")
        writer.define_pointer("spill", call.scratch(total, 1 if is_shared else blocks * workspace), is_written=True)
        writer.text.line('#include "recurrent.cuh"')
        return [writer.launch("recurrent", to_expr(blocks), threads, synchronises=True, detail=f"{width} units")]
