"""The scan in a framework's own operations, for devices on which no kernel of ours runs."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from nanguard.kernels.figures import Figures, combine

LARGEST_PIECE = 1 << 24  # elements: it bounds temporaries, and float32 counts exactly this far

# Beyond the first number, or its inverse, values are scaled by the second before being squared.
_SCALING = {False: (2.0**40, 2.0**80), True: (2.0**450, 2.0**600)}


def scan(
    arrays: Sequence[Any],
    reduce: Callable[[Any], Any],
    download: Callable[[list[Any]], Sequence[Sequence[float]]],
    piece: int = LARGEST_PIECE,
) -> list[Figures]:
    """Reduce each piece of each real array on its device, then download all the rows at once."""
    reduced = [list(map(reduce, _pieces(array, min(piece, LARGEST_PIECE)))) for array in arrays]
    pending = [row for rows in reduced for row in rows]
    downloaded = iter(download(pending) if pending else ())
    return [combine([_figures(next(downloaded)) for _ in rows]) for rows in reduced]


def reduce_piece(xp: Any, values: Any, is_float64: bool) -> Any:
    """Six numbers on the device, for float32 or float64 values. `xp` has NumPy's names."""
    tests = xp.isnan(values), values == math.inf, values == -math.inf
    counts = [xp.asarray(xp.count_nonzero(test), dtype=values.dtype) for test in tests]
    magnitudes = xp.where(xp.isfinite(values), xp.abs(values), xp.zeros_like(values))
    absmax = xp.max(magnitudes)
    scale = scale_for(xp, absmax, is_float64)
    return xp.stack([*counts, absmax, xp.sum(xp.square(magnitudes * scale)), scale])


def scale_for(xp: Any, absmax: Any, is_float64: bool) -> Any:
    """What to multiply values by, so that their squares neither overflow nor underflow."""
    # Not 1 / absmax, which is subnormal for the largest values, and so zero on most devices.
    limit, factor = _SCALING[is_float64]
    one = xp.ones_like(absmax)
    return xp.where(absmax > limit, one / factor, xp.where(absmax < 1 / limit, one * factor, one))


def _figures(row: Sequence[float]) -> Figures:
    nan, posinf, neginf, absmax, squares, scale = map(float, row)
    return int(nan), int(posinf), int(neginf), absmax, max(math.sqrt(squares) / scale, absmax)


def _pieces(array: Any, largest: int) -> Iterator[Any]:
    shape = tuple(array.shape)
    size = math.prod(shape)
    if size <= largest:
        yield from [array] if size else []
        return
    axis = next(axis for axis, length in enumerate(shape) if length > 1)
    step = max(1, largest // (size // shape[axis]))
    for start in range(0, shape[axis], step):
        yield from _pieces(array[(slice(None),) * axis + (slice(start, start + step),)], largest)
