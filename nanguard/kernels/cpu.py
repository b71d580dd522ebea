"""The scan of host memory: by the C extension where it was built, otherwise by NumPy."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from nanguard.kernels import formats, numpy_scan
from nanguard.kernels.figures import Figures, combine


def extension() -> Any:
    return None


def scan(arrays: Sequence[np.ndarray]) -> tuple[Sequence[Figures] | bytes, Figures]:
    """The figures of each floating or complex array, and their total."""
    rows = [measure(array) for array in arrays]
    return rows, combine(rows)


def measure(array: np.ndarray) -> Figures:
    """The figures of one floating or complex array."""
    array = _as_real(array)
    return numpy_scan.measure(array, formats.format_of(array.dtype))


def _as_real(array: np.ndarray) -> np.ndarray:
    """A complex array as a view of pairs of real numbers."""
    if array.dtype.kind == "c":
        return array[..., None].view(array.real.dtype)
    if not formats.is_inexact(array.dtype):
        raise TypeError(f"cannot scan an array of dtype {array.dtype}")
    return array
