"""Scans: running combinations along rows. The planner splits long rows first."""

from __future__ import annotations

from collections.abc import Sequence

from onnxgpu.codegen.group import CodegenContext, Storage
from onnxgpu.codegen.pointwise import blocks_for
from onnxgpu.codegen.rows import SHORT_ROW, define_total
from onnxgpu.codegen.writer import PARAMETERS, KernelWriter
from onnxgpu.ir.expr import Expr, variable
from onnxgpu.ir.sizes import is_small, unflatten, volume
from onnxgpu.ir.tensor import Combiner, Index
from onnxgpu.ir.traverse import Substitution
from onnxgpu.plan.data import Launch

THREADS = 256
WARP_ROW = 128  # the longest that one warp scans
BLOCKS_A_MULTIPROCESSOR = 8


def _parts(context: CodegenContext, rows: Expr, length: Expr) -> int:
    """Returns the threads of a row. A free length is worth guards only if a block for each row takes several waves."""
    is_crowded = context.guess(rows) > BLOCKS_A_MULTIPROCESSOR * context.options.target.multiprocessors
    size = context.assumptions.size(length) if is_crowded else int(min(length.high, WARP_ROW + 1))
    return 1 if is_small(size, SHORT_ROW) else 32 if is_small(size, WARP_ROW) else THREADS


def emit(
    context: CodegenContext, variables: Index, values: Sequence[Expr], how: Combiner, outputs: Sequence[Storage]
) -> Launch:
    """Returns the launch that scans the values along the last variable."""
    extents = [x.extent for x in variables]
    row, column = variable("row", volume(extents[:-1])), variable("column", extents[-1])
    position = (*unflatten(row, extents[:-1]), column)
    place = Substitution(zip(variables, position, strict=True))
    parts = _parts(context, row.extent, column.extent)

    writer = KernelWriter(context)
    writer.define_constants(THREADS=THREADS, PARTS=parts)
    writer.define_sizes(rows=row.extent, columns=column.extent)
    define_total(writer.text, "Total", how, 1)
    with writer.text.nested(f"DEVICE Total element({PARAMETERS}, Index row, Index column)") as body:
        body.line(f"return {{{', '.join('{' + body.value(place(x)) + '}' for x in values)}}};")
    with writer.text.nested(f"DEVICE void write({PARAMETERS}, Index row, Index column, const Total& total)") as body:
        for k, storage in enumerate(outputs):
            body.line(f"store<1>({body.address(storage, storage.offset(position), is_written=True)}, total.part{k});")
    writer.text.line('#include "scan.cuh"')
    detail = f"{context.guess(row.extent)} rows of {context.guess(column.extent)}"
    return writer.launch("scan", blocks_for(row.extent, THREADS // parts), THREADS, synchronises=True, detail=detail)
