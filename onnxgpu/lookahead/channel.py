"""Starts, feeds and ends the background process."""

from __future__ import annotations

import contextlib
import io
import os
import subprocess
import sys
import tempfile
import weakref
from typing import IO

from onnxgpu import cache
from onnxgpu.lookahead import job
from onnxgpu.support import release, system

_PROGRAM = "from onnxgpu.lookahead.background import main; main()"


class Channel:
    """At most one process at a time. One thread uses it, but any may close it."""

    def __init__(self) -> None:
        self.is_closed = False
        self.last_errors = ""  # what the latest process to end has printed
        self._process: subprocess.Popen[bytes] | None = None
        self._errors: IO[bytes] | None = None
        _channels.add(self)

    @property
    def is_started(self) -> bool:
        return self._process is not None

    def start(self) -> None:
        # Its own folder comes last, for a checkout that an import hook has found, or a path that has changed since.
        path = [*(os.path.abspath(x) for x in sys.path if isinstance(x, str)), str(release.PACKAGE.parent)]
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(path),
            "ONNXGPU_CACHE_DIR": os.path.abspath(cache.cache_folder()),
            "OPENBLAS_NUM_THREADS": "1",
        }
        self._errors = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115  # it lasts as long as the process
        self._process = system.start_idle([sys.executable, "-P", "-c", _PROGRAM], environment, self._errors)
        if self.is_closed:
            self.close()

    def send(self, message: object) -> None:
        """Sends a message, unless the process has just ended."""
        assert self._process is not None and isinstance(self._process.stdin, io.RawIOBase)
        if self._process.stdin.closed:  # by an earlier message's broken pipe
            return
        pipe = io.BufferedWriter(self._process.stdin)  # for this call only, since a fork must inherit no buffer's lock
        with contextlib.suppress(BrokenPipeError):
            job.send(message, pipe)
            pipe.detach()

    def exit_status(self) -> int | None:
        """Returns the status of a process that has ended, after which another may be started."""
        assert self._process is not None and self._errors is not None
        if (status := self._process.poll()) is not None:
            self._errors.seek(0)
            self.last_errors = self._errors.read().decode(errors="replace")
            self._forget()
        return status

    def close(self) -> None:
        """Tells the process to end. It takes no lock and waits for nothing."""
        self.is_closed = True
        if (process := self._process) is not None:
            process.terminate()

    def finish(self) -> None:
        """Closes the channel, and waits for the process."""
        self.close()
        if self._process is not None:
            self._process.wait()
            self._forget()

    def _forget(self) -> None:
        process, self._process = self._process, None
        if self._errors is not None:
            self._errors.close()
        if process is not None and process.stdin is not None:
            process.stdin.close()
            process.returncode = process.returncode or 0  # in a fork, where it is no child, Popen would warn of it


_channels: weakref.WeakSet[Channel] = weakref.WeakSet()


def _after_fork() -> None:
    """A forked process must neither keep the pipe open, nor end the work of its parent when it exits."""
    for channel in _channels:
        channel.is_closed = True
        channel._forget()


system.after_fork(_after_fork)
