"""Weights stored beside the model. They are mapped, not read, so a model may be larger than memory."""

import mmap
from pathlib import Path

import onnx

from onnxgpu.bundle.archive import Archive
from onnxgpu.errors import ModelError
from onnxgpu.loader.source import identify

_SMALLEST_MAPPED = 1 << 16
_MAX_MAPPED_FILES = 256  # each mapping holds a descriptor, and some exporters write a file for every tensor


class ExternalData:
    """The data files of one model."""

    def __init__(self, model_path: str | None, bundle: Archive | None = None) -> None:
        # The Hugging Face cache links both a model and its data into another folder, so the real one counts too.
        given = Path(model_path or "")
        self._folders = (given.parent.resolve(), given.resolve().parent) if model_path else ()
        self._files: dict[str, memoryview] = {}
        self.paths: dict[Path, memoryview] = {}  # a file is opened once, however its location is spelled
        self._mapped_files, self._bundle = 0, bundle

    def read(self, tensor: onnx.TensorProto, needed: int, what: str) -> memoryview:
        """The `needed` bytes of a tensor."""
        fields = {entry.key: entry.value for entry in tensor.external_data}
        location = fields.get("location")
        try:
            offset, length = int(fields.get("offset") or 0), int(fields.get("length") or 0) or needed
        except ValueError:
            offset = length = -1
        if not location or not isinstance(location, str) or "\0" in location or min(offset, length) < 0:
            raise ModelError(f"{what} has a damaged reference to external data; export the model again")
        if length != needed:
            raise ModelError(f"{what} has {length:,} bytes of data but its shape needs {needed:,}; export it again")
        if location not in self._files:
            self._files[location] = self._bundle.member(location) if self._bundle else self._open(location)
        data = self._files[location]
        if offset + needed > len(data):
            raise ModelError(
                f"the external data file {location!r} is truncated: it has {len(data):,} bytes and {what} ends at "
                f"{offset + needed:,}; download or export it again"
            )
        return data[offset : offset + needed]

    def _open(self, location: str) -> memoryview:
        try:
            if (path := self._locate(location)) not in self.paths:
                self.paths[path] = self._contents(path)
        except (OSError, RuntimeError) as error:  # RuntimeError: a loop of links
            reason = getattr(error, "strerror", error)
            raise ModelError(f"cannot read the external data file {location!r}: {reason}") from None
        if (head := bytes(self.paths[path][:64])).startswith(b"version https://git-lfs"):
            raise ModelError(f"the external data file {location!r} is {identify(head)}")
        return self.paths[path]

    def _contents(self, path: Path) -> memoryview:
        with path.open("rb") as file:
            if path.stat().st_size < _SMALLEST_MAPPED or self._mapped_files >= _MAX_MAPPED_FILES:
                return memoryview(file.read())
            self._mapped_files += 1
            return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))

    def _locate(self, location: str) -> Path:
        if not self._folders:
            raise ModelError(f"the model keeps weights in the external data file {location!r}; load it by its path")
        candidates = [(folder / location).resolve() for folder in self._folders]
        allowed = [path for path in candidates if any(path.is_relative_to(folder) for folder in self._folders)]
        if not allowed:
            raise ModelError(
                f"the external data file {location!r} lies outside the model's folder, which is refused; "
                "keep the data beside the model"
            )
        for path in allowed:
            if path.is_file():
                return path
        raise ModelError(f"the model's external data file {location!r} is missing; put it in {str(self._folders[0])!r}")
