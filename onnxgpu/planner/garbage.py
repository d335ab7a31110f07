"""Turns Python's garbage collector off or on for a while."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def collecting(is_enabled: bool) -> Iterator[None]:
    """Planning makes a great many objects and hardly any garbage, which the collector would search again and again."""
    if gc.isenabled() == is_enabled:  # then it restores nothing, which could undo another thread's restoring
        yield
        return
    change, restore = (gc.enable, gc.disable) if is_enabled else (gc.disable, gc.enable)
    change()
    try:
        yield
    finally:
        restore()
