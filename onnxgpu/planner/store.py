"""Plans in the disk cache, so that a new process need not lower a model again. Guards still decide which one runs."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import io
import os
import pickle
import sys
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx

from onnxgpu.ir.expr import Expr
from onnxgpu.loader import Graph, Node
from onnxgpu.ops.registry import lowering_for
from onnxgpu.plan.data import Segment
from onnxgpu.runtime import cache

FEWEST_NODES = 32  # a smaller model is planned about as quickly as it is looked up
MOST_PLANS_IN_AN_ENTRY = 8
MOST_PLAN_BYTES = 16 << 20
_CHUNK_BYTES = 4 << 20
_OWN_DOMAINS = ("", "ai.onnx.ml", "ai.onnx.preview", "com.microsoft")


class Stored(NamedTuple):
    """A first segment with its successors. They stay pickled until the guards are seen to hold."""

    guards: tuple[Expr, ...]
    read_inputs: frozenset[str]
    pickled: bytes


def _graphs(graph: Graph) -> Iterator[Graph]:
    yield graph
    for node in graph.nodes:
        for attribute in node.attributes.values():
            if isinstance(attribute, Graph):
                yield from _graphs(attribute)


@functools.cache
def _code_version() -> str:
    """Any change to the package's files counts, as an editable installation's version never changes."""
    root = Path(__file__).parent.parent
    files = sorted([*root.glob("*.py"), *root.glob("*/*.py"), *root.glob("ops/*/*.py"), *root.glob("kernels/*.*h")])
    stamps = [(str(path), (status := path.stat()).st_size, status.st_mtime_ns) for path in files]
    return cache.key_for(repr(stamps), sys.version, onnx.__version__, np.__version__)


def _is_built_in(node: Node) -> bool:
    """The code of a user's operator could change unseen."""
    function = lowering_for(node)
    module = "onnxgpu.ops." if function is None else getattr(function, "__module__", "")
    return node.domain in _OWN_DOMAINS and module.startswith("onnxgpu.ops.") and ".user_" not in module


def _digest(graphs: list[Graph]) -> str:
    """Of everything in the model, because planning may look at any weight."""
    chunks: list[Any] = []

    def spelled(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(spelled, value))
        if not isinstance(value, np.ndarray):
            return "graph" if isinstance(value, Graph) else value
        if value.dtype == object:
            return value.shape, value.ravel().tolist()
        data = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
        chunks.extend(data[start : start + _CHUNK_BYTES] for start in range(0, len(data), _CHUNK_BYTES))
        return value.dtype.type.__name__, value.shape

    digest = hashlib.sha256()
    for graph in graphs:
        constants = [(name, spelled(x)) for name, x in graph.constants.items()]
        nodes = [
            (
                x.name,
                x.op_type,
                x.domain,
                x.opset,
                x.inputs,
                x.outputs,
                *x.attributes,
                *map(spelled, x.attributes.values()),
            )
            for x in graph.nodes
        ]
        digest.update(ascii((graph.inputs, graph.overridable, graph.outputs, constants, nodes)).encode())
    with ThreadPoolExecutor() as pool:  # SHA-256 of the large weights would take longer than planning
        large = pool.map(lambda x: zlib.crc32(x).to_bytes(4), [x for x in chunks if len(x) > 1 << 16])
        for part in (*(x for x in chunks if len(x) <= 1 << 16), *large):
            digest.update(part)
    return digest.hexdigest()


class PlanStore:
    """For one model. A stored plan refers to the model's weights and nodes by their numbers."""

    def __init__(self, graphs: list[Graph]) -> None:
        self._parts = [part for graph in graphs for part in (*graph.constants.values(), *graph.nodes)]
        self._numbers = {id(part): number for number, part in enumerate(self._parts)}
        self._model = _digest(graphs)

    @classmethod
    def for_model(cls, graph: Graph) -> PlanStore | None:
        graphs = list(_graphs(graph))
        nodes = [node for each in graphs for node in each.nodes]
        is_wanted = os.environ.get("ONNXGPU_CACHE_PLANS") != "0" and len(nodes) >= FEWEST_NODES
        return cls(graphs) if is_wanted and all(map(_is_built_in, nodes)) else None

    def entry_name(self, *situation: object) -> str:
        return cache.key_for(_code_version(), self._model, ascii(situation)) + ".plan"

    def candidates(self, name: str) -> list[Stored]:
        entry = cache.read(name)
        return [] if entry is None else pickle.loads(entry)  # type: ignore[no-any-return]

    def segment(self, stored: Stored) -> Segment:
        return _Unpickler(stored.pickled, self._parts).load()  # type: ignore[no-any-return]

    def save(self, name: str, first: Segment, read_inputs: frozenset[str]) -> None:
        file = io.BytesIO()
        # A path of hundreds of segments nests too deeply. Such a plan is made again instead.
        with contextlib.suppress(RecursionError, _TooLargeError):
            _Pickler(file, self._numbers).dump(first)
            if file.tell() <= MOST_PLAN_BYTES:
                others = [x for x in self.candidates(name) if x.guards != first.guards]
                plans = [*others, Stored(first.guards, read_inputs, file.getvalue())]
                cache.write(name, pickle.dumps(plans[-MOST_PLANS_IN_AN_ENTRY:]))


class _TooLargeError(Exception):
    pass


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, numbers: dict[int, int]) -> None:
        super().__init__(file)
        self._numbers, self._array_bytes = numbers, 0

    def persistent_id(self, value: Any) -> int | None:
        number = self._numbers.get(id(value))
        if number is None and type(value) is np.ndarray:  # one that lowering has derived from the weights
            self._array_bytes += value.nbytes
            if self._array_bytes > MOST_PLAN_BYTES:
                raise _TooLargeError
        return number


class _Unpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes, parts: list[Any]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._parts = parts

    def persistent_load(self, number: int) -> Any:
        return self._parts[number]
