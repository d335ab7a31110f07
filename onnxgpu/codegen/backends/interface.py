"""What a back end is: the answers that the planner needs of it, and a generator for each kind of kernel."""

from __future__ import annotations

import contextlib
import functools
from abc import ABC, abstractmethod
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

from onnxgpu.codegen.attention import RANGE_QUERIES, Attention, CacheWrite, MaskedAttention, Score
from onnxgpu.codegen.group import CodegenContext, Store
from onnxgpu.codegen.pointwise import blocks_for
from onnxgpu.codegen.product import ROW_ALIGNMENT, OperandForm, Problem, Product, typical
from onnxgpu.codegen.structs import define_part
from onnxgpu.codegen.writer import Block, KernelWriter
from onnxgpu.ir import algebra, scalar
from onnxgpu.ir.dtypes import DType
from onnxgpu.ir.expr import ZERO, Expr, variable
from onnxgpu.ir.sizes import volume
from onnxgpu.ir.tensor import Conv, MatMul
from onnxgpu.ir.traverse import substitute
from onnxgpu.plan.data import Launch
from onnxgpu.plan.options import Target

Tile = TypeVar("Tile")


MOST_SPLITS = 16
_MOST_SPLIT_ROWS, _MOST_SPLIT_RESULTS = 8192, 8192  # the second for each multiprocessor


def may_split(context: CodegenContext, problem: Problem) -> bool:
    """Returns whether K is known and the result small at all sizes that the plan serves, as each split stores one."""
    if not all(x.is_const for x in (problem.batches, problem.columns, problem.k)):
        return False
    rows, most = typical(context, problem.rows), _MOST_SPLIT_RESULTS * context.options.target.multiprocessors
    return rows <= _MOST_SPLIT_ROWS and problem.batches.attr * rows * problem.columns.attr <= most


@dataclass(frozen=True)
class WarpInstructions:
    """One generation's mma.sync and copies to shared memory: the C++ struct that templates know as `Instructions`."""

    struct: str
    header: str
    copies_by_itself: bool  # or else through registers
    least_shared_bytes: int  # that its GPUs allow a block
    most_shared_bytes: int

    def choose(self, writer: KernelWriter) -> None:
        writer.text.line(f"using Instructions = {self.struct};")

    def shared_bytes(self, target: Target) -> int:
        """Returns the most that a block may use."""
        return max(self.least_shared_bytes, min(target.shared_memory, self.most_shared_bytes))

    def blocks_in_shared_memory(self, target: Target, nbytes: int) -> int:
        """Returns how many blocks that take so much fit on a multiprocessor. From sm_80, each takes 1 KiB more."""
        reserved, room = 1024 * (target.capability >= 80), self.shared_bytes(target)
        return (max(room, target.shared_memory) + reserved) // (nbytes + reserved) if nbytes <= room else 0


class WarpgroupInstructions(ABC):
    """A product in which four warps multiply their registers by shared memory, for kernels that are no back end's."""

    struct: ClassVar[str]  # the C++ struct template that takes the place of WarpMultiplier
    header: ClassVar[str]

    @abstractmethod
    def write(self, tile: Block, a: DType, b: DType, columns: int) -> None:
        """Writes the instruction into the struct `Tile`."""


