"""Compiles kernels: with NVRTC for GPUs, and with the system's C++ compiler for the host. Neither needs a driver."""

from __future__ import annotations

import contextlib
import functools
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path

from onnxgpu import cache
from onnxgpu.devices.toolchain import nvrtc, unity_build, wgmma_hazards
from onnxgpu.devices.toolchain.compile_queue import Batch, CompileQueue, Worker
from onnxgpu.errors import CompilerError
from onnxgpu.support import release, system
from onnxgpu.support.workers import processors

Progress = Callable[[int, int], None]  # kernels compiled so far, and in all

_ahead: ContextVar[tuple[Compiler, CompileQueue] | None] = ContextVar("compiling_ahead", default=None)


@functools.cache
def _header_paths() -> dict[str, Path]:
    """Returns every header under kernels/. One is included by its name alone, so no two may share a name."""
    paths: dict[str, Path] = {}
    for path in sorted(path for path in release.KERNELS.rglob("*") if path.suffix in (".cuh", ".h")):
        if paths.setdefault(path.name, path) != path:
            raise CompilerError(f"the headers {paths[path.name]} and {path} have the same name; rename one")
    return paths


@functools.cache
def templates() -> dict[str, str]:
    """Returns the text of every header, by its name."""
    return {name: path.read_text(encoding="utf-8") for name, path in _header_paths().items()}


def _includes_key(source: str) -> str:
    return "".join(map(_template_key, unity_build.INCLUDE.findall(source)))


@functools.cache
def _template_key(name: str) -> str:
    text = templates().get(name, "")
    return cache.key_for(text, _includes_key(text))


class Compiler(ABC):
    """Turns kernel sources into binaries for one target, through the cache."""

    suffix: str
    compiles_singly = False  # whether a kernel takes no longer alone than with others
    compiled = 0  # kernels that the cache lacked

    @property
    @abstractmethod
    def identity(self) -> str:
        """Text that names the compiler's version, target and flags, and is part of each key in the cache."""

    @abstractmethod
    def _compile(self, batch: Sequence[str], worker: Worker) -> tuple[bytes, str]:
        """Returns one binary for all these kernels, and the log. It fails soon after the worker is abandoned."""

    def __getstate__(self) -> dict[str, object]:
        """Leaves out what the compiler has found or loaded, which another process does again."""
        kind, found = type(self), functools.cached_property
        return {name: value for name, value in vars(self).items() if not isinstance(getattr(kind, name, None), found)}

    def _batches(self, sources: Sequence[str]) -> list[Batch]:
        return [(source,) for source in sources]

    def compile(self, source: str) -> tuple[bytes, str]:
        """Returns one kernel's binary and the compiler's log."""
        return self._compile([source], Worker())

    def entry_name(self, source: str) -> str:
        return cache.key_for(self.identity, _includes_key(source), source) + self.suffix

    def binaries(self, sources: Iterable[str], progress: Progress | None = None) -> dict[str, bytes]:
        """Returns each source's binary. Those that the cache lacks are compiled in parallel, the longest first."""
        cached = {source: cache.read(self.entry_name(source)) for source in dict.fromkeys(sources)}
        found = {source: binary for source, binary in cached.items() if binary is not None}
        missing = sorted(cached.keys() - found.keys(), key=len, reverse=True)
        if not missing:
            return found
        report = progress or (lambda done, total: None)
        report(0, len(missing))
        cached_count = len(found)
        with self._queue() as queue:
            for batch, (binary, _) in queue.results(self._batches(missing)):
                for source in batch:
                    found[source] = binary
                    cache.write(self.entry_name(source), binary)
                    self.compiled += 1
                    report(len(found) - cached_count, len(missing))
        return found

    @contextlib.contextmanager
    def compiling_ahead(self) -> Iterator[Callable[[str], None]]:
        """Yields a function that starts on a source, which `binaries` may then be asked for within the block."""
        with self._queue() as queue:
            seen: set[str] = set()

            def start(source: str) -> None:
                if self.compiles_singly and queue.is_open_here and source not in seen:
                    seen.add(source)
                    if not os.path.exists(cache.path_of(self.entry_name(source))):
                        queue.add((source,))

            token = _ahead.set((self, queue))
            try:
                yield start
            finally:
                _ahead.reset(token)

    def _queue(self) -> contextlib.AbstractContextManager[CompileQueue]:
        """Returns the queue that is compiling ahead for this thread, or else a new one."""
        if (ahead := _ahead.get()) is not None and ahead[0] is self and ahead[1].is_open_here:
            return contextlib.nullcontext(ahead[1])
        return contextlib.closing(CompileQueue(self._compile, processors()))


