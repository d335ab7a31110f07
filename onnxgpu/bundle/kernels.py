"""Writes compiled kernels into a bundle, and serves them from it in place of a compiler."""

from __future__ import annotations

import contextlib
import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence

from onnxgpu.bundle.archive import Archive
from onnxgpu.devices.toolchain.compile_queue import Worker
from onnxgpu.devices.toolchain.compilers import Compiler, Progress
from onnxgpu.errors import CompilerError


def _index_name(arch: str) -> str:
    return f"{arch}/kernels/index.json"


def _hash(contents: bytes) -> str:
    return hashlib.sha256(contents).hexdigest()[:40]


def _key(source: str) -> str:
    """Returns a kernel's key in the index. The headers that it includes are part of the release."""
    return _hash(source.encode(errors="surrogatepass"))


def kernel_members(arch: str, binaries: Mapping[str, bytes], suffix: str) -> dict[str, bytes]:
    """Returns the binaries and their index as members. Kernels that were compiled together share a binary."""
    names = {binary: f"{arch}/kernels/{_hash(binary)}{suffix}" for binary in sorted(set(binaries.values()))}
    index = {_key(source): names[binary] for source, binary in binaries.items()}
    return {_index_name(arch): json.dumps(index, sort_keys=True).encode()} | {x: binary for binary, x in names.items()}


def _read_index(archive: Archive, arch: str) -> dict[str, str]:
    with contextlib.suppress(RecursionError, ValueError):
        index = json.loads(archive.read(_index_name(arch)))
        if isinstance(index, dict) and all(isinstance(name, str) and name in archive for name in index.values()):
            return index
    raise archive.damaged("its index of kernels cannot be decoded")


class BundledCompiler(Compiler):
    """A compiler that needs the real one only for what the build `arch` lacks. `why` says how that comes about."""

    def __init__(self, compiler: Compiler, archive: Archive, arch: str | None, why: str) -> None:
        self._compiler, self._archive, self._why, self.suffix = compiler, archive, why, compiler.suffix
        self._index = {} if arch is None else _read_index(archive, arch)

    @property
    def identity(self) -> str:
        try:
            return self._compiler.identity
        except CompilerError as error:
            raise CompilerError(f"{self._why}, so this needs a compiler: {error}") from None

    def _compile(self, batch: Sequence[str], worker: Worker) -> tuple[bytes, str]:
        return self._compiler._compile(batch, worker)

    def entry_name(self, source: str) -> str:
        return key + self.suffix if (key := _key(source)) in self._index else super().entry_name(source)

    def binaries(self, sources: Iterable[str], progress: Progress | None = None) -> dict[str, bytes]:
        members = {source: self._index.get(_key(source)) for source in sources}
        found = {source: self._archive.read(name) for source, name in members.items() if name}
        if missing := [source for source in members if source not in found]:
            _ = self.identity  # which says why a compiler is needed, if there is none
            found |= self._compiler.binaries(missing, progress)
            self.compiled = self._compiler.compiled
        return found
