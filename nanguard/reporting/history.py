"""A run's loss and gradient norm, in space that does not grow with its length.

Steps are merged into buckets whose width doubles as the run goes on. A bucket keeps its lowest and
highest value, so no spike is averaged away. The latest steps are also kept one by one, since the
end is what a dead run is asked about.
"""

from __future__ import annotations

import json
import math
from pathlib import Path
from time import monotonic

import numpy as np

from nanguard.reporting.atomic import replacing

HISTORY_VERSION = 1
MOST_BUCKETS = 2048
RECENT_STEPS = 256
SERIES = ("loss", "norm")

_MOST_PENDING = 3 * 4096
_SHORTEST_WAIT, _LONGEST_WAIT = 1.0, 30.0

# The columns of a bucket: its first and last step, then these four for the loss and for the norm.
_FIRST, _LAST = 0, 1
_COUNT, _LOW, _MEAN, _HIGH = (slice(start, None, 4) for start in (2, 3, 4, 5))
_COLUMNS = 10


class History:
    """Collects one guard's figures, and keeps `history/<run>.json` up to date."""

    def __init__(self, folder: Path, run: str, rank: int, framework: str) -> None:
        self._path = folder / "history" / f"{run}.json"
        self._header = {
            "version": HISTORY_VERSION,
            "run": run,
            "rank": rank,
            "framework": framework,
        }
        self._pending: list[float | None] = []  # Flat, so that the garbage collector stays idle.
        self._buckets = np.empty((0, _COLUMNS))
        self._recent = np.empty((0, 3))
        self._width = 1
        self._started = monotonic()
        self._due = self._started + _SHORTEST_WAIT

    def add(self, step: int, loss: float | None, norm: float | None) -> None:
        """Note one step. Now and then this writes the file, and so may raise OSError."""
        self._pending += (step, loss, norm)
        if monotonic() > self._due:
            self.flush()
        elif len(self._pending) >= _MOST_PENDING:
            self._absorb_pending()

    def flush(self) -> None:
        # A kill costs a tenth of the run at most, and a long run seldom pays for a write.
        now = monotonic()
        self._due = now + min(max((now - self._started) / 10, _SHORTEST_WAIT), _LONGEST_WAIT)
        self._absorb_pending()
        if not len(self._buckets):
            return
        record = self._header | {
            "width": self._width,
            "buckets": _describe(self._buckets),
            "recent": _describe(_as_buckets(self._recent)),
        }
        with replacing(self._path) as file:
            file.write(json.dumps(record, allow_nan=False, separators=(",", ":")).encode())

    def _absorb_pending(self) -> None:
        if not self._pending:
            return
        pending, self._pending = self._pending, []
        steps = np.array(pending, dtype=np.float64).reshape(-1, 3)
        self._recent = np.concatenate([self._recent, steps])[-RECENT_STEPS:]
        buckets = np.concatenate([self._buckets, _as_buckets(steps)])
        buckets = buckets[np.argsort(buckets[:, _FIRST], kind="stable")]  # A run may be rewound.
        while len(starts := _group_starts(buckets, self._width)) > MOST_BUCKETS:
            self._width *= 2
        self._buckets = _merge(buckets, starts)


def _as_buckets(steps: np.ndarray) -> np.ndarray:
    """Rows of step, loss and norm as buckets of one step. NaN stands for no value."""
    known = np.isfinite(steps[:, 1:])
    buckets = np.empty((len(steps), _COLUMNS))
    buckets[:, _FIRST] = buckets[:, _LAST] = steps[:, 0]
    buckets[:, _COUNT] = known
    buckets[:, _LOW] = buckets[:, _MEAN] = buckets[:, _HIGH] = np.where(known, steps[:, 1:], np.nan)
    return buckets


def _group_starts(buckets: np.ndarray, width: int) -> np.ndarray:
    slots = buckets[:, _FIRST].astype(np.int64) // width
    return np.flatnonzero(np.diff(slots, prepend=slots[0] - 1))


def _merge(buckets: np.ndarray, starts: np.ndarray) -> np.ndarray:
    merged = np.empty((len(starts), _COLUMNS))
    merged[:, _FIRST] = buckets[starts, _FIRST]
    merged[:, _LAST] = np.maximum.reduceat(buckets[:, _LAST], starts)
    merged[:, _COUNT] = np.add.reduceat(buckets[:, _COUNT], starts)
    with np.errstate(all="ignore"):  # The script may have asked NumPy to raise.
        merged[:, _LOW] = np.fmin.reduceat(buckets[:, _LOW], starts)
        merged[:, _HIGH] = np.fmax.reduceat(buckets[:, _HIGH], starts)
        # Weighing before adding keeps the mean of huge values from overflowing.
        totals = np.repeat(merged[:, _COUNT], np.diff(starts, append=len(buckets)), axis=0)
        parts = np.where(buckets[:, _COUNT], buckets[:, _MEAN] * (buckets[:, _COUNT] / totals), 0)
        mean = np.add.reduceat(parts, starts)
        merged[:, _MEAN] = np.clip(mean, merged[:, _LOW], merged[:, _HIGH])
    return merged


def _describe(buckets: np.ndarray) -> dict[str, object]:
    record: dict[str, object] = {
        "first": buckets[:, _FIRST].astype(np.int64).tolist(),
        "last": buckets[:, _LAST].astype(np.int64).tolist(),
    }
    for index, series in enumerate(SERIES):
        record[series] = {
            name: [
                None if math.isnan(value) else value for value in buckets[:, at][:, index].tolist()
            ]
            for name, at in (("low", _LOW), ("mean", _MEAN), ("high", _HIGH))
        }
    return record
