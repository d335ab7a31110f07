"""Assembles one kernel: its arguments, its sizes, and statements rendered from expressions."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections import ChainMap
from collections.abc import Iterator, Mapping

from onnxgpu.codegen import cpp
from onnxgpu.codegen.group import CodegenContext, Storage
from onnxgpu.ir.dtypes import FLOAT32, INDEX, INT8, INT64, UINT8
from onnxgpu.ir.expr import TRUE, Expr, index, make
from onnxgpu.ir.folding import STEPWISE
from onnxgpu.ir.traverse import index_ranges, walk
from onnxgpu.plan.data import (
    Argument,
    FaultSite,
    FloatValue,
    Kernel,
    Launch,
    NextWeights,
    Pointer,
    SizeBlock,
    TensorMap,
)

PARAMETERS = "const Arguments& p, const Sizes& s"
_NARROW_INDEX_LIMIT = 2**31 - 2**20  # leaves room for a kernel's own rounding up to whole blocks
# Bits by which a symbol may grow: one that is now 1 or 2, as a batch often is, and any other.
_SLACKS = ((12, 12), (8, 8), (4, 8), (2, 6), (2, 4), (1, 2), (0, 0))


class KernelWriter:
    """The source and arguments of one kernel. Source holds no names or addresses, so equal layers share a binary."""

    def __init__(self, context: CodegenContext) -> None:
        self.context = context
        self.text = Block(self)
        self._pointers: dict[Storage, str] = {}
        self._written: set[Storage] = set()
        self._floats: dict[Expr, str] = {}
        self._sizes: dict[Expr, str] = {}
        self._sites: dict[str, str] = {}
        self._maps: dict[str, TensorMap] = {}
        self._prefetches = False
        self._accessors: list[str] = []
        self._rendered: dict[Expr, None] = {}
        self._counter = itertools.count()

    def fresh(self, prefix: str) -> str:
        return f"{prefix}{next(self._counter)}"

    def pointer(self, storage: Storage, *, is_written: bool = False) -> str:
        if is_written:
            self._written.add(storage)
        name = self._pointers.setdefault(storage, f"buffer{len(self._pointers)}")
        return f"s.{name}" if self.context.may_move(storage.buffer) or storage.moves_pointer else f"p.{name}"

    def define_pointer(self, name: str, storage: Storage, *, is_written: bool) -> None:
        """Lets a template ask for `name(p)`."""
        self.allow_for(storage.buffer.nbytes)
        pointer = self.pointer(storage, is_written=is_written)
        self.text.line(f"DEVICE auto {name}(const Arguments& p) {{ const Sizes s(p); return {pointer}; }}")

    def float_argument(self, x: Expr) -> str:
        return "p." + self._floats.setdefault(x, f"value{len(self._floats)}")

    def size(self, x: Expr) -> str:
        """Returns the text for a uniform index: a literal, or a value that the host works out."""
        self.allow_for(x)
        if x.is_const:
            return cpp.constant(x.attr, INDEX)
        return "s." + self._sizes.setdefault(x, f"size{len(self._sizes)}")

    def reciprocal(self, x: Expr) -> str:
        return "s." + self._sizes.setdefault(make("reciprocal", INT64, (x,)), f"reciprocal{len(self._sizes)}")

    def symbol(self, x: Expr) -> str:
        """Returns an integer symbol that is no index, such as a timestamp, in its own type."""
        return f"{cpp.value_type(x.dtype)}(s.{self._sizes.setdefault(x.cast(INT64), f'number{len(self._sizes)}')})"

    def fault_site(self, node: str) -> str:
        return "p." + self._sites.setdefault(node, f"site{len(self._sites)}")

    def tensor_map(self, name: str, recipe: TensorMap) -> None:
        self._maps[name] = dataclasses.replace(recipe, may_move=self.context.may_move(recipe.buffer))

    def next_weights(self) -> str:
        """Returns an argument that the planner fills in, once it knows which launch follows."""
        self._prefetches = True
        return "p.next_weights"

    def define_sizes(self, **sizes: Expr) -> None:
        """Lets a template ask for `s.name()`."""
        for name, x in sizes.items():
            self._accessors.append(f"  DEVICE Index {name}() const {{ return {self.size(x).removeprefix('s.')}; }}")

    def define_constants(self, **constants: int | bool) -> None:
        for name, value in constants.items():
            kind = "bool" if isinstance(value, bool) else "int"
            self.text.line(f"constexpr {kind} {name} = {str(value).lower()};")

    def allow_for(self, x: Expr) -> None:
        """Makes the index type wide enough for this."""
        self._rendered[x] = None

    def _fits_narrow_indices(self) -> bool:
        """Returns whether every index fits 32 bits. It guards the loosest of a few bounds on the symbols that do."""
        assumptions = self.context.assumptions
        symbolic = [x for x in self._rendered if x.symbolic]
        leaves = [
            x.cast(INDEX)
            for x in walk(symbolic, lambda x: x.symbolic)
            if x.dtype.is_integer and (x.op == "symbol" or (x.op == "cast" and x.is_uniform and not x.attr))
        ]
        if leaves and assumptions.is_general:
            return False
        for slack in _SLACKS if leaves else _SLACKS[-1:]:

            def greatest(x: Expr, slack: tuple[int, int] = slack) -> int:
                value = abs(assumptions.evaluate.integer(x))
                return 1 << (value.bit_length() + slack[value > 2])

            if all(max(-low, high) < _NARROW_INDEX_LIMIT for low, high in index_ranges(self._rendered, greatest)):
                return all(assumptions.holds((x <= greatest(x)) & (x >= -greatest(x))) for x in leaves)
        return False

    def _pointee(self, storage: Storage) -> str:
        return ("" if storage in self._written else "const ") + cpp.storage_type(storage.dtype)

    def _table_words(self) -> list[Expr]:
        """Returns the kernel's words in the table: its sizes, and then where tensors start within shared buffers."""
        return [*self._sizes, *(x.pointer_start for x in self._pointers if x.moves_pointer)]

    def _from_table(self) -> list[tuple[str, str, str]]:
        """Returns the type, name and source of each value that the kernel loads before it waits for its inputs."""
        values = [(cpp.value_type(x.dtype), name, f"p.sizes[{i}]") for i, (x, name) in enumerate(self._sizes.items())]
        words = itertools.count(len(values))
        for storage, name in self._pointers.items():
            pointee, may_move = self._pointee(storage), self.context.may_move(storage.buffer)
            start = f" + p.sizes[{next(words)}]" if storage.moves_pointer else ""
            if may_move or start:
                address = f"address_in<{pointee}>(p.{name})" if may_move else f"p.{name}"
                values.append((f"{pointee}*", name, address + start))
        return values

    def _fields(self) -> list[tuple[str, Argument]]:
        """Returns the arguments' declarations, the most strictly aligned first, so that the struct has no gaps."""
        maps = sorted(self._maps.items(), key=lambda item: item[1].is_in_table)
        fields: list[tuple[str, Argument]] = [
            (f"const TensorMap* {name}" if recipe.is_in_table else f"TensorMap {name}", recipe) for name, recipe in maps
        ]
        for storage, name in self._pointers.items():
            may_move = self.context.may_move(storage.buffer)
            declaration = f"{'const uint64' if may_move else self._pointee(storage)}* {name}"
            fields.append((declaration, Pointer(storage.buffer, storage in self._written, may_move)))
        fields += [("const int64* sizes", SizeBlock(tuple(words)))] if (words := self._table_words()) else []
        fields += [("NextWeights next_weights", NextWeights())] * self._prefetches
        fields += [(f"FaultSite {name}", FaultSite(node)) for node, name in self._sites.items()]
        return fields + [(f"float {name}", FloatValue(x.attr)) for x, name in self._floats.items()]

    def launch(
        self,
        family: str,
        blocks: Expr,
        threads: int,
        *,
        header: str = "scalar.cuh",
        synchronises: bool = False,
        shared_bytes: int = 0,
        cluster: int = 1,
        detail: str = "",
        flops: Expr | None = None,
    ) -> Launch:
        """Returns the launch of what has been written. `synchronises` says that it has barriers or shuffles."""
        self.allow_for(index(threads))
        fields, from_table = self._fields(), self._from_table()
        loads = ", ".join(f"{name}({source})" for _, name, source in from_table)
        lines = [
            *["#define SYNCHRONISES"] * synchronises,
            f'#include "{header}"',
            f"using Index = {'int32' if self._fits_narrow_indices() else 'int64'};",
            "struct Arguments {",
            *(f"  {declaration};" for declaration, _ in fields),
            "};",
            "struct Sizes {",
            *(f"  {kind} {name};" for kind, name, _ in from_table),
            f"  DEVICE Sizes(const Arguments& p){' : ' if loads else ''}{loads} {{}}",
            *self._accessors,
            "};",
            *self.text.lines,
            "",
        ]
        kernel = Kernel("\n".join(lines), family, threads, shared_bytes, cluster)
        return Launch(kernel, blocks, tuple(argument for _, argument in fields), detail, flops)


