"""Plays the flight recorder's log back under the tracer, as far as it leads to some goals."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import tensorflow as tf

from nanguard.backends.tensorflow._explain.batches import FunctionCall, by_name
from nanguard.backends.tensorflow._explain.eager import EagerLog
from nanguard.backends.tensorflow._explain.flight import log as flight
from nanguard.backends.tensorflow._explain.flight.log import FlightLog
from nanguard.backends.tensorflow._explain.flight.names import name_inputs, users_arrays
from nanguard.backends.tensorflow._explain.flight.selection import (
    Selection,
    TensorId,
    is_finite,
    key_of,
)
from nanguard.backends.tensorflow._explain.values import read
from nanguard.backends.tensorflow._internals import recording as internals
from nanguard.backends.tensorflow._step.update import UpdateTarget
from nanguard.core.incident import Diagnosis
from nanguard.core.measurements import Role
from nanguard.diagnosis.trace import Trace
from nanguard.guard.interfaces import Replayable
from nanguard.remedies.trial import Trial
from nanguard.reporting.failures import WarnOnError
from nanguard.reporting.reporter import Batch


class LoggedStep(Selection, Replayable):
    call: FunctionCall | None = None  # of a watched function
    always = False  # whether it is traced however often it has been, as under `--trace`

    def __init__(
        self,
        log: FlightLog,
        goals: Iterable[tuple[Role, Any]],
        targets: Iterable[UpdateTarget],
        warn_on_error: WarnOnError,
    ) -> None:
        super().__init__(log, goals)
        self.warn_on_error = warn_on_error
        self.variables = [each for target in targets for each in target.named_variables]
        self._has_gaps = log.has_gaps
        self._contents: dict[int, Any] = {}
        self._arrays: list[tuple[str, Any]] | None = None

    def freeze(self) -> None:
        """Keeps what is about to change: the variables' contents, and the user's own names."""
        wanted = [internals.as_variable(each) for _, each in self.goals]
        for entry in self.logged:
            if entry.outputs and entry.op_type != "ReadVariableOp":
                wanted += entry.caller.variables.values()
        self._contents = {id(each): read(each) for each in wanted if each is not None}
        self._arrays = users_arrays(sys._getframe())

    def can_replay(self) -> bool:
        return True

    def explaining(self) -> contextlib.AbstractContextManager[object]:
        return flight.paused()

    def recorded(self) -> Trace | None:
        with self.warn_on_error("the tracer"):
            return self.trace if self.always else None
        return None

    def replay(self) -> Trace | None:
        return self.trace

    def rerun(self, trial: Trial) -> Trace | None:
        from nanguard.backends.tensorflow._explain.flight.edits import play_edited
        from nanguard.backends.tensorflow._explain.recorder import TensorFlowRecorder

        keys = [key_of(it) for role, it in self.all_goals if role is Role.LOSS]
        losses = [key for key in keys if key is not None]
        recorder = TensorFlowRecorder(self.variables, self.warn_on_error)
        forward = set(map(id, self._behind(self._losses(losses))))
        entries = [each for each in self.entries if id(each) in forward]
        return play_edited(entries, self.held, losses, recorder, trial)

    def complete(self, diagnosis: Diagnosis) -> Diagnosis:
        if self._has_gaps and diagnosis.phase == "input" and diagnosis.cause == "bad-input":
            return replace(diagnosis, detail=f"{diagnosis.detail}, as far as the log reaches back")
        return diagnosis

    def batch(self) -> Batch | None:
        if self.call is not None and (self.call.args or self.call.kwargs):
            return self.call.args, self.call.kwargs
        with flight.paused(), self.warn_on_error("saving the batch"):
            data, names = self.data, self.names
            size = max(data.values(), key=internals.size_of).shape[0] if data else None
            unnamed = [each for key, each in data.items() if key not in names]
            named = {name: data[key] for key, name in names.items()}
            return tuple(each for each in unnamed if each.shape[0] == size), named
        return None

    @functools.cached_property
    def trace(self) -> Trace | None:
        if not self.goals:
            return None
        trace = Trace("tensorflow")
        with flight.paused(), internals.untaped():
            log = EagerLog(trace, self.variables, self.contents)
            self._declare(log)
            made = self.play(log)
            for role, goal in self.all_goals:
                key = key_of(goal)
                if key in made or type(goal) is not TensorId:
                    trace.target(role, log.values.of_result(made.get(key, goal)))
        compiled = any(each.caller.graph is not None for each in self.entries)
        trace.inexact = "which could not run a compiled function as it ran" if compiled else None
        return trace

    def contents(self, variable: tf.Variable) -> Any:
        return self._contents[id(variable)] if id(variable) in self._contents else read(variable)

    def play(self, log: EagerLog) -> dict[int | None, Any]:
        """Returns the goals as they came out, by their first ids."""
        kept = {key_of(it) for _, it in self.all_goals}
        entries = self.entries
        found: dict[int | None, Any] = {key: self.held[key] for key in kept if key in self.held}
        for entry, inputs, outputs in self._run(entries):
            log.add(entry.op_type, inputs, entry.attributes, outputs, entry.caller)
            found.update(it for it in zip(entry.outputs, outputs, strict=True) if it[0] in kept)
        return found

    def play_for(self, log: EagerLog) -> None:
        """Begins another trace, which goes on from the goals themselves."""
        tensors = (goal for _, goal in self.goals if internals.tensor_id(goal) is not None)
        if all(map(is_finite, tensors)) or not self.entries:
            return
        with flight.paused(), internals.untaped():
            live, log.live = log.live, False
            self._declare(log)
            made = self.play(log)
            log.live = live
        for _, goal in self.goals:
            key = internals.tensor_id(goal)
            if key in made and made[key] is not goal and not is_finite(made[key]):
                log.values.bind(goal, log.values.of_tensor(made[key]))

    def _declare(self, log: EagerLog) -> None:
        for key, name in self.names.items():
            log.values.name(self.data[key], name)

    @functools.cached_property
    def names(self) -> dict[int, str]:
        arrays = users_arrays(sys._getframe()) if self._arrays is None else self._arrays
        return name_inputs(self.data, by_name(*self.call) if self.call else {}, arrays)
