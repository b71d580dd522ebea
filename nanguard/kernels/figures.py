"""What every kernel returns for an array: NaN, +Inf and -Inf counts, absmax and L2 norm."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterable, Sequence

Figures = tuple[int, int, int, float, float]

_PACKED = struct.Struct("qqqdd")  # `Figures` in cpu_scan.h


def combine(parts: Iterable[Figures]) -> Figures:
    """The figures of several arrays, or pieces of one, taken together."""
    columns = list(zip(*parts, strict=True))
    if not columns:
        return 0, 0, 0, 0.0, 0.0
    nan, posinf, neginf, absmax, norm = columns
    return sum(nan), sum(posinf), sum(neginf), max(absmax), _hypot(norm)


def _hypot(norms: Sequence[float]) -> float:
    if max(norms) < 2.0**1000:
        return math.hypot(*norms)
    # `hypot` would scale these by a subnormal number, and give NaN where those are flushed.
    return math.hypot(*(norm * 2.0**-100 for norm in norms)) * 2.0**100


def unpack(rows: Sequence[Figures] | bytes) -> Iterable[Figures]:
    """One entry for each array, from a list of them or from the C extension's packed form."""
    return _PACKED.iter_unpack(rows) if isinstance(rows, bytes) else rows


def of_number(value: float) -> Figures:
    if math.isfinite(value):
        return 0, 0, 0, abs(value), abs(value)
    return int(math.isnan(value)), int(value > 0), int(value < 0), 0.0, 0.0
