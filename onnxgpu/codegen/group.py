"""What the planner hands to the code generators: tensors in memory, and the fused work of one kernel."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from onnxgpu.codegen.conversions import CheapConversions
from onnxgpu.ir import algebra
from onnxgpu.ir.dtypes import DType
from onnxgpu.ir.expr import ONE, TRUE, ZERO, Expr, make
from onnxgpu.ir.sizes import Assumptions, volume
from onnxgpu.ir.tensor import Combiner, Index, Sliced, Tensor
from onnxgpu.ir.traverse import LoadRewriter, Substitution, touches_memory, walk
from onnxgpu.plan.data import Buffer
from onnxgpu.plan.options import Options


@dataclass(frozen=True, eq=False)
class Storage:
    """Where a tensor is in memory. The start and strides count elements of `dtype`, which may be a narrower type."""

    buffer: Buffer
    dtype: DType
    strides: tuple[Expr, ...]
    start: Expr = ZERO
    is_one_of_many: bool = False  # so that it shares their kernels, even if it is the first in its buffer

    @property
    def _unit(self) -> int:
        return max(8, 16 // self.dtype.itemsize)  # the elements in the widest vector

    @property
    def pointer_start(self) -> Expr:
        """The part of the start that is in the kernel's pointer, and so not in its source: whole vectors."""
        return self.start // self._unit * self._unit

    @property
    def moves_pointer(self) -> bool:
        """Whether a kernel adds a start from its table to the buffer's address."""
        return self.is_one_of_many or self.pointer_start is not ZERO

    def offset(self, position: Sequence[Expr]) -> Expr:
        """Returns an element's distance from the kernel's pointer, which shows how it is aligned."""
        return algebra.dot(position, self.strides) + self.start % self._unit

    def read(self, position: Sequence[Expr], dtype: DType, mask: Expr = TRUE) -> Expr:
        return make("read", dtype, (mask, self.offset(position)), self)


@dataclass(frozen=True)
class Store:
    """A value that a kernel writes, and where."""

    storage: Storage
    offset: Expr
    value: Expr

    def placed(self, place: Substitution) -> Store:
        return Store(self.storage, place(self.offset), place(self.value))


@dataclass(frozen=True)
class Reduction:
    """A combination of `values` over the columns. Later expressions refer to it by the placeholders `results`."""

    values: tuple[Expr, ...]
    combiner: Combiner
    results: tuple[Expr, ...]

    def resolved(self, context: CodegenContext) -> Reduction:
        return Reduction(tuple(map(context.resolve, self.values)), self.combiner, self.results)


@dataclass
class CodegenContext:
    """What the generators know of the whole segment."""

    options: Options
    assumptions: Assumptions
    storages: dict[Tensor, Storage]
    has_free_sizes: bool = False

    def may_move(self, buffer: Buffer) -> bool:
        """Returns whether a buffer's address may differ between runs, as it does when each places its own."""
        return self.has_free_sizes and buffer.kind != "constant"

    @functools.cached_property
    def resolve(self) -> Callable[[Expr], Expr]:
        """The function that gives an expression as a kernel computes it.

        Loads of tensors become reads of memory, whose operands are a mask and an offset, and quantisers become cheap.
        """
        storages, cheapened = self.storages, CheapConversions()

        @functools.cache
        def from_column(storage: Storage, first: int) -> Storage:
            return replace(storage, start=storage.start + storage.strides[1] * first, is_one_of_many=True)

        def read(load: Expr, args: tuple[Expr, ...]) -> Expr:
            storage, source, (mask, *position) = storages[load.attr], load.attr.primitive, args
            if isinstance(source, Sliced):
                first = max((x for x in source.starts if x <= position[1].low), default=0)
                storage, position[1] = from_column(storage, first), position[1] - first
            return storage.read(position, load.dtype, mask)

        with_reads = LoadRewriter(read)
        return lambda x: cheapened(with_reads(x))

    def guess(self, x: Expr) -> int:
        """Returns the current value, for choices that are right whatever it becomes."""
        return self.assumptions.evaluate.integer(x)

    def main_read(self, values: Iterable[Expr]) -> Expr | None:
        """Returns the read that visits the most places. Among equals, activations come first, then large buffers."""

        def weight(read: Expr) -> tuple[int, bool, int]:
            places = volume(x.extent for x in read.args[1].variables)
            return self.guess(places), read.attr.buffer.kind != "constant", self.guess(read.attr.buffer.nbytes)

        return max(reads_in(values), key=weight, default=None)

    def by_stride(self, variables: Iterable[Expr], offset: Expr, *, is_rough: bool = False) -> list[Expr]:
        """Returns the variables that move an offset, the one that moves it least first.

        If it `is_rough`, those count too that move it unevenly, as a Resize's scaled and clamped positions do.
        """
        steps: dict[Expr, int] = {}
        rough: dict[Expr, int] = {}
        for term, coefficient in algebra.terms_of(offset).items():
            factors = algebra.factors_of(term)
            step = abs(coefficient) * self.guess(volume(x for x in factors if x.is_uniform))
            for factor in factors:
                if (variable := lowest_digit_of(factor)) is not None:
                    steps[variable] = min(step, steps.get(variable, step))
                elif is_rough and len(factor.variables) == 1:
                    (variable,) = factor.variables
                    rough[variable] = min(step, rough.get(variable, step))
        steps = rough | steps
        return sorted((x for x in reversed(list(variables)) if x in steps), key=steps.__getitem__)


def lowest_digit_of(factor: Expr) -> Expr | None:
    """Returns the variable v, if the factor is v or v % n."""
    inner = factor.args[0] if factor.op == "mod" else factor
    return inner if inner.op == "var" else None


def steps_by_one(position: Expr, variable: Expr) -> bool:
    """Returns whether adjacent values of the variable give adjacent positions."""
    return any(abs(c) == 1 and lowest_digit_of(term) is variable for term, c in algebra.terms_of(position).items())


def reads_in(values: Iterable[Expr]) -> list[Expr]:
    return [node for node in walk(values, touches_memory) if node.op == "read"]


def with_last(variables: Index, last: Expr | None) -> Index:
    """Returns the variables with this one moved to the end, if it is among them."""
    return variables if last not in variables or last is None else (*(x for x in variables if x is not last), last)


@dataclass(frozen=True)
class StridedView:
    """A read whose distance from the start of its buffer is `start` plus a multiple of each variable."""

    storage: Storage
    start: Expr
    strides: tuple[Expr, ...]


def as_strided(read: Expr, variables: Index) -> StridedView | None:
    """Returns an unmasked read as a strided view, if its offset is linear in the variables."""
    if read.op != "read" or read.args[0] is not TRUE:
        return None
    weights: dict[Expr, list[tuple[Expr, int]]] = {x: [] for x in (*variables, ONE)}
    for term, coefficient in algebra.terms_of(read.args[1]).items():
        moving = [x for x in algebra.factors_of(term) if not x.is_uniform] or [ONE]
        if len(moving) > 1 or moving[0] not in weights:
            return None
        weights[moving[0]].append((volume(x for x in algebra.factors_of(term) if x.is_uniform), coefficient))
    strides = tuple(ZERO if x.is_const else algebra.linear(weights[x]) for x in variables)
    return StridedView(read.attr, read.attr.pointer_start + algebra.linear(weights[ONE]), strides)
