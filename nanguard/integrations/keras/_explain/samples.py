"""Finds the bad rows of a batch in the arrays that `fit` or `evaluate` was given.

They are found by their contents, so it does not matter how Keras or its backend has shuffled them.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from nanguard.core.incident import Diagnosis
from nanguard.core.scan import to_numpy
from nanguard.core.tree import adapter_of
from nanguard.diagnosis.limits import current_limit
from nanguard.reporting.reporter import Batch

_CHUNK = 1 << 22  # elements that are compared at once
_MOST_ROWS, _MOST_NAMED = 64, 8


class DataSet(NamedTuple):
    arrays: Any  # x, y and the samples' weights, as they were given
    name: str | None = None  # unless it is the training data


def add_samples(data_sets: Sequence[DataSet], diagnosis: Diagnosis, batch: Batch) -> Diagnosis:
    rows, size = diagnosis.rows, diagnosis.batch_size
    if not rows or len(rows) > _MOST_ROWS or len(rows) == size != 1:
        return diagnosis
    given = [each for each in _flat(batch) if tuple(getattr(each, "shape", ()))[:1] == (size,)]
    for data_set in data_sets:
        whole = list(_flat(data_set.arrays))
        if not all(map(_is_array, whole)):
            continue
        # A step may also take its state, and the weights that Keras has made of `class_weight`.
        for start in reversed(range(len(given) - len(whole) + 1)):
            pairs = _paired(given[start : start + len(whole)], whole)
            found = [_indices_of(row, pairs) for row in rows] if pairs else []
            if found and all(found):
                return _with(diagnosis, found, data_set.name)
    return diagnosis


def _with(diagnosis: Diagnosis, found: list[list[int]], name: str | None) -> Diagnosis:
    samples = sorted({index for each in found for index in each})
    if len(samples) > len(found):
        shown = ", ".join(map(str, samples[:_MOST_NAMED])) + ", ..." * (len(samples) > _MOST_NAMED)
        copies = f"{diagnosis.detail}; the data set has copies of these rows, as samples {shown}"
        return replace(diagnosis, detail=copies)
    detail = f"{diagnosis.detail}, in {name}" if name else diagnosis.detail
    return replace(diagnosis, samples=samples, detail=detail)


def _paired(batch: Sequence[Any], whole: Sequence[Any]) -> list[tuple[np.ndarray, Any]] | None:
    pairs = list(zip(batch, whole, strict=True))
    alike = all(math.prod(one.shape[1:]) == math.prod(other.shape[1:]) for one, other in pairs)
    return [(to_numpy(one), other) for one, other in pairs] if alike else None


def _indices_of(row: int, pairs: list[tuple[np.ndarray, Any]]) -> list[int]:
    """Of several copies, the one that stands among the batch's other rows, if there is one."""
    size, count = len(pairs[0][0]), pairs[0][1].shape[0]
    chunk = max(_CHUNK // max(each[0].size for each, _ in pairs), 1)
    found: list[int] = []
    for start in range(0, count, chunk):
        current_limit().check()
        same = _equal(pairs, slice(row, row + 1), slice(start, start + chunk))
        found += (start + np.flatnonzero(same)).tolist()
    starts = [each - row for each in found if 0 <= each - row <= count - size]
    if 1 < len(found) <= _MOST_ROWS:
        in_order = [it for it in starts if _equal(pairs, slice(None), slice(it, it + size)).all()]
        return [each + row for each in in_order] or found
    return found


def _equal(pairs: list[tuple[np.ndarray, Any]], rows: slice, samples: slice) -> Any:
    same: Any = True
    for batch, whole in pairs:
        part = whole.iloc[samples].to_numpy() if hasattr(whole, "iloc") else whole[samples]
        part = part if isinstance(part, np.ndarray) else to_numpy(part)
        if batch.dtype.kind in "biuf":  # Strings have become bytes, and the numbers are enough.
            with np.errstate(all="ignore"):
                part = part.astype(batch.dtype, copy=False).reshape(len(part), -1)
            wanted = batch[rows].reshape(-1, part.shape[1])
            same = same & ((part == wanted) | ((part != part) & (wanted != wanted))).all(axis=1)
    return np.broadcast_to(same, len(part))


def _is_array(value: Any) -> bool:
    dense = not hasattr(value, "row_splits") and not hasattr(value, "dense_shape")
    return hasattr(value, "iloc") or (dense and hasattr(value, "shape") and bool(adapter_of(value)))


def _flat(structure: Any) -> Iterator[Any]:
    """In one order for a batch and its data set, though a backend may sort a dict's keys."""
    if isinstance(structure, Mapping):
        structure = [structure[key] for key in sorted(structure, key=str)]
    if isinstance(structure, list | tuple):
        for each in structure:
            yield from _flat(each)
    elif structure is not None:
        yield structure
