"""A Plan as JSON: one table of values, in which each row refers to earlier rows by number.

A row is a plain JSON value, or a list of a tag and such numbers. The last row is the whole. Weights and nodes of the
model are not written; they appear as positions in a list of `parts` that both sides have.
"""

from __future__ import annotations

import base64
import dataclasses
import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxgpu.ir import dtypes
from onnxgpu.ir.dtypes import DType
from onnxgpu.ir.expr import Expr, make
from onnxgpu.loader.graph import Graph, Node, ValueInfo
from onnxgpu.plan import data

VERSION = 1
MOST_ARRAY_BYTES = 16 << 20  # in all, of arrays that are not among the parts, unless a codec is told otherwise

_PLAN_CLASSES = [x for x in vars(data).values() if isinstance(x, type) and dataclasses.is_dataclass(x)]
_COLLECTIONS: dict[type, str] = {tuple: "tuple", list: "list", frozenset: "set", dict: "dict"}


class CodecError(Exception):
    """A value that cannot be written, or a text that is not a plan of this version."""


class Codec:
    """Encodes and decodes plans. Decoding builds nothing but the Plan's dataclasses and `classes`."""

    def __init__(
        self, parts: Sequence[object], classes: Iterable[type] = (), most_array_bytes: int | None = MOST_ARRAY_BYTES
    ) -> None:
        self._array_budget = math.inf if most_array_bytes is None else most_array_bytes
        self._positions = {id(part): position for position, part in enumerate(parts)}
        known = (*_PLAN_CLASSES, Graph, Node, ValueInfo, *classes)
        self._fields = {kind: [field.name for field in dataclasses.fields(kind) if field.init] for kind in known}
        self._builders: dict[str, Callable[..., Any]] = {
            "part": parts.__getitem__,
            "tuple": lambda *items: items,
            "list": lambda *items: list(items),
            "set": lambda *items: frozenset(items),
            "dict": lambda *items: dict(zip(items[::2], items[1::2], strict=True)),
            "dtype": dtypes.from_name,
            "array": _array,
            "expr": _expression,
            **{kind.__name__: kind for kind in known},
        }

    def encode(self, value: object) -> str:
        table = _Table(self._positions, self._fields, self._array_budget)
        table.add([value])  # a list is never shared, so it is the last row
        return json.dumps([VERSION, table.rows], separators=(",", ":"))

    def decode(self, text: str | bytes) -> Any:
        values: list[Any] = []
        earlier, builders = values.__getitem__, self._builders
        try:
            version, rows = json.loads(text)
            if version != VERSION:
                raise CodecError(f"the plan has format {version}, and this onnxgpu reads {VERSION}")
            rows.reverse()
            while rows:
                row = rows.pop()  # freeing each row offsets its value in the garbage collector's count
                values.append(builders[row[0]](*map(earlier, row[1:])) if type(row) is list else row)
            return values[-1][0]
        except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
            raise CodecError(f"the plan is damaged: {error!r}") from None


def _array(dtype: DType, shape: tuple[int, ...], contents: Any) -> NDArray[Any]:
    if dtype is dtypes.STRING:
        return np.array(contents, object).reshape(shape)
    return np.frombuffer(base64.b64decode(contents), dtype.numpy).reshape(shape)


def _expression(op: str, dtype: DType, args: tuple[Expr, ...], attr: Any, *bounds: Any) -> Expr:
    if op == "sum" and not all(type(x) is int for x in (*attr[0], attr[1])):  # these get compiled to Python
        raise ValueError("a sum's coefficients are not integers")
    return make(op, dtype, args, attr, *bounds)


class _Table:
    def __init__(self, positions: dict[int, int], fields: dict[type, list[str]], array_budget: float) -> None:
        self.rows: list[Any] = []
        self._positions, self._fields, self._array_budget = positions, fields, array_budget
        self._by_identity: dict[int, tuple[int, object]] = {}  # holding the object keeps its id its own
        self._by_content: dict[Any, int] = {}

    def add(self, whole: Any) -> None:
        """Adds the rows of a value and its parts. It does not recurse, since a plan nests once for each graph break."""
        stack: list[tuple[Any, list[Any], Iterator[Any]]] = [(None, [], iter([whole]))]
        while True:
            owner, row, items = stack[-1]
            for item in items:
                if (number := self._number_of(item)) is None:
                    tag, parts = self._taken_apart(item)
                    stack.append((item, [tag], iter(parts)))
                    break
                row.append(number)
            else:
                stack.pop()
                if not stack:
                    return
                stack[-1][1].append(self._add_row(owner, row))

    def _number_of(self, value: Any) -> int | None:
        """Returns the number of the value's row, or None for a compound value that has none yet."""
        value = value.item() if isinstance(value, np.generic) else value
        if value is None or type(value) in (bool, int, float, str):
            return self._shared((type(value), value.hex() if isinstance(value, float) else value), value)
        return self._by_identity[id(value)][0] if id(value) in self._by_identity else None

    def _add_row(self, value: Any, row: list[Any]) -> int:
        if isinstance(value, tuple | frozenset | Expr) or _is_immutable_record(value):
            number = self._shared(tuple(row), row)
        else:
            number = len(self.rows)
            self.rows.append(row)
        self._by_identity[id(value)] = number, value
        return number

    def _shared(self, content: Any, row: Any) -> int:
        if (number := self._by_content.setdefault(content, len(self.rows))) == len(self.rows):
            self.rows.append(row)
        return number

    def _taken_apart(self, value: Any) -> tuple[str, Iterable[Any]]:
        kind = type(value)
        if id(value) in self._positions:
            return "part", [self._positions[id(value)]]
        if kind is Expr:
            # Expressions are interned by how they were made, and most are made with no range.
            is_plain = make(value.op, value.dtype, value.args, value.attr) is value
            return "expr", (
                value.op,
                value.dtype,
                value.args,
                value.attr,
                *(() if is_plain else (value.low, value.high)),
            )
        if kind is DType:
            return "dtype", [value.name]
        if kind in self._fields:
            return kind.__name__, [getattr(value, name) for name in self._fields[kind]]
        if kind in _COLLECTIONS:
            return _COLLECTIONS[kind], [x for pair in value.items() for x in pair] if kind is dict else value
        if not isinstance(value, np.ndarray):
            raise CodecError(f"a plan with a {kind.__name__} in it cannot be written")
        self._array_budget -= value.nbytes
        if self._array_budget < 0:
            raise CodecError("the plan holds too many bytes of arrays that are derived from the weights")
        dtype = dtypes.from_numpy(value.dtype)
        contents = value.ravel().tolist() if dtype is dtypes.STRING else base64.b64encode(value.tobytes()).decode()
        return "array", (dtype, value.shape, contents)


def _is_immutable_record(value: object) -> bool:
    parameters = getattr(value, "__dataclass_params__", None)
    return parameters is not None and parameters.frozen and parameters.eq
