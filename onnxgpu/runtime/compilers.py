"""Kernel source -> binary: NVRTC for GPUs, the system's C++ compiler for the host. Neither needs a driver."""

from __future__ import annotations

import functools
import os
import platform
import re
import shlex
import shutil
import subprocess
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, as_completed
from importlib import resources
from pathlib import Path
from typing import Any

from onnxgpu.errors import CompilerError
from onnxgpu.runtime import cache

Progress = Callable[[int, int], None]  # kernels compiled so far, and in all
_INCLUDE = re.compile(r'^#include "(.+)"', re.MULTILINE)


def template_folder() -> Path:
    return Path(str(resources.files("onnxgpu") / "kernels"))


@functools.cache
def templates() -> dict[str, str]:
    paths = sorted(path for path in template_folder().iterdir() if path.suffix in (".cuh", ".h"))
    return {path.name: path.read_text(encoding="utf-8") for path in paths}


def _includes_key(source: str) -> str:
    return "".join(map(_template_key, _INCLUDE.findall(source)))


@functools.cache
def _template_key(name: str) -> str:
    text = templates().get(name, "")
    return cache.key_for(text, _includes_key(text))


def processors() -> int:
    return len(os.sched_getaffinity(0))


class Compiler(ABC):
    suffix: str
    compiled = 0  # kernels that the cache lacked

    @property
    @abstractmethod
    def identity(self) -> str:
        """The version, target and flags."""

    @abstractmethod
    def compile(self, source: str) -> tuple[bytes, str]:
        """The binary and the compiler's log."""

    def entry_name(self, source: str) -> str:
        return cache.key_for(self.identity, _includes_key(source), source) + self.suffix

    def binaries(self, sources: Iterable[str], progress: Progress | None = None) -> dict[str, bytes]:
        """From the cache, or else compiled on all processors, the longest first."""
        cached = {source: cache.read(self.entry_name(source)) for source in dict.fromkeys(sources)}
        found = {source: binary for source, binary in cached.items() if binary is not None}
        missing = sorted(cached.keys() - found.keys(), key=len, reverse=True)
        if not missing:
            return found
        report = progress or (lambda done, total: None)
        report(0, len(missing))
        pool = ThreadPoolExecutor(min(processors(), len(missing)))
        try:
            jobs = {pool.submit(self.compile, source): source for source in missing}
            for done, job in enumerate(as_completed(jobs), 1):
                found[jobs[job]] = job.result()[0]
                cache.write(self.entry_name(jobs[job]), found[jobs[job]])
                self.compiled += 1
                report(done, len(missing))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        return found


class Nvrtc(Compiler):
    """Emits cubins, because a driver refuses PTX from a newer NVRTC."""

    suffix = ".cubin"

    def __init__(self, arch: str, extra_flags: Iterable[str] = ()) -> None:
        self.flags = [f"-arch={arch}", "-std=c++17", "--diag-suppress=177,550,128,186", *extra_flags]

    @functools.cached_property
    def _api(self) -> Any:
        try:
            from cuda.bindings import nvrtc

            nvrtc.nvrtcVersion()
        except (ImportError, RuntimeError, OSError) as error:
            raise CompilerError("NVRTC cannot be loaded; install it with: pip install nvidia-cuda-nvrtc") from error
        return nvrtc

    @functools.cached_property
    def version(self) -> str:
        return ".".join(map(str, self._api.nvrtcVersion()[1:]))

    @property
    def identity(self) -> str:
        return " ".join(["nvrtc", self.version, *self.flags])

    def compile(self, source: str) -> tuple[bytes, str]:
        return self._translate(source, "CUBIN")

    def ptx(self, source: str) -> str:
        return self._translate(source, "PTX")[0].decode()

    def _translate(self, source: str, form: str) -> tuple[bytes, str]:
        api, headers = self._api, templates()
        texts, names = [text.encode() for text in headers.values()], [name.encode() for name in headers]
        _, program = api.nvrtcCreateProgram(source.encode(), b"kernel.cu", len(names), texts, names)
        try:
            (status,) = api.nvrtcCompileProgram(program, len(self.flags), [flag.encode() for flag in self.flags])
            log = bytearray(api.nvrtcGetProgramLogSize(program)[1])  # never bytes: Python shares short ones
            api.nvrtcGetProgramLog(program, log)
            text = log.rstrip(b"\0").decode(errors="replace")
            if int(status):
                raise CompilerError(f"NVRTC {self.version} refused a kernel:\n{text}")
            binary = bytearray(getattr(api, f"nvrtcGet{form}Size")(program)[1])
            getattr(api, f"nvrtcGet{form}")(program, binary)
            return bytes(binary), text
        finally:
            api.nvrtcDestroyProgram(program)


class HostCompiler(Compiler):
    """`CXX` names the compiler, with any flags of its own."""

    suffix = ".so"
    _FLAGS = (
        *("-std=c++17", "-O2", "-shared", "-fPIC", "-fvisibility=hidden", "-w", "-fno-exceptions", "-pipe"),
        *("-fwrapv", "-fno-strict-aliasing", "-fno-math-errno", "-ffp-contract=off"),
    )

    @functools.cached_property
    def command(self) -> list[str]:
        chosen = shlex.split(os.environ.get("CXX", ""))
        for name in chosen[:1] or ("c++", "g++", "clang++"):
            if path := shutil.which(name):
                return [path, *self._FLAGS, *chosen[1:]]
        raise CompilerError("the host device needs a C++ compiler; install g++ or clang++, or name one in CXX")

    @functools.cached_property
    def identity(self) -> str:
        program = Path(self.command[0]).resolve()
        return " ".join([platform.machine(), str(program), str(program.stat().st_mtime_ns), *self.command])

    def compile(self, source: str) -> tuple[bytes, str]:
        with tempfile.TemporaryDirectory() as folder:
            output = Path(folder, "kernel.so")
            command = [*self.command, f"-I{template_folder()}", "-x", "c++", "-", "-o", str(output)]
            process = subprocess.run(command, input=source, capture_output=True, text=True, check=False)
            if process.returncode:
                raise CompilerError(f"{self.command[0]} refused a kernel:\n{process.stderr[:4000]}")
            return output.read_bytes(), process.stderr