class Nvrtc(Compiler):
    """NVIDIA's run-time compiler. It emits cubins, because a driver refuses PTX from a newer NVRTC."""

    suffix, compiles_singly = ".cubin", True

    def __init__(self, arch: str, extra_flags: Iterable[str] = (), driver_version: int | None = None) -> None:
        """With a `driver_version`, as the driver gives it, only an NVRTC whose kernels that driver loads is used."""
        self.flags = [f"-arch={arch}", "-std=c++17", "--diag-suppress=177,550,128,186", *extra_flags]
        self.arch, self._driver_version, self._has_wgmma = arch, driver_version, arch == "sm_90a"

    @functools.cached_property
    def _api(self) -> nvrtc.Library:
        return nvrtc.choose(self.arch, self._driver_version)

    @functools.cached_property
    def version(self) -> str:
        return ".".join(map(str, self._api.version))

    @property
    def identity(self) -> str:
        return " ".join(["nvrtc", self.version, self._api.fingerprint, *self.flags, f"check {wgmma_hazards.REVISION}"])

    def _compile(self, batch: Sequence[str], worker: Worker) -> tuple[bytes, str]:
        (source,) = batch
        for prefix in "", "#define CAUTIOUS_WGMMA\n":  # which costs large products a tenth, so few kernels get it
            binary, log = self._translate(prefix + source, "CUBIN", worker)
            if not self._has_wgmma or wgmma_hazards.is_safe(binary):
                return binary, log
        raise CompilerError(
            f"NVRTC {self.version} makes a kernel that may touch a wgmma's registers too early; choose the mma tier or "
            "another NVRTC. In a custom kernel, wait for each wgmma before any use of its sums, call or switch"
        )

    def ptx(self, source: str) -> str:
        return self._translate(source, "PTX", Worker())[0].decode()

    def _translate(self, source: str, form: str, worker: Worker) -> tuple[bytes, str]:
        return worker.translate(self._api, source, templates(), self.flags, form)


class NvrtcForDriver(Nvrtc):
    """NVRTC that stops at PTX, which the driver finishes. So a newer GPU can run an older architecture's kernels."""

    suffix = ".ptx"

    def __init__(self, arch: str, driver_version: int) -> None:
        super().__init__(arch.replace("sm_", "compute_"), driver_version=driver_version)
        self._newest = driver_version // 1000, driver_version % 1000 // 10

    @functools.cached_property
    def _api(self) -> nvrtc.Library:
        library = nvrtc.choose(self.arch, self._driver_version)
        if library.version > self._newest:
            major, minor = self._newest
            raise CompilerError(
                f"ONNXGPU_FORCE_ARCH needs PTX, and a driver for CUDA {major}.{minor} refuses that of {library}; "
                f'run: pip install "{nvrtc.PACKAGES[major]}=={major}.{minor}.*"'
            )
        return library

    def _compile(self, batch: Sequence[str], worker: Worker) -> tuple[bytes, str]:
        (source,) = batch
        return self._translate(source, "PTX", worker)


class HostCompiler(Compiler):
    """The system's C++ compiler, or the one that `CXX` names, with any flags of its own."""

    suffix = ".so"
    _FLAGS = (
        *("-std=c++17", "-O2", "-shared", "-fPIC", "-fvisibility=hidden", "-w", "-fno-exceptions", "-pipe"),
        *("-fwrapv", "-fno-strict-aliasing", "-fno-math-errno", "-ffp-contract=off", "-fno-threadsafe-statics"),
    )
    # Linking the C++ library, which no kernel needs, takes as long as compiling a small one.
    _LINKING = ("-nostdlib", "-s", "-lm", "-lgcc")
    _LARGEST_BATCH = 24  # each kernel's entry in the cache is its whole batch
    _WORTH_A_PROCESS = 6000  # characters of source

    @functools.cached_property
    def command(self) -> list[str]:
        if system.HOST_DEVICE_OBSTACLE:
            raise CompilerError(f"{system.HOST_DEVICE_OBSTACLE}; run the model on an NVIDIA GPU, or under WSL")
        chosen = shlex.split(os.environ.get("CXX", ""))
        for name in chosen[:1] or ("c++", "g++", "clang++"):
            if path := shutil.which(name):
                return [path, *self._FLAGS, *chosen[1:]]
        raise CompilerError("the host device needs a C++ compiler; install g++ or clang++, or name one in CXX")

    @functools.cached_property
    def identity(self) -> str:
        program = Path(self.command[0]).resolve()
        return " ".join(
            [platform.machine(), str(program), str(program.stat().st_mtime_ns), *self.command, *self._LINKING]
        )

    def _batches(self, sources: Sequence[str]) -> list[Batch]:
        joinable = [source for source in sources if unity_build.can_join(source)]
        count = min(processors(), len(joinable), sum(map(len, joinable)) // self._WORTH_A_PROCESS)
        count = max(count, -(-len(joinable) // self._LARGEST_BATCH))
        alone = super()._batches([source for source in sources if not unity_build.can_join(source)])
        return [*(tuple(joinable[first::count]) for first in range(count)), *alone]

    def _compile(self, batch: Sequence[str], worker: Worker) -> tuple[bytes, str]:
        with tempfile.TemporaryDirectory() as folder:
            unit, output = Path(folder, "kernel.cpp"), Path(folder, "kernel.so")
            unit.write_text(unity_build.joined(batch, templates()), encoding="utf-8")
            includes = dict.fromkeys(f"-I{path.parent}" for path in _header_paths().values())
            command = [*self.command, *includes, str(unit), *self._LINKING, "-o", str(output)]
            status, log = _run_in(worker, command, folder)
            if status:
                raise CompilerError(f"{self.command[0]} refused a kernel:\n{log[:4000]}")
            return output.read_bytes(), log


def _run_in(worker: Worker, command: Sequence[str], folder: str) -> tuple[int, str]:
    """Returns a command's exit status and messages. A process group lets its own children be ended with it."""
    environment = {**os.environ, "TMPDIR": folder}
    with subprocess.Popen(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, errors="replace", env=environment, process_group=0
    ) as process:
        try:
            while not worker.is_abandoned:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    log = process.communicate(timeout=0.05)[1]
                    return process.returncode, log
            raise CompilerError("the compile was abandoned")
        finally:
            if process.returncode is None:
                system.end_process_group(process.pid)
