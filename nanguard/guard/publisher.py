"""Turns a pending incident into a reported one: it is explained, described and put on record."""

from __future__ import annotations

import contextlib
import functools
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

from nanguard.core.incident import Diagnosis, Incident, NonFiniteError, printable
from nanguard.core.measurements import tensor_counts
from nanguard.core.pending import PendingIncident
from nanguard.diagnosis import limits
from nanguard.diagnosis.investigator import Investigator, wants_trace
from nanguard.diagnosis.trace import Trace
from nanguard.guard import run
from nanguard.guard.batches import with_samples
from nanguard.guard.interfaces import Replayable
from nanguard.guard.tracker import Tracker, WeightSaver
from nanguard.remedies.diff import how_to_apply
from nanguard.remedies.search import Patches
from nanguard.reporting.console import say
from nanguard.reporting.failures import WarnOnError
from nanguard.reporting.reporter import Batch, Reporter
from nanguard.reporting.terminal import describe_findings, describe_incident

KEPT_INCIDENTS = 10_000


class Ranks(Protocol):
    def rank(self) -> int: ...
    def distributed(self) -> bool: ...


@dataclass
class _Explanation:
    stack: contextlib.ExitStack  # closed once the incident is on record
    diagnosis: Diagnosis | None = None
    logged: Incident | None = None  # before the replay began
    given_up: str | None = None


class Publisher:
    def __init__(
        self, framework: str, ranks: Ranks, reporter: Reporter, warn_on_error: WarnOnError
    ) -> None:
        self.incidents: deque[Incident] = deque(maxlen=KEPT_INCIDENTS)
        self._framework = framework
        self._ranks = ranks
        self._reporter = reporter
        self._warn_on_error = warn_on_error
        self._investigator = Investigator(framework)
        self._patches = Patches(framework)
        self._has_saved_weights = False

    def publish(
        self,
        pending: PendingIncident,
        source: Replayable,
        tracker: Tracker | None,
        trace_hint: Callable[[PendingIncident], str],
    ) -> NonFiniteError | None:
        """Also rolls back where the incident asks for it. Returns the error for a stop."""
        origin, ranks = pending.measurements.origin, self._ranks
        local = origin in (None, ranks.rank()) or not ranks.distributed()
        with contextlib.ExitStack() as stack:
            explanation = _Explanation(stack)
            try:
                with source.explaining():
                    if local:
                        self._explain(pending, source, explanation)
            finally:  # The incident is on record even if the user interrupts its explanation.
                notes = self._notes(pending, explanation)
                if local and _lacks_trace(pending, source):
                    notes["trace"] = trace_hint(pending)
                if pending.action == "raise" and tracker is not None:
                    tracker.lift_halt(pending)
                if pending.action == "raise" and tracker is not None:  # and no rollback
                    save = tracker.weight_saver(ranks.rank())
                    notes["weights"] = self._save_weights(pending.run, save)
                is_clean = source.review is not None and source.review.batch_is_clean
                batch = source.batch() if local and not is_clean else None
                incident = self._incident(pending, explanation.diagnosis, batch)
                several = ranks.distributed() or incident.rank > 0
                message = describe_incident(incident, pending, several, notes)
                self.incidents.append(incident)
                run.note("message")
                self._reporter.publish(
                    incident, message if local else None, explanation.logged, pending.same_batch
                )
        return NonFiniteError(message, incident) if pending.action == "raise" else None

    def save_at_end(self, run_id: str, save: WeightSaver) -> None:
        if saved := self._save_weights(run_id, save):
            say(printable(saved))

    def _explain(
        self, pending: PendingIncident, source: Replayable, explanation: _Explanation
    ) -> None:
        def limited(run: Callable[..., Trace | None], *args: object) -> Trace | None:
            if explanation.logged is None:  # A replay may be killed for its time or its memory.
                explanation.logged = self._incident(pending, None, None)
                self._reporter.log(explanation.logged)
                text = f"explaining step {pending.step}, for {limits.TIME_LIMIT:g} seconds at most"
                explanation.stack.enter_context(limits.limited(functools.partial(say, text)))
            traces.append(run(*args))
            return traces[-1]

        review, traces = source.review, [source.recorded()]
        if review is not None and (known := review.known()):
            explanation.diagnosis = known
            return

        replay, rerun = (functools.partial(limited, run) for run in (source.replay, source.rerun))
        try:
            with self._warn_on_error("the diagnosis"):
                can_replay = pending.policy.replay and source.can_replay()
                explanation.diagnosis = found = self._investigator.explain(
                    pending, traces[0], replay if can_replay else None
                )
                explanation.diagnosis = found = found and source.complete(found)
                if found and review is not None:
                    explanation.diagnosis = found = review.amend(found, traces[-1])
                explanation.diagnosis = found = found and with_samples(found, source.batch)
                # In a run that is diverging, an edit would only put off the end.
                if found and can_replay and pending.divergence is None:
                    explanation.diagnosis = replace(found, patch=self._patches.find(found, rerun))
        except limits.Abandoned as reason:
            task = "the search for a patch" if explanation.diagnosis else "the explanation"
            explanation.given_up = f"{task} was given up: {reason}"
        if explanation.diagnosis is None:
            explanation.diagnosis = self._investigator.explain(pending, None, None)

    def _notes(self, pending: PendingIncident, explanation: _Explanation) -> dict[str, str | None]:
        diagnosis = explanation.diagnosis or Diagnosis()
        notes = {"cure": pending.cure, "limit": pending.caveat, "note": explanation.given_up}
        if diagnosis.cause == "divergence" and not pending.policy.rollbacks:
            settings = run.current()
            option = "--rollbacks 3" if settings and settings.command else "Policy(rollbacks=3)"
            notes["or"] = f"{option} goes back to a snapshot, and tries a lower rate"
        if diagnosis.patch:
            path = self._reporter.save_patch(f"{pending.run}-step{pending.step}", diagnosis.patch)
            notes["apply"] = how_to_apply(diagnosis.file or "", path) if path else None
        return notes

    def _save_weights(self, run_id: str, save: WeightSaver | None) -> str | None:
        """Only once, since a sweep may catch a stop in every trial and must not fill the disk."""
        folders = self._reporter.folders
        if save is None or not folders or self._has_saved_weights:
            return None
        with self._warn_on_error("saving the last good weights"):
            (folder := folders[0] / "weights").mkdir(parents=True, exist_ok=True)
            if saved := save(folder / run_id):
                self._has_saved_weights = True
                return f"the last good weights are saved; load them with {saved.how_to_load}"
        return None

    def _incident(
        self, pending: PendingIncident, diagnosis: Diagnosis | None, batch: Batch | None
    ) -> Incident:
        origin, saved = pending.measurements.origin, None
        if batch is not None and pending.kind != "spike":
            saved = self._reporter.save_batch(f"{pending.run}-step{pending.step}", batch)
        return Incident(
            step=pending.step,
            rank=self._ranks.rank() if origin is None else origin,
            framework=self._framework,
            kind=pending.kind,
            action=pending.action,
            tensors=tensor_counts(pending.measurements.all_faults()),
            diagnosis=diagnosis,
            found=describe_findings(pending),
            run=pending.run,
            batch=saved,
            growth=pending.growth,
        )


def _lacks_trace(pending: PendingIncident, source: Replayable) -> bool:
    if pending.headline is not None or not wants_trace(pending):
        return False
    return not (pending.policy.replay and source.can_replay()) and source.recorded() is None