class Generator(ABC, Generic[Tile]):
    """The kernels that one back end has for one problem: one for each tile."""

    template: ClassVar[str]  # the C++ struct template that is the kernel
    parts: ClassVar[tuple[str, ...]] = ("Operands", "Epilogue")  # the generated structs that it takes after `Tile`
    headers: ClassVar[tuple[str, str]]  # the one that those structs need, and the template's
    tuned_tiles: ClassVar[int | None] = None  # how many of its tiles the tuner times, if not all
    tuned_fallbacks: ClassVar[int] = 0  # and how many of the next back end's
    starts_successor_at_once: ClassVar[bool] = True  # or else the template says when the next launch may start

    def __init__(
        self, context: CodegenContext, problem: Problem, expressions: Sequence[Expr], stores: Sequence[Store]
    ) -> None:
        """`expressions` read the operands, and then give attention's score and key range. `stores` are the epilogue."""
        self.context, self.problem, self.product = context, problem, problem.product
        self.expressions, self.stores = expressions, stores

    @staticmethod
    @abstractmethod
    def can_read(product: Product, operand: int, read: Expr) -> bool:
        """Returns whether the kernel can take an operand where it stands. If not, the planner copies it."""

    @classmethod
    def splits(cls, context: CodegenContext, problem: Problem) -> int:
        """Returns into how many equal parts K should be split, each with blocks and sums of its own."""
        return 1

    @abstractmethod
    def tiles(self) -> Sequence[Tile]:
        """Returns the tiles that can do the work, the cheapest first. With none, the next back end does it."""

    @abstractmethod
    def launch(self, tile: Tile) -> Launch:
        """Returns the kernel's source, grid and arguments for one tile."""

    def cycles(self, tile: Tile) -> float | None:
        """Returns an estimate of what the launch adds to a graph's time, if the generator has one."""
        return None

    def _summary(self, tile: Tile) -> tuple[str, str, Expr]:
        """Returns the launch's family, its description for people, and its FLOPs."""
        problem = self.problem
        sizes = volume(problem.batch_extents), problem.rows, problem.columns, problem.k
        shape = "x".join(str(self.context.guess(x)) for x in sizes).removeprefix("1x")
        splits = f", split-K {self.product.splits}" * (self.product.splits > 1)
        return self.product.tier, f"{shape}, tile {tile}{splits}", volume(sizes) * 2

    def _initialisers(self, body: Block, tile: Tile) -> list[str]:
        """Returns the initialiser of each part, after writing any statements that these need."""
        return ["{p, s}"] * len(self.parts)

    def launch_of(
        self, writer: KernelWriter, tile: Tile, blocks: Expr, threads: int, blocks_per_sm: int = 1, **options: Any
    ) -> Launch:
        """Writes the entry point after the structs, and returns its launch. Options go to `KernelWriter.launch`."""
        writer.text.line(f'#include "{self.headers[1]}"')
        with writer.text.nested(f"KERNEL({threads}, {blocks_per_sm})") as body:
            body.line("const Sizes s(p);")
            if self.starts_successor_at_once:
                body.line("let_successor_start();")
            values = ", ".join(self._initialisers(body, tile))
            body.line(f"{self.template}<Tile, {', '.join(self.parts)}>{{{values}}}.run();")
        writer.allow_for(blocks)
        family, detail, flops = self._summary(tile)
        options.setdefault("header", self.headers[0])
        return writer.launch(family, blocks, threads, synchronises=True, detail=detail, flops=flops, **options)


class AttentionGenerator(Generator[Tile]):
    """A generator of attention, whose problem has the heads as batches and the queries as rows.

    With a key range, the entry point finds the keys that its block's queries see. The template then takes those for
    all the keys, so it reads no others.
    """

    parts: ClassVar[tuple[str, ...]] = ("Operands", "Score", "Epilogue")

    @property
    def keys(self) -> Expr:
        return self.product.operands[1].extents[-1]

    @property
    def key_range(self) -> Sequence[Expr]:
        return self.expressions[4:6]

    @property
    def first_key(self) -> Expr:
        """The key that the template takes for the first."""
        if not self.key_range or self.key_range[0] is ZERO:
            return ZERO
        unit = algebra.content(self.key_range[0])
        return variable(f"(live.first / {unit})", blocks_for(self.keys, unit)) * unit

    @property
    def typical_keys(self) -> int:
        """The number of keys to choose tiles by. Short sequences share a plan, as no tile gains much on them."""
        return typical(self.context, self.keys, least_limit=256)

    def divides_keys(self, step: int) -> bool:
        """Returns whether the template's keys are always a whole number of such steps."""
        return all(algebra.content(x) % step == 0 for x in self.key_range or (self.keys,))

    @contextlib.contextmanager
    def define_keyed_part(
        self, writer: KernelWriter, name: str, sizes: Mapping[str, Expr], **constants: int | bool
    ) -> Iterator[Block]:
        """Writes a struct whose functions may use `first_key`."""
        if self.key_range:
            writer.text.line('#include "key_range.cuh"')
        with define_part(writer, name, sizes, **constants) as part:
            if self.key_range:
                part.line("const KeyRange live;")
            yield part

    @contextlib.contextmanager
    def define_operands(self, writer: KernelWriter, **constants: int | bool) -> Iterator[Block]:
        """Writes the struct Operands with its function keys(), and yields its body."""
        sizes = {} if self.key_range else {"keys": self.keys}
        with self.define_keyed_part(writer, "Operands", sizes, **constants) as part:
            if self.key_range:
                part.line("DEVICE Index keys() { return live.count; }")
            yield part

    def write_score(self, writer: KernelWriter, score: Score) -> None:
        constants = {"LANES": score.lanes.count, "HAS_MASK": score.has_mask, **score.zeroed_rows}
        with self.define_keyed_part(writer, "Score", {}, **constants) as part:
            score.write_functions(part)

    def _blocks_per_tile(self, tile: Tile) -> int:
        return 1

    def _initialisers(self, body: Block, tile: Any) -> list[str]:
        """Finds the block's keys. Blocks must count the heads, then their tiles of `tile.rows`, then any splits."""
        if not self.key_range:
            return super()._initialisers(body, tile)
        problem, tiles, size = self.problem, blocks_for(self.problem.rows, tile.rows), body.writer.size
        first_row = variable("tile", tiles) * tile.rows
        is_masked = isinstance(self.product, MaskedAttention)

        def bounds(which: int, offsets: Iterable[int]) -> Iterator[Expr]:
            for row in (scalar.minimum(first_row + x, problem.rows - 1) if x else first_row for x in offsets):
                at = (*problem.batch_position, row)
                yield substitute(self.key_range[which], self.product.operands[0].variables[:-1], at)

        runs = range(0, tile.rows, RANGE_QUERIES)
        first = functools.reduce(scalar.minimum, bounds(0, runs if is_masked else [0]))
        end = functools.reduce(scalar.maximum, bounds(1, runs if is_masked else [tile.rows - 1]))
        body.line(f"const Index unit = blockIdx.x / {self._blocks_per_tile(tile)};")
        body.line(f"const Index batch = unit / {size(tiles)}, tile = unit % {size(tiles)};")
        body.line("wait_for_inputs();")
        body.line(f"if (batch >= {size(problem.batches)}) return;")
        start, count = body.value(first), body.value(scalar.maximum(end - first, 0))
        body.line(f"const KeyRange live = {{Index({start}), Index({count})}};")
        if is_masked or (isinstance(self.product, Attention) and not self.product.zeroes_empty_rows):
            body.line("live.assume_not_empty();")
        return ["{p, s}" if part in ("Epilogue", "Partials") else "{p, s, live}" for part in self.parts]

    def _summary(self, tile: Tile) -> tuple[str, str, Expr]:
        problem = self.problem
        heads, rows, keys, size = map(self.context.guess, (problem.batches, problem.rows, self.keys, problem.channels))
        flops = problem.batches * problem.rows * self.keys * (problem.channels + problem.columns) * 2
        return "attention", f"{heads} heads of {size}, {rows} queries, {keys} keys, tile {tile}", flops


