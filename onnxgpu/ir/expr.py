"""The one scalar expression type: immutable, hash-consed, and carrying the range of its values.

Equal expressions are the same object, so `is` and `==` compare structure; `a.eq(b)` builds a comparison.
The operators simplify as they build (see `scalar` and `algebra`).
"""

from __future__ import annotations

import functools
import itertools
import math
import threading
import weakref
import zlib
from typing import TYPE_CHECKING, Any, TypeAlias

from onnxgpu.ir.dtypes import BOOL, INDEX, DType

if TYPE_CHECKING:
    from onnxgpu.ir.sizes import Size

Number: TypeAlias = bool | int | float
Operand: TypeAlias = "Expr | Size | Number"
Bound: TypeAlias = int | float  # a float only when infinite

_NO_VARIABLES: frozenset[Expr] = frozenset()
_MEMORY_OPS = frozenset({"load", "read", "checked"})


class Expr:
    """A node of a scalar expression: an operation, its operands, its type and the range of its values.

    A value of a narrow float type is held in float32, and is rounded where it is stored, cast or compared.
    """

    __slots__ = (
        "__weakref__", "args", "attr", "depth", "dtype", "high", "low", "op", "order", "reads", "symbolic", "variables",
    )  # fmt: skip
    __array_priority__ = 1000  # NumPy scalars defer to the reflected operators

    op: str
    dtype: DType
    args: tuple[Expr, ...]
    attr: Any
    low: Bound
    high: Bound
    depth: int
    variables: frozenset[Expr]  # the loop variables and placeholders under it
    reads: bool  # whether it touches memory
    symbolic: bool  # whether a symbol is under it
    order: tuple[int, int]  # sorts terms alike in every process, so that kernel sources repeat

    @property
    def is_const(self) -> bool:
        return self.op == "const"

    @property
    def is_uniform(self) -> bool:
        """Whether it is made of constants and symbols alone, so that the host can evaluate it."""
        return not self.variables and not self.reads

    @property
    def extent(self) -> Expr:
        """How many values this loop variable takes. A variable of extent 1 is the constant 0."""
        return self.args[0] if self.op == "var" else ONE

    def cast(self, dtype: DType) -> Expr:
        return scalar.cast(self, dtype)

    def widen(self) -> Expr:
        """Returns this value in its compute type, without rounding it to its own type first."""
        return scalar.relabel(self, self.dtype.compute)

    def narrow(self, dtype: DType) -> Expr:
        """Returns this value as `dtype`. Unlike in `cast`, rounding to a narrow float may wait until it is stored."""
        return scalar.relabel(self.cast(dtype.compute), dtype)

    def eq(self, other: Operand) -> Expr:
        return scalar.apply("eq", self, other)

    def ne(self, other: Operand) -> Expr:
        return ~self.eq(other)

    def __add__(self, other: Operand) -> Expr:
        return scalar.apply("add", self, other)

    def __radd__(self, other: Operand) -> Expr:
        return scalar.apply("add", other, self)

    def __sub__(self, other: Operand) -> Expr:
        return scalar.apply("sub", self, other)

    def __rsub__(self, other: Operand) -> Expr:
        return scalar.apply("sub", other, self)

    def __mul__(self, other: Operand) -> Expr:
        return scalar.apply("mul", self, other)

    def __rmul__(self, other: Operand) -> Expr:
        return scalar.apply("mul", other, self)

    def __truediv__(self, other: Operand) -> Expr:
        """Returns the quotient, which for integers is rounded toward zero."""
        return scalar.apply("div", self, other)

    def __rtruediv__(self, other: Operand) -> Expr:
        return scalar.apply("div", other, self)

    def __floordiv__(self, other: Operand) -> Expr:
        """Returns the quotient rounded down. It is meant for indices, and the divisor must be positive."""
        return scalar.apply("floordiv", self, other)

    def __rfloordiv__(self, other: Operand) -> Expr:
        return scalar.apply("floordiv", other, self)

    def __mod__(self, other: Operand) -> Expr:
        """Returns the remainder with the divisor's sign. An index takes a positive divisor."""
        return scalar.apply("mod", self, other)

    def __rmod__(self, other: Operand) -> Expr:
        return scalar.apply("mod", other, self)

    def __neg__(self) -> Expr:
        return scalar.apply("neg", self)

    def __abs__(self) -> Expr:
        return scalar.apply("abs", self)

    def __lt__(self, other: Operand) -> Expr:
        return scalar.apply("lt", self, other)

    def __le__(self, other: Operand) -> Expr:
        return scalar.apply("le", self, other)

    def __gt__(self, other: Operand) -> Expr:
        return scalar.apply("lt", other, self)

    def __ge__(self, other: Operand) -> Expr:
        return scalar.apply("le", other, self)

    def __and__(self, other: Operand) -> Expr:
        return scalar.apply("and", self, other)

    def __or__(self, other: Operand) -> Expr:
        return scalar.apply("or", self, other)

    def __xor__(self, other: Operand) -> Expr:
        return scalar.apply("xor", self, other)

    def __invert__(self) -> Expr:
        return scalar.apply("not", self)

    def __lshift__(self, other: Operand) -> Expr:
        return scalar.apply("shift_left", self, other)

    def __rshift__(self, other: Operand) -> Expr:
        return scalar.apply("shift_right", self, other)

    def __bool__(self) -> bool:
        raise TypeError(f"{self} has no truth value until the kernel runs; use where()")

    def __repr__(self) -> str:
        if self.op in ("const", "var", "symbol", "held"):
            return str(self.attr)
        if self.op == "sum":
            coefficients, offset = self.attr
            parts = [f"{term}" if c == 1 else f"{c}*{term}" for c, term in zip(coefficients, self.args, strict=True)]
            return f"({' + '.join(parts + [str(offset)] * (offset != 0))})"
        if self.op in ("product", "extent"):
            return "*".join(map(repr, self.args))
        return f"{self.op}({', '.join(map(repr, self.args))})"

    def __reduce__(self) -> tuple[Any, ...]:
        return make, (self.op, self.dtype, self.args, self.attr, self.low, self.high)


