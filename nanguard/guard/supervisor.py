"""The working half of a guard: it keeps the trackers, and has their incidents published."""

from __future__ import annotations

import atexit
import copy
import dataclasses
import functools
import os
import weakref
from collections.abc import Callable, Hashable, Iterable
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from nanguard.core import decision
from nanguard.core.incident import (
    Incident,
    NonFiniteError,
    from_record,
    printable,
    to_record,
)
from nanguard.core.measurements import Measurements
from nanguard.core.pending import PendingIncident
from nanguard.core.policy import Policy
from nanguard.guard import progress, run
from nanguard.guard.batches import BadBatch
from nanguard.guard.interfaces import Replayable, Restorable
from nanguard.guard.losses import ObservedLosses
from nanguard.guard.publisher import Publisher
from nanguard.guard.side_state.review import Review, Surroundings
from nanguard.guard.side_state.variables import VariableReader
from nanguard.guard.tracker import Tracker
from nanguard.reporting.console import say, say_on_terminal
from nanguard.reporting.failures import WarnOnError
from nanguard.reporting.reporter import Reporter

STATE_VERSION = 1
_SAVED_INCIDENTS = 1_000
# Where a step cannot be replayed, this many later ones are traced, at most so many times.
_ARMED_STEPS, _MOST_ARMINGS = 50, 3

_MOST_EXPLAINED = 3  # of the optimizers that one batch reaches; each parameter may have its own

_NO_LIMITS = {"patience": 2**24, "max_bad_fraction": 1.0}

_supervisors: weakref.WeakSet[Supervisor] = weakref.WeakSet()


