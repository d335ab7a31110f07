"""Finds the NVRTC that suits a driver and a GPU, and calls it.

cuda-bindings has one NVRTC for a process, and takes whichever PyTorch has loaded. So this opens the library itself,
by its path, which lets those of CUDA 12 and 13 stand side by side.
"""

from __future__ import annotations

import ctypes
import functools
import hashlib
import os
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from onnxgpu.errors import CompilerError
from onnxgpu.plan.options import capability_of
from onnxgpu.support import system

PACKAGES = {13: "nvidia-cuda-nvrtc", 12: "nvidia-cuda-nvrtc-cu12"}  # by CUDA's major version
OLDEST_VERSION = (12, 6)
CAPABILITIES = {13: range(75, sys.maxsize), 12: {60, 61, 62, 70, 72, 75, 80, 86, 87, 89, 90, 100, 101, 103, 120, 121}}

Callback = tuple[int | None, int]  # the addresses of a C function and of its argument

_END_BYTES = 1 << 16


class Library:
    """One NVRTC, loaded."""

    def __init__(self, path: Path) -> None:
        # NVRTC looks for its built-in functions by name, and not in its own folder on every system.
        self._builtins = [ctypes.CDLL(str(x)) for x in path.parent.glob(system.NVRTC_BUILTINS_PATTERN)]
        self._functions = ctypes.CDLL(str(path))
        self.path, self.fingerprint = path, fingerprint(path)
        major, minor, count = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
        self._functions.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
        self.version = major.value, minor.value
        self._functions.nvrtcGetNumSupportedArchs(ctypes.byref(count))
        self._functions.nvrtcGetSupportedArchs(capabilities := (ctypes.c_int * count.value)())
        self.capabilities = frozenset(capabilities)

    def __str__(self) -> str:
        return "NVRTC {}.{}".format(*self.version)

    def translate(
        self, source: str, headers: Mapping[str, str], flags: Sequence[str], form: str, stop: Callback | None
    ) -> tuple[bytes, str]:
        """Returns a program as "CUBIN" or "PTX", and the log. It fails once `stop` returns 1."""
        api, program = self._functions, ctypes.c_void_p()
        texts, names = _strings(list(headers.values())), _strings(list(headers))
        try:
            api.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"kernel.cu", len(headers), texts, names)
            if stop and hasattr(api, "nvrtcSetFlowCallback"):  # before 12.8, a compile cannot be stopped
                api.nvrtcSetFlowCallback(program, *map(ctypes.c_void_p, stop))
            status = api.nvrtcCompileProgram(program, len(flags), _strings(flags))
            log = self._result(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
            if status:
                raise CompilerError(f"{self} refused a kernel:\n{log}")
            return self._result(program, form), log
        finally:
            api.nvrtcDestroyProgram(ctypes.byref(program))

    def _result(self, program: ctypes.c_void_p, name: str) -> bytes:
        size = ctypes.c_size_t()
        self._functions[f"nvrtcGet{name}Size"](program, ctypes.byref(size))
        self._functions[f"nvrtcGet{name}"](program, result := ctypes.create_string_buffer(size.value))
        return result.raw


def _strings(texts: Sequence[str]) -> ctypes.Array[ctypes.c_char_p]:
    return (ctypes.c_char_p * len(texts))(*(text.encode() for text in texts))


def fingerprint(library: Path) -> str:
    """Returns a hash of a library's length and both ends, which hold the linker's hash. NVRTC tells no patch level."""
    with library.open("rb") as file:
        start, length = file.read(_END_BYTES), file.seek(0, os.SEEK_END)
        file.seek(max(0, length - _END_BYTES))
        return f"{length}-{hashlib.sha256(start + file.read()).hexdigest()}"


def cuda_major_of(binary: bytes) -> int:
    """Returns the major version of CUDA that a kernel needs of the driver. NVRTC 12 does not always sign its work."""
    signature = re.search(rb"Cuda compilation tools, release (\d+)\.", binary)
    return int(signature[1]) if signature else 12


@functools.cache
def load(path: Path) -> Library:
    return Library(path)


def installed() -> dict[int, Path]:
    """Returns the NVRTC that pip has installed for each major version of CUDA, that of cuda-bindings first."""
    import cuda.bindings

    found = {}
    for major in sorted(PACKAGES, key=lambda major: not cuda.bindings.__version__.startswith(f"{major}.")):
        paths = (path for folder in sys.path if folder for path in Path(folder).glob(system.NVRTC_PATTERNS[major]))
        if path := next(paths, None):
            found[major] = path.absolute()
    return found


def _from_elsewhere() -> list[Path]:
    """Returns the NVRTC of conda or of the CUDA toolkit, if there is one."""
    from cuda import pathfinder

    try:
        return [Path(pathfinder.load_nvidia_dynamic_lib("nvrtc").abs_path)]
    except RuntimeError:
        return []


def _users_choice() -> str:
    return os.environ.get("ONNXGPU_NVRTC", "").strip()


def _candidates() -> list[Path]:
    """Returns the libraries to try, in order."""
    wheels, chosen = installed(), _users_choice()
    if not chosen:
        return list(wheels.values()) or _from_elsewhere()
    if chosen in map(str, PACKAGES):
        if int(chosen) not in wheels:
            raise CompilerError(f"ONNXGPU_NVRTC is {chosen}, which is not installed; run: {_command(int(chosen))}")
        return [wheels[int(chosen)]]
    if not os.path.isfile(chosen):
        raise CompilerError(f"ONNXGPU_NVRTC is {chosen!r}; set it to 12, 13 or the path of NVRTC's library")
    return [Path(chosen).absolute()]


def choose(arch: str, driver_version: int | None = None) -> Library:
    """Returns an NVRTC that compiles for an architecture, and whose kernels the driver loads, if one is given.

    Without one, the error says what is wrong with each, and how to get one.
    """
    capability, newest = capability_of(arch), driver_version // 1000 if driver_version else sys.maxsize
    obstacles = []
    for path in _candidates():
        try:
            library = load(path)
        except (OSError, AttributeError) as error:
            obstacles.append(f"NVRTC cannot be loaded ({error})")
            continue
        if library.version < OLDEST_VERSION:
            obstacles.append("{} is older than {}.{}".format(library, *OLDEST_VERSION))
        elif library.version[0] > newest:
            obstacles.append(f"{library} makes kernels that this driver, for CUDA {newest}, cannot load")
        elif capability not in library.capabilities:
            obstacles.append(f"{library} does not compile for {arch}")
        else:
            return library
    raise CompilerError(f"{', and '.join(obstacles) or 'NVRTC is not installed'}; {_remedy(capability, newest)}")


def _remedy(capability: int, newest: int) -> str:
    majors = [major for major, known in CAPABILITIES.items() if capability in known and major <= newest]
    if not majors:
        return "this GPU needs a driver for CUDA 13, which is release 580 or later"
    if _users_choice():
        return f"unset ONNXGPU_NVRTC, and run: {_command(majors[0])}"
    return f"run: {_command(majors[0])}"


def _command(major: int) -> str:
    return f"pip install --upgrade {PACKAGES[major]}"