class DecodeGenerator(AttentionGenerator[Tile]):
    """A generator of attention for few queries, whose launch may split the keys across blocks."""

    cache_writes: Sequence[CacheWrite | None] = (None, None)  # that its launch first makes, to the keys and the values

    @abstractmethod
    def merge(self, tile: Tile) -> Launch | None:
        """Returns the launch that merges the splits and has the epilogue, if the tile has splits."""


class Backend(ABC):
    """The GEMM and attention kernels of one family of architectures. Its folder's `BACKEND` is such a class."""

    rank: ClassVar[int]  # of the back ends that can run a product, the highest does
    # The types that it multiplies on tensor cores, for which the planner aligns operands and packs weights. With none,
    # it must take operands of any type and any strides.
    tensor_core_elements: ClassVar[Container[DType]] = ()
    most_lanes: ClassVar[int] = 8  # adjacent columns that a thread can finish at once, given packed weights
    is_emulated_on_host: ClassVar[bool] = False  # whether its headers have a slow form for tests
    emulated_target: ClassVar[Target | None] = None  # what the host then plans for, if its own target will not do
    instructions: ClassVar[WarpInstructions | None] = None  # for the kernels on mma.sync that are no back end's
    warpgroup_instructions: ClassVar[WarpgroupInstructions | None] = None  # for direct convolutions
    fewest_wide_scores: ClassVar[int] = 1 << 27  # from which attention with a head over 256 is worth fusing
    gemm: ClassVar[type[Generator[Any]]]
    attention: ClassVar[type[Generator[Any]]]
    decode: ClassVar[type[DecodeGenerator[Any]] | None] = None  # without one, the next back end's serves
    encoded_gemm: ClassVar[type[Generator[Any]] | None] = None  # for quantised weights on tensor cores
    few_rows: ClassVar[type[Generator[Any]] | None] = None  # for up to 16 rows times constant weights

    def __init__(self, name: str) -> None:
        self.name = name  # its folder's, which is also its tier
        self.uses_tensor_cores = bool(self.tensor_core_elements)

    @abstractmethod
    def runs_on(self, target: Target) -> bool: ...

    def multiplies(self, element: DType | None, target: Target) -> bool:
        """Returns whether it multiplies this type on the target's tensor cores."""
        return element in self.tensor_core_elements

    def obstacle(self, primitive: MatMul | Conv, element: DType) -> str | None:
        """Returns why the next back end must run this product, if it must, as a clause that follows "as"."""
        return None

    def takes_n_major_b(self, element: DType) -> bool:
        """Returns whether a B that is not packed may be contiguous along N instead of K."""
        return False

    def operand_form(self, element: DType) -> OperandForm:
        alignment = ROW_ALIGNMENT if self.uses_tensor_cores else 1
        return OperandForm(self.name, element, alignment, self.takes_n_major_b(element))
