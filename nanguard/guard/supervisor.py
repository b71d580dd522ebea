"""The working half of a guard: it keeps the trackers, and explains and reports their incidents."""

from __future__ import annotations

import atexit
import copy
import os
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from nanguard.core.incident import Diagnosis, Incident, NonFiniteError, from_record, to_record
from nanguard.core.measurements import tensor_counts
from nanguard.core.pending import PendingIncident
from nanguard.core.policy import Policy
from nanguard.diagnosis.investigator import Investigator, wants_trace
from nanguard.guard import run
from nanguard.guard.interfaces import Replayable, Restorable
from nanguard.guard.losses import ObservedLosses
from nanguard.guard.tracker import Tracker
from nanguard.reporting.failures import WarnOnError
from nanguard.reporting.reporter import Batch, Reporter
from nanguard.reporting.terminal import describe_findings, describe_incident

STATE_VERSION = 1
_KEPT_INCIDENTS, _SAVED_INCIDENTS = 10_000, 1_000
# Where a step cannot be replayed, this many later ones are traced, at most so many times.
_ARMED_STEPS, _MOST_ARMINGS = 50, 3

_supervisors: weakref.WeakSet[Supervisor] = weakref.WeakSet()


class Supervisor:
    """Each adapter has a subclass, which its `Guard` and `nanguard.install` both work through."""

    framework: ClassVar[str]

    def __init__(
        self,
        policy: Policy | None = None,
        out: str | os.PathLike[str] | None = None,
        on_incident: Callable[[Incident], object] | None = None,
    ) -> None:
        run.check_arguments(policy, on_incident)
        self.run = run.current()
        settings = self.run or run.RunSettings()
        self.policy = policy or settings.policy or Policy()
        self.automatic = False  # made by `install`, for code that knows nothing of it
        self.warn_on_error = WarnOnError()
        self.observed = ObservedLosses()
        self.trackers: dict[str, Tracker] = {}  # by the id of their run
        folders = (out, settings.out)
        callbacks = (on_incident, settings.on_incident)
        self._reporter = Reporter(
            self.framework,
            sorted({Path(each).resolve() for each in folders if each is not None}),
            list(dict.fromkeys(filter(None, callbacks))),
            self.warn_on_error,
            self.rank,
        )
        self._investigator = Investigator(self.framework)
        self._incidents: deque[Incident] = deque(maxlen=_KEPT_INCIDENTS)
        self._unclaimed_states: list[dict[str, Any]] = []
        self._retired: list[Tracker] = []  # of optimizers that have been freed
        self._armed_until = self._armings = 0
        self._postponed: NonFiniteError | None = None
        weakref.finalize(self, self._reporter.close).atexit = False  # `close_all` polls first
        _supervisors.add(self)
        self.set_up()

    # What a subclass may override.

    def set_up(self) -> None:
        """Makes the adapter's own state."""

    def poll(self) -> None:
        """Reads the journals that graphs have written, and reports; may raise `NonFiniteError`."""

    def dismiss(self) -> None:
        """Lets go of its optimizers. `uninstall` calls this on the automatic supervisors."""

    @staticmethod
    def rank() -> int:
        """This process's place among those that train together."""
        return 0

    @staticmethod
    def distributed() -> bool:
        return False

    def trace_hint(self, pending: PendingIncident) -> str:
        """Has later steps traced, for one that could not be explained, and says what else to do."""
        if self._armings < _MOST_ARMINGS and pending.step >= self._armed_until:
            self._armings += 1
            self._armed_until = pending.step + 1 + _ARMED_STEPS
        command = (self.run and self.run.command) or "SCRIPT"
        return f"for the line and the cause: nanguard run --trace-from {pending.step} {command}"

    # Trackers.

    def track(self, target: Restorable) -> Tracker:
        """Starts the account of one optimizer. It ends when `target` is freed, if automatic."""
        while self._retired:
            self.drop(self._retired.pop())
        run_id, on_step = self._reporter.start_run()
        tracker = self.trackers[run_id] = Tracker(self.policy, run_id, on_step, target)
        if self._unclaimed_states:
            tracker.load_state_dict(self._unclaimed_states.pop(0))
        # A script's own guard keeps every account, since its state is resumed by position.
        retired = self._retired if self.automatic else []
        weakref.finalize(target, _retire, tracker, retired).atexit = False
        return tracker

    def drop(self, tracker: Tracker) -> None:
        """Ends the account of an optimizer, and leaves it out of `state_dict`."""
        if self.trackers.pop(tracker.run_id, None) is not None:
            self._reporter.end_run(tracker.run_id)

    def wants_trace(self, step: int) -> bool:
        """Whether this step should run traced, in a loop whose steps cannot be replayed."""
        start = self.run.trace_from if self.run else None
        return step < self._armed_until or (start is not None and step >= start)

    # Reporting.

    def report(self, pending: PendingIncident, source: Replayable | None = None) -> None:
        """Explains and reports an incident, and then rolls back or raises if it says so."""
        source = source or Replayable()
        origin = pending.measurements.origin
        local = origin in (None, self.rank()) or not self.distributed()
        with source.explaining():
            diagnosis = self._explain(pending, source) if local else None
        explainable = source.recorded() is not None or (self.policy.replay and source.can_replay())
        hint = self.trace_hint(pending) if wants_trace(pending) and not explainable else None
        if pending.action == "raise" and pending.run in self.trackers:
            self.trackers[pending.run].lift_halt(pending)
        incident = self._incident(pending, diagnosis, source.batch() if local else None)
        message = describe_incident(
            incident, pending, hint, self.distributed() or incident.rank > 0
        )
        self._incidents.append(incident)
        self._reporter.publish(incident, message if local else None)
        if pending.action == "raise":
            run.note("stop")
            source.before_stop()
            raise NonFiniteError(message, incident)

    def poll_without_raising(self) -> None:
        """Polls for a reader, to whom a stop is news and not an error. See `raise_postponed`."""
        try:
            self.poll()
        except NonFiniteError as error:
            self._postponed = error

    def raise_postponed(self) -> None:
        """An adapter that polls calls this at each step."""
        if self._postponed is not None:
            error, self._postponed = self._postponed, None
            raise error

    def close(self) -> bool:
        """Reports what graphs still hold, and prints the summary. True if that stops the run."""
        with self.warn_on_error("the last poll"):
            self.poll_without_raising()
        self._reporter.close()
        stopped, self._postponed = self._postponed is not None, None
        return stopped

    def _explain(self, pending: PendingIncident, source: Replayable) -> Diagnosis | None:
        with self.warn_on_error("the diagnosis"):
            replay = source.replay if self.policy.replay and source.can_replay() else None
            diagnosis = self._investigator.explain(pending, source.recorded(), replay)
            return diagnosis and source.complete(diagnosis)
        return self._investigator.explain(pending, None, None)

    def _incident(
        self, pending: PendingIncident, diagnosis: Diagnosis | None, batch: Batch | None
    ) -> Incident:
        origin, saved = pending.measurements.origin, None
        if batch is not None and pending.kind != "spike":
            saved = self._reporter.save_batch(f"{pending.run}-step{pending.step}", batch)
        return Incident(
            step=pending.step,
            rank=self.rank() if origin is None else origin,
            framework=self.framework,
            kind=pending.kind,
            action=pending.action,
            tensors=tensor_counts(pending.measurements.all_faults()),
            diagnosis=diagnosis,
            found=describe_findings(pending),
            run=pending.run,
            batch=saved,
            growth=pending.growth,
        )

    # What the guard and the trainers' callbacks show.

    def incidents(self) -> list[Incident]:
        self.poll_without_raising()
        return list(self._incidents)

    def skipped(self) -> bool:
        self.poll_without_raising()
        latest = max(self.trackers.values(), key=lambda each: each.last_update, default=None)
        return latest is not None and latest.skipped

    def counters(self) -> dict[str, float]:
        self.poll_without_raising()
        trackers = list(self.trackers.values())
        return {
            "nanguard/bad_steps": float(sum(each.bad_steps for each in trackers)),
            "nanguard/spikes": float(sum(each.spikes for each in trackers)),
            "nanguard/rollbacks": float(sum(each.rollbacks_used for each in trackers)),
            "nanguard/incidents": float(len(self._incidents)),
        }

    def state_dict(self) -> dict[str, Any]:
        recent = self.incidents()[-_SAVED_INCIDENTS:]
        optimizers = [tracker.state_dict() for tracker in self.trackers.values()]
        return {
            "version": STATE_VERSION,
            "optimizers": optimizers + copy.deepcopy(self._unclaimed_states),
            "incidents": [to_record(incident) for incident in recent],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        optimizers, incidents = _read_state(state)
        for tracker, saved in zip(self.trackers.values(), optimizers, strict=False):
            tracker.load_state_dict(saved)
        self._unclaimed_states = optimizers[len(self.trackers) :]
        self._incidents = deque(incidents, maxlen=_KEPT_INCIDENTS)


class Report(NamedTuple):
    """An incident that waits for its turn."""

    supervisor: Supervisor
    pending: PendingIncident
    source: Replayable | None = None


def report_all(reports: Iterable[Report]) -> None:
    """Reports each incident, and only then raises the first stop among them."""
    stop = None
    for supervisor, pending, source in reports:
        try:
            supervisor.report(pending, source)
        except NonFiniteError as error:
            stop = stop or error
    if stop is not None:
        raise stop


def close_all() -> bool:
    """Closes every supervisor of the process. True if one had to stop its run."""
    return sum(each.close() for each in list(_supervisors)) > 0


def _retire(tracker: Tracker, retired: list[Tracker]) -> None:
    """The garbage collector may call this anywhere, so it does no more than it must."""
    tracker.drop_snapshots()
    retired.append(tracker)


def _read_state(state: Any) -> tuple[list[dict[str, Any]], list[Incident]]:
    version = state.get("version") if isinstance(state, dict) else None
    if not isinstance(version, int):
        raise ValueError("this is not a guard's state_dict: it has no version")
    if version > STATE_VERSION:
        raise ValueError(
            f"this state_dict has version {version}, and this nanguard reads up to "
            f"{STATE_VERSION}; upgrade nanguard"
        )
    try:
        for saved in state["optimizers"]:  # a trial, so that a damaged state changes nothing
            Tracker(Policy(), "", print).load_state_dict(saved)
        return list(state["optimizers"]), [from_record(each) for each in state["incidents"]]
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"this guard's state_dict is damaged: {error!r}") from error


atexit.register(close_all)
