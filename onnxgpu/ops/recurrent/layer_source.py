"""The generated part of a time loop's kernel: its sizes, buffers and cell (kernels/operators/recurrent_layer.cuh)."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from onnxgpu.codegen import cpp
from onnxgpu.codegen.custom import CustomCall
from onnxgpu.codegen.group import Storage
from onnxgpu.codegen.writer import PARAMETERS, KernelWriter
from onnxgpu.ir.expr import held, index, variable
from onnxgpu.ir.scalar import to_expr
from onnxgpu.ir.tensor import Tensor
from onnxgpu.ops.recurrent.cells import Unit
from onnxgpu.ops.recurrent.recurrence import Recurrence

_QUICK_FORMS = {"exp": "a", "tanh": "a", "div": "ab"}  # and their parameters


def _define_cell(writer: KernelWriter, layer: Recurrence, storages: Mapping[Tensor, Storage], is_quick: bool) -> None:
    cell, dtype, (directions, width, _, _) = layer.cell, layer.projected.dtype, layer.weights.extents
    direction, place = variable("direction", directions), variable("unit", width)
    projected, recalled, states = (
        tuple(held(f"unit_values.{name}[{k}]", dtype) for k in range(count))
        for name, count in (("projected", cell.GATES), ("recalled", cell.GATES), ("states", len(layer.initial)))
    )
    if layer.weight_scales is not None:
        scales = storages[layer.weight_scales]
        recalled = tuple(x * scales.read((direction, index(k), place), dtype) for k, x in enumerate(recalled))
    parameters = tuple(storages[x].read((direction, place), dtype) for x in layer.parameters)
    unit = Unit(direction, projected, recalled, states, parameters)

    text, signature = writer.text, f"({PARAMETERS}, Index direction, Index unit, const UnitValues& unit_values"
    text.line("struct UnitValues { Value projected[GATES], recalled[GATES], states[STATES]; };")
    text.line("struct CellFunctions {")
    for name, parameters_of in _QUICK_FORMS.items() if is_quick else ():  # as members, they hide the exact forms
        declared = ", ".join(f"float {x}" for x in parameters_of)
        text.line(f"static DEVICE float op_{name}({declared}) {{ return quick_{name}({', '.join(parameters_of)}); }}")
    with text.nested(f"static DEVICE Value relay{signature})") as body:
        body.line(f"return {body.value(cell.relay(unit))};")
    with text.nested(f"static DEVICE void advance{signature}, Value* next)") as body:
        for k, state in enumerate(cell.advance(unit)):
            body.line(f"next[{k}] = {body.value(state)};")
    text.line("};")
    length = "s.steps()" if layer.lengths is None else f"{writer.pointer(storages[layer.lengths])}[row]"
    text.line(f"DEVICE Index length_of({PARAMETERS}, Index row) {{ return {length}; }}")


def start_kernel(
    call: CustomCall, layer: Recurrence, operands: Sequence[Tensor], writes_sequence: bool, is_quick: bool = False
) -> KernelWriter:
    """Returns a writer that holds the layer. With `is_quick`, activations may be off by a few units of float32."""
    steps, batch, directions, gates, width = layer.projected.shape
    writer = KernelWriter(call.context)
    writer.define_constants(
        WIDTH=int(width),
        GATES=int(gates),
        EARLY_GATES=layer.cell.early_gates,
        STATES=len(layer.initial),
        DIRECTIONS=int(directions),
        FIRST_REVERSED=layer.is_reversed.count(False),
        WRITES_SEQUENCE=writes_sequence,
    )
    writer.define_sizes(steps=to_expr(steps), batch=to_expr(batch))
    writer.text.line(f"using Value = {cpp.value_type(layer.projected.dtype)};")
    for name, storage in zip(("projected", "weights", "initial"), call.inputs, strict=False):
        writer.define_pointer(name, storage, is_written=False)
    for name, storage in zip(("sequence", "states"), call.outputs, strict=True):
        writer.define_pointer(name, storage, is_written=True)
    _define_cell(writer, layer, dict(zip(operands, call.inputs, strict=True)), is_quick)
    return writer
