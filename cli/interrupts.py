"""Ctrl-C that works in a compiler or a kernel too. Python itself acts on it only between two of its own steps."""

import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

INTERRUPTED = 130  # as shells report SIGINT

_GRACE_SECONDS = 1.5  # for the command to end in good order


@contextmanager
def prompt_interrupts() -> Iterator[None]:
    is_pythons = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if not is_pythons or threading.current_thread() is not threading.main_thread():
        yield
        return
    reading, writing = socket.socketpair()  # Windows reports signals to nothing but a socket
    writing.setblocking(False)
    earlier = signal.set_wakeup_fd(writing.fileno())
    has_ended = threading.Event()
    threading.Thread(target=_watch, args=(reading, has_ended), daemon=True).start()
    # Python prints an interrupt that lands in a finalizer, and goes on. The watcher still ends the command.
    report = sys.unraisablehook
    sys.unraisablehook = lambda lost: None if lost.exc_type is KeyboardInterrupt else report(lost)
    try:
        yield
    finally:
        sys.unraisablehook = report
        signal.set_wakeup_fd(earlier)
        writing.close()
        has_ended.set()


def _watch(signals: socket.socket, has_ended: threading.Event) -> None:
    """Ends the process soon after Ctrl-C, even once the command has ended: Python waits at exit for compilers."""
    with signals:
        signals.setblocking(True)  # whatever default timeout the program has set
        while received := signals.recv(64):
            if signal.SIGINT in received:
                time.sleep(_GRACE_SECONDS)
                if not has_ended.is_set():
                    with suppress(OSError):
                        os.write(2, b"interrupted\n")
                os._exit(INTERRUPTED)
