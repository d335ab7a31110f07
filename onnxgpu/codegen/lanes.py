"""Lets one thread handle several adjacent elements, so that its memory accesses are up to 16 bytes wide."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence

from onnxgpu.codegen import cpp
from onnxgpu.codegen.group import Store, reads_in
from onnxgpu.codegen.writer import Block
from onnxgpu.ir import algebra
from onnxgpu.ir.expr import ONE, TRUE, Expr, index, variable
from onnxgpu.ir.traverse import walk

MOST_LANES = 8


def widest(extent: Expr, itemsize: int) -> int:
    """Returns the most lanes that divide the extent and fit one access."""
    return math.gcd(algebra.content(extent), max(1, min(MOST_LANES, 16 // itemsize)))


def _saturates(store: Store) -> bool:
    return store.value.op == "saturate" and store.value.dtype is store.storage.dtype


class Lanes:
    """The `count` adjacent elements that one thread handles, which together are a vector."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.variable = variable("lane", index(count))

    def spread(self, name: str, extent: Expr) -> tuple[Expr, Expr]:
        """Returns a variable that counts vectors along an extent, and the element that it and the lane stand for."""
        vectors = algebra.exact_quotient(extent, index(self.count))
        if vectors is None:
            vectors = algebra.wrap((algebra.unwrap(extent) + (self.count - 1)) // self.count, positive=True)
        vector = variable(name, vectors)
        return vector, vector * self.count + self.variable

    def vary(self, x: Expr) -> bool:
        """Returns whether the lanes differ in this expression."""
        return self.variable in x.variables

    def start_of(self, offset: Expr) -> Expr | None:
        """Returns lane 0's offset, if the lanes are adjacent and aligned in memory."""
        start = offset - self.variable
        return None if self.vary(start) or algebra.content(start) % self.count else start

    def access(self, read: Expr, is_ragged: bool = False) -> tuple[Expr, int] | None:
        """Returns the offset and width of the one access that serves all lanes, if there is one."""
        if not self.vary(read):
            return read.args[1], 1
        start = None if is_ragged or self.vary(read.args[0]) else self.start_of(read.args[1])
        return None if start is None else (start, self.count)

    def fetchable(self, values: Iterable[Expr], is_ragged: bool = False) -> list[Expr]:
        """Returns the reads that take one access each, and so can be issued early."""
        return [
            read
            for read in reads_in(values)
            if self.access(read, is_ragged) and not any(x.op == "held" for x in read.variables)
        ]

    def packed_type(self, read: Expr) -> str:
        return f"Packed<{cpp.storage_type(read.attr.dtype)}, {self.count if self.vary(read) else 1}>"

    def packed_bytes(self, read: Expr) -> int:
        return max(4, int(read.attr.dtype.itemsize) * (self.count if self.vary(read) else 1))

    def fetch(self, block: Block, read: Expr) -> str:
        access = self.access(read)
        assert access is not None
        return block.load(read, *access)

    def _fetch_all(self, block: Block, reads: Sequence[Expr]) -> list[str]:
        return [self.fetch(block, read) for read in reads]

    def define_fetch(self, text: Block, kind: str, parameters: str, reads: Sequence[Expr]) -> dict[Expr, str]:
        """Writes `KindValues fetch_kinds(...)`, and returns the reads' names in a variable `kinds` of that type."""
        fields = " ".join(f"{self.packed_type(read)} item{i};" for i, read in enumerate(reads))
        text.line(f"struct {kind}Values {{ {fields} }};")
        with text.nested(f"DEVICE {kind}Values fetch_{kind.lower()}s({parameters})") as body:
            body.line(f"return {{{', '.join(self._fetch_all(body, reads))}}};")
        return {read: f"{kind.lower()}s.item{i}" for i, read in enumerate(reads)}

    @contextlib.contextmanager
    def loop(self, block: Block, values: Sequence[Expr], is_inside: Expr = TRUE) -> Iterator[Block]:
        """Yields the scope for one lane, after all that the lanes share. Lanes where `is_inside` fails do nothing."""
        for x in (*values, is_inside):
            if not self.vary(x):
                block.value(x)
        for x in walk((*values, is_inside), lambda x: self.vary(x) and x.op not in ("var", "held")):
            if x.op == "read" and x not in block.fetched and self.access(x, is_inside is not TRUE):
                text, name = self.fetch(block, x), block.writer.fresh("v")
                block.line(f"const auto {name} = {text};")
                block.fetched[x] = name
        for x in walk((*values, is_inside), lambda x: self.vary(x) and x not in block.fetched and x.op != "held"):
            for arg in x.args if x.op != "var" else ():
                if not self.vary(arg):
                    block.value(arg)
        block.line("#pragma unroll")
        with block.nested(f"for (int lane = 0; lane < {self.count}; ++lane)") as inner:
            if is_inside is not TRUE:
                inner.line(f"if (!{inner.value(is_inside)}) continue;")
            yield inner

    def store(self, block: Block, stores: Sequence[Store], is_inside: Expr = TRUE) -> None:
        """Writes the stores, each as one access if its lanes are adjacent."""
        starts = [self.start_of(store.offset) if is_inside is TRUE else None for store in stores]
        names = [block.writer.fresh("out") for _ in stores]
        # A GPU converts floats to bytes in pairs, so that is left to the store.
        values = [x.value.args[0] if _saturates(x) else x.value for x in stores]
        functions = ["store_saturated" if _saturates(x) else "store" for x in stores]
        for value, name in zip(values, names, strict=True):
            block.line(f"{cpp.value_type(value.dtype)} {name}[{self.count}];")
        scattered = [store.offset for store, start in zip(stores, starts, strict=True) if start is None]
        with self.loop(block, [*values, *scattered], is_inside) as inner:
            for store, start, name, value, function in zip(stores, starts, names, values, functions, strict=True):
                inner.line(f"{name}[lane] = {inner.value(value)};")
                if start is None:
                    address = inner.address(store.storage, store.offset, is_written=True)
                    inner.line(f"{function}<1>({address}, {name} + lane);")
        for store, start, name, function in zip(stores, starts, names, functions, strict=True):
            if start is not None:
                block.line(f"{function}<{self.count}>({block.address(store.storage, start, is_written=True)}, {name});")


class PairLanes(Lanes):
    """Lanes that stand for a pair of adjacent elements each. What has an element for both still moves in one access."""

    def _alternating(self, offset: Expr) -> tuple[Expr, int] | None:
        """Returns the aligned start and the side, if the offset is that of every other element from there."""
        rest = offset - self.variable * 2
        side = algebra.terms_of(rest).get(ONE, 0) % 2
        is_aligned = self.vary(offset) and not self.vary(rest) and algebra.content(rest - side) % (2 * self.count) == 0
        return (rest - side, side) if is_aligned else None

    def access(self, read: Expr, is_ragged: bool = False) -> tuple[Expr, int] | None:
        found = None if is_ragged or self.vary(read.args[0]) else self._alternating(read.args[1])
        return super().access(read, is_ragged) if found is None else (found[0], 2 * self.count)

    def packed_type(self, read: Expr) -> str:
        if (found := self._alternating(read.args[1])) is None:
            return super().packed_type(read)
        return f"EveryOther<{cpp.storage_type(read.attr.dtype)}, {self.count}, {found[1]}>"

    def fetch(self, block: Block, read: Expr) -> str:
        text = super().fetch(block, read)
        return text if self._alternating(read.args[1]) is None else f"{self.packed_type(read)}{{{text}}}"

    def _fetch_all(self, block: Block, reads: Sequence[Expr]) -> list[str]:
        """A masked load that serves both sides is made once, which the compiler does not see to."""
        texts, names = super()._fetch_all(block, reads), dict[str, str]()
        for i, read in enumerate(reads):
            if read.args[0] is not TRUE and self._alternating(read.args[1]):
                if (load := super().fetch(block, read)) not in names:
                    names[load] = block.writer.fresh("both")
                    block.line(f"const auto {names[load]} = {load};")
                texts[i] = texts[i].replace(load, names[load])
        return texts

    def store(self, block: Block, stores: Sequence[Store], is_inside: Expr = TRUE) -> None:
        sides = {(x.storage, *found): x for x in stores if (found := self._alternating(x.offset))}
        woven = {
            (storage, start): (x, sides[storage, start, 1])
            for (storage, start, side), x in sides.items()
            if side == 0 and (storage, start, 1) in sides
        }
        for (storage, start), pair in woven.items():
            name = block.writer.fresh("out")
            block.line(f"{cpp.value_type(pair[0].value.dtype)} {name}[{2 * self.count}];")
            with self.loop(block, [x.value for x in pair]) as inner:
                for side, each in enumerate(pair):
                    inner.line(f"{name}[2 * lane + {side}] = {inner.value(each.value)};")
            block.line(f"store<{2 * self.count}>({block.address(storage, start, is_written=True)}, {name});")
        if others := [x for x in stores if not any(x in pair for pair in woven.values())]:
            super().store(block, others, is_inside)
