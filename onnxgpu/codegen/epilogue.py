"""The epilogue of a GEMM or of attention: all that is fused after it. Every back end's templates take the same one.

The generated struct `Epilogue` has the type `Accumulator`, the result's sizes as `batches()`, `rows()` and `columns()`,
and three functions, in which `n` counts vectors of `LANES` adjacent columns:

    ColumnValues fetch_columns(batch, n)        loads what depends only on the column, such as a bias
    ElementValues fetch_elements(batch, m, n)   loads the rest, such as a residual
    finish(batch, m, n, sums, columns, elements)    computes and stores one vector

A second result's sums follow the first's. The loads are apart from `finish` so that a template can start them early.
If the template goes on to work with one of the values, `finish` also gives it that, in a last parameter `float* kept`.
"""

from __future__ import annotations

from collections.abc import Sequence

from onnxgpu.codegen import cpp
from onnxgpu.codegen.group import Store
from onnxgpu.codegen.lanes import Lanes
from onnxgpu.codegen.product import SUMS, Problem
from onnxgpu.codegen.structs import define_part
from onnxgpu.codegen.writer import KernelWriter
from onnxgpu.ir import algebra
from onnxgpu.ir.expr import TRUE, Expr
from onnxgpu.ir.traverse import Substitution

UNALIGNED_STAGING_BYTES = 1280  # of shared memory for each warp, in kernels/common/unaligned_rows.cuh


class Epilogue:
    """The stores that follow a product, for one vector of columns in one row."""

    def __init__(self, problem: Problem, stores: Sequence[Store], lane_count: int, kept: Expr | None = None) -> None:
        self.problem, self.lanes = problem, Lanes(lane_count)
        _, column = self.lanes.spread("n", problem.columns)
        is_whole = algebra.content(problem.columns) % lane_count == 0
        self.is_inside = TRUE if is_whole else column < problem.columns
        place = Substitution(zip(problem.result.variables, problem.position(column), strict=True))
        self.stores = [store.placed(place) for store in stores]
        self.kept = [] if kept is None else [place(kept)]
        reads = self.lanes.fetchable([*(store.value for store in self.stores), *self.kept], not is_whole)
        self.column_reads = [read for read in reads if problem.row not in read.variables]
        self.element_reads = [read for read in reads if problem.row in read.variables]

    def registers(self, rows: int) -> int:
        """Returns how many registers hold what it loads for one vector of columns in so many rows."""
        column_bytes, element_bytes = (
            sum(map(self.lanes.packed_bytes, x)) for x in (self.column_reads, self.element_reads)
        )
        return (column_bytes + rows * element_bytes) // 4

    def write(self, writer: KernelWriter, name: str = "Epilogue") -> None:
        problem, lanes = self.problem, self.lanes
        sizes = {"batches": problem.batches, "rows": problem.rows, "columns": problem.columns}
        with define_part(writer, name, sizes, LANES=lanes.count) as part:
            part.line(f"using Accumulator = {cpp.value_type(problem.accumulator)};")
            fetched = lanes.define_fetch(part, "Column", "Index batch, Index n", self.column_reads)
            fetched |= lanes.define_fetch(part, "Element", "Index batch, Index m, Index n", self.element_reads)
            header = (
                "DEVICE void finish(Index batch, Index m, Index n, const Accumulator* sums, "
                f"const ColumnValues& columns, const ElementValues& elements{', float* kept' * len(self.kept)})"
            )
            sums = dict(zip(SUMS, ("sums[{lane}]", f"sums[{lanes.count} + {{lane}}]"), strict=True))
            with part.nested(header, sums) as body:
                body.fetched.update(fetched)
                for value in self.kept:
                    with lanes.loop(body, [value], self.is_inside) as lane:
                        lane.line(f"kept[lane] = {lane.value(value)};")
                lanes.store(body, self.stores, self.is_inside)
