"""Which samples leave a CTC loss without any alignment."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

from nanguard.diagnosis.trace import Finding


def find_infeasible(labels: Sequence[Sequence[int]], frames: Sequence[int]) -> Finding | None:
    """Takes each sample's labels, without padding, and its number of frames."""
    repeats = [sum(left == right for left, right in pairwise(row)) for row in labels]
    rows = [row for row, have in enumerate(frames) if len(labels[row]) + repeats[row] > have]
    if not rows:
        return None
    count, repeated, have = len(labels[rows[0]]), repeats[rows[0]], frames[rows[0]]
    detail = (
        f"no alignment exists: {count} labels with {repeated} repeat{'s' * (repeated != 1)} "
        f"need {count + repeated} frames, and there are {have}"
    )
    return Finding("infeasible", detail, rows, "ctc", len(frames))
