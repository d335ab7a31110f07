"""Reorders a quantised matrix's rows so that those with one scale are adjacent, in blocks that kernels can decode.

GPTQ's activation order scatters a group's rows over K, and a block may have any length.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from onnxgpu.ir import scalar
from onnxgpu.ir.build import constant, generate
from onnxgpu.ir.dtypes import INDEX
from onnxgpu.ir.expr import TRUE, Expr
from onnxgpu.ir.quantized_weights import OCTET, as_quantized, looked_through
from onnxgpu.ir.tensor import Constant, Tensor
from onnxgpu.ir.traverse import Substitution, substitute, walk

_MOST_GROWTH = 2  # of K, by padding


class Regrouped(NamedTuple):
    """A matrix whose row j is the original's `rows[j]`. A negative entry is padding that repeats `~rows[j]`."""

    matrix: Tensor
    rows: NDArray[np.int32]

    def operand(self, a: Tensor) -> Tensor:
        """Returns the columns of A in the same order, with zeros for the padding."""
        rows, depth = constant(self.rows), int(a.shape[1])
        return generate((a.shape[0], len(self.rows)), lambda m, j: a.load((m, _row(rows[j], depth)), rows[j] >= 0))


def _row(entry: Expr, depth: int) -> Expr:
    return scalar.clamp(scalar.maximum(entry, -1 - entry), 0, depth - 1).cast(INDEX)


def regrouped(matrix: Tensor) -> Regrouped | None:
    """Returns a constant matrix in an order that `as_quantized` takes, if its own is not one and there is one."""
    if not matrix.is_constant or matrix.rank != 2 or matrix.is_empty or not matrix.dtype.is_float:
        return None
    (k, n), depth = matrix.variables, int(matrix.shape[0])
    value = scalar.relabel(looked_through(matrix[k, n]), matrix.dtype)
    if not any(x.op == "load" and x.dtype.bits <= 8 for x in walk((value,))) or as_quantized(matrix):
        return None
    for group, groups in _groupings(value, k, depth):
        rows, block = _in_blocks(groups)
        if len(rows) > _MOST_GROWTH * depth:
            continue
        table = constant(rows)

        def element(j: Expr, column: Expr, group: Expr = group, table: Tensor = table, block: int = block) -> Expr:
            shared = substitute(group, (k,), (_row(table[j // block * block], depth),))
            return Substitution([(k, _row(table[j], depth)), (n, column), (group, shared)])(value)

        if as_quantized(reordered := generate((len(rows), matrix.shape[1]), element)):
            return Regrouped(reordered, rows)
    return None


def _groupings(value: Expr, k: Expr, depth: int) -> Iterator[tuple[Expr, NDArray[np.integer]]]:
    """Yields each subexpression that may number a row's group, with its value for every row."""
    for x in walk((value,), lambda x: k in x.variables):
        if x.op == "floordiv" and x.args[0] is k and x.args[1].is_const:
            yield x, np.arange(depth) // x.args[1].attr
        elif x.op == "load" and x.dtype.is_integer:
            source = looked_through(x)
            source = source.args[0] if source.op == "cast" else source
            if source.op == "load" and source.args == (TRUE, k) and isinstance(source.attr.primitive, Constant):
                yield x, source.attr.primitive.array[:depth]


def _in_blocks(groups: NDArray[np.integer]) -> tuple[NDArray[np.int32], int]:
    """Returns the rows sorted by group, with each group padded to whole blocks, and the length of a block."""
    order, counts = np.argsort(groups, kind="stable"), np.unique(groups, return_counts=True)[1]
    lengths = range(OCTET, int(counts.max()) + OCTET, OCTET)
    # A block's scale takes as much memory as four more rows of 4 bits.
    block = min(lengths, key=lambda length: (-(-counts // length) * (length + 4)).sum())
    padded = [np.pad(x, (0, -len(x) % block), constant_values=~x[0]) for x in np.split(order, counts.cumsum()[:-1])]
    return np.concatenate(padded).astype(np.int32), block
