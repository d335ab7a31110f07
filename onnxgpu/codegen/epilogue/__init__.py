"""The epilogue of a GEMM or of attention: all that is fused after it. Every back end's templates take the same one.

The generated struct `Epilogue` has the type `Accumulator`, the result's sizes as `batches()`, `rows()` and `columns()`,
and three functions, in which `n` counts vectors of `LANES` adjacent columns:

    ColumnValues fetch_columns(batch, n)        loads what depends only on the column, such as a bias
    ElementValues fetch_elements(batch, m, n)   loads the rest, such as a residual
    finish(batch, m, n, sums, columns, elements)    computes and stores one vector

The loads are apart from `finish` so that a template can start them early: with `HAS_CONSTANT_COLUMNS`, the first even
before its inputs are ready. An epilogue that reads both columns of a pair, as a gate does, has at least two lanes.
If the template goes on to work with one of the values, `finish` also gives it that, in a last parameter `float* kept`.

An epilogue that `USES_QUADS` sums along its rows. A template runs it through kernels/common/quads.cuh.
"""

from __future__ import annotations

from collections.abc import Sequence

from onnxgpu.codegen import cpp
from onnxgpu.codegen.epilogue.quads import Quads
from onnxgpu.codegen.group import Store, steps_by_one
from onnxgpu.codegen.lanes import Lanes, PairLanes
from onnxgpu.codegen.product import SUMS, Problem
from onnxgpu.codegen.structs import define_part
from onnxgpu.codegen.writer import KernelWriter
from onnxgpu.ir import algebra
from onnxgpu.ir.expr import TRUE, Expr, held
from onnxgpu.ir.traverse import Substitution, substitute, walk

UNALIGNED_STAGING_BYTES = 1280  # of shared memory for each warp, in kernels/common/unaligned_rows.cuh
_SIDES = ("even_sums", "odd_sums")


def _sums_in(stores: Sequence[Store]) -> list[Expr]:
    return list(
        {x: None for store in stores for x in walk((store.value, store.offset)) if x.op == "held" and x.attr == SUMS}
    )


def reads_pairs(problem: Problem, stores: Sequence[Store]) -> bool:
    """Returns whether the stores read sums by their place in a pair of columns."""
    return any(x.args != problem.result.variables for x in _sums_in(stores))


def _placed(problem: Problem, stores: Sequence[Store], column: Expr) -> list[Store]:
    place = Substitution(zip(problem.result.variables, problem.position(column), strict=True))
    return [store.placed(place) for store in stores]


def _placed_in_pairs(problem: Problem, stores: Sequence[Store], pair: Expr) -> list[Store]:
    """Returns the stores of a pair's two columns. Those of a result that has one element a pair come once."""
    placed = list(dict.fromkeys(x for side in (0, 1) for x in _placed(problem, stores, pair * 2 + side)))
    sides = {x: int((x.args[problem.product.column_axis] - pair * 2).attr) for x in _sums_in(placed)}
    by_side = Substitution((x, held(_SIDES[side], x.dtype, pair)) for x, side in sides.items())
    return [store.placed(by_side) for store in placed]


class Epilogue:
    """The stores that follow a product, for one vector of `width` columns in one row."""

    def __init__(self, problem: Problem, stores: Sequence[Store], width: int, kept: Expr | None = None) -> None:
        self.problem, self.is_paired = problem, reads_pairs(problem, stores)
        self.width = max(width, 2) if self.is_paired else width
        self.lanes = PairLanes(self.width // 2) if self.is_paired else Lanes(width)
        _, column = self.lanes.spread("n", problem.columns // 2 if self.is_paired else problem.columns)
        self.column = column
        is_whole = algebra.content(problem.columns) % self.width == 0
        self.is_inside = TRUE if is_whole else column < problem.columns
        placed = (_placed_in_pairs if self.is_paired else _placed)(problem, stores, column)
        self.quads = Quads(placed, self.lanes, problem.row)
        self.stores = self.quads.stores
        self.kept = [] if kept is None else [substitute(kept, problem.result.variables, problem.position(column))]
        self.values = [*(store.value for store in self.stores), *self.kept, *(x for _, x in self.quads.band_terms)]
        reads = self.lanes.fetchable(self.values, not is_whole)
        self.column_reads = [read for read in reads if problem.row not in read.variables]
        self.element_reads = [read for read in reads if problem.row in read.variables]

    def registers(self, rows: int) -> int:
        """Returns how many registers hold what it loads for one vector of columns in so many rows."""
        column_bytes, element_bytes = (
            sum(map(self.lanes.packed_bytes, x)) for x in (self.column_reads, self.element_reads)
        )
        return (column_bytes + rows * element_bytes) // 4

    def _for_each_element(self) -> list[Expr]:
        return [x for x in walk(self.values) if x.args and not x.variables.isdisjoint(self.column.variables)]

    @property
    def element_bytes(self) -> int:
        """How many bytes it reads and writes for each element of the product."""
        reads = [x.attr for x in self._for_each_element() if x.op == "read" and self.problem.row in x.variables]
        return sum(x.dtype.itemsize for x in (*reads, *(x.storage for x in self.stores))) >> self.is_paired

    @property
    def element_operations(self) -> int:
        """About how many instructions it takes for each element of the product."""
        nodes = [x for x in self._for_each_element() if x.dtype.is_float]
        return sum(8 if x.op in ("erf", "tanh", "exp", "div") else 1 for x in nodes) >> self.is_paired

    @property
    def is_planar(self) -> bool:
        """Whether most of its stores have adjacent rows side by side, and not adjacent columns."""
        return 2 * sum(steps_by_one(x.offset, self.problem.row) for x in self.stores) > len(self.stores)

    def write(self, writer: KernelWriter, name: str = "Epilogue") -> None:
        problem, lanes = self.problem, self.lanes
        sizes = {"batches": problem.batches, "rows": problem.rows, "columns": problem.columns}
        if self.quads:
            writer.text.line('#include "quads.cuh"')
        is_constant = all(x.attr.buffer.kind == "constant" for x in walk(self.column_reads) if x.op == "read")
        traits = {"LANES": self.width, "USES_QUADS": bool(self.quads), "HAS_CONSTANT_COLUMNS": is_constant}
        traits |= {"IS_PLANAR": self.is_planar} if self.width == 1 else {}
        with define_part(writer, name, sizes, **traits) as part:
            part.line(f"using Accumulator = {cpp.value_type(problem.accumulator)};")
            fetched = lanes.define_fetch(part, "Column", "Index batch, Index n", self.column_reads)
            fetched |= lanes.define_fetch(part, "Element", "Index batch, Index m, Index n", self.element_reads)
            if self.quads:
                self.quads.write_row_functions(part)
            more = ", const RowValues& row, bool is_live" * bool(self.quads) + ", float* kept" * len(self.kept)
            header = (
                "DEVICE void finish(Index batch, Index m, Index n, const Accumulator* sums, "
                f"const ColumnValues& columns, const ElementValues& elements{more})"
            )
            sums = {SUMS: "sums[{lane}]"} | {x: f"sums[2 * {{lane}} + {side}]" for side, x in enumerate(_SIDES)}
            with part.nested(header, sums) as body:
                body.fetched.update(fetched)
                if self.quads:
                    self.quads.write_band_sums(body)
                for value in self.kept:
                    with lanes.loop(body, [value], self.is_inside) as lane:
                        lane.line(f"kept[lane] = {lane.value(value)};")
                lanes.store(body, self.stores, self.is_inside)
