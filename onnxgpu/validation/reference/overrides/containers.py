"""Optionals, sequences and maps. An optional is its value, or None."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from onnxgpu.validation.reference.evaluation import Array, Value
from onnxgpu.validation.reference.registry import ABSENT, override

_WRAPPED = "onnx.reference wraps optionals in lists that it never unwraps"


@override("Optional", _WRAPPED)
def optional(value: Value = None, **_type: object) -> Value:
    return value


@override("SequenceInsert", "onnx.reference inserts at the front when the position is the length")
def sequence_insert(sequence: list[Array], tensor: Array, position: Array | None = None) -> list[Array]:
    at = len(sequence) if position is None else position.item()
    if abs(at) > len(sequence):
        raise IndexError(f"position {at} is out of bounds for a sequence of {len(sequence)}")
    return [*sequence[:at], tensor, *sequence[at:]]


@override("ZipMap", ABSENT, domain="ai.onnx.ml")
def zip_map(x: Array, *, classlabels_int64s: Sequence[int] = (), classlabels_strings: Sequence[str] = ()) -> Value:
    labels = [*map(int, classlabels_int64s), *classlabels_strings]
    return [dict(zip(labels, row, strict=True)) for row in np.atleast_2d(x).tolist()]


@override("DictVectorizer", "onnx.reference drops the batch axis and widens floats", domain="ai.onnx.ml")
def dict_vectorizer(
    x: Mapping[Any, Any], *, int64_vocabulary: Sequence[int] = (), string_vocabulary: Sequence[str] = ()
) -> Array:
    absent = "" if any(isinstance(value, str) for value in x.values()) else False  # which every number type absorbs
    row = np.array([[x.get(key, absent) for key in (*int64_vocabulary, *string_vocabulary)]])
    return row.astype(np.float32) if row.dtype.kind in "fb" else row
