"""The segments that have been planned ahead, in the cache: an entry for each, and an index with their guards."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import zlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from onnxgpu import cache
from onnxgpu.ir.expr import Expr
from onnxgpu.loader import Graph
from onnxgpu.plan.codec import CodecError
from onnxgpu.plan.data import Segment, value_name
from onnxgpu.planner.store import codec_for

GENERAL = " in general"  # ends the situation of a general plan


@dataclasses.dataclass(frozen=True, eq=False)
class Heading:
    """A segment's line in the index: where it stands in a Plan, and which runs it serves."""

    name: str  # of its entry in the cache
    previous: str  # the name of the segment before it, if any
    situation: str  # the names, types and ranks of the inputs
    free: frozenset[str]  # the symbols that its planner could leave symbolic
    read_inputs: frozenset[str]  # whose values the guards may ask for
    guards: tuple[Expr, ...]
    reason: str  # why it reads values back, if it does
    read_symbols: frozenset[str]  # the names of those values
    formulas: tuple[tuple[str, Expr], ...]  # for those of them that follow from other symbols
    kernels: tuple[str, ...] = ()  # their entries in the cache, once they are compiled


class Packed(NamedTuple):
    """A segment as it passes between processes."""

    heading: Heading
    contents: bytes
    sources: tuple[str, ...]  # of its kernels


class Index(NamedTuple):
    headings: Sequence[Heading] = ()  # each after that of the segment before it
    done: frozenset[str] = frozenset()  # the keys of the samples whose sizes have been covered


class Catalogue:
    """One model's index and segments. Any process may read them, and one at a time writes."""

    def __init__(self, graph: Graph, key: str) -> None:
        self.key, self._codec = key, codec_for(graph, [Heading])
        self._latest: tuple[bytes | None, Index] = None, Index()

    def read(self) -> Index:
        text, (latest_text, index) = cache.read(f"{self.key}.index"), self._latest
        if text != latest_text:
            index = Index()
            with contextlib.suppress(CodecError):
                index = Index(*self._codec.decode(text or b""))
            self._latest = text, index
        return index

    def write(self, index: Index) -> None:
        cache.write(f"{self.key}.index", self._codec.encode((tuple(index.headings), index.done)).encode())

    def read_intact(self) -> Index:
        """Returns the index without what the cache has evicted, and marks the rest as used."""
        index = self.read()
        names = {name for x in index.headings for name in (x.name, *x.kernels)}
        lost = {name for name in names if not _touch(name)}
        for heading in index.headings:
            if not lost.isdisjoint((heading.previous, *heading.kernels)):
                lost.add(heading.name)
        return Index([x for x in index.headings if x.name not in lost]) if lost else index

    def pack(
        self, segment: Segment, previous: str, situation: str, free: frozenset[str], read_inputs: Iterable[str]
    ) -> Packed:
        """Encodes a segment without its successors. Its name follows from its contents and its place."""
        text = self._codec.encode(dataclasses.replace(segment, successors=[]))
        name = cache.key_for(self.key, previous, situation, text) + ".segment"
        formulas = tuple((value_name(x.name, i), y) for x in segment.reads for i, y in enumerate(x.elements or ()))
        ending = segment.reason if segment.reads else "", segment.read_symbols, formulas
        heading = Heading(name, previous, situation, free, frozenset(read_inputs), segment.guards, *ending)
        sources = dict.fromkeys(launch.kernel.source for launch in (*segment.prologue, *segment.launches))
        return Packed(heading, zlib.compress(text.encode(), 1), tuple(sources))

    def unpack(self, contents: bytes) -> Segment:
        segment: Segment = self._codec.decode(zlib.decompress(contents))
        return segment


def _touch(name: str) -> bool:
    try:
        os.utime(cache.path_of(name))
    except PermissionError:  # it is there, in a cache that is read-only
        return True
    except OSError:
        return False
    return True
