"""How TMA reads attention's queries, keys and values, and which of the keys a warp's queries need."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from onnxgpu.codegen import cpp
from onnxgpu.codegen.attention import MaskedAttention, Score, score_variables
from onnxgpu.codegen.backends.chunks import is_in_chunks
from onnxgpu.codegen.group import CodegenContext, Storage
from onnxgpu.codegen.product import ROW_ALIGNMENT, Problem
from onnxgpu.codegen.structs import define_part
from onnxgpu.codegen.writer import Block, KernelWriter
from onnxgpu.ir import algebra, scalar
from onnxgpu.ir.expr import ONE, ZERO, Expr, index, variable
from onnxgpu.ir.traverse import substitute
from onnxgpu.plan.data import TensorMap

PANEL = 64  # elements, which fill the widest swizzle
PILES = 4  # into which a step's keys are dealt
_LARGEST_COORDINATE = 2**31 - 1024
_UNIT = ROW_ALIGNMENT // 2


@dataclass(frozen=True)
class HeadRows:
    """An operand as evenly spaced rows, from a start that may be any function of the head.

    That start is one axis of the tensor map, in units of `head_stride`. So heads may share keys or be gathered.
    """

    storage: Storage
    start: Expr
    width: Expr
    rows: Expr
    row_stride: Expr
    head: Expr
    heads: Expr
    head_stride: int

    def tensor_map(self, box_rows: int, piles: int) -> TensorMap:
        """Returns the map of a box one panel wide. With piles, its rows land in that many, as dealt cards do."""
        axes = [(self.rows // piles, self.row_stride * piles, box_rows // piles)]
        axes += [(index(piles), self.row_stride, piles)] * (piles > 1) + [(self.heads, index(self.head_stride), 1)]
        extents, strides, box = zip(*axes, strict=True)
        element, in_bytes = self.storage.dtype.name, tuple(2 * x for x in strides)
        return TensorMap(
            self.storage.buffer, self.start * 2, element, (self.width, *extents), in_bytes, (PANEL, *box), 2 * PANEL
        )


def head_rows(context: CodegenContext, problem: Problem, operand: int, read: Expr) -> HeadRows | None:
    """Returns how a tensor map describes an operand, if one can."""
    if not is_in_chunks(problem.product, operand, read):
        return None
    tensor = problem.product.operands[operand]
    *batch, row, column = tensor.variables
    rows, width = tensor.extents[-2:]
    if operand == 1:
        row, column, rows, width = column, row, width, rows
    terms = algebra.terms_of(read.args[1] - column)
    along = algebra.from_terms({term: n for term, n in terms.items() if not row.is_const and row in term.variables})
    start = algebra.from_terms({term: n for term, n in terms.items() if term.is_uniform})
    row_stride = index(_UNIT) if rows is ONE else algebra.exact_quotient(along, row)
    head = substitute(read.args[1] - column - along - start, batch, problem.batch_position)
    head_stride = algebra.content(head) or _UNIT
    last = algebra.magnitude_bound(head := head // head_stride)
    if (
        row_stride is None
        or not row_stride.is_uniform
        or row_stride.low <= 0
        or last is None
        or min(head.low, start.low) < 0
    ):
        return None
    if not all(context.assumptions.size(x) < _LARGEST_COORDINATE for x in (last, rows)):
        return None
    return HeadRows(read.attr, read.attr.pointer_start + start, width, rows, row_stride, head, last + 1, head_stride)


def _range_where(condition: Expr, query: Expr, key: Expr, keys: Expr) -> tuple[Expr, ...]:
    """Returns the first key that meets a condition, and their end, if it only sets bounds that rise with the query."""
    if condition.op == "and":
        ranges = [_range_where(part, query, key, keys) for part in condition.args]
        firsts, ends = zip(*ranges, strict=True) if all(ranges) else ((), ())
        return (scalar.maximum(*firsts), scalar.minimum(*ends)) if firsts else ()
    if condition.op != "nonnegative" or (slope := algebra.terms_of(condition.args[0]).get(key)) not in (1, -1):
        return ()
    bound = key - condition.args[0] if slope == 1 else key + condition.args[0] + 1
    terms = algebra.terms_of(bound)
    if terms.pop(query, 0) < 0 or any(not term.variables.isdisjoint((query, key)) for term in terms):
        return ()
    bound = scalar.clamp(bound, 0, keys)
    return (bound, keys) if slope == 1 else (ZERO, bound)


class Operands:
    """The struct Operands of kernels/wgmma/wgmma_tma_attention.cuh."""

    def __init__(self, problem: Problem, operands: Sequence[HeadRows], score: Score, bounds: Sequence[Expr]) -> None:
        """`bounds` are any key range, and then any range of clear keys."""
        self.problem, self.operands = problem, operands
        self.depth, self.columns = (-(-int(x.attr) // 16) * 16 for x in (problem.channels, problem.columns))
        self.visible, self.clear = bounds[:2], bounds[2:]
        *self.query, key = score_variables(*problem.product.operands[:2])
        if bounds and score.is_clear is (key >= bounds[0]) & (key < bounds[1]):
            self.clear = self.visible
        elif bounds and not self.clear:
            self.clear = _range_where(score.is_clear, self.query[-1], key, problem.product.operands[1].extents[-1])
        self.deals_keys = score.lanes.count > 2

    def write(self, writer: KernelWriter, rows: int, keys: int) -> None:
        """Writes it for jobs of so many rows, and steps of so many keys."""
        traits = {
            "DEPTH": self.depth,
            "N": self.columns,
            "DEALS_KEYS": self.deals_keys,
            "HAS_RANGE": bool(self.visible),
            "HAS_CLEAR_KEYS": bool(self.clear),
            "HAS_DEAD_VALUES": bool(self.visible) and not isinstance(self.problem.product, MaskedAttention),
        }
        writer.text.line('#include "key_range.cuh"')
        with define_part(writer, "Operands", {"keys": self.operands[1].rows}, **traits) as part:
            part.line(f"using Element = {cpp.storage_type(self.problem.product.element)};")
            self._write_copy(part, "queries", self.operands[0], rows, 1)
            for name, operand in zip(("keys", "values"), self.operands[1:], strict=True):
                self._write_copy(part, name, operand, keys, PILES if self.deals_keys else 1)
            self._write_span(part, "visible_keys", self.visible, ("top", "bottom"))
            self._write_span(part, "clear_keys", self.clear, ("bottom", "top"))

    def _write_copy(self, part: Block, name: str, operand: HeadRows, rows: int, piles: int) -> None:
        part.writer.tensor_map(name, operand.tensor_map(rows, piles))
        part.line(f"DEVICE const TensorMap* map_of_{name}() {{ return acquire_map(p.{name}); }}")
        with part.nested(
            f"DEVICE void copy_{name}(const TensorMap* map, Destination to, Index batch, int row)"
        ) as body:
            position = f"{'row' if piles == 1 else f'row / {piles}, 0'}, int({body.value(operand.head)})"
            for column in range(0, operand.width.attr, PANEL):
                body.line(f"copy_tile({{to.address + {2 * column * rows}, to.barrier}}, map, {column}, {position});")

    def _write_span(self, part: Block, name: str, bounds: Sequence[Expr], rows: Sequence[str]) -> None:
        """Writes a function of a warp's top and bottom rows, which takes each bound at one of them."""
        problem = self.problem
        with part.nested(f"DEVICE KeySpan {name}(Index batch, Index top, Index bottom)") as body:
            first, end = (
                body.value(substitute(bound, self.query, (*problem.batch_position, variable(row, problem.rows))))
                for bound, row in zip(bounds or (ZERO, ZERO), rows, strict=True)
            )
            body.line(f"return {{int({first}), int({end})}};")
