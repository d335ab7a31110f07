"""Spells out a wgmma instruction. It names each of its registers, so no template can cover its widths."""

from __future__ import annotations

from onnxgpu.codegen import cpp
from onnxgpu.codegen.writer import Block
from onnxgpu.ir.dtypes import BFLOAT16, FLOAT8E4M3FN, FLOAT8E5M2, FLOAT16, FLOAT32, INT8, UINT8, DType
from onnxgpu.plan.options import HOST

TYPES = {
    FLOAT16: "f16",
    BFLOAT16: "bf16",
    FLOAT32: "tf32",
    FLOAT8E4M3FN: "e4m3",
    FLOAT8E5M2: "e5m2",
    INT8: "s8",
    UINT8: "u8",
}


def write_instruction(
    struct: Block,
    name: str,
    element: DType,
    columns: int,
    b_is_n_major: bool,
    a_is_in_registers: bool = False,
    b_element: DType | None = None,
) -> None:
    """Writes a function for one wgmma of 64 rows by so many columns. With bytes, B's may be of the other kind."""
    count, b_element = columns // 2, b_element or element
    sum_type, sum_kind, constraint = ("float", "f32", "f") if element.is_float else ("int32", "s32", "r")
    shape = f"m64n{columns}k{32 // element.itemsize}.{sum_kind}.{TYPES[element]}.{TYPES[b_element]}"
    tail = ", 1, 1" if element.is_float else ""
    if element.itemsize == 2:
        tail += f"{'' if a_is_in_registers else ', 0'}, {int(b_is_n_major)}"
    a_operands = [f'"r"(a[{i}])' for i in range(4)] if a_is_in_registers else ['"l"(a)']
    b = count + len(a_operands)
    d, a = (", ".join(f"%{i}" for i in numbers) for numbers in (range(count), range(count, b)))
    a, a_type = (f"{{{a}}}", "const uint32*") if a_is_in_registers else (a, "uint64")
    with struct.nested(f"static DEVICE void {name}({sum_type}* d, {a_type} a, uint64 b, bool adds)") as body:
        if struct.writer.context.options.target.arch == HOST.arch:
            types = ", ".join(map(cpp.storage_type, (element, b_element)))
            body.line(f"emulate_wgmma<{types}>(d, a, b, adds, {columns}, {int(b_is_n_major)});")
            return
        body.line(f'asm volatile("{{.reg .pred p; setp.ne.b32 p, %{b + 1}, 0; wgmma.mma_async.sync.aligned.{shape}"')
        body.line(f'  " {{{d}}}, {a}, %{b}, p{tail};}}"')
        outputs = ", ".join(f'"+{constraint}"(d[{i}])' for i in range(count))
        body.line(f'  : {outputs} : {", ".join(a_operands)}, "l"(b), "r"(int(adds)));')
