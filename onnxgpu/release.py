"""Tells one state of the code from another, since an editable installation's version never changes."""

import functools
import hashlib
import os
from pathlib import Path

_SOURCES = (".py", ".cuh", ".h")


def version() -> str:
    import importlib.metadata  # which is slow to import, and which running a model does without

    try:
        return importlib.metadata.version("onnxgpu")
    except importlib.metadata.PackageNotFoundError:  # a checkout that is run in place
        return "unknown"


@functools.cache
def identity() -> str:
    return identity_of(Path(__file__).parent)


def identity_of(package: Path) -> str:
    """A hash of the sources' names and contents, which is the same wherever and whenever they were installed."""
    digest = hashlib.sha256()
    for folder, subfolders, files in os.walk(package, followlinks=True):
        subfolders[:] = sorted(name for name in subfolders if name.isidentifier() and name != "__pycache__")
        for name in sorted(name for name in files if name.endswith(_SOURCES) and not name.startswith(".")):
            with open(f"{folder}/{name}", "rb") as file:  # not pathlib, which would take longer than all the rest
                contents = file.read()
            digest.update(f"{folder.removeprefix(str(package))}/{name}\0{len(contents)}\0".encode() + contents)
    return digest.hexdigest()
