"""Shows one bad update to the diagnosis. Where a model is sharded, all ranks replay it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from nanguard.backends.torch._explain.flight import kinds
from nanguard.backends.torch._explain.flight.recording import Flight
from nanguard.backends.torch._explain.replay.plan import Plan, Setting
from nanguard.backends.torch._explain.source import LogReplay
from nanguard.backends.torch._explain.tracing import Client, tracer
from nanguard.backends.torch._protect.ranks import Ranks, in_process_group, rank
from nanguard.backends.torch._protect.snapshot import Pairs
from nanguard.core.measurements import Role
from nanguard.core.pending import PendingIncident
from nanguard.diagnosis.limits import Abandoned
from nanguard.diagnosis.trace import Trace
from nanguard.guard.replay.log import Entry
from nanguard.remedies.trial import Trial
from nanguard.reporting.reporter import Batch


class Mark(NamedTuple):
    """Where a backward pass is in the log, and the arguments of the step that made it."""

    entry: Entry | None
    arguments: Batch | None


class BadUpdate(NamedTuple):
    """What protection knows of how an update came about."""

    calls: Sequence[Mark | None]  # one for each backward pass that fed it
    culprit: Mark | None  # that of the first pass with a bad loss or gradient
    earlier: Pairs  # what tensors held during the step, where they have changed since
    ranks: Ranks | None
    optimizer: torch.optim.Optimizer | None = None


class StepLog(NamedTuple):
    """The log as it stood at an update."""

    flight: Flight
    entries: list[Entry]
    since: int  # the log's count at this optimizer's update before
    moved: bool  # whether another optimizer has updated its weights in between
    arguments: Batch | None


class UpdateReplay(LogReplay):
    """The rank where a fault arose explains it alone, unless it needs the others' weights."""

    def __init__(
        self,
        client: Client,
        pending: PendingIncident,
        update: BadUpdate,
        log: StepLog,
        after_report: Callable[[], None],
    ) -> None:
        parameters, ranks = client.parameters, update.ranks
        together = ranks is not None and ranks.sharded
        setting = Setting(
            log.flight, parameters.models, parameters.tensors, update.earlier, together
        )
        super().__init__(setting, log.entries, (), log.since, client.warn_on_error)
        self.after_report = after_report
        self._client, self._ranks, self._step = client, ranks, log
        self._marks = marks = [each for each in update.calls if each is not None]
        self._roles = {fault.role for fault in pending.measurements.all_faults()}
        self._spoiled = {fault.name for fault in pending.measurements.all_faults()}
        # Only an update that has been undone can be made again.
        repeatable = self._roles == {Role.RESULT} and pending.action != "warn" and not together
        self._optimizer = update.optimizer if repeatable else None
        self._is_origin = pending.measurements.origin in (None, rank())
        self._may_have_received = in_process_group() and not pending.origin_is_sure
        self._agreed = not together or pending.kind != "nonfinite"
        self._trace = tracer().trace_for(client)
        # Which pass to replay, counted back from the last, which is 1; or 0 for all of them.
        culprits = (len(marks) - at for at, each in enumerate(marks) if each is update.culprit)
        self._choose(next(culprits, 0))

    def recorded(self) -> Trace | None:
        return self._trace

    def can_replay(self) -> bool:
        return self._optimizer is not None or super().can_replay()

    def replay(self) -> Trace | None:
        if self._optimizer is not None:
            from nanguard.backends.torch._explain.replay.optimizer import trace_update

            parts = self._optimizer, self._client.parameters, self._spoiled
            return trace_update(*parts, self.setting, self._warn_on_error)
        if self.setting.together and not self._agree(wanted=True):
            return None
        trace = super().replay()
        if trace is not None and self._step.moved:
            trace.inexact = trace.inexact or "which came after the step's other updates"
        if trace is not None and self._may_have_received:
            trace.inexact = trace.inexact or "on a rank that may have received it from another"
        return trace

    def rerun(self, trial: Trial) -> Trace | None:
        from nanguard.backends.torch._explain.trial import rerun

        if self.setting.together or self._optimizer is not None:
            return None  # The other ranks would have to join every trial.
        return rerun(trial, self.plan, self.setting, self._warn_on_error)

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        """The other ranks wait to hear from the rank of origin whether it replays the step."""
        if not self._is_origin and self._agree(wanted=False):
            with self._client.warn_on_error("the diagnosis"), contextlib.suppress(Abandoned):
                self.traced()
        try:
            yield
        finally:
            self._agree(wanted=False)

    def before_stop(self) -> None:
        """A launcher kills all ranks when one exits, so none may raise before all have reported."""
        tracer().dismiss(self._client)
        if self._ranks is not None:
            self._ranks.any(False)

    def _choose(self, choice: int) -> None:
        self._choice = choice
        vars(self).pop("plan", None)
        marks = [self._marks[-choice]] if choice else self._marks
        self.arguments = marks[-1].arguments if marks else self._step.arguments
        recent = [each for each in self._log if each.number >= self._since and each.function]
        passes = [each.entry for each in marks]
        if not marks:  # The gradients come from `autograd.grad`, or from a trainer.
            passes = [each for each in recent if each.kind == kinds.BACKWARD]
            passes = passes or [each for each in recent if each.kind == kinds.DIFFERENTIATES]
        if None in passes:
            self.goals = ()
            return
        goals = [each for each in passes if each is not None]
        if not choice:  # No pass was bad: the fault is in a named loss, a buffer or `.grad`.
            goals += [each for each in recent if each.kind == kinds.LOSS]
            goals += Plan(recent, (), self._since).writers_of_gradients()
            if Role.BUFFER in self._roles:
                goals += [it for it in recent if it.kind == kinds.MODULE and it.state.training]
        if not (marks or goals):  # `torch.func.grad` has just returned, to an update by hand.
            goals = [each for each in recent if each.kind == kinds.WHOLE][-1:]
        self.goals = list(dict.fromkeys(goals))

    def _agree(self, wanted: bool) -> bool:
        """Whether all ranks replay the step. They ask each other once."""
        if self._agreed or self._ranks is None:
            return False
        self._agreed = True
        rows = self._ranks.gather([wanted, self._choice, len(self._marks)])
        wants, choices, counts = zip(*rows, strict=True)
        if not any(wants) or len(set(counts)) > 1:
            return False
        self._choose(int(choices[wants.index(max(wants))]))
        able = self.can_replay()
        calls = [each.kind & (kinds.OPAQUE | kinds.BACKWARD) for each in self.plan.entries]
        rows = self._ranks.gather([able, sum(map(bool, calls))])
        return able and all(list(row) == list(rows[0]) for row in rows)