class Block:
    """The statements of one C++ scope. An expression is computed once, and is then known in nested scopes too."""

    def __init__(self, writer: KernelWriter, parent: Block | None = None) -> None:
        self.writer = writer
        self.lines: list[str] = parent.lines if parent else []
        self._indent: str = parent._indent + "  " if parent else ""
        self._names: ChainMap[Expr, str] = parent._names.new_child() if parent else ChainMap()
        # By name, for variables and placeholders; "{lane}" in the text stands for the lane that is meant.
        self.bound: ChainMap[str, str] = parent.bound.new_child() if parent else ChainMap()
        self.fetched: ChainMap[Expr, str] = parent.fetched.new_child() if parent else ChainMap()

    def line(self, text: str) -> None:
        self.lines.append(text if text.startswith("#") else self._indent + text)

    @contextlib.contextmanager
    def nested(self, header: str, bound: Mapping[str, str] | None = None, end: str = "}") -> Iterator[Block]:
        self.line(f"{header} {{".lstrip())
        inner = Block(self.writer, self)
        inner.bound.update(bound or {})
        yield inner
        self.line(end)

    def value(self, x: Expr) -> str:
        """Returns a name or a literal for the expression, after writing any statements that it needs."""
        name = self._names.get(x)
        if name is None:
            if x.dtype is INDEX:
                self.writer.allow_for(x)
            name = self._leaf(x)
            if name is None:
                text, name = self._operation(x), self.writer.fresh("t")
                self.line(f"const {cpp.value_type(x.dtype)} {name} = {text};")
            self._names[x] = name
        return name

    def remember(self, x: Expr, text: str) -> None:
        self._names[x] = text

    def address(self, storage: Storage, offset: Expr, *, is_written: bool = False) -> str:
        return f"{self.writer.pointer(storage, is_written=is_written)} + {self.value(offset)}"

    def load(self, read: Expr, offset: Expr, count: int) -> str:
        mask = "" if read.args[0] is TRUE else f", {self.value(read.args[0])}"
        return f"load<{count}>({self.address(read.attr, offset)}{mask})"

    def _leaf(self, x: Expr) -> str | None:
        if x.is_const:
            return cpp.constant(x.attr, x.dtype) if cpp.is_plain_float(x) else self.writer.float_argument(x)
        if x.is_uniform and x.dtype is INDEX:
            return self.writer.size(x)
        if x.op == "symbol":
            return self.writer.symbol(x)
        if x.op in ("var", "held"):
            return self.bound.get(x.attr, x.attr).replace("{lane}", _lane_of(x))
        return self.value(x.args[0]) if x.op == "relabel" else None

    def _operation(self, x: Expr) -> str:
        if x.op == "read":
            return f"{self.fetched[x]}[{_lane_of(x)}]" if x in self.fetched else f"{self.load(x, x.args[1], 1)}[0]"
        if x.op == "cast" and x.dtype is FLOAT32 and x.args[0].dtype in (INT8, UINT8) and x.args[0] in self.fetched:
            return f"lane_as_float({self.fetched[x.args[0]]}, {_lane_of(x)})"
        args = [self.value(arg) for arg in x.args]
        if x.op == "checked":
            return f"checked({', '.join(args)}, {self.writer.fault_site(x.attr)})"
        if x.op in ("floordiv", "mod") and x.dtype is INDEX:
            dividend, divisor = x.args
            if divisor.is_uniform and divisor.symbolic and dividend.low >= 0:
                quotient = f"divide_by_size<Index>({args[0]}, {args[1]}, {self.writer.reciprocal(divisor)})"
                return quotient if x.op == "floordiv" else f"{args[0]} - {quotient} * {args[1]}"
        if x.op in STEPWISE:
            args = [cpp.rounded(arg, text) for arg, text in zip(x.args, args, strict=True)]
        return cpp.operation(x, args)


def _lane_of(x: Expr) -> str:
    return "lane" if any(variable.attr == "lane" for variable in x.variables) else "0"
