"""Kernels, launches and segments. Sizes are expressions of the symbols; nothing here holds an address."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from numpy.typing import NDArray

from onnxgpu.ir.dtypes import DType
from onnxgpu.ir.expr import Expr
from onnxgpu.loader.graph import Graph, Node

BufferKind = Literal["input", "output", "constant", "kept", "scratch"]


@dataclass(eq=False)
class Buffer:
    """A block of device memory. A scratch one lives for part of a segment, and a kept one until the run ends."""

    kind: BufferKind
    nbytes: Expr
    key: str = ""  # equal for constants with equal contents; otherwise names the slot that holds it
    array: NDArray[Any] | None = None  # the contents of a constant that no kernel computes


@dataclass(frozen=True)
class Kernel:
    """Source with one entry point, `kernel`, which takes one struct by value."""

    source: str
    family: str
    threads: int
    shared_bytes: int = 0  # dynamic shared memory
    cluster: int = 1  # blocks, along the one-dimensional grid


@dataclass(frozen=True)
class Pointer:
    buffer: Buffer
    is_written: bool = False
    may_move: bool = False  # the kernel is told where in the table the address stands


@dataclass(frozen=True)
class FloatValue:
    value: float


@dataclass(frozen=True)
class SizeBlock:
    """A pointer to these values, as 64-bit integers in the segment's table in device memory."""

    sizes: tuple[Expr, ...]


@dataclass(frozen=True)
class FaultSite:
    """A pointer to the fault record, and the number that stands for this node in it."""

    node: str


@dataclass(frozen=True)
class NextWeights:
    """The address of a later launch's weights, and how many of their bytes to prefetch into L2."""

    buffer: Buffer | None = None
    nbytes: int = 0


@dataclass(frozen=True)
class Im2col:
    lower_corner: tuple[Expr, ...]
    upper_corner: tuple[Expr, ...]
    steps: tuple[int, ...]


@dataclass(frozen=True)
class TensorMap:
    """A recipe for a TMA descriptor. Axes run innermost first; `strides` are bytes and skip the first axis.

    One that can change between runs is passed as a pointer into the table, and any other by value.
    """

    buffer: Buffer
    offset: Expr
    element: str  # "float16", "bfloat16", "tf32", or "uint8" for any byte
    extents: tuple[Expr, ...]
    strides: tuple[Expr, ...]
    box: tuple[int, ...]  # with `im2col`: channels, then pixels
    swizzle: int
    im2col: Im2col | None = None
    may_move: bool = False

    @property
    def expressions(self) -> tuple[Expr, ...]:
        corners = (*self.im2col.lower_corner, *self.im2col.upper_corner) if self.im2col else ()
        return (self.offset, *self.extents, *self.strides, *corners)

    @property
    def is_in_table(self) -> bool:
        return self.may_move or any(x.symbolic for x in self.expressions)


Argument: TypeAlias = Pointer | FloatValue | SizeBlock | FaultSite | NextWeights | TensorMap


@dataclass(eq=False)
class Launch:
    kernel: Kernel
    blocks: Expr  # more blocks than this do no harm, so a graph can be captured for a range of sizes
    arguments: tuple[Argument, ...]  # the fields of the kernel's struct, in order
    detail: str = ""  # the problem and its tile, for people
    flops: Expr | None = None
    nodes: tuple[str, ...] = ()  # the ONNX nodes computed here
    variants: tuple[Launch, ...] = ()  # other ways to do the same, for tuning
    shares: tuple[tuple[Buffer, Expr], ...] = ()  # the bytes that it touches of buffers that it uses only in part

    @property
    def buffers(self) -> list[Buffer]:
        return [argument.buffer for argument in self.arguments if isinstance(argument, Pointer | TensorMap)]

    @property
    def expressions(self) -> list[Expr]:
        """The parts of the launch that may depend on symbols."""
        found = [
            self.blocks,
            *(buffer.nbytes for buffer in self.buffers),
            *(nbytes for _, nbytes in self.shares),
            *([] if self.flops is None else [self.flops]),
        ]
        for x in self.arguments:
            found += x.sizes if isinstance(x, SizeBlock) else x.expressions if isinstance(x, TensorMap) else ()
        return found

    @property
    def written(self) -> list[Buffer]:
        return [x.buffer for x in self.arguments if isinstance(x, Pointer) and x.is_written]


@dataclass(frozen=True)
class Result:
    """A dense, row-major tensor that the host reads. One of strings holds their 64-bit handles.

    An output that an input is donated to has that input's buffer, and its strides.
    """

    name: str
    buffer: Buffer
    dtype: DType
    shape: tuple[Expr, ...]
    elements: tuple[Expr, ...] | None = None  # of a small integer tensor, if they follow from the symbols


def value_name(source: str, offset: int) -> str:
    """Returns the symbol of an element that the host knows."""
    return f"{source}_{offset}"


# Where to find a value: a position in the segment's `outputs`, the name of an input or of an earlier call's result,
# a constant, a sequence of these, or None for an empty optional.
Form: TypeAlias = "int | str | NDArray[Any] | tuple[Form, ...] | None"


@dataclass(frozen=True, eq=False)
class Body:
    """A subgraph as a model of its own. Outer constants are among its constants, and other outer values are inputs."""

    graph: Graph
    captured: tuple[str, ...]  # the last inputs of the graph, and the last operands of the call
    outer_constants: tuple[str, ...]
    free_axes: tuple[tuple[str, int], ...] = ()  # of its inputs, where their sizes are symbols already
    counter: str | None = None  # the input that counts the iterations


@dataclass(frozen=True, eq=False)
class Call:
    """Work that the host directs between two segments. Later ones take its results as they take the model's inputs."""

    node: Node
    results: tuple[str, ...]
    body: Body | None = None
    is_host: bool = False  # computed in Python, with its operands copied to the host


@dataclass(eq=False)
class Segment:
    """Launches that run with no word from the host. A Plan is a tree of these, with a branch for each set of guards.

    A segment that ends at a graph break has a `reason`, and either `reads`, whose elements become the symbols
    `{name}_{offset}`, or a `call`. `forms` are the call's operands, or in the last segment the model's outputs.
    """

    guards: tuple[Expr, ...]
    prologue: tuple[Launch, ...]  # computes constants, once
    launches: tuple[Launch, ...]
    reads: tuple[Result, ...] = ()
    reason: str = ""
    outputs: tuple[Result, ...] = ()
    forms: tuple[Form, ...] = ()
    call: Call | None = None
    kept: dict[int, Any] = field(default_factory=dict)  # where later segments find tensors, by their serial numbers
    numbering: int = 0  # a checksum of the tensors that those numbers count
    free: dict[str, bool] = field(default_factory=dict)  # whether lowering could leave each size or value symbolic
    node_notes: dict[str, str] = field(default_factory=dict)  # why a node needs no launch
    remarks: tuple[str, ...] = ()  # optimisations that did not apply, and why
    successors: list[Segment] = field(default_factory=list)

    @property
    def is_last(self) -> bool:
        return not self.reason

    @property
    def read_symbols(self) -> frozenset[str]:
        """The symbols that its reads give. One graph break may read more at some sizes than at others."""
        counts = {x.name: math.prod(int(size.attr) for size in x.shape) for x in self.reads}
        return frozenset(value_name(name, i) for name, count in counts.items() for i in range(count))

    @property
    def constants(self) -> list[Buffer]:
        """The constant buffers that must stay on the device after the prologue, for its launches or later segments."""
        buffers = [*(x for launch in self.launches for x in launch.buffers), *(x.buffer for x in self.kept.values())]
        return [x for x in buffers if x.kind == "constant"]
