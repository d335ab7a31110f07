"""Tensors, and the primitives that define them. Nothing here computes: a tensor is a recipe."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxgpu.ir import scalar
from onnxgpu.ir.dtypes import DType
from onnxgpu.ir.expr import FALSE, TRUE, Expr, Operand, make, variable
from onnxgpu.ir.sizes import Dim, Shape, flatten, product, settled
from onnxgpu.ir.traverse import loads_in, masked, substitute, walk

Index = tuple[Expr, ...]


def variables_for(shape: Iterable[Dim | Expr], prefix: str = "i") -> Index:
    """Returns a loop variable for each axis. Tensors of one shape share them, so fusing maps substitutes nothing."""
    return _variables(tuple(map(scalar.to_expr, shape)), prefix)


@functools.lru_cache(maxsize=1024)
def _variables(extents: Index, prefix: str) -> Index:
    return tuple(variable(f"{prefix}{axis}", extent) for axis, extent in enumerate(extents))


class Tensor:
    """A shape, an element type and the primitive that defines the elements."""

    def __init__(self, shape: Iterable[Dim], dtype: DType, primitive: Primitive) -> None:
        self.shape: Shape = tuple(map(settled, shape))
        self.dtype = dtype
        self.primitive = primitive
        self.position = len(primitive.outputs)
        primitive.outputs.append(self)
        self.extents = tuple(map(scalar.to_expr, self.shape))
        self.is_empty = any(isinstance(size, int) and size == 0 for size in self.shape)
        self.is_static = all(isinstance(size, int) for size in self.shape)
        self.is_constant: bool = self.is_static and primitive.is_constant
        self.elements: tuple[Expr, ...] | None = None  # uniform values, where planning knows them
        self.origin: str | None = None  # the name of the ONNX node that it came from
        self.serial: int | None = None  # the same whenever lowering takes the same path

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return product(self.shape)

    @functools.cached_property
    def variables(self) -> Index:
        return variables_for(self.extents)

    def __getitem__(self, position: Operand | Sequence[Operand]) -> Expr:
        return self.load(position if isinstance(position, Sequence) else (position,))

    def load(self, position: Sequence[Operand], mask: Expr = TRUE) -> Expr:
        """Returns the element at a position that is in range wherever `mask` holds. Elsewhere it is zero."""
        if len(position) != len(self.shape):
            raise TypeError(f"{len(position)} indices for a tensor of rank {self.rank}")
        at = tuple(map(scalar.to_expr, position))
        if mask is FALSE or self.is_empty:
            return scalar.const(0, self.dtype)
        if self.elements is not None:
            offset = flatten(at, self.extents)
            if offset.is_const or len(set(self.elements)) == 1 or not self.is_constant:
                return masked(scalar.select(offset, self.elements), mask)
        if isinstance(self.primitive, Map) and self.primitive.is_free:
            return masked(substitute(self.primitive.value, self.variables, at), mask)
        return self.plain_load(at, mask)

    def plain_load(self, position: Index, mask: Expr = TRUE) -> Expr:
        """Returns a load of this tensor itself, even where `load` would inline its definition."""
        return scalar.const(0, self.dtype) if mask is FALSE else make("load", self.dtype, (mask, *position), self)

    def __repr__(self) -> str:
        return f"{type(self.primitive).__name__}<{self.dtype}{list(self.shape)}>"


class Primitive:
    """An operation that defines one or more tensors from its input tensors."""

    def __init__(self, inputs: Iterable[Tensor]) -> None:
        self.inputs = tuple(dict.fromkeys(inputs))
        self.outputs: list[Tensor] = []
        self.is_constant = all(tensor.is_constant for tensor in self.inputs)


class Input(Primitive):
    """A tensor that the caller, or a call between segments, supplies at each run.

    It is dense, unless it is the start of a dense tensor `whole` that is longer along one axis. If it is
    `append_only`, its own elements must stay as they are, and a run that fails a check is repeated with a dense input.
    """

    def __init__(self, name: str, whole: Tensor | None = None, append_only: bool = False) -> None:
        super().__init__(())
        self.name, self.whole, self.append_only, self.is_constant = name, whole, append_only, False


class Constant(Primitive):
    """A tensor whose elements are an array that planning has, such as a weight."""

    def __init__(self, array: NDArray[Any]) -> None:
        super().__init__(())
        self.array: NDArray[Any] = np.asarray(array)


class Computed(Primitive):
    """A primitive that reads its inputs through expressions, into which their producers can fuse."""

    def __init__(self, expressions: Sequence[Expr]) -> None:
        self.expressions = tuple(expressions)
        self.loads = loads_in(self.expressions)
        super().__init__(load.attr for load in self.loads)
        self.is_constant &= not any(x.symbolic for x in self.expressions)


@dataclass(frozen=True)
class Layout:
    """An order in memory: row-major, except that `inner_axis` varies fastest, in rows padded to `alignment` bytes."""

    inner_axis: int = -1
    alignment: int = 1


class Map(Computed):
    """A tensor whose element at each position is `value`. One with a `layout` is always stored, in that layout."""

    def __init__(self, value: Expr, layout: Layout | None = None, *, is_kept: bool = False) -> None:
        super().__init__((value,))
        self.value, self.layout = value, layout
        self.is_kept = is_kept or layout is not None
        is_widening = value.op in ("relabel", "cast") and value.args[0].dtype.compute is value.dtype
        source = value.args[0] if is_widening else value
        self.is_view = value.op == "load" and _is_direct(value)
        is_cheap = _is_direct(source) if source.op == "load" else not value.reads and _is_short(value)
        # It costs no more to recompute than to read. The depth is bounded because expressions are walked recursively.
        self.is_free = is_cheap and not self.is_kept and value.depth <= 24


class Concat(Map):
    """A Map that joins `parts` along an axis. Aliasing may have their producers write into it instead."""

    def __init__(self, value: Expr, parts: Sequence[Tensor], axis: int) -> None:
        super().__init__(value)
        self.parts, self.axis = tuple(parts), axis


class Pinned(Map):
    """A Map that its readers never recompute, so that it can join the kernel of what it reads."""


class Sliced(Map):
    """A stored matrix of which each layer reads its own columns, from one of the `starts`.

    That start reaches a kernel with its pointer, so the layers still share a binary.
    """

    def __init__(self, matrix: Tensor, starts: Sequence[int]) -> None:
        super().__init__(matrix[matrix.variables], is_kept=True)
        self.starts = tuple(starts)


class Interleaved(Map):
    """A `matrix` with its columns reordered: in each block of twice `distance`, those of the two halves take turns."""

    def __init__(self, matrix: Tensor, distance: int) -> None:
        self.matrix, self.distance = matrix, distance
        row, column = matrix.variables
        super().__init__(matrix[row, self.source(column)])

    @classmethod
    def of(cls, matrix: Tensor, distance: int) -> Tensor:
        return Tensor(matrix.shape, matrix.dtype, cls(matrix, distance))

    def source(self, column: Expr) -> Expr:
        """Returns which of the matrix's columns a column is."""
        block = 2 * self.distance
        return column // block * block + column % 2 * self.distance + column // 2 % self.distance


