"""What one expression held in a trial: enough to choose a remedy, and to compare two trials."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nanguard.core.scan import measure, to_numpy

_SAMPLE, _MOST_KEPT = 1 << 16, 1 << 19  # elements of one evaluation, and of all together
_MOST_COPIED = 1 << 14  # elements of one evaluation, from a device
_ROUNDING = {"float16": 1e-2, "bfloat16": 5e-2}
_USUAL_ROUNDING = 1e-4


class _Sample(NamedTuple):
    shape: tuple[int, ...]
    values: np.ndarray
    rows: np.ndarray  # of each value
    finite_rows: np.ndarray


class Observed:
    """Covers all evaluations of the expression in the step. `low` and `high` are finite values."""

    def __init__(self) -> None:
        self.dtype = ""
        self.shape: tuple[int, ...] = ()
        self.is_array = False  # and no Python number
        self.finite = True
        self.is_sampled = False  # so that `low`, `high`, `has_zero` and `whole` cover a part
        self.has_zero = False
        self.whole = True  # all its finite values are whole numbers
        self.smallest = math.inf  # number of elements
        self.low, self.high = math.inf, -math.inf
        self._samples: list[_Sample] = []
        self._kept = 0

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype

    def add(self, value: Any) -> None:
        self.is_array = hasattr(value, "dtype")
        shape = tuple(getattr(value, "shape", ()))
        on_device = "cpu" not in str(getattr(value, "device", "cpu")).lower()
        if on_device and math.prod(shape) > _MOST_COPIED:
            stats, self.is_sampled = measure(value), True
            self.finite &= stats.finite
            self.high = max(self.high, stats.absmax)
            if self._kept >= _MOST_KEPT:
                return
            value = value[_thinned(shape)]
        array = np.asarray(to_numpy(value) if self.is_array else value)
        name = re.search(r"b?float\d*|complex|bool|int", str(getattr(value, "dtype", array.dtype)))
        self.dtype, self.shape = name[0] if name else "", shape
        self.smallest = min(self.smallest, array.size)
        array = np.abs(array) if self.dtype == "complex" else array
        finite = np.isfinite(array)
        self.finite &= bool(finite.all())
        self.has_zero |= not array.all()
        if finite.any():
            values = array if finite.all() else array[finite]
            self.whole = self.whole and (not self.is_float or not (values % 1).any())
            self.low = min(self.low, float(values.min()))
            self.high = max(self.high, float(values.max()))
        if array.size and self._kept < _MOST_KEPT:
            count = len(array) if array.ndim else 1
            at = np.arange(0, array.size, array.size // _SAMPLE | 1)
            values = array.reshape(-1)[at].astype(np.float64)
            finite_rows = finite.reshape(count, -1).all(axis=1)
            self._samples.append(
                _Sample(array.shape, values, at // (array.size // count), finite_rows)
            )
            self._kept += max(at.size, 64)

    def agreement(
        self,
        after: Observed,
        bad_rows: tuple[Sequence[int], int | None],
        edges: Sequence[float],
        scale: Callable[[np.ndarray], np.ndarray] | None,
    ) -> int | None:
        """How many healthy values stayed within rounding, or None if one did not.

        Healthy are those in finite rows that the diagnosis did not name, unless they equal one
        of `edges`, where the function is singular. They are compared after `scale`.
        """
        if [each.shape for each in self._samples] != [each.shape for each in after._samples]:
            return None
        rounding = max(_ROUNDING.get(each.dtype, _USUAL_ROUNDING) for each in (self, after))
        count = 0
        for before, now in zip(self._samples, after._samples, strict=True):
            healthy = before.finite_rows[before.rows]
            if before.shape[:1] == (bad_rows[1],):
                healthy &= ~np.isin(before.rows, bad_rows[0])
            for edge in edges:
                healthy &= ~np.isclose(before.values, edge, rtol=rounding, atol=0)
            old, new = before.values[healthy], now.values[healthy]
            old, new = (scale(old), scale(new)) if scale else (old, new)
            if old.size:
                # A wider type also removes the error that large terms left in a small sum.
                typical = (np.median if self.dtype == after.dtype else np.max)(np.abs(old))
                allowed = rounding * (np.abs(old) + typical) + 1e-6
                if not (np.abs(new - old) <= allowed).all():
                    return None
            count += old.size
        return count


def _thinned(shape: tuple[int, ...]) -> tuple[slice, ...]:
    """Takes every few elements along the longest axes, and keeps all rows where it can."""
    steps = [1] * len(shape)
    while (
        math.prod(sizes := [-(-n // s) for n, s in zip(shape, steps, strict=True)]) > _MOST_COPIED
    ):
        inner = max(sizes[1:], default=1)
        steps[sizes.index(inner, 1) if inner > 1 else 0] *= 2
    return tuple(slice(None, None, step) for step in steps)
