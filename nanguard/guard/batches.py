"""What is known of a bad batch beyond one step: the optimizers it reached, and its data set."""

from __future__ import annotations

import contextlib
import contextvars
import threading
from collections.abc import Callable, Iterable, Iterator

from nanguard.core.incident import Diagnosis
from nanguard.core.pending import PendingIncident
from nanguard.guard.tracker import Tracker
from nanguard.reporting.reporter import Batch

Completion = Callable[[Diagnosis, Batch], Diagnosis]

_completion: contextvars.ContextVar[Completion | None] = contextvars.ContextVar(
    "completion", default=None
)


@contextlib.contextmanager
def completing(completion: Completion) -> Iterator[None]:
    """For a trainer that has the data set, and can add the samples to its body's diagnoses."""
    token = _completion.set(completion)
    try:
        yield
    finally:
        _completion.reset(token)


def with_samples(diagnosis: Diagnosis, batch: Callable[[], Batch | None]) -> Diagnosis:
    completion = _completion.get()
    if completion is None or not diagnosis.rows or diagnosis.samples or not (found := batch()):
        return diagnosis
    return completion(diagnosis, found)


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
