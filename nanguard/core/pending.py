"""An incident that has been decided, but not yet explained or reported."""

from __future__ import annotations

from dataclasses import dataclass

from nanguard.core.measurements import Measurements
from nanguard.core.policy import Policy
from nanguard.core.trend import Divergence, Point


@dataclass(eq=False)
class PendingIncident:
    run: str  # the id of its optimizer's run
    step: int
    kind: str
    action: str
    measurements: Measurements
    policy: Policy
    streak: int
    recent_bad: int
    bad_steps: int
    rollbacks_left: int
    divergence: Divergence | None
    growth: dict[str, list[float]]
    usual: Point  # the recent means, against which a spike stands out
    blow_up: Divergence | None = None  # of the weights
    good_updates: int = 0  # in this process
    headline: str | None = None  # for a NaN that is no bad update: what happened, in words
    outcome: str | None = None  # what was done, where the usual words for the action promise more
    caveat: str | None = None  # what that could not hold back
    same_batch: bool = False  # as that of the incident before, which was another optimizer's
    cure: str | None = None  # what to do, where the diagnosis cannot know
    patient: bool = False  # the run stops by the rule of `guard.progress`, not by `policy`
    origin_is_sure: bool = False  # the ranks have conferred, and one alone showed the fault first
    # After a rollback:
    restored_step: int | None = None
    lr_scale: float = 1.0
