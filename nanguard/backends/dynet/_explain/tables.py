"""Names the rows of a lookup table that hold NaN or Inf, so that the word can be found."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import numpy as np

from nanguard.backends.dynet._protect.parameters import Parameters

_MOST_ROWS_SHOWN = 5


class ParameterNames:
    """The names of some collections' parameters, as their values are now."""

    def __init__(self, collections: Sequence[Parameters]) -> None:
        self._places = {
            key: (each, index) for each in collections for index, key in enumerate(each.keys)
        }
        self._bad_rows: dict[Hashable, tuple[np.ndarray, np.ndarray]] = {}

    def of_node(self, keys: Sequence[Hashable], values: np.ndarray) -> str:
        """For a node that reads the parameter with one of these keys, and got these values."""
        key = next((each for each in keys if each in self._places), None)
        if key is None:
            return ""
        collection, index = self._places[key]
        name = collection.names[index]
        if np.isfinite(values).all():
            return name
        numbers, rows = self._read_bad_rows(key)
        if not len(numbers):
            return name
        # DyNet does not tell which rows a node has looked up, but their contents do.
        read = values.reshape(-1, rows.shape[1])
        read = read[~np.isfinite(read).all(axis=1)][:_MOST_ROWS_SHOWN]
        alike = [np.isclose(rows, each, equal_nan=True).all(axis=1) for each in read]
        matches = numbers[np.any(alike, axis=0)]
        return f"{_list_rows(matches)} of {name}" if len(matches) else name

    def bad_rows_of(self, name: str) -> str | None:
        """None if no table, or more than one, has this name and bad rows."""
        keys = [key for key, (each, index) in self._places.items() if each.names[index] == name]
        found = [numbers for numbers, _ in map(self._read_bad_rows, keys) if len(numbers)]
        return _list_rows(found[0]) if len(found) == 1 else None

    def _read_bad_rows(self, key: Hashable) -> tuple[np.ndarray, np.ndarray]:
        if key not in self._bad_rows:
            collection, index = self._places[key]
            self._bad_rows[key] = collection.bad_rows(index)
        return self._bad_rows[key]


def _list_rows(numbers: np.ndarray) -> str:
    shown = ", ".join(map(str, numbers[:_MOST_ROWS_SHOWN]))
    more = len(numbers) - _MOST_ROWS_SHOWN
    if len(numbers) == 1:
        return f"row {shown}"
    return f"rows {shown} and {more:,} more" if more > 0 else f"rows {shown}"
