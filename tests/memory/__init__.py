"""Checks on how kernels use memory, for pytest and the fuzzer."""

import contextlib

from tests.memory.asan import sanitized
from tests.memory.poison import poisoned


@contextlib.contextmanager
def checked(*, poison, asan):
    with sanitized() if asan else contextlib.nullcontext(), poisoned() if poison else contextlib.nullcontext():
        yield
