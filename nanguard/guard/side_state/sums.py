"""Finds a running total of the script's that a skipped batch's loss has made NaN."""

from __future__ import annotations

import linecache
import re
from typing import Any

from nanguard.guard.side_state.variables import Variable, VariableReader

# By the second good update, a variable that only holds the latest loss has been overwritten.
_WAIT = 2
_MOST_LOOKS = 3  # A script that has no such total must not pay at every bad batch.


class SumWatch:
    def __init__(self, reader: VariableReader) -> None:
        self.waiting = 0  # good updates until the look
        self._reader = reader
        self._finite: set[str] = set()
        self._looks = 0

    def after_bad_loss(self) -> None:
        if not self.waiting and self._looks < _MOST_LOOKS:
            self._looks += 1
            self._finite = {it.name for it in self._reader.visible() if self._is_finite(it.value)}
            self.waiting = _WAIT
        elif self.waiting:
            self.waiting = _WAIT

    def after_good_update(self) -> str | None:
        """Call while `waiting`. Gives what to tell the user, if anything."""
        self.waiting -= 1
        for each in () if self.waiting else self._reader.visible():
            if self._is_finite(each.value) is False and (
                each.name in self._finite or self._is_summed(each)
            ):
                self._looks = _MOST_LOOKS
                return (
                    f"the script's `{each.name}` has not been finite since the skipped batch, nor "
                    "will a mean, a scheduler or an early stop that uses it be. Add a loss to it "
                    f"only if {self._reader.finite_test}"
                )
        return None

    def _is_finite(self, value: Any) -> bool | None:
        """A list of losses stands for its latest ones."""
        if type(value) is list:
            return False not in map(self._reader.is_finite, value[-8:])
        return self._reader.is_finite(value)

    def _is_summed(self, variable: Variable) -> bool:
        """For a total that took the loss before the update, and so was never seen finite."""
        if self._reader.is_total(variable.value):
            return True
        if type(variable.value) is not list and variable.value == variable.value:
            return False  # The best loss so far often starts as Inf.
        name = re.escape(variable.name)
        adding = rf"\s*\+=|\.append\(|\.assign_add\(|\s*=[^=].*(?<![\w.]){name}\b"
        pattern = re.compile(rf"(?<![\w.]){name}({adding})")
        return any(map(pattern.search, linecache.getlines(variable.file)))
