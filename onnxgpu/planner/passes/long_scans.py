"""Splits a scan of long rows into scans of chunks, since one thread block scans a whole row."""

from __future__ import annotations

from collections.abc import Sequence

from onnxgpu.ir.build import generate
from onnxgpu.ir.expr import Expr
from onnxgpu.ir.sizes import ceil_div, is_small, settled
from onnxgpu.ir.tensor import Index, Scan, Tensor, variables_for
from onnxgpu.ir.traverse import Substitution
from onnxgpu.planner.segment_graph import SegmentGraph

SCAN_CHUNK = 2048


def split_long_scans(graph: SegmentGraph) -> None:
    graph.rewrite(Scan, _in_chunks)


def _in_chunks(primitive: Scan) -> Sequence[Tensor]:
    """Returns the results as each chunk's own scan plus a scan of the chunks' totals, or nothing if rows are short."""
    result, how = primitive.outputs[0], primitive.combiner
    *rows, length = result.shape
    if is_small(length, 4 * SCAN_CHUNK):
        return ()
    chunks = settled(ceil_div(length, SCAN_CHUNK))
    *row, chunk, within = variables_for((*rows, chunks, SCAN_CHUNK))
    offset = chunk * SCAN_CHUNK + within
    place = Substitution([(result.variables[-1], offset)])
    local = Scan(how.padded(place.all(primitive.expressions), offset < length), how)
    locals_ = [Tensor((*rows, chunks, SCAN_CHUNK), x.dtype, local) for x in primitive.outputs]
    earlier = [x.load((*row, chunk - 1, SCAN_CHUNK - 1), chunk > 0) for x in locals_]
    carry = Scan(how.padded(earlier, chunk > 0), how)
    carries = [Tensor((*rows, chunks), x.dtype, carry) for x in primitive.outputs]

    def element(k: int, at: Index) -> Expr:
        position = (*at[:-1], at[-1] // SCAN_CHUNK)
        operands = [x[position] for x in carries] + [x[(*position, at[-1] % SCAN_CHUNK)] for x in locals_]
        return Substitution(zip((*how.left, *how.right), operands, strict=True))(how.combined[k])

    return [generate(result.shape, lambda *at, k=k: element(k, at)) for k in range(len(locals_))]
