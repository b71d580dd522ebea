"""Tells when several incidents come from one batch, which has reached several optimizers."""

from __future__ import annotations

import threading
from collections.abc import Iterable

from nanguard.core.pending import PendingIncident
from nanguard.guard.tracker import Tracker


class BadBatch:
    """Begins with one optimizer's incident, and ends with that optimizer's next update."""

    def __init__(self, first: PendingIncident, trackers: Iterable[Tracker]) -> None:
        self.size = 1  # in incidents
        self._first = first.run, first.step, first.kind, first.action
        self._thread = threading.get_ident()
        self._next_steps = {each.run_id: each.step for each in trackers}

    def takes(self, pending: PendingIncident, trackers: dict[str, Tracker]) -> bool:
        """Whether the incident is of this batch. If so, it is counted."""
        run, step, *how = self._first
        first, due = trackers.get(run), self._next_steps.get(pending.run)
        # A watched step's incidents are reported after all its updates, hence the step before.
        ours = (
            first is not None
            and pending.run != run
            and (first.step == step + 1 or pending.step == step)
            and (pending.step == step if due is None else due - 1 <= pending.step <= due)
            and how == [pending.kind, pending.action]
            and self._thread == threading.get_ident()
        )
        self.size += ours
        return ours
