"""The time loop with weights that stay in a cluster's memory (kernels/operators/recurrent_resident.cuh)."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from onnxgpu.codegen import backends, cpp
from onnxgpu.codegen.backends.interface import WarpInstructions
from onnxgpu.codegen.custom import CustomCall
from onnxgpu.ir import scalar, views
from onnxgpu.ir.build import generate
from onnxgpu.ir.dtypes import FLOAT16, FLOAT32, DType
from onnxgpu.ir.expr import Expr
from onnxgpu.ir.magnitudes import overflows_float16
from onnxgpu.ir.sizes import current
from onnxgpu.ir.tensor import Tensor
from onnxgpu.ops.recurrent import resident_tiles
from onnxgpu.ops.recurrent.layer_source import start_kernel
from onnxgpu.ops.recurrent.recurrence import Recurrence
from onnxgpu.plan.data import Launch
from onnxgpu.plan.options import Options


@dataclass(frozen=True)
class ResidentLoop:
    layer: Recurrence
    element: DType
    instructions: WarpInstructions
    tile: resident_tiles.Tile

    def arranged_weights(self) -> Tensor:
        """Returns each thread's fragments. K is shuffled within a slice, so that its two words of B are adjacent."""
        tile, work, per_word = self.tile, self.tile.work, 4 // self.element.itemsize

        def weight(*at: Expr) -> Expr:
            direction, rank, part, group, slice_, gate, down, across, half, is_lower, within = at
            k = ((part * tile.slices + slice_) * 8 + across * 2 + half) * per_word + within
            unit = rank * tile.units + group * 16 + is_lower * 8 + down
            return views.padded_load(self.layer.weights, (direction, k, gate, unit)).cast(self.element)

        warps = work.directions, tile.cluster, tile.parts, tile.units // 16
        return generate((*warps, tile.slices, work.gates, 8, 4, 2, 2, per_word), weight)

    def emit(self, operands: Sequence[Tensor], writes_sequence: bool, call: CustomCall) -> list[Launch]:
        tile, work, batch = self.tile, self.tile.work, self.layer.projected.extents[1]
        clusters = scalar.minimum(batch, scalar.maximum((batch + tile.rows - 1) // tile.rows, tile.least_clusters))
        in_registers, in_shared, in_flight = tile.placement
        writer = start_kernel(call, self.layer, operands, writes_sequence, is_quick=not work.is_exact)
        writer.define_constants(
            IS_EXACT=work.is_exact,
            THREADS=32 * tile.warps,
            CLUSTER=tile.cluster,
            UNITS=tile.units,
            ROWS=tile.rows,
            PARTS=tile.parts,
            SLICES=tile.slices,
            SLICES_IN_REGISTERS=in_registers,
            SLICES_IN_SHARED=in_shared,
            SLICES_IN_FLIGHT=in_flight,
            STREAMS=tile.streamed_bytes > 0,
            SHARED_BYTES=tile.shared_bytes,
            WEIGHTS_ARE_CONSTANT=call.inputs[1].buffer.kind == "constant",
        )
        writer.define_sizes(rows=(batch + clusters - 1) // scalar.maximum(clusters, 1))
        writer.text.line(f"using Element = {cpp.storage_type(self.element)};")
        self.instructions.choose(writer)
        writer.text.line('#include "recurrent_resident.cuh"')
        launch = writer.launch(
            "recurrent",
            clusters * work.directions * tile.cluster,
            32 * tile.warps,
            header=self.instructions.header,
            synchronises=True,
            shared_bytes=tile.shared_bytes,
            cluster=tile.cluster,
            detail=f"{work.width} units, {tile}",
            flops=self.layer.projected.extents[0] * batch * (2 * work.directions * work.gates * work.width**2),
        )
        return [launch]


def _tensor_core_element(weights: Tensor, precision: str) -> DType | None:
    if weights.dtype is not FLOAT32:
        return weights.dtype if weights.dtype.is_float else None
    if precision == "fp32":
        return None
    return FLOAT16 if precision == "fp16" and not overflows_float16(weights) else FLOAT32


def resident_loop_for(layer: Recurrence, options: Options) -> ResidentLoop | None:
    """Returns the layer's loop if the GPU has tensor cores, though float32 may not use them, and a cluster fits it."""
    element, target = _tensor_core_element(layer.weights, options.precision), options.target
    able = [x.instructions for x in backends.candidates(element, options) if x.instructions]
    if is_exact := not able and layer.weights.dtype is FLOAT32:
        element, able = FLOAT32, [x.instructions for x in backends.usable(target, options.tier_limit) if x.instructions]
    if element is None or not able:
        return None
    instructions = able[0]
    _, batch, directions, gates, width = layer.projected.shape
    work = resident_tiles.Workload(
        int(width),
        int(gates),
        1 + (layer.cell.early_gates < layer.cell.GATES),
        int(directions),
        current(batch),
        isinstance(batch, int),
        element.itemsize,
        is_exact,
        instructions.shared_bytes(target),
        target.multiprocessors,
        target.largest_cluster,
    )
    return next((ResidentLoop(layer, element, instructions, tile) for tile in resident_tiles.tiles_for(work)), None)
