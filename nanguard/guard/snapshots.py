"""Which copy of the run's state a rollback returns to."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

_PROBATION = 3
# Gradient norms drift in a healthy run. Trouble is a rise well beyond this rate per step.
_DRIFT, _CALM = 1.01, 2.5


@dataclass
class Snapshot:
    step: int
    contents: Any
    later_norms: list[float] = field(default_factory=list)


class Snapshots:
    """Holds two at most: a trusted one, and a newer one on probation.

    Finite weights can already be ruined. So a snapshot is trusted only once the steps after it
    have had gradient norms near the run's recent low.
    """

    def __init__(self, every: int) -> None:
        self._every = every
        self._trusted: Snapshot | None = None
        self._candidate: Snapshot | None = None
        self._next_step = 0
        self._floor = math.inf
        self._last_norms: list[float] = []

    def due(self, step: int) -> bool:
        return step >= self._next_step and self._candidate is None

    def postpone(self, step: int) -> None:
        self._next_step = (step // self._every + 1) * self._every

    def keep(self, step: int, contents: Any) -> None:
        self.postpone(step)
        if self._trusted is None:
            self._trusted = Snapshot(step, contents)
        else:
            self._candidate = Snapshot(step, contents)

    def observe(self, norm: float) -> None:
        """Takes the gradient norm of a step with finite readings."""
        self._last_norms = [*self._last_norms[1 - _PROBATION :], norm]
        self._floor = min(self._floor * _DRIFT, max(self._last_norms) or math.inf)
        if self._candidate is not None:
            self._candidate.later_norms.append(norm)
            if len(self._candidate.later_norms) >= _PROBATION:
                self._end_probation()

    def has_one(self) -> bool:
        return self._trusted is not None

    def trusted_contents(self) -> Any:
        return None if self._trusted is None else self._trusted.contents

    def choose(self) -> Snapshot:
        self._end_probation()
        assert self._trusted is not None
        self._last_norms = []
        return self._trusted

    def _end_probation(self) -> None:
        candidate, self._candidate = self._candidate, None
        if candidate and candidate.later_norms:
            typical = sorted(candidate.later_norms)[len(candidate.later_norms) // 2]
            if typical <= _CALM * self._floor:
                self._trusted = candidate
