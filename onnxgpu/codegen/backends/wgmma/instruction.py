"""Spells out a wgmma instruction. It names each of its registers, so no template can cover its widths."""

from __future__ import annotations

from onnxgpu.codegen import cpp
from onnxgpu.codegen.writer import Block
from onnxgpu.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from onnxgpu.plan.options import HOST

_TYPES = {FLOAT16: "f16", BFLOAT16: "bf16", FLOAT32: "tf32"}


def write_instruction(
    struct: Block, name: str, element: DType, columns: int, b_is_n_major: bool, a_is_in_registers: bool = False
) -> None:
    """Writes a function for one wgmma of 64 rows by so many columns."""
    count, kind = columns // 2, _TYPES[element]
    shape = f"m64n{columns}k{32 // element.itemsize}.f32.{kind}.{kind}"
    tail = "" if kind == "tf32" else f"{'' if a_is_in_registers else ', 0'}, {int(b_is_n_major)}"
    a_operands = [f'"r"(a[{i}])' for i in range(4)] if a_is_in_registers else ['"l"(a)']
    b = count + len(a_operands)
    d, a = (", ".join(f"%{i}" for i in numbers) for numbers in (range(count), range(count, b)))
    a, a_type = (f"{{{a}}}", "const uint32*") if a_is_in_registers else (a, "uint64")
    with struct.nested(f"static DEVICE void {name}(float* d, {a_type} a, uint64 b, bool adds)") as body:
        if struct.writer.context.options.target.arch == HOST.arch:
            types = ", ".join([cpp.storage_type(element)] * 2)
            body.line(f"emulate_wgmma<{types}>(d, a, b, adds, {columns}, {int(b_is_n_major)});")
            return
        body.line(f'asm volatile("{{.reg .pred p; setp.ne.b32 p, %{b + 1}, 0; wgmma.mma_async.sync.aligned.{shape}"')
        body.line(f'  " {{{d}}}, {a}, %{b}, p, 1, 1{tail};}}"')
        outputs = ", ".join(f'"+f"(d[{i}])' for i in range(count))
        body.line(f'  : {outputs} : {", ".join(a_operands)}, "l"(b), "r"(int(adds)));')
