"""Compiled kernels on disk, each under the hash of all that went into it."""

from __future__ import annotations

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

_DIGEST_BYTES = 32


def cache_folder() -> Path:
    if chosen := os.environ.get("ONNXGPU_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "onnxgpu"


def key_for(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:40]


def path_of(name: str) -> Path:
    return cache_folder() / "kernels" / name


def read(name: str) -> bytes | None:
    """An entry ends with its own checksum, so a damaged one counts as missing."""
    try:
        entry = path_of(name).read_bytes()
    except OSError:
        return None
    content, digest = entry[:-_DIGEST_BYTES], entry[-_DIGEST_BYTES:]
    return content if hashlib.sha256(content).digest() == digest else None


def write(name: str, content: bytes) -> None:
    """Published by renaming, so no reader sees half of it. A cache that cannot be written only costs time."""
    path, temporary = path_of(name), None
    try:
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        descriptor, temporary = tempfile.mkstemp(dir=path.parent, suffix=".part")
        with os.fdopen(descriptor, "wb") as file:
            file.write(content + hashlib.sha256(content).digest())
        os.replace(temporary, path)
    except OSError:
        if temporary is not None:
            with contextlib.suppress(OSError):
                os.unlink(temporary)
