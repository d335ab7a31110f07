"""A body's values in all iterations at once, and the operations on them that are not an ONNX node's own."""

from __future__ import annotations

import itertools
from collections import ChainMap
from dataclasses import dataclass
from typing import TypeAlias

from onnxgpu.ir import algebra, build, scalar, views
from onnxgpu.ir.dtypes import INDEX, INT64
from onnxgpu.ir.expr import ONE, ZERO, Expr
from onnxgpu.ir.sizes import Dim, settled
from onnxgpu.ir.tensor import RaggedReduce, Tensor, variables_for
from onnxgpu.ir.traverse import substitute
from onnxgpu.ops.context import tracer


class SequentialError(Exception):
    """The loop has to run an iteration at a time."""


def require(condition: object) -> None:
    if not condition:
        raise SequentialError


@dataclass(frozen=True)
class Stacked:
    """A value of one shape in every iteration. The tensor's first axis counts those."""

    tensor: Tensor


@dataclass(frozen=True)
class Ragged:
    """The rows of a tensor between two bounds, which are as a Slice takes them, and depend on the iteration."""

    tensor: Tensor
    first: Expr
    end: Expr


Varying: TypeAlias = Tensor | Stacked | Ragged  # a plain tensor is the same in every iteration


class Scope(ChainMap[str, Varying]):
    """The values by name. It lacks sequences and strings."""

    def __missing__(self, name: str) -> Varying:
        raise SequentialError


class Iterations:
    """The iterations of one loop. An expression for all of them is written in `number`."""

    def __init__(self, count: Dim) -> None:
        self.count = count
        (self.number,) = variables_for((count,))

    def _at(self, x: Expr, number: Expr) -> Expr:
        return substitute(x, [self.number], [number])

    def stacked(self, x: Varying, rank: int = 0) -> Tensor:
        """Returns each iteration's value along a new first axis, with leading axes of size 1 up to this rank."""
        if isinstance(x, Tensor):
            tensor = views.broadcast_to(x, (self.count, *x.shape))
        else:
            tensor = x.tensor if isinstance(x, Stacked) else self._of_equal_ranges(x)
        return views.reshape(tensor, (self.count, *[1] * (rank + 1 - tensor.rank), *tensor.shape[1:]))

    def _of_equal_ranges(self, x: Ragged) -> Tensor:
        first, length = x.first.cast(INDEX), x.end.cast(INDEX) - x.first.cast(INDEX)
        terms = algebra.terms_of(first)
        require(length.is_const and length.attr > 0 and all(k in (ONE, self.number) and terms[k] > 0 for k in terms))
        last = self._at(first, scalar.to_expr(self.count - 1))
        require(tracer().assumptions.holds(last + length <= x.tensor.shape[0]))
        shape = (self.count, length.attr, *x.tensor.shape[1:])
        return build.generate(shape, lambda number, row, *at: x.tensor[(self._at(first, number) + row, *at)])

    def only_element(self, x: Varying) -> Expr:
        tensor = self.stacked(x)
        require(all(size == 1 for size in tensor.shape[1:]))
        if tensor.dtype is INT64 and tensor.elements is not None:  # few are listed, which hides that they count
            known = [x.cast(INDEX) for x in tensor.elements]
            step, *others = {b - a for a, b in itertools.pairwise(known)} or {ZERO}
            if not others and scalar.fits_64_bits(counted := known[0] + step * self.number):
                return counted.cast(INT64)
        return tensor[(self.number, *[0] * (tensor.rank - 1))]

    def chosen(self, condition: Expr, if_true: Varying, if_false: Varying) -> Varying:
        if isinstance(if_true, Ragged) and isinstance(if_false, Ragged) and if_true.tensor is if_false.tensor:
            first = scalar.where(condition, if_true.first, if_false.first)
            return Ragged(if_true.tensor, first, scalar.where(condition, if_true.end, if_false.end))
        a, b = self.stacked(if_true), self.stacked(if_false)
        require(a.shape == b.shape and a.dtype is b.dtype)
        return Stacked(build.generate(a.shape, lambda *at: scalar.where(self._at(condition, at[0]), a[at], b[at])))

    def reduced(self, op: str, x: Ragged, is_wanted: Expr) -> Tensor:
        """Returns each range's add, min, max or mean. One that is not wanted counts as empty, and so costs nothing."""
        rows, *rest = x.tensor.shape
        require(x.tensor.dtype.is_float and not x.tensor.is_empty)
        limit = scalar.to_expr(rows, INT64)
        first, end = (scalar.clamp(scalar.where(at < 0, at + limit, at), 0, limit) for at in (x.first, x.end))
        first, end = first.cast(INDEX), scalar.where(is_wanted, end, 0).cast(INDEX)
        shape, over = tuple(map(settled, (self.count, *rest))), variables_for((rows,), "r")
        number, *columns = variables_for(shape)
        value = x.tensor[(*over, *columns)].widen()
        how = build.simple_combiner("add" if op == "mean" else op, value.dtype)
        reduction = RaggedReduce(value, self._at(first, number), self._at(end, number), over, how)
        totals, count = Tensor(shape, value.dtype, reduction), scalar.maximum(end - first, 1).cast(value.dtype)
        return build.generate(shape, lambda *at: totals[at] / self._at(count, at[0])) if op == "mean" else totals
