"""The scan in NumPy alone: for installs without a compiler, and for long doubles."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from nanguard.kernels import formats
from nanguard.kernels.figures import Figures, combine

_CHUNK = 1 << 15  # elements; temporaries of this size stay in the cache
_SAFE_TO_SQUARE = (1e-140, 1e140)
_SUBNORMAL = np.array([1], np.uint32).view(np.float32)


def measure(array: np.ndarray, element: formats.Format | None) -> Figures:
    """Read the array's bits as `element`, or as its own dtype if that is None."""
    steps = list(zip(array.shape, array.strides, strict=True))
    repeats = math.prod(size for size, stride in steps if not stride)  # by broadcasting
    array = array[(*(slice(None if stride else 1) for _, stride in steps), ...)]
    total: Figures = (0, 0, 0, 0.0, 0.0)
    with np.errstate(all="ignore"):
        for chunk in _chunks(array):
            total = combine([total, _measure_values(_decode(chunk, element))])
    nan, posinf, neginf, absmax, norm = total
    return nan * repeats, posinf * repeats, neginf * repeats, absmax, norm * math.sqrt(repeats)


def _chunks(array: np.ndarray) -> Iterator[np.ndarray]:
    if array.dtype.itemsize in (1, 2, 4, 8):
        array = array.view(f"u{array.dtype.itemsize}")
    yield from np.nditer(
        array, flags=["external_loop", "buffered", "zerosize_ok"], buffersize=_CHUNK, order="K"
    )


def _decode(bits: np.ndarray, element: formats.Format | None) -> np.ndarray:
    if element is None:
        return bits
    if isinstance(element, bytes):
        return np.frombuffer(element, np.float32)[bits].astype(np.float64)
    if element & formats.SWAPPED:
        return _decode(bits.byteswap(), element - formats.SWAPPED)
    if element == formats.BFLOAT16:
        bits = bits.astype(np.uint32) << 16
    values = bits.view(f"f{bits.dtype.itemsize}").astype(np.float64, copy=False)
    if bits.dtype.itemsize == 4 and _SUBNORMAL.astype(np.float64) == 0:
        # A library built with fast-math, such as DyNet, has made casts lose subnormal numbers.
        magnitudes = bits & 0x7FFFFFFF
        return np.where(magnitudes < 1 << 23, magnitudes * 2.0**-149, values)
    return values


def _measure_values(values: np.ndarray) -> Figures:
    nan = posinf = neginf = 0
    absmax = np.abs(values).max(initial=0)
    if not np.isfinite(absmax):
        nan = int(np.count_nonzero(np.isnan(values)))
        posinf = int(np.count_nonzero(values == np.inf))
        neginf = int(np.count_nonzero(values == -np.inf))
        values = values[np.isfinite(values)]
        absmax = np.abs(values).max(initial=0)
    scale = 1.0
    if absmax and not _SAFE_TO_SQUARE[0] < absmax < _SAFE_TO_SQUARE[1]:
        values, scale = values / absmax, float(absmax)
    # Not `dot`: BLAS would wake its threads for each chunk.
    return nan, posinf, neginf, float(absmax), scale * math.sqrt(np.square(values).sum())
