"""What a bundle says of itself. Fields may be added within a format, so a reader skips those that it does not know."""

from __future__ import annotations

import dataclasses
import json
import types
import typing
from dataclasses import dataclass, field
from typing import Any

FORMAT = 1


class ManifestError(Exception):
    pass


@dataclass(frozen=True)
class SavedOptions:
    """The arguments of `Session` that a bundle saves, with the defaults that hold without a bundle."""

    precision: str = "tf32"
    tier: str | None = None
    disable: tuple[str, ...] = ()
    dynamic: tuple[str, ...] = ()
    fetch: tuple[str, ...] = ()
    tune: bool = False
    cuda_graph: bool = True
    memory_limit: int | None = None

    def overridden(self, **given: Any) -> SavedOptions:
        """Returns a copy with the given options. None leaves an option as it is."""
        return dataclasses.replace(self, **{name: value for name, value in given.items() if value is not None})


@dataclass(frozen=True)
class Sample:
    shapes: dict[str, tuple[int, ...]]
    values: dict[str, tuple[bool | int | float, ...]] = field(default_factory=dict)  # those that the plans depend on


@dataclass(frozen=True)
class Span:
    """The sizes of a free dimension that have plans."""

    dimension: str
    low: int
    high: int


@dataclass(frozen=True)
class Build:
    """The plans and kernels for one architecture, which are in the folder of that name."""

    arch: str
    multiprocessors: int  # that the tiles were chosen for
    shared_bytes: int  # the most that a kernel asks for
    plans: int
    kernels: int
    machine: str = ""  # the kind of processor, if the architecture is "host"
    spans: tuple[Span, ...] = ()
    gaps: tuple[str, ...] = ()  # for people: what lacks a plan all the same
    cuda: int = 0  # the major version that the kernels need of a GPU's driver
    cluster: int = 1  # the most blocks that a kernel's clusters have


@dataclass(frozen=True)
class Manifest:
    format: int
    version: str = ""  # of onnxgpu, for people
    release: str = ""  # a hash of its code, which decides whether the builds can be used
    options: SavedOptions = SavedOptions()
    operators: dict[str, str] = field(default_factory=dict)  # a hash of each custom one
    samples: tuple[Sample, ...] = ()
    builds: tuple[Build, ...] = ()

    def to_json(self) -> bytes:
        return json.dumps(dataclasses.asdict(self), indent=1).encode()


def parse_manifest(text: bytes) -> Manifest:
    try:
        document = json.loads(text)
    except (RecursionError, ValueError):
        raise ManifestError("its manifest is not JSON") from None
    number = document.get("format") if isinstance(document, dict) else None
    if type(number) is int and number != FORMAT:
        raise ManifestError(f"it has format {number}, and this release reads format {FORMAT}; upgrade onnxgpu")
    manifest: Manifest = _typed(document, Manifest, "manifest")
    return manifest


def _typed(value: Any, kind: Any, place: str) -> Any:
    """A JSON value as the type that an annotation names."""
    container, inner = typing.get_origin(kind), typing.get_args(kind)
    if dataclasses.is_dataclass(kind) and isinstance(kind, type) and type(value) is dict:
        hints = typing.get_type_hints(kind).items()
        fields = {name: _typed(value[name], hint, f"{place}.{name}") for name, hint in hints if name in value}
        try:
            return kind(**fields)
        except TypeError:
            raise ManifestError(f"its {place} is incomplete") from None
    if container is tuple and type(value) is list:
        return tuple(_typed(item, inner[0], place) for item in value)
    if container is dict and type(value) is dict:
        return {key: _typed(item, inner[1], place) for key, item in value.items()}
    if type(value) in (inner if container in (types.UnionType, typing.Union) else (kind,)):
        return value
    raise ManifestError(f"its {place} has the wrong type")
