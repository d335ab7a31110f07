"""NVRTC in a process of its own.

NVRTC parses each kernel under one lock, for a quarter or more of its time, so threads keep under four processors busy.
"""

from __future__ import annotations

import contextlib
import pickle
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from onnxgpu.devices.toolchain import nvrtc
from onnxgpu.errors import CompilerError
from onnxgpu.support import release

_PROGRAM = f"import sys; sys.path.append(sys.argv[1]); from {__name__} import serve; serve(sys.argv[2])"
_FIRST_WITH_A_CACHE = (12, 9)  # for which NVRTC would start the driver in each process


class NvrtcProcess:
    """A child that compiles one kernel at a time. It ends with its input, and so with this process."""

    def __init__(self, library: nvrtc.Library) -> None:
        command = [sys.executable, "-ISBc", _PROGRAM, str(release.PACKAGE.parent), str(library.path)]
        self._flags = ["--no-cache"] if library.version >= _FIRST_WITH_A_CACHE else []
        self._fingerprint, self._is_ready = library.fingerprint, False
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)

    def translate(self, source: str, headers: Mapping[str, str], flags: Sequence[str], form: str) -> tuple[bytes, str]:
        """Does what the library's `translate` does. It raises ChildProcessError if the process has failed."""
        requests, answers = self._process.stdin, self._process.stdout
        assert requests is not None and answers is not None
        try:
            if not self._is_ready:
                if pickle.load(answers) != self._fingerprint:
                    raise OSError("the library has been replaced")
                pickle.dump(headers, requests)
                self._is_ready = True
            pickle.dump((source, [*flags, *self._flags], form), requests)
            requests.flush()
            binary, log = pickle.load(answers)
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            raise ChildProcessError(str(error)) from None
        if binary is None:
            raise CompilerError(log)
        return binary, log

    def kill(self) -> None:
        """Ends the process without waiting. Any thread may call it."""
        self._process.kill()

    def close(self) -> None:
        with contextlib.suppress(OSError), self._process:
            self.kill()


def serve(path: str) -> None:
    """Answers the requests on standard input, until its end raises EOFError. The first is the headers."""
    library, requests, answers = nvrtc.Library(Path(path)), sys.stdin.buffer, sys.stdout.buffer

    def answer(message: object) -> None:
        pickle.dump(message, answers)
        answers.flush()

    answer(library.fingerprint)
    headers = pickle.load(requests)
    while True:
        source, flags, form = pickle.load(requests)
        try:
            answer(library.translate(source, headers, flags, form, None))
        except CompilerError as error:
            answer((None, str(error)))
