"""The time loop with weights that stay in a cluster's memory (kernels/operators/recurrent_resident.cuh)."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from onnxgpu.codegen import backends, cpp
from onnxgpu.codegen.backends.interface import WarpInstructions
from onnxgpu.codegen.custom import CustomCall
from onnxgpu.codegen.group import Storage
from onnxgpu.ir import scalar, views
from onnxgpu.ir.build import generate
from onnxgpu.ir.dtypes import FLOAT16, FLOAT32, DType
from onnxgpu.ir.expr import ONE, Expr, held
from onnxgpu.ir.magnitudes import overflows_float16
from onnxgpu.ir.sizes import Dim, current, is_small, volume
from onnxgpu.ir.tensor import Tensor
from onnxgpu.ops.recurrent import resident_tiles
from onnxgpu.ops.recurrent.layer_source import start_kernel
from onnxgpu.ops.recurrent.recurrence import Recurrence
from onnxgpu.plan.data import FloatValue, Launch
from onnxgpu.plan.options import Options

MOST_LAUNCHES = 2048  # of one layer
_STEP = held("step", FLOAT32)  # stands for the argument in which the launches of a layer's steps differ


@dataclass(frozen=True)
class ResidentLoop:
    layer: Recurrence
    element: DType
    instructions: WarpInstructions
    tile: resident_tiles.Tile
    launches: int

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
        if not self.tile.is_stepwise:
            return [self._launch(operands, writes_sequence, call)]

        @functools.cache
        def between(before: Storage, after: Storage) -> Launch:
            inputs, outputs = [*call.inputs[:2], before, *call.inputs[3:]], [call.outputs[0], after]
            return self._launch(operands, writes_sequence, replace(call, inputs=inputs, outputs=outputs))

        def at_step(launch: Launch, step: int) -> Launch:
            arguments = (FloatValue(float(step)) if x == FloatValue(_STEP.attr) else x for x in launch.arguments)
            return replace(launch, arguments=tuple(arguments))

        spare = [call.scratch(operands[2].dtype, volume(operands[2].extents)) for _ in range(2)]
        states = [call.inputs[2], *(spare[step % 2] for step in range(self.launches - 1)), call.outputs[1]]
        return [at_step(between(*states[step : step + 2]), step) for step in range(self.launches)]

    def _launch(self, operands: Sequence[Tensor], writes_sequence: bool, call: CustomCall) -> Launch:
        tile, work, (steps, batch) = self.tile, self.tile.work, self.layer.projected.extents[:2]
        clusters = scalar.minimum(batch, scalar.maximum((batch + tile.rows - 1) // tile.rows, tile.least_clusters))
        in_registers, in_shared, in_flight = tile.placement
        writer = start_kernel(call, self.layer, operands, writes_sequence, is_quick=not work.is_exact)
        writer.define_constants(
            IS_EXACT=work.is_exact,
            STEPWISE=tile.is_stepwise,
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
        first_step = writer.float_argument(_STEP) if tile.is_stepwise else 0
        writer.text.line(f"DEVICE Index first_step_of(const Arguments& p) {{ return Index({first_step}); }}")
        self.instructions.choose(writer)
        writer.text.line('#include "recurrent_resident.cuh"')
        return writer.launch(
            "recurrent",
            clusters * work.directions * tile.cluster,
            32 * tile.warps,
            header=self.instructions.header,
            synchronises=True,
            shared_bytes=tile.shared_bytes,
            cluster=1 if tile.is_stepwise else tile.cluster,
            detail=f"{work.width} units, {tile}",
            flops=(ONE if tile.is_stepwise else steps) * batch * (2 * work.directions * work.gates * work.width**2),
        )


def _tensor_core_element(weights: Tensor, precision: str) -> DType | None:
    if weights.dtype is not FLOAT32:
        return weights.dtype if weights.dtype.is_float else None
    if precision == "fp32":
        return None
    return FLOAT16 if precision == "fp16" and not overflows_float16(weights) else FLOAT32


def _launches_for(steps: Dim) -> int | None:
    """Returns how many launches take a step each. Free steps get up to half as many more, which only copy."""
    if isinstance(steps, int):
        return steps if steps <= MOST_LAUNCHES else None
    counts = (count << doublings for doublings in range(2, 10) for count in (3, 4))
    return next((x for x in counts if x <= MOST_LAUNCHES and is_small(steps, x)), None)


def resident_loop_for(layer: Recurrence, options: Options) -> ResidentLoop | None:
    """Returns the layer's loop if the GPU has tensor cores, though float32 may not use them, and a tile fits it."""
    element, target = _tensor_core_element(layer.weights, options.precision), options.target
    able = [x.instructions for x in backends.candidates(element, options) if x.instructions]
    if is_exact := not able and layer.weights.dtype is FLOAT32:
        element, able = FLOAT32, [x.instructions for x in backends.usable(target, options.tier_limit) if x.instructions]
    if element is None or not able:
        return None
    instructions = able[0]
    steps, batch, directions, gates, width = layer.projected.shape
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
    for tile in resident_tiles.tiles_for(work):
        if launches := _launches_for(steps) if tile.is_stepwise else 1:
            return ResidentLoop(layer, element, instructions, tile, launches)
    return None
