"""Whether this program can start another Python."""

import sys
from pathlib import Path


def has_interpreter() -> bool:
    """Whether `sys.executable` is Python. In a frozen or embedding program it is that program, which must not start."""
    return not getattr(sys, "frozen", False) and Path(sys.executable or "").name.lower().startswith("python")
