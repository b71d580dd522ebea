"""Adds to a bad step's diagnosis what only the steps around it can tell."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from nanguard.core.incident import Diagnosis
from nanguard.diagnosis.trace import Trace
from nanguard.guard.side_state.carried import CarriedState
from nanguard.guard.side_state.sums import SumWatch
from nanguard.guard.side_state.variables import VariableReader
from nanguard.reporting.failures import WarnOnError

_READING = "reading the script's variables"


class Surroundings:
    """What is remembered of the script around one optimizer."""

    def __init__(self, reader: VariableReader, warn_on_error: WarnOnError) -> None:
        self.warn_on_error = warn_on_error
        self.sums = SumWatch(reader)
        self.carried = CarriedState(reader)

    def after_skip(self, loss: float | None) -> None:
        if not math.isfinite(loss or 0.0):
            with self.warn_on_error(_READING):
                self.sums.after_bad_loss()

    def after_good_update(self, say_once: Callable[[str, str], None]) -> None:
        """Call while `sums.waiting`."""
        with self.warn_on_error(_READING):
            if text := self.sums.after_good_update():
                say_once("sum", text)

    def amend(self, diagnosis: Diagnosis) -> Diagnosis:
        """For what only an adapter remembers."""
        return diagnosis


class Review:
    """The `Reviewer` of one bad step. `results` are as in `Replayable`."""

    def __init__(
        self, step: int, surroundings: Surroundings, results: Sequence[Any] | None = ()
    ) -> None:
        self.batch_is_clean = False
        self._step, self._surroundings, self._results = step, surroundings, results

    def known(self) -> Diagnosis | None:
        found = None
        with self._surroundings.warn_on_error(_READING):
            found = self._surroundings.carried.on_bad_step(self._step, self._results or ())
        self.batch_is_clean = found is not None
        return found

    def amend(self, diagnosis: Diagnosis, trace: Trace | None) -> Diagnosis:
        around, plain = self._surroundings, diagnosis
        if trace is not None:
            with around.warn_on_error(_READING):
                diagnosis = around.carried.review(self._step, trace, plain, self._results is None)
                self.batch_is_clean = diagnosis is not plain
        return around.amend(diagnosis)
