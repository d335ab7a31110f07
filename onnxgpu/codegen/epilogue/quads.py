"""Sums in an epilogue, by the quad of adjacent threads that has one band of one row (kernels/common/quads.cuh).

The planner writes them as placeholders whose first operand is the term. A BAND_SUM adds it up over the band's columns,
and a ROW_SUM over the values of its second operand, a variable, once for each row and before the products are ready.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence

from onnxgpu.codegen import cpp
from onnxgpu.codegen.group import Store, reads_in
from onnxgpu.codegen.lanes import Lanes
from onnxgpu.codegen.writer import Block
from onnxgpu.ir.expr import Expr, held
from onnxgpu.ir.tensor import Reduce
from onnxgpu.ir.traverse import Substitution, rebuild, walk

BAND_SUM, ROW_SUM = "band sum", "row sum"
QUAD = 4
MOST_FETCHED_AHEAD = 24  # registers for one row's terms. More are fetched only as they are added up


class BandSums(Reduce):
    """Sums, as [band, row], over each band of the columns of a product's epilogue, which may then compute them."""


class RowSums(Reduce):
    """Sums over each row's bands, which an epilogue that reads them may compute itself."""


def _placeholders(values: Sequence[Expr], name: str) -> list[Expr]:
    """Returns those of one name, each after the ones in its term."""
    return [x for x in walk(values) if x.op == "held" and x.attr == name]


def _named(sums: Sequence[Expr], prefix: str) -> tuple[list[tuple[str, Expr]], Substitution]:
    """Returns each sum's name and term, and the substitution of those names for the sums."""
    by_name = Substitution((x, held(f"{prefix}{number}", x.dtype)) for number, x in enumerate(sums))
    return [(by_name(x).attr, by_name(x.args[0])) for x in sums], by_name


class Quads:
    """An epilogue's sums. Its `stores` read them by name, and `band_stores` have one element for each band."""

    def __init__(self, stores: Sequence[Store], lanes: Lanes, row: Expr) -> None:
        values = [store.value for store in stores]
        row_sums = _placeholders(values, ROW_SUM)
        self.lanes, self.parts = lanes, list(dict.fromkeys(x.args[1] for x in row_sums))
        self.row_terms, by_name = _named(row_sums, "row_sum")
        self.part_of = {name: x.args[1] for (name, _), x in zip(self.row_terms, row_sums, strict=True)}
        values, names = list(by_name.all(values)), set(by_name.all(row_sums))

        self.row_values: list[Expr] = []

        @functools.cache
        def with_items(x: Expr) -> Expr:
            """Returns a value in which the largest parts that depend on only the row and its sums have names."""
            if x.variables.isdisjoint(names):
                return x
            if not x.variables <= {row, *names}:
                return rebuild(x, tuple(map(with_items, x.args)))
            self.row_values.append(x)
            return held(f"row.item{len(self.row_values) - 1}", x.dtype)

        values = list(map(with_items, values))
        self.band_terms, by_name = _named(_placeholders(values, BAND_SUM), "band_sum")
        is_for_a_band = [bool(_placeholders((x,), BAND_SUM)) for x in values]
        stores = [Store(x.storage, x.offset, by_name(value)) for x, value in zip(stores, values, strict=True)]
        self.stores, self.band_stores = (
            [x for x, is_so in zip(stores, is_for_a_band, strict=True) if is_so is wanted] for wanted in (False, True)
        )
        self.row_reads = {read: self.part_of[name] for name, term in self.row_terms for read in reads_in((term,))}

    def __bool__(self) -> bool:
        return bool(self.row_terms or self.band_terms)

    @property
    def row_registers(self) -> int:
        """How many registers hold a thread's terms of one row's sums."""
        return sum(_steps(part) * max(1, read.attr.dtype.itemsize // 4) for read, part in self.row_reads.items())

    def write_row_functions(self, struct: Block) -> None:
        names = {read: f"item{number}" for number, read in enumerate(self.row_reads)}
        one = Lanes(1)
        fields = (f"{one.packed_type(read)} {names[read]}[{_steps(part)}];" for read, part in self.row_reads.items())
        struct.line(f"static constexpr bool FETCHES_AHEAD = {str(self.row_registers <= MOST_FETCHED_AHEAD).lower()};")
        struct.line(f"struct RowParts {{ {' '.join(fields)} }};")
        with struct.nested("DEVICE RowParts fetch_row(Index batch, Index m)") as body:
            body.line("RowParts parts = {};")
            for read, part in self.row_reads.items():
                with _sweep(body, part) as step:
                    step.line(f"parts.{names[read]}[step] = {one.fetch(step, read)};")
            body.line("return parts;")
        fields = (f"{cpp.value_type(x.dtype)} item{number};" for number, x in enumerate(self.row_values))
        struct.line(f"struct RowValues {{ {' '.join(fields)} }};")
        with struct.nested("DEVICE RowValues sum_row(Index batch, Index m, const RowParts& parts)") as body:
            for name, term in self.row_terms:
                body.line(f"float {name} = 0;")
                with _sweep(body, self.part_of[name]) as step:
                    step.fetched.update({read: f"parts.{item}[step]" for read, item in names.items()})
                    step.line(f"{name} += {step.value(term)};")
                body.line(f"{name} = quad_sum({name});")
            body.line(f"return {{{', '.join([body.value(x) for x in self.row_values])}}};")

    def write_band_sums(self, body: Block) -> None:
        """Writes the start of `finish`, up to where threads leave that are past the result's end."""
        for name, term in self.band_terms:
            body.line(f"float {name} = -0.0f;")
            with self.lanes.loop(body, (term,)) as lane:
                lane.line(f"{name} += {lane.value(term)};")
            body.line(f"{name} = quad_sum({name});")
        body.line("if (!is_live) return;")
        if self.band_stores:
            with body.nested(f"if (threadIdx.x % {QUAD} == 0)") as first:
                Lanes(1).store(first, self.band_stores)


def _steps(part: Expr) -> int:
    return -(-int(part.extent.attr) // QUAD)


@contextlib.contextmanager
def _sweep(body: Block, part: Expr) -> Iterator[Block]:
    """Yields the body of a loop over the values of a variable that are this thread's."""
    body.line("#pragma unroll")
    with body.nested(f"for (int step = 0; step < {_steps(part)}; ++step)") as block:
        block.line(f"const Index {part.attr} = step * {QUAD} + threadIdx.x % {QUAD};")
        if part.extent.attr % QUAD:
            block.line(f"if ({part.attr} >= {part.extent.attr}) continue;")
        yield block
