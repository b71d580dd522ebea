"""Finds a running total of the script's that a skipped batch's loss has made NaN."""

from __future__ import annotations

import linecache
import math
import re
from typing import Any

import torch

from nanguard.backends.torch._protect.side_state.variables import Variable, visible_variables

# By the second good update, a variable that only holds the latest loss has been overwritten.
_WAIT = 2
_MOST_LOOKS = 3  # A script that has no such total must not pay at every bad batch.


class SumWatch:
    def __init__(self) -> None:
        self.waiting = 0  # good updates until the look
        self._finite: set[str] = set()
        self._looks = 0

    def after_bad_loss(self) -> None:
        if not self.waiting and self._looks < _MOST_LOOKS:
            self._looks += 1
            self._finite = {each.name for each in visible_variables() if _is_finite(each.value)}
            self.waiting = _WAIT
        elif self.waiting:
            self.waiting = _WAIT

    def after_good_update(self) -> str | None:
        """Call while `waiting`. Gives what to tell the user, if anything."""
        self.waiting -= 1
        for each in () if self.waiting else visible_variables():
            if _is_finite(each.value) is False and (each.name in self._finite or _is_summed(each)):
                self._looks = _MOST_LOOKS
                return (
                    f"the script's `{each.name}` has not been finite since the skipped batch, nor "
                    "will a mean, a scheduler or an early stop that uses it be. Add a loss to it "
                    "only if math.isfinite(loss.item())"
                )
        return None


def _is_finite(value: Any) -> bool | None:
    """None for what is no number. A list of losses stands for its latest ones."""
    kind = type(value)
    if kind is torch.Tensor and value.dim() == 0 and value.is_floating_point():
        return None if value.is_meta else bool(value.isfinite())
    if kind is list:
        return False not in [_is_finite(each) for each in value[-8:] if type(each) is not list]
    return True if kind is int else math.isfinite(value) if issubclass(kind, float) else None


def _is_summed(variable: Variable) -> bool:
    """For a total that took the loss before the update, and so was never seen finite."""
    if type(variable.value) is not list and variable.value == variable.value:
        return False  # The best loss so far often starts as Inf.
    name = re.escape(variable.name)
    pattern = re.compile(rf"(?<![\w.]){name}(\s*\+=|\.append\(|\s*=[^=].*(?<![\w.]){name}\b)")
    return any(map(pattern.search, linecache.getlines(variable.file)))