_interned: weakref.WeakValueDictionary[tuple[Any, ...], Expr] = weakref.WeakValueDictionary()
_interning = threading.RLock()
_serials = itertools.count()


@functools.lru_cache(maxsize=4096)
def _stable_hash(text: str) -> int:
    return zlib.crc32(text.encode())


def make(
    op: str,
    dtype: DType,
    args: tuple[Expr, ...] = (),
    attr: Any = None,
    low: Bound | None = None,
    high: Bound | None = None,
) -> Expr:
    """Returns the node as given, not simplified. The range defaults to all of the type."""
    label = attr.hex() if isinstance(attr, float) else attr  # tells -0.0 from 0.0, and makes NaN equal itself
    # A key that held the operands and the tensor would keep them for a collection after the node. The node holds them.
    key = (op, dtype, low, high, id(attr) if op in ("load", "read") else label, *map(id, args))
    found = _interned.get(key)
    if found is not None:
        return found
    node = Expr()
    node.op, node.dtype, node.args, node.attr = op, dtype, args, attr
    bounded = dtype.is_integer and dtype is not INDEX
    node.low = low if low is not None else dtype.lowest if bounded else -math.inf
    node.high = high if high is not None else dtype.highest if bounded else math.inf
    variables, reads, symbolic, depth = _NO_VARIABLES, op in _MEMORY_OPS, op == "symbol", 0
    detail = _stable_hash(label) if isinstance(label, str) else hash(label) if op in ("const", "sum") else 0
    fingerprint = hash((_stable_hash(op), detail))
    for arg in args:
        if arg.variables is not variables and not arg.variables <= variables:
            variables = variables | arg.variables if variables else arg.variables
        if arg.depth >= depth:
            depth = arg.depth + 1
        reads, symbolic = reads or arg.reads, symbolic or arg.symbolic
        fingerprint = hash((fingerprint, arg.order[0]))
    node.variables = variables | {node} if op in ("var", "held") else variables
    node.reads, node.symbolic, node.depth, node.order = reads, symbolic, depth, (fingerprint, next(_serials))
    with _interning:
        return _interned.setdefault(key, node)


@functools.lru_cache(maxsize=8192)
def index(value: int) -> Expr:
    return make("const", INDEX, (), value, value, value)


def variable(name: str, extent: Expr) -> Expr:
    """Returns a loop variable that runs from 0 to `extent` - 1."""
    return ZERO if extent.high <= 1 else make("var", INDEX, (extent,), name, 0, extent.high - 1)


def symbol(name: str, dtype: DType = INDEX, low: Bound | None = None, high: Bound | None = None) -> Expr:
    """Returns a number that the host knows when the plan runs. Symbols of one name have one value."""
    return make("symbol", dtype, (), name, low, high)


def held(name: str, dtype: DType, *depends_on: Expr) -> Expr:
    """Returns a placeholder for a value that the surrounding kernel holds, such as an accumulator."""
    return make("held", dtype, depends_on, name)


ZERO, ONE = index(0), index(1)
TRUE, FALSE = make("const", BOOL, (), True), make("const", BOOL, (), False)

from onnxgpu.ir import scalar  # noqa: E402  (the operators above build through it)