class ConcatView(Primitive):
    """A Concat whose operands are stored side by side in its buffer, so that it needs no kernel."""

    def __init__(self, operands: Sequence[Tensor], axis: int) -> None:
        super().__init__(operands)
        self.operands, self.axis = tuple(operands), axis


class Update(Map):
    """A Map that equals `base` except at `target`, for each point of `over` where `mask` holds.

    No two such points share a target. Aliasing may write only those elements, in the base's buffer.
    """

    def __init__(self, value: Expr, base: Tensor, over: Index, target: Index, mask: Expr) -> None:
        super().__init__(value)
        self.base, self.over, self.target, self.mask = base, over, target, mask
        self.is_view = self.is_free = False


class Append(Map):
    """A KV cache: `past` before `start`, then the new `entries` before `end`, and then zeros.

    All are [batch, head, position, feature], and the bounds are written in the batch's variable. Where `past` is
    donated, only the new entries are written, and what lies beyond them stays.
    """

    def __init__(self, value: Expr, past: Tensor, entries: Tensor, start: Expr, end: Expr) -> None:
        super().__init__(value)
        self.past, self.entries, self.start, self.end = past, entries, start, end


KeyBounds = Callable[[Expr, Expr], tuple[Expr, Expr]]  # from a sequence and a query to its first key and their end


class LiveValues(Map):
    """Attention's `values`, with zeros for those that are within the `bounds` of no query. The score hides them too."""

    def __init__(self, value: Expr, values: Tensor, bounds: KeyBounds) -> None:
        super().__init__(value)
        self.values, self.bounds = values, bounds


def _is_direct(load: Expr) -> bool:
    return load.args[0] is TRUE and not any(x.reads for x in load.args)


def _is_short(value: Expr) -> bool:
    return sum(node.dtype.is_float + 0.25 for node in walk((value,), lambda x: bool(x.variables))) <= 6


