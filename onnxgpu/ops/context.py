"""What an operator can ask of the lowering that calls it: its node, and values that it needs now."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from onnxgpu.errors import ModelError
from onnxgpu.ir import scalar
from onnxgpu.ir.dtypes import BOOL
from onnxgpu.ir.expr import TRUE, Expr
from onnxgpu.ir.sizes import Assumptions, Dim
from onnxgpu.ir.tensor import Tensor
from onnxgpu.loader import Graph, Node
from onnxgpu.ops.items import Items
from onnxgpu.plan.data import Body
from onnxgpu.plan.options import Options

T = TypeVar("T")


@dataclass(frozen=True)
class Strings:
    """A tensor of strings. The device sees 64-bit handles, which are equal where the strings are; "" is 0."""

    handles: Tensor


@dataclass(frozen=True)
class Held:
    """A sequence or a map that the host holds during a run. No plan depends on what is in it."""

    name: str


# An optional is its value, or None, as an omitted input is.
Value: TypeAlias = "Tensor | Strings | Held | Items[Value] | None"
Integers: TypeAlias = Tensor | Sequence[int]  # many operands were attributes in older opsets


class Tracer(Protocol):
    assumptions: Assumptions
    options: Options

    @property
    def node(self) -> Node: ...

    @property
    def origin(self) -> str: ...

    def elements(self, tensor: Tensor, keep: Sequence[Tensor] = ()) -> tuple[Expr, ...]:
        """Returns the elements as uniform expressions. If only the device can compute them, this is a graph break.

        `keep` names the operator's own tensors that it goes on to use, so that they are not computed twice.
        """

    def size(self, x: Expr) -> Dim: ...

    def subgraph(self, graph: Graph, inputs: Sequence[Value], *, is_function_body: bool = False) -> list[Value]: ...

    def value(self, name: str) -> Value: ...

    def readers(self, name: str) -> list[Node] | None:
        """Returns the nodes that use one of this node's results, or None if it is an output of its graph."""

    def handles(self, strings: NDArray[Any]) -> NDArray[np.int64]:
        """Returns the handles of strings that the model itself holds, which are the same at every run."""

    def call(
        self, operands: Sequence[Value], count: int, *, body: Body | None = None, is_host: bool = False
    ) -> tuple[Value, ...]:
        """Breaks the graph, and has this node's routine in `executor/calls/` make `count` results during the run."""

    def end_segment(self, tensors: Sequence[Tensor], reason: str) -> None:
        """Breaks the graph once these tensors are computed. Nothing is read back."""

    def shared(self, key: Hashable, make: Callable[[], T]) -> T:
        """Returns what an earlier node has made under this key, or else makes it. So layers compute it once."""

    def random_state(self) -> tuple[Tensor, int]:
        """The seed and the count of runs, as two uint64 on the device; and how often this node has asked before."""


_tracer: ContextVar[Tracer] = ContextVar("tracer")


@contextlib.contextmanager
def tracing(active: Tracer) -> Iterator[None]:
    token = _tracer.set(active)
    try:
        yield
    finally:
        _tracer.reset(token)


def tracer() -> Tracer:
    return _tracer.get()


def opset() -> int:
    return tracer().node.opset


def wants_output(position: int) -> bool:
    outputs = tracer().node.outputs
    return position < len(outputs) and bool(outputs[position])


def tensors_in(values: Iterable[Value]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, Strings):
            yield value.handles
        elif isinstance(value, Items):
            yield from tensors_in(value)


def tensor_of(value: Value) -> Tensor:
    """The tensor itself, or the handles of one of strings."""
    if not isinstance(value, Tensor | Strings):
        raise ModelError(f"it takes a tensor where it is given {'no value' if value is None else 'a sequence'}")
    return value.handles if isinstance(value, Strings) else value


def moved(value: Value, move: Callable[[Tensor], Tensor]) -> Tensor | Strings:
    """Applies a data movement to a tensor of numbers, or to the handles of one of strings."""
    result = move(tensor_of(value))
    return Strings(result) if isinstance(value, Strings) else result


def sizes(operand: Integers, keep: Sequence[Tensor] = ()) -> list[Dim]:
    """The elements as sizes, which may be symbolic."""
    if not isinstance(operand, Tensor):
        return list(operand)
    return [tracer().size(x) for x in tracer().elements(operand, keep)]


def integers(operand: Integers) -> list[int]:
    """Returns the elements as plain integers. The plan is guarded on them, so other values need another."""
    if not isinstance(operand, Tensor):
        return list(operand)
    return [int(tracer().assumptions.pin(x).attr) for x in tracer().elements(operand)]


def floats(operand: Tensor | Sequence[float]) -> list[float]:
    if not isinstance(operand, Tensor):
        return list(operand)
    return [float(tracer().assumptions.pin(x).attr) for x in tracer().elements(operand)]


def truth(condition: Tensor) -> bool:
    """Returns a condition's value, and guards the plan on it."""
    if condition.size != 1:
        raise ModelError(f"a condition must have one element, not the shape {list(condition.shape)}")
    return tracer().assumptions.holds(tracer().elements(condition)[0].cast(BOOL))


def only_element(x: Tensor) -> Expr:
    """The value of a tensor that stands for a scalar, whatever its rank."""
    if x.size != 1:
        raise ModelError(f"expected one value but got the shape {list(x.shape)}")
    return x[(0,) * x.rank]


def checked_index(position: Expr, bound: Dim, mask: Expr = TRUE) -> Expr:
    """Returns a bounds-checked index, counted from the end if negative. Out of range, the run fails at this node."""
    return scalar.checked(position, scalar.to_expr(bound), tracer().origin, mask)


def axis_of(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ModelError(f"axis {axis} is out of range for a tensor of rank {rank}")
    return axis % rank


def distinct_axes(axes: Integers, rank: int) -> list[int]:
    """Returns a set of axes, in which a repeat changes nothing."""
    return list(dict.fromkeys(axis_of(axis, rank) for axis in integers(axes)))


def axes_of(axes: Integers, rank: int) -> list[int]:
    resolved = [axis_of(axis, rank) for axis in integers(axes)]
    if len(set(resolved)) < len(resolved):
        raise ModelError(f"the axes {resolved} repeat")
    return resolved
