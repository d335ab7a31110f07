"""Reductions over a range of rows that differs from result to result, as the bags of an EmbeddingBag do."""

from __future__ import annotations

from onnxgpu.codegen.group import CodegenContext, Storage, Store
from onnxgpu.codegen.lanes import Lanes, widest
from onnxgpu.codegen.pointwise import blocks_for, in_order
from onnxgpu.codegen.rows import FULL_WAVE, THREADS_TO_FILL_A_MULTIPROCESSOR, define_total
from onnxgpu.codegen.writer import KernelWriter
from onnxgpu.ir.expr import Expr, held
from onnxgpu.ir.sizes import volume
from onnxgpu.ir.tensor import Index, RaggedReduce
from onnxgpu.plan.data import Launch

THREADS, MOST_PARTS = 256, 32


def _parts(context: CodegenContext, vectors: int, mean_length: int) -> int:
    """Returns how many threads share a range. Each waits for one row at a time, so more of them hide that."""
    wanted = context.options.target.multiprocessors * THREADS_TO_FILL_A_MULTIPROCESSOR * FULL_WAVE
    return 1 << max(1, min(wanted // vectors, mean_length // 2, MOST_PARTS)).bit_length() - 1


def emit(
    context: CodegenContext, at: Index, reduction: RaggedReduce, expressions: list[Expr], output: Storage
) -> Launch:
    """Returns the launch that fills the output. `expressions` are the reduction's, as a kernel computes them."""
    main, (row,) = context.main_read(expressions[:1]), reduction.over
    lanes = Lanes(1 if main is None or len(at) < 2 else widest(at[-1].extent, main.attr.dtype.itemsize))
    item, element = lanes.spread("item", volume(x.extent for x in at))
    place = in_order(at, element)
    value, first, end = place.all(expressions)
    vectors, rows, ranges = (max(1, context.guess(x.extent)) for x in (item, row, at[0]))
    parts = _parts(context, vectors, rows // ranges)
    side, writer = THREADS // parts, KernelWriter(context)
    if parts > 1:
        writer.text.line('#include "collective.cuh"')
    define_total(writer.text, "Total", reduction.combiner, lanes.count)
    with writer.text.nested(f"KERNEL({THREADS}, 1)") as body:
        body.line("const Sizes s(p);")
        body.line("let_successor_start();")
        body.line(f"const Index own_item = Index(blockIdx.x) * {side} + threadIdx.x % {side};")
        body.line(f"const bool is_live = own_item < {body.value(item.extent)};")
        body.line("const Index item = is_live ? own_item : 0;  // spare threads still meet the others at barriers")
        body.line(f"const int part = threadIdx.x / {side};")
        body.line("wait_for_inputs();")
        body.line("Total total = Total::identity(p);")
        body.line(f"const Index first = {body.value(first)}, end = is_live ? {body.value(end)} : 0;")
        loop = f"for (Index row = first + part; row < end; row += {parts})"
        with body.nested(loop, {row.attr: "row"}) as block, lanes.loop(block, [value]) as lane:
            lane.line(f"total.add(lane, {lane.value(value)}, p);")
        if parts > 1:
            body.line(f"combine_parts<{THREADS}, {parts}, {side}>(total, p);")
        with body.nested("if (is_live && part == 0)", {"result": "total.part0[{lane}]"}) as block:
            lanes.store(block, [Store(output, place(output.offset(at)), held("result", value.dtype, lanes.variable))])
    detail = f"{ranges} ranges of {rows} rows, {parts} thread(s) a range"
    return writer.launch("ragged", blocks_for(item.extent, side), THREADS, synchronises=parts > 1, detail=detail)
