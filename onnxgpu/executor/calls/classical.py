"""The part of classical machine learning that runs in Python: the operators on maps, and TfIdfVectorizer."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxgpu.errors import InputError, ModelError
from onnxgpu.executor.values import Maps
from onnxgpu.loader import Node

Array = NDArray[Any]


def zip_map(x: Array, *, classlabels_int64s: Sequence[int] = (), classlabels_strings: Sequence[str] = ()) -> Maps:
    labels = classlabels_strings or classlabels_int64s
    if x.ndim not in (1, 2) or x.shape[-1] != len(labels):
        raise InputError(f"it has {len(labels)} labels, and is given the shape {list(x.shape)}")
    return Maps(labels, np.atleast_2d(x))


def cast_map(x: Mapping[int, Any], *, cast_to: str = "TO_FLOAT", map_form: str = "DENSE", max_map: int = 1) -> Array:
    if cast_to not in ("TO_FLOAT", "TO_INT64", "TO_STRING") or map_form not in ("DENSE", "SPARSE"):
        raise ModelError(f"it cannot cast {cast_to!r} in the form {map_form!r}")
    if map_form == "SPARSE" and min(x, default=0) < 0:
        raise InputError(f"the key {min(x)} is negative, and is to be a position")
    values = [x.get(key, "0") for key in (sorted(x) if map_form == "DENSE" else range(max_map))]
    if cast_to == "TO_STRING":
        return np.array([[v if isinstance(v, str) else f"{v:f}" for v in values]], object)
    if cast_to == "TO_INT64":  # a long integer would not survive as a float
        return np.array([[int(v if str(v).strip().lstrip("+-").isdigit() else float(v)) for v in values]], np.int64)
    return np.array([list(map(float, values))], np.float32)


class _DictVectorizer:
    """Gives a map's values in the vocabulary's order. They already have the type that the model declares."""

    def __init__(self, *, int64_vocabulary: Sequence[int] = (), string_vocabulary: Sequence[str] = ()) -> None:
        vocabulary: Sequence[Any] = string_vocabulary or int64_vocabulary
        self._length, self._columns = len(vocabulary), dict[Any, list[int]]()
        for column, key in enumerate(vocabulary):
            self._columns.setdefault(key, []).append(column)

    def __call__(self, x: Mapping[Any, Any]) -> Array:
        example = np.asarray(next(iter(x.values()), np.float32(0)))
        row = np.full(self._length, "", object) if example.dtype.kind == "U" else np.zeros(self._length, example.dtype)
        for key, value in x.items():
            for column in self._columns.get(key, ()):
                row[column] = value
        return row[None]


class _TfIdfVectorizer:
    """Counts each row's n-grams, which it matches a token at a time, in all rows at once."""

    def __init__(
        self,
        *,
        mode: str,
        min_gram_length: int,
        max_gram_length: int,
        max_skip_count: int,
        ngram_counts: Sequence[int],
        ngram_indexes: Sequence[int],
        pool_int64s: Sequence[int] = (),
        pool_strings: Sequence[str] = (),
        weights: Sequence[float] = (),
    ) -> None:
        pool: Sequence[Any] = pool_strings or pool_int64s
        if mode not in ("TF", "IDF", "TFIDF") or not 0 < min_gram_length <= max_gram_length or max_skip_count < 0:
            raise ModelError("its mode, its lengths of n-grams or its max_skip_count is not valid")
        self._mode, self._skips, self._takes_strings = mode, max_skip_count, bool(pool_strings)
        self._numbers = {token: number for number, token in enumerate(dict.fromkeys(pool), 1)}  # others are 0
        sections = np.split(np.array([self._numbers[token] for token in pool], np.int64), ngram_counts)[1:]
        counts = [len(section) // length for length, section in enumerate(sections, 1)]
        is_whole = all(len(section) % length == 0 for length, section in enumerate(sections, 1))
        if not is_whole or sum(counts) != len(ngram_indexes) or min(ngram_indexes, default=-1) < 0:
            raise ModelError("its ngram_counts and ngram_indexes do not fit its pool")
        if weights and len(weights) != len(ngram_indexes):
            raise ModelError(f"it has {len(weights)} weights for {len(ngram_indexes)} n-grams")
        self._columns, self._width = np.array(ngram_indexes), max(ngram_indexes) + 1
        self._weights = np.array(weights, np.float32) if weights and mode != "TF" else np.ones(sum(counts), np.float32)
        firsts = np.cumsum([0, *counts])
        self._tries = {
            length: self._trie(section.reshape(-1, length), firsts[length - 1])
            for length, section in enumerate(sections, 1)
            if min_gram_length <= length <= max_gram_length and section.size
        }

    def _keys(self, prefixes: Array | int, tokens: Array) -> Array:
        return np.asarray(prefixes * (len(self._numbers) + 1) + tokens)

    def _trie(self, grams: Array, first_number: int) -> tuple[list[Array], Array]:
        """Returns the sorted keys of the prefixes of each length, and the n-gram's number for each of the longest."""
        levels, prefixes = [], np.zeros(len(grams), np.int64)
        for tokens in grams.T:
            keys, first, prefixes = np.unique(self._keys(prefixes, tokens), return_index=True, return_inverse=True)
            levels.append(keys)
        return levels, first_number + first

    def __call__(self, x: Array) -> Array:
        if x.ndim > 2 or (x.dtype == object) != self._takes_strings:
            kind = "strings" if self._takes_strings else "integers"
            raise InputError(f"it takes {kind} of the shape [rows, tokens] or [tokens], not {x.dtype}{list(x.shape)}")
        numbers = map(self._numbers.get, x.ravel().tolist(), itertools.repeat(0))
        tokens = np.atleast_2d(np.fromiter(numbers, np.int64, x.size).reshape(x.shape))
        result, known = np.zeros((len(tokens), self._width), np.float32), np.nonzero(tokens)
        for length, (levels, grams) in self._tries.items():
            for stride in range(1, min(self._skips + 1, tokens.shape[1]) + 1 if length > 1 else 2):
                fits = known[1] + (length - 1) * stride < tokens.shape[1]
                rows, starts, prefixes = known[0][fits], known[1][fits], np.zeros(np.count_nonzero(fits), np.int64)
                for place, level in enumerate(levels):
                    keys = self._keys(prefixes, tokens[rows, starts + place * stride])
                    prefixes = np.searchsorted(level, keys).clip(max=len(level) - 1)
                    found = level[prefixes] == keys
                    rows, starts, prefixes = rows[found], starts[found], prefixes[found]
                hits, weights = (rows, self._columns[grams[prefixes]]), self._weights[grams[prefixes]]
                if self._mode == "IDF":
                    result[hits] = weights
                else:
                    np.add.at(result, hits, weights)
        return result if x.ndim == 2 else result[0]


OPERATORS: dict[str, Callable[..., Any]] = {"CastMap": cast_map, "ZipMap": zip_map}
_VECTORIZERS: dict[str, Callable[..., Callable[..., Array]]] = {
    "DictVectorizer": _DictVectorizer,
    "TfIdfVectorizer": _TfIdfVectorizer,
}
_built: weakref.WeakKeyDictionary[Node, Callable[..., Array]] = weakref.WeakKeyDictionary()


def vectorizer_for(node: Node) -> Callable[..., Array]:
    """Returns a node's function of its input, which indexes the vocabulary once for all runs."""
    if node not in _built:
        _built[node] = _VECTORIZERS[node.op_type](**node.attributes)
    return _built[node]
