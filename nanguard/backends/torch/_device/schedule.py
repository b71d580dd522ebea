"""Chooses the backward passes after which the gradients on a GPU are read."""

from __future__ import annotations

from nanguard.core.stats import ScanResult

UNSEEN = ScanResult([], [])  # stands for the scan of a pass that was not read

_UPDATES_AFTER_A_FAULT = 50


class Schedule:
    """A NaN survives accumulation, so it is enough to read the last pass before an update.

    Earlier updates tell which that is. The gradients are read at the update in any case.
    """

    def __init__(self) -> None:
        # Whether `clip_by_global_norm` reads them next, and untouched, so that we need not.
        self.clip_follows = False
        self._counts: set[int] = set()  # of the passes that updates have had
        self._thorough = 0  # updates for which every pass is read

    def wants(self, number: int) -> bool:
        """Whether to read the pass with this number, counted from 1 since the last update."""
        if self._thorough or number > max(self._counts, default=0):
            return True
        return number in self._counts and not self.clip_follows

    def may_be_last(self, number: int) -> bool:
        return number in self._counts or self.wants(number)

    def after_update(self, passes: int) -> None:
        self._counts.add(passes)
        self._thorough = max(self._thorough - 1, 0)

    def be_thorough(self) -> None:
        """After a fault, or when the script edits the gradients between two passes."""
        self._thorough = _UPDATES_AFTER_A_FAULT