@dataclass(frozen=True)
class Combiner:
    """An associative and commutative operation on tuples: `combined` is written in terms of `left` and `right`."""

    identity: tuple[Expr, ...]
    left: tuple[Expr, ...]
    right: tuple[Expr, ...]
    combined: tuple[Expr, ...]

    def padded(self, values: Sequence[Expr], is_inside: Expr) -> list[Expr]:
        """Returns the values where the condition holds, and elsewhere the identity, for which no memory is read."""
        pairs = zip(values, self.identity, strict=True)
        return [scalar.where(is_inside, masked(x, is_inside), rest) for x, rest in pairs]


class Reduce(Computed):
    """A reduction: output k at a position combines values[k] over all values of the variables `over`."""

    def __init__(self, values: Sequence[Expr], over: Index, combiner: Combiner) -> None:
        super().__init__(values)
        self.over, self.combiner = over, combiner
        self.is_constant &= not any(x.symbolic for x in over)


class RaggedReduce(Computed):
    """A reduction of `value` over the one variable `over`, from `first` to before `end`. Those lie within its extent.

    The bounds depend only on the first axis of the result.
    """

    def __init__(self, value: Expr, first: Expr, end: Expr, over: Index, combiner: Combiner) -> None:
        super().__init__((value, first, end))
        self.over, self.combiner = over, combiner
        self.is_constant &= not any(x.symbolic for x in over)


class Scan(Computed):
    """An inclusive prefix scan along the last axis."""

    def __init__(self, values: Sequence[Expr], combiner: Combiner) -> None:
        super().__init__(values)
        self.combiner = combiner


class Scatter(Computed):
    """A copy of `initial`, into which each point of `over` where `mask` holds writes `value` at `target`.

    `initial` is in the output's variables, or None if every element gets written. With a `reduction` (add, mul, min
    or max), values combine with what is there. Without one, points must not share a target.
    """

    def __init__(
        self, initial: Expr | None, over: Index, target: Index, value: Expr, mask: Expr, reduction: str | None
    ) -> None:
        super().__init__((value, mask, *target, *(() if initial is None else (initial,))))
        self.over, self.rank, self.reduction = over, len(target), reduction
        self.is_constant &= not any(x.symbolic for x in over)


class Extension(Scatter):
    """A Concat as a scatter that writes only beyond its first operand, in the room that this input's buffer has."""


class Contraction(Primitive):
    """A primitive whose results are sums of products of its operands' elements."""

    operands: tuple[Tensor, ...]


class MatMul(Contraction):
    """A batched matrix product of [*batch, m, k] and [*batch, k, n].

    Sums are kept in the output's compute type: float32 for the narrower floats.
    """

    def __init__(self, a: Tensor, b: Tensor) -> None:
        super().__init__((a, b))
        self.a, self.b, self.operands = a, b, (a, b)


class GatedMatMul(MatMul):
    """A product whose even and odd columns meet in a result of half its width."""


@dataclass(frozen=True)
class Window:
    """A sliding window, with one entry for each spatial axis."""

    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads_before: Shape
    pads_after: Shape

    def span(self, axis: int) -> int:
        return (self.kernel[axis] - 1) * self.dilations[axis] + 1

    def output_sizes(self, sizes: Sequence[Dim]) -> Shape:
        return tuple(
            (size + self.pads_before[axis] + self.pads_after[axis] - self.span(axis)) // self.strides[axis] + 1
            for axis, size in enumerate(sizes)
        )

    def source(self, position: Sequence[Expr], tap: Sequence[Expr]) -> Index:
        """Returns where a tap of the window at an output position falls in the unpadded input."""
        return tuple(
            position[axis] * self.strides[axis] + tap[axis] * self.dilations[axis] - self.pads_before[axis]
            for axis in range(len(self.kernel))
        )


class Conv(Contraction):
    """A convolution of x [n, c, *spatial] with weights [o, c / groups, *kernel]. Sums are kept as in MatMul."""

    def __init__(self, x: Tensor, weights: Tensor, window: Window, groups: int) -> None:
        super().__init__((x, weights))
        self.x, self.weights, self.window, self.groups = x, weights, window, groups
        self.operands = x, weights


class Custom(Primitive):
    """Hand-written kernels, whose inputs and outputs are dense and row-major. `codegen.custom` describes `emit`."""

    def __init__(self, inputs: Sequence[Tensor], emit: Any) -> None:
        super().__init__(inputs)
        self.operands, self.emit = tuple(inputs), emit
