"""What all guards do alike: keep monitors, and turn their cases into reported incidents."""

from __future__ import annotations

import atexit
import copy
import os
import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, ClassVar

from nanguard.core import session
from nanguard.core.evidence import Evidence, tensor_counts
from nanguard.core.incident import Diagnosis, Incident, NonFiniteError, from_record, to_record
from nanguard.core.monitor import Case, Monitor, Ruling
from nanguard.core.policy import Policy
from nanguard.core.shield import Shield
from nanguard.core.sites import current_site
from nanguard.diagnosis.investigator import Investigator, Replay, wants_trace
from nanguard.diagnosis.trace import Trace
from nanguard.reporting.reporter import Batch, Reporter
from nanguard.reporting.terminal import describe_findings, describe_incident

STATE_VERSION = 1
_KEPT_INCIDENTS, _SAVED_INCIDENTS = 10_000, 1_000
# Where a step cannot be replayed, this many later ones are traced, at most so many times.
_ARMED_STEPS, _MOST_ARMINGS = 50, 3

_guards: weakref.WeakSet[BaseGuard] = weakref.WeakSet()


class BaseGuard(ABC):
    """An adapter measures a step and gates its update; the rest happens here.

    Eagerly: `monitor.judge(evidence.reading())`, act on the verdict, `_conclude`, `_settle`.
    In a graph: `decide` and `journal.write` there; `reader.read`, `_queue`, `_settle` here.
    """

    _framework: ClassVar[str]

    def __init__(
        self,
        policy: Policy | None = None,
        *,
        out: str | os.PathLike[str] | None = None,
        on_incident: Callable[[Incident], object] | None = None,
    ) -> None:
        if not (policy is None or isinstance(policy, Policy)):
            raise TypeError(f"policy must be a nanguard.Policy, not {type(policy).__name__}")
        if not (on_incident is None or callable(on_incident)):
            raise TypeError(f"on_incident must be callable, not {type(on_incident).__name__}")
        self._session = run = session.current()
        self._policy = policy or (run.policy if run else Policy())
        folders = {
            Path(each).resolve() for each in (out, run.out if run else None) if each is not None
        }
        self._shield = Shield()
        self._reporter = Reporter(
            self._framework, sorted(folders), on_incident, self._shield, self._rank
        )
        self._investigator = Investigator(self._framework)
        self._monitors: dict[Monitor, str] = {}  # to the id of its run
        self._latest: Monitor | None = None
        self._cases: list[Case] = []
        self._incidents: deque[Incident] = deque(maxlen=_KEPT_INCIDENTS)
        self._unclaimed_states: list[dict[str, Any]] = []
        self._armed_until = self._armings = 0
        self._postponed: NonFiniteError | None = None
        self._close = weakref.finalize(self, self._reporter.close)
        self._close.atexit = False  # `close_guards` polls first
        _guards.add(self)

    @abstractmethod
    def watch(self, step: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps a training step, outside any `jit`: checks its loss and explains it by replay."""

    @abstractmethod
    def observe(self, loss: Any) -> Any:
        """Shows the guard the loss of the coming update, in a loop without `watch`; returns it."""

    @property
    def incidents(self) -> list[Incident]:
        """The incidents so far, oldest first; the last 10,000 at most."""
        self._catch_up()
        return list(self._incidents)

    @property
    def skipped(self) -> bool:
        """Whether the last update was withheld."""
        self._catch_up()
        return self._latest is not None and self._latest.skipped

    def state_dict(self) -> dict[str, Any]:
        """Counts and history as plain data, to store beside a checkpoint."""
        recent = self.incidents[-_SAVED_INCIDENTS:]
        optimizers = [monitor.state_dict() for monitor in self._monitors]
        return {
            "version": STATE_VERSION,
            "optimizers": optimizers + copy.deepcopy(self._unclaimed_states),
            "incidents": [to_record(incident) for incident in recent],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Goes on from `state_dict()`, before or after `protect`."""
        optimizers, incidents = _read_state(state)
        for monitor, saved in zip(self._monitors, optimizers, strict=False):
            monitor.load_state_dict(saved)
        self._unclaimed_states = optimizers[len(self._monitors) :]
        self._incidents = deque(incidents, maxlen=_KEPT_INCIDENTS)

    # What adapters may override.

    def _poll(self) -> None:  # noqa: B027
        """Reads the graphs' journals and settles their cases; may raise `NonFiniteError`."""

    @staticmethod
    def _rank() -> int:
        """This process's place among those that train together."""
        return 0

    @staticmethod
    def _distributed() -> bool:
        return False

    # What adapters call.

    def _new_monitor(self, restore: Callable[[Any], None] | None = None) -> Monitor:
        run, on_step = self._reporter.start_run()
        monitor = Monitor(self._policy, on_step, restore)
        if self._unclaimed_states:
            monitor.load_state_dict(self._unclaimed_states.pop(0))
        self._monitors[monitor] = run
        return monitor

    def _drop_monitor(self, monitor: Monitor) -> None:
        """For an optimizer that is gone."""
        if monitor in self._monitors:
            self._reporter.end_run(self._monitors.pop(monitor))

    def _conclude(self, monitor: Monitor, evidence: Evidence, ruling: Ruling) -> None:
        """Counts an eager step. Its incident, if any, waits for `_settle`."""
        case = monitor.commit(evidence, ruling)
        if case is not None and evidence.site is None:
            evidence.site = current_site()
        self._queue(monitor, () if case is None else (case,))

    def _queue(self, monitor: Monitor, cases: Iterable[Case]) -> None:
        if self._latest is None:
            self._note("update")
        self._latest = monitor
        self._cases += cases

    def _settle(
        self,
        *,
        trace: Trace | None = None,
        replay: Replay | None = None,
        batch: Batch | None = None,
    ) -> None:
        """Explains and reports the waiting cases, then rolls back or raises where one says so.

        Give `trace` if the step ran traced, else `replay` if it can be run again.
        """
        error, self._postponed = self._postponed, None
        while self._cases:
            case = self._cases.pop(0)
            local = case.evidence.origin in (None, self._rank()) or not self._distributed()
            diagnosis = self._explain(case, trace, replay) if local else None
            hint = None
            if wants_trace(case) and trace is None and not (replay and self._policy.replay):
                hint = self._arm(case)
            if case.action == "raise":
                case.monitor.release(case)
            incident = self._incident(case, diagnosis, batch if local else None)
            ranks = self._distributed() or incident.rank > 0
            message = describe_incident(incident, case, hint, ranks)
            self._incidents.append(incident)
            self._reporter.publish(incident, message if local else None)
            if case.action == "raise":
                self._note("stop")
                error = error or NonFiniteError(message.removeprefix("nanguard: "), incident)
        if error is not None:
            raise error

    def _tracing(self, step: int) -> bool:
        """Whether this step should run traced, in a loop whose steps cannot be replayed."""
        start = None if self._session is None else self._session.trace_from
        return step < self._armed_until or (start is not None and step >= start)

    def _counters(self) -> dict[str, float]:
        """For the loggers of trainers."""
        incidents = self.incidents
        return {
            "nanguard/bad_steps": float(sum(each.bad_steps for each in self._monitors)),
            "nanguard/spikes": float(sum(each.spikes for each in self._monitors)),
            "nanguard/rollbacks": float(sum(each.rollbacks_used for each in self._monitors)),
            "nanguard/incidents": float(len(incidents)),
        }

    def _catch_up(self) -> None:
        """Polls for a reader, to whom a stop is news, not an error. The next step raises it."""
        try:
            self._poll()
        except NonFiniteError as error:
            self._postponed = error

    def _note(self, event: session.Event) -> None:
        if self._session is not None:
            self._session.note(event)

    def _explain(self, case: Case, trace: Trace | None, replay: Replay | None) -> Diagnosis | None:
        with self._shield("the diagnosis"):
            return self._investigator.explain(case, trace, replay if self._policy.replay else None)
        return self._investigator.explain(case, None, None)

    def _arm(self, case: Case) -> str:
        if self._armings < _MOST_ARMINGS and case.step >= self._armed_until:
            self._armings += 1
            self._armed_until = case.step + 1 + _ARMED_STEPS
        command = self._session.command if self._session else "SCRIPT"
        return f"for the line and the cause: nanguard run --trace-from {case.step} {command}"

    def _incident(self, case: Case, diagnosis: Diagnosis | None, batch: Batch | None) -> Incident:
        run, origin = self._monitors[case.monitor], case.evidence.origin
        saved = None
        if batch is not None and case.kind != "spike":
            saved = self._reporter.save_batch(f"{run}-step{case.step}", batch)
        return Incident(
            step=case.step,
            rank=self._rank() if origin is None else origin,
            framework=self._framework,
            kind=case.kind,
            action=case.action,
            tensors=tensor_counts(case.evidence.all_faults()),
            diagnosis=diagnosis,
            found=describe_findings(case),
            run=run,
            batch=saved,
            growth=case.growth,
        )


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
            Monitor(Policy(), print).load_state_dict(saved)
        return list(state["optimizers"]), [from_record(each) for each in state["incidents"]]
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"this guard's state_dict is damaged: {error!r}") from error


def close_guards() -> bool:
    """Reports what graphs still hold and prints the summaries. True if a guard had to stop."""
    stopped = False
    for guard in list(_guards):
        with guard._shield("the last poll"):
            try:
                guard._poll()
            except NonFiniteError:
                stopped = True
        guard._reporter.close()
    return stopped


atexit.register(close_guards)