class Supervisor:
    """Each adapter has a subclass, which its `Guard` and `nanguard.install` both work through."""

    framework: ClassVar[str]
    # With one, sums and carried state that a skipped batch has spoiled are named.
    variable_reader: ClassVar[VariableReader | None] = None

    def __init__(
        self,
        policy: Policy | None = None,
        out: str | os.PathLike[str] | None = None,
        on_incident: Callable[[Incident], object] | None = None,
        *,
        automatic: bool = False,
    ) -> None:
        """An `automatic` one is made by `install`, for code that knows nothing of it."""
        run.check_arguments(policy, on_incident)
        self.run = run.current()
        settings = self.run or run.RunSettings()
        self.automatic = automatic
        self.policy = self._stated_policy = policy or settings.policy or Policy()
        self._unset_limits = settings.unset_limits if automatic else ()
        # What the decision does not enforce, `_apply_unset_limits` does more slowly.
        lifted: dict[str, Any] = {name: _NO_LIMITS[name] for name in self._unset_limits}
        self.policy = dataclasses.replace(self.policy, **lifted)
        self.warn_on_error = WarnOnError()
        self.observed = ObservedLosses()
        self.trackers: dict[str, Tracker] = {}  # by the id of their run
        folders = (out, settings.out)
        callbacks = (on_incident, settings.on_incident)
        resolved = sorted({Path(each).resolve() for each in folders if each is not None})
        self._reporter = Reporter(
            self.framework,
            resolved,
            list(dict.fromkeys(filter(None, callbacks))),
            self.warn_on_error,
            self.rank,
        )
        # Given the class, since a cycle would put off the summary of a guard that is dropped.
        self._publisher = Publisher(self.framework, type(self), self._reporter, self.warn_on_error)
        self._unclaimed_states: list[dict[str, Any]] = []
        self._retired: list[Tracker] = []  # of optimizers that have been freed
        self._armed_until = self._armings = 0
        self._said: set[Hashable] = set()
        self._last_notice: Hashable = None
        self._bad_batch: BadBatch | None = None
        self._postponed: NonFiniteError | None = None
        weakref.finalize(self, self._reporter.close).atexit = False  # `close_all` polls first
        _supervisors.add(self)
        self.set_up()

    # What a subclass may override.

    def set_up(self) -> None:
        """Makes the adapter's own state."""

    def poll(self) -> None:
        """Reads the journals that graphs have written, and reports; may raise `NonFiniteError`."""

    def on_uncaught(self, error: BaseException) -> None:
        """Sees an error or a `SystemExit` that ends a thread, a cell or the script.

        If a NaN caused it, the adapter calls `notice`. Otherwise it says nothing.
        """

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

    def track(self, target: Restorable, model: object = None, name: str = "") -> Tracker:
        """Starts the account of one optimizer. It ends when `target` is freed, if automatic.

        Args:
            model: an object that stands for its weights, such as the first of them. A later
                optimizer with the same one goes on training the same model.
            name: what the user calls it, such as "AdamW".
        """
        while self._retired:
            self.drop(self._retired.pop())
        run_id, on_step = self._reporter.start_run()
        patient = "patience" in self._unset_limits
        tracker = self.trackers[run_id] = Tracker(
            self.policy,
            run_id,
            on_step,
            target,
            progress.Progress(model, patient) if self.automatic else None,
            self.warn_on_error,
            functools.partial(_on_first_update, " ".join(filter(None, (self.framework, name)))),
        )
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
        source, tracker = source or Replayable(), self.trackers.get(pending.run)
        if tracker is not None and pending.headline is None:
            self._apply_unset_limits(pending, tracker)
            self._join_batch(pending)
            self._watch_variables(pending, source, tracker)
        stop = self._publisher.publish(pending, source, tracker, self.trace_hint)
        if stop is not None:
            run.note("stop")
            source.before_stop()
            raise stop

    def notice(
        self,
        headline: str,
        measurements: Measurements,
        source: Replayable | None = None,
        *,
        cure: str | None = None,
        once: bool = False,
    ) -> None:
        """Reports a NaN that is no bad update, as a warning that skips and counts nothing.

        A headline, such as "the validation loss is not finite", is reported once between two
        updates, or with `once` only the first time.
        """
        tracker = self._latest() or self._without_optimizer
        if headline in self._said or self._last_notice == (headline, tracker.step):
            return
        self._last_notice = headline, tracker.step
        self._said.update([headline] if once else [])
        pending = tracker.describe(tracker.step, decision.NONFINITE, decision.WARN, measurements)
        pending.headline, pending.cure = headline, cure
        self.report(pending, source)

    def say_once(self, key: Hashable, text: str) -> None:
        """For what the guard cannot protect, said while the run is going on."""
        if self.is_new(key):
            run.note("message")
            say(printable(text))

    def has_said(self, key: Hashable) -> bool:
        return key in self._said

    def is_new(self, key: Hashable) -> bool:
        """True the first time only."""
        new = key not in self._said
        self._said.add(key)
        return new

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

    @functools.cached_property
    def _without_optimizer(self) -> Tracker:
        """The run that a notice belongs to where nothing is trained."""
        return Tracker(self.policy, *self._reporter.start_run())

    def _latest(self) -> Tracker | None:
        return max(list(self.trackers.values()), key=lambda each: each.last_update, default=None)

    def _join_batch(self, pending: PendingIncident) -> None:
        batch = self._bad_batch
        if batch is None or not batch.takes(pending, self.trackers):
            self._bad_batch = BadBatch(pending, list(self.trackers.values()))
            return
        pending.same_batch = True
        if batch.size > _MOST_EXPLAINED:
            pending.policy = dataclasses.replace(pending.policy, replay=False)

    def _watch_variables(
        self, pending: PendingIncident, source: Replayable, tracker: Tracker
    ) -> None:
        if self.variable_reader is None or pending.kind != "nonfinite" or pending.action == "warn":
            return
        if tracker.surroundings is None:
            tracker.surroundings = Surroundings(self.variable_reader, self.warn_on_error)
            tracker.say_once = functools.partial(Supervisor.say_once, weakref.proxy(self))
        tracker.surroundings.after_skip(pending.measurements.loss)
        source.review = Review(pending.step, tracker.surroundings, source.results)

    def _apply_unset_limits(self, pending: PendingIncident, tracker: Tracker) -> None:
        """Where the user has set no limit, a run is stopped only when nothing else goes well."""
        stated, own = self._stated_policy, tracker.progress
        if own is None or pending.kind == "spike" or pending.action not in ("skip", "sanitize"):
            return
        if "patience" in self._unset_limits:
            pending.patient = True
            pending.policy = dataclasses.replace(pending.policy, patience=stated.patience)
            # Ranks must stop together, and their clocks do not agree.
            at_once = self.distributed() or tracker.may_roll_back()
            due = pending.streak >= stated.patience if at_once else own.has_given_up()
            if due and pending.step == tracker.step - 1:
                pending.action, pending.streak = "raise", max(pending.streak, own.streak or 0)
        too_many = pending.recent_bad > stated.max_bad_fraction * decision.WINDOW
        if too_many and "max_bad_fraction" in self._unset_limits and not self.rank():
            share = f"{pending.recent_bad} of the last {decision.WINDOW} steps"
            self.say_once("share", f"{share} were bad; the run goes on without them")
        if own.stalled and self._reporter.folders and (save := tracker.weight_saver(self.rank())):
            progress.on_stall(functools.partial(self._publisher.save_at_end, pending.run, save))

    # What the guard and the trainers' callbacks show.

    def incidents(self) -> list[Incident]:
        self.poll_without_raising()
        return list(self._publisher.incidents)

    def skipped(self) -> bool:
        self.poll_without_raising()
        latest = self._latest()
        return latest is not None and latest.skipped

    def counters(self) -> dict[str, float]:
        self.poll_without_raising()
        trackers = list(self.trackers.values())
        return {
            "nanguard/bad_steps": float(sum(each.bad_steps for each in trackers)),
            "nanguard/spikes": float(sum(each.spikes for each in trackers)),
            "nanguard/rollbacks": float(sum(each.rollbacks_used for each in trackers)),
            "nanguard/incidents": float(len(self._publisher.incidents)),
        }

    def state_dict(self) -> dict[str, Any]:
        recent = self.incidents()[-_SAVED_INCIDENTS:]
        optimizers = [tracker.state_dict() for tracker in self.trackers.values()]
        return {
            "version": STATE_VERSION,
            "optimizers": optimizers + copy.deepcopy(self._unclaimed_states),
            "incidents": [_saved_record(incident) for incident in recent],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        optimizers, incidents = _read_state(state)
        for tracker, saved in zip(self.trackers.values(), optimizers, strict=False):
            tracker.load_state_dict(saved)
        self._unclaimed_states = optimizers[len(self.trackers) :]
        self._publisher.incidents.clear()
        self._publisher.incidents.extend(incidents)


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
    stopped = sum(each.close() for each in list(_supervisors)) > 0
    progress.save_if_stalled()
    return stopped


def poll_all() -> None:
    for each in list(_supervisors):
        with each.warn_on_error("reading the journal"):
            each.poll_without_raising()


def show_uncaught(error: BaseException) -> None:
    """An error may pass several hooks on its way out, and is shown once."""
    if not vars(error).get("_nanguard_seen"):
        vars(error)["_nanguard_seen"] = True
        for each in list(_supervisors):
            with each.warn_on_error("the diagnosis"):
                each.on_uncaught(error)


def _on_first_update(name: str) -> None:
    if run.current() is not None and not run.happened("update"):
        say_on_terminal(printable(f"guarding the updates of {name}"))
    run.note("update")


def _retire(tracker: Tracker, retired: list[Tracker]) -> None:
    """The garbage collector may call this anywhere, so it does no more than it must."""
    tracker.drop_snapshots()
    retired.append(tracker)


def _saved_record(incident: Incident) -> dict[str, Any]:
    """Optional fields are left out when empty, so that an older state is saved as it was loaded."""
    record = to_record(incident)
    for name in ("samples", "origin", "patch"):
        if record["diagnosis"] and record["diagnosis"][name] is None:
            del record["diagnosis"][name]
    return record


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
