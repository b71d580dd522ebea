"""Where a tensor's non-finite elements are, at one bit for each element and kind."""

from __future__ import annotations

import math

import numpy as np

from nanguard.core.stats import Stats

FINITE, NAN, POSINF, NEGINF = 0, 1, 2, 3


class Marks:
    def __init__(self, values: np.ndarray, stats: Stats) -> None:
        self._shape = values.shape
        self._bits: dict[int, np.ndarray | None] = {}  # None where every element is of that kind
        if np.iscomplexobj(values):
            values = np.where(np.isfinite(values.real), values.imag, values.real)
        for kind, count in ((NAN, stats.nan), (POSINF, stats.posinf), (NEGINF, stats.neginf)):
            if count:
                found = _find(values, kind)
                self._bits[kind] = None if found.all() else np.packbits(found)

    def kinds(self) -> np.ndarray:
        """Each element's kind, as int8."""
        size = math.prod(self._shape)
        kinds = np.zeros(size, np.int8)
        for kind, bits in self._bits.items():
            kinds += kind if bits is None else np.unpackbits(bits, count=size).view(np.int8) * kind
        return kinds.reshape(self._shape)


def _find(values: np.ndarray, kind: int) -> np.ndarray:
    if kind == NAN:
        return np.isnan(values)
    return np.asarray(values == (np.inf if kind == POSINF else -np.inf))
