"""A body's values in all iterations at once, and the operations on them that are not an ONNX node's own."""

from __future__ import annotations

from collections import ChainMap
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TypeAlias

from onnxgpu.ir import algebra, build, scalar, views
from onnxgpu.ir.dtypes import INDEX, INT64
from onnxgpu.ir.expr import FALSE, ONE, TRUE, ZERO, Expr
from onnxgpu.ir.sizes import Dim, settled
from onnxgpu.ir.tensor import RaggedReduce, Tensor, variables_for
from onnxgpu.ir.traverse import substitute
from onnxgpu.loader import Graph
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
    """The rows of a tensor between two bounds, which are as a Slice takes them, and depend on the iteration.

    `kept` is an optional mask over the tensor's rows. Those where it is false are left out.
    """

    tensor: Tensor
    first: Expr
    end: Expr
    kept: Tensor | None = None


@dataclass(frozen=True)
class Appended:
    """A list that a loop carries, after an iteration has perhaps added one row. The tensor stacks those rows."""

    tensor: Tensor
    is_added: Expr


Varying: TypeAlias = Tensor | Stacked | Ragged | Appended  # a plain tensor is the same in every iteration


class Scope(ChainMap[str, Varying]):
    """The values by name. It lacks sequences and strings."""

    def __missing__(self, name: str) -> Varying:
        raise SequentialError


class Iterations:
    """The iterations of one loop. An expression for all of them is written in `number`."""

    def __init__(self, count: Dim) -> None:
        self.count = count
        (self.number,) = variables_for((count,))
        self._lengths: dict[tuple[Tensor, Expr, Expr], Expr] = {}

    def at(self, x: Expr, number: Expr) -> Expr:
        """Returns an expression's value in the iteration of this number."""
        return substitute(x, [self.number], [number])

    def stacked(self, x: Varying, rank: int = 0) -> Tensor:
        """Returns each iteration's value along a new first axis, with leading axes of size 1 up to this rank."""
        if isinstance(x, Tensor):
            tensor = views.broadcast_to(x, (self.count, *x.shape))
        else:
            require(not isinstance(x, Appended))
            tensor = self._of_equal_ranges(x) if isinstance(x, Ragged) else x.tensor
        return views.reshape(tensor, (self.count, *[1] * (rank + 1 - tensor.rank), *tensor.shape[1:]))

    def _of_equal_ranges(self, x: Ragged) -> Tensor:
        require(x.kept is None)
        first, length = x.first.cast(INDEX), x.end.cast(INDEX) - x.first.cast(INDEX)
        terms = algebra.terms_of(first)
        require(length.is_const and length.attr > 0 and all(k in (ONE, self.number) and terms[k] > 0 for k in terms))
        last = self.at(first, scalar.to_expr(self.count - 1))
        require(tracer().assumptions.holds(last + length <= x.tensor.shape[0]))
        shape = (self.count, length.attr, *x.tensor.shape[1:])
        return build.generate(shape, lambda number, row, *at: x.tensor[(self.at(first, number) + row, *at)])

    def only_element(self, x: Varying) -> Expr:
        tensor = self.stacked(x)
        require(all(size == 1 for size in tensor.shape[1:]))
        if tensor.dtype is INT64 and tensor.elements is not None:  # few are listed, which hides that they count
            known = [x.cast(INDEX) for x in tensor.elements]
            step, *others = {b - a for a, b in pairwise(known)} or {ZERO}
            if not others and scalar.fits_64_bits(counted := known[0] + step * self.number):
                return counted.cast(INT64)
        return tensor[(self.number, *[0] * (tensor.rank - 1))]

    def chosen(self, condition: Expr, if_true: Varying, if_false: Varying) -> Varying:
        if isinstance(if_true, Ragged) and isinstance(if_false, Ragged) and if_true.tensor is if_false.tensor:
            require(if_true.kept is if_false.kept)
            first = scalar.where(condition, if_true.first, if_false.first)
            return replace(if_true, first=first, end=scalar.where(condition, if_true.end, if_false.end))
        if isinstance(if_true, Appended) and isinstance(if_false, Appended):
            # A row that is not added may be anything, which saves choosing it.
            a = if_false.tensor if if_true.is_added is FALSE else if_true.tensor
            b = if_true.tensor if if_false.is_added is FALSE else if_false.tensor
            is_added = scalar.where(condition, if_true.is_added, if_false.is_added)
            return Appended(self._where(condition, a, b), is_added)
        return Stacked(self._where(condition, self.stacked(if_true), self.stacked(if_false)))

    def _where(self, condition: Expr, a: Tensor, b: Tensor) -> Tensor:
        require(a.shape == b.shape and a.dtype is b.dtype)
        return build.generate(a.shape, lambda *at: scalar.where(self.at(condition, at[0]), a[at], b[at]))

    def _bounds(self, x: Ragged, is_wanted: Expr) -> tuple[Expr, Expr]:
        """Returns a range's first row and its end. One that is not wanted is empty, and so costs nothing."""
        limit = scalar.to_expr(x.tensor.shape[0], INT64)
        first, end = (scalar.clamp(scalar.where(at < 0, at + limit, at), 0, limit) for at in (x.first, x.end))
        return first.cast(INDEX), scalar.where(is_wanted, end, 0).cast(INDEX)

    def _combined(self, op: str, x: Ragged, is_wanted: Expr) -> Tensor:
        """Returns the ragged reduction of the rows that are kept. The others are not loaded."""
        rows, *rest = x.tensor.shape
        shape, over = tuple(map(settled, (self.count, *rest))), variables_for((rows,), "r")
        number, *columns = variables_for(shape)
        is_kept = TRUE if x.kept is None else x.kept[over]
        value = x.tensor.load((*over, *columns), is_kept).widen()
        how = build.simple_combiner(op, value.dtype)
        value = value if op == "add" else scalar.where(is_kept, value, how.identity[0])
        first, end = (self.at(bound, number) for bound in self._bounds(x, is_wanted))
        return Tensor(shape, value.dtype, RaggedReduce(value, first, end, over, how))

    def length(self, x: Ragged) -> Expr:
        """Returns how many rows each iteration has."""
        if (kept := x.kept) is None:
            first, end = self._bounds(x, TRUE)
            return scalar.maximum(end - first, 0).cast(INT64)
        if (key := (kept, x.first, x.end)) not in self._lengths:
            ones = build.generate(kept.shape, lambda row: kept[row].cast(INT64))
            self._lengths[key] = self._combined("add", Ragged(ones, x.first, x.end), TRUE)[self.number]
        return self._lengths[key]

    def reduced(self, op: str, x: Ragged, is_wanted: Expr) -> Tensor:
        """Returns each range's add, min, max or mean."""
        require(x.tensor.dtype.is_float and not x.tensor.is_empty)
        totals = self._combined("add" if op == "mean" else op, x, is_wanted)
        if op != "mean":
            return totals
        count = scalar.maximum(self.length(x), 1).cast(totals.dtype)
        return build.generate(totals.shape, lambda *at: totals[at] / self.at(count, at[0]))


def constants_of(graph: Graph) -> dict[str, Varying]:
    require(all(x.dtype != object for x in graph.constants.values()))
    return {name: build.constant(x) for name, x in graph.constants.items()}
