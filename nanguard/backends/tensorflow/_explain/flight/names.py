"""Finds what the script calls the data of a step: an argument, a key or a variable."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

import numpy as np
import tensorflow as tf

from nanguard.backends.tensorflow._internals import recording as internals
from nanguard.core.sites import is_user_file

_DEEPEST, _WIDEST = 2, 64

Named = list[tuple[str, Any]]


def users_arrays(frame: FrameType | None) -> Named:
    """The arrays in the user's frames, the innermost first."""
    found: Named = []
    while frame is not None:
        if is_user_file(frame.f_code.co_filename):
            found += _arrays_by_name(dict(frame.f_locals))
        frame = frame.f_back
    return found


def name_inputs(
    data: Mapping[int, Any], arguments: Mapping[str, Any], others: Named
) -> dict[int, str]:
    """By each tensor's id, the name of the array that it is, or that it was converted from."""
    arrays = [*_arrays_by_name(arguments), *others]
    names = {}
    for key, tensor in data.items():
        name = next((name for name, each in arrays if _is_same(key, tensor, each)), None)
        if name is not None:
            names[key] = name
    return names


def _arrays_by_name(table: Mapping[str, Any]) -> Named:
    """Plain names come before items, and a prompt's `_` is none."""
    found = (it for name in table if not name.startswith("_") for it in _arrays(name, table[name]))
    return sorted(found, key=lambda pair: pair[0].count("["))


def _arrays(name: str, value: Any, depth: int = 0) -> Iterator[tuple[str, Any]]:
    kind = type(value)
    if kind is np.ndarray or issubclass(kind, tf.Tensor):
        yield name, value
    elif depth < _DEEPEST and issubclass(kind, (dict, list, tuple)):
        items = dict.items(value) if issubclass(kind, dict) else enumerate(value)
        for key, each in list(itertools.islice(items, _WIDEST)):
            yield from _arrays(f"{name}[{key!r}]", each, depth + 1)


def _is_same(key: int, tensor: Any, array: Any) -> bool:
    if type(array) is not np.ndarray or array.dtype.kind not in "biufc":
        return internals.tensor_id(array) == key
    if array.shape != tuple(tensor.shape):
        return False
    values = np.asarray(tensor)
    with np.errstate(all="ignore"):
        return array.astype(values.dtype, copy=False).tobytes() == values.tobytes()
