"""Bounds what the flight recorder costs: it rests while a script makes many tiny calls."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

# A unit of credit is about 6 microseconds of the recorder's own work. It is earned by the
# thread's own time, since waiting for a busy machine does not make the recorder cheaper.
_MOST = 16_000
_AFTER_INCIDENT = 48_000  # as much as the log holds
_PER_SECOND = 10_000  # 6% of the time
_AT_REST = 2_000  # Little of a script that has used its credit up can be logged anyway.
_PER_UPDATE = 1_000  # so that a step of up to 300 calls is always logged
_TO_WAKE = _MOST // 4
_LEAST = 64
_BETWEEN_LOOKS = 0.02  # seconds


class Pace:
    """The recorder takes its work off `credit`, and asks `may_go_on` when that is below 0."""

    def __init__(self) -> None:
        self.credit = _MOST
        self._since = time.thread_time()
        self._next_look = 0.0
        self._ran_out = self._ran_out_before = False  # since the last update, and the one before

    def may_go_on(self) -> bool:
        if self._earn(_PER_SECOND) >= _LEAST:
            return True
        self._ran_out = True
        return False

    def has_rested(self) -> bool:
        """Asked at each call of a model, for which reading the thread's time takes too long."""
        now = time.perf_counter()
        if now < self._next_look:
            return False
        self._next_look = now + _BETWEEN_LOOKS
        return self._earn(_AT_REST) >= _TO_WAKE

    def grant(self) -> None:
        """For a first step after a long evaluation, which has used up the credit."""
        self.credit = max(self.credit, _PER_UPDATE)

    def after_update(self, awake: bool) -> bool:
        """Whether to log the next step. One costly stretch says nothing about the steps."""
        again = self._ran_out and self._ran_out_before
        go_on = awake or (self._ran_out and not again) or self.has_rested()
        self._ran_out_before, self._ran_out = self._ran_out or not awake, False
        if go_on and self.credit < _MOST:
            self.credit += _PER_UPDATE
        return go_on

    def refill(self, *, after_incident: bool = False) -> None:
        self.credit, self._next_look = _AFTER_INCIDENT if after_incident else _MOST, 0.0

    def _earn(self, rate: int) -> int:
        now = time.thread_time()
        if earned := int((now - self._since) * rate):
            self.credit, self._since = max(self.credit, min(_MOST, self.credit + earned)), now
        return self.credit


def at_next_line(frame: FrameType, action: Callable[[], object]) -> None:
    """Calls `action` once the frame goes on, for a hook that cannot remove itself while it runs.

    It does nothing under a debugger or a coverage tool, whose trace function must stay.
    """

    def once(frame: FrameType, event: str, argument: Any) -> None:
        sys.settrace(None)
        frame.f_trace = None
        action()

    if sys.gettrace() is None:
        frame.f_trace = once
        sys.settrace(lambda *_: None)
