"""Runs a bad step again under the recorder, and leaves no mark on the run."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from nanguard.backends.numpy._explain.draws import Draws, is_stand_in
from nanguard.backends.numpy._explain.hook import traced
from nanguard.backends.numpy._explain.recorder import NumpyRecorder
from nanguard.backends.numpy._protect.gate import NumpyGate
from nanguard.backends.numpy._protect.snapshot import Snapshot
from nanguard.core.measurements import Role
from nanguard.diagnosis.trace import Trace
from nanguard.guard.interfaces import Replayable
from nanguard.guard.losses import find_loss
from nanguard.guard.replay.failures import evidence_in
from nanguard.guard.replay.sandbox import StepInfo, replay_sandbox
from nanguard.guard.step import StepCall
from nanguard.guard.supervisor import Supervisor
from nanguard.remedies.trial import Trial
from nanguard.reporting.reporter import Batch


class _Again(StepCall):
    def stands_in_for(self, source: object) -> bool:
        return is_stand_in(source)


class NumpyReplay(Replayable):
    """Made before the step runs, while the random state is still that of its start."""

    def __init__(
        self, call: StepCall, info: StepInfo, gates: Sequence[NumpyGate], supervisor: Supervisor
    ) -> None:
        self.recorder: NumpyRecorder | None = None  # if the step runs traced
        self._function, self._args, self._kwargs = call.function, call.args, call.kwargs
        self.has_raised = False  # Then what its failed statement looks at has to be finite.
        self._gates = gates
        self._warn_on_error = supervisor.warn_on_error
        self._loss_came_before = bool(supervisor.observed)
        self._random_state = info.random_state(call.args, call.kwargs)
        self._draws_data = info.draws_data(call.args, call.kwargs)
        self._draws: Draws | None = None
        if self._draws_data and supervisor.policy.replay:
            with self._warn_on_error("keeping what the step draws"):
                draws = Draws(call, self._random_state)
                self._draws = draws if draws.complete else None

    def call_step(self, again: bool = False) -> Any:
        if self._draws is not None:
            return self._draws.run(traced(self._function), again)
        return traced(self._function)(*self._args, **self._kwargs)

    def batch(self) -> Batch:
        if self._draws is not None and (drawn := self._draws.batch()):
            return (*self._args, *drawn), self._kwargs
        return self._args, self._kwargs

    def recorded(self) -> Trace | None:
        return self.recorder.result() if self.recorder and self._on_host() else None

    def can_replay(self) -> bool:
        return (self._draws is not None or not self._draws_data) and self._on_host()

    def rerun(self, trial: Trial) -> Trace | None:
        with trial.running():
            return self.replay(trial)

    def replay(self, trial: Trial | None = None) -> Trace | None:
        params = [gate.params for gate in self._gates]
        now = Snapshot(params)
        try:
            for gate in self._gates:
                gate.undo()
            recorder = NumpyRecorder(params, self._warn_on_error, undo=True)
            recorder.trial = trial
            sandbox = replay_sandbox(self._random_state, draws_kept=self._draws is not None)
            with sandbox, _Again(self._function, (), {}), recorder:
                try:
                    recorder.conclude(find_loss(self.call_step(again=True)), params)
                except (Exception, SystemExit) as error:
                    if not self.has_raised:
                        raise
                    if not recorder.unseen_calls:
                        recorder.target(Role.LOSS, list(evidence_in(error).values.values()))
        finally:
            now.restore()
        if self._loss_came_before:
            recorder.trace.inexact = "which does not include the loss, computed outside the step"
        return recorder.result()

    def _on_host(self) -> bool:
        """The recorder cannot see a device's work, and would take what it sends back for input."""
        return all(gate.on_host for gate in self._gates)
