"""One call of a training step, watched or compiled. Its incidents are settled when it returns."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from nanguard.backends.tensorflow import _replay
from nanguard.backends.tensorflow._gate import Gate
from nanguard.backends.tensorflow._passes import Buffer, eager
from nanguard.core.incident import NonFiniteError
from nanguard.core.monitor import Case
from nanguard.diagnosis.replay import Habits, RandomState

# A replay runs all the updates' passes that came before the bad one in the same call.
_MOST_REPEATED = 8

_local = threading.local()


def current() -> Step | None:
    return getattr(_local, "step", None)


class Step:
    """`habits` are those of a watched function; a compiled one's are read only if need be."""

    def __init__(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        habits: Habits | None = None,
    ) -> None:
        self._function, self._args, self._kwargs, self._habits = function, args, kwargs, habits
        self.watched = habits is not None
        self.xla = False
        self._random: RandomState | None = habits and habits.random_state(args, kwargs)
        self._first_steps: dict[Gate, int] = {}
        self._start: dict[int, tuple[Any, Any]] = {}  # variables, and their earlier values

    @functools.cached_property
    def replayable(self) -> bool:
        habits = self._habits or Habits(self._function)
        return not habits.draws_data(self._args, self._kwargs)

    def run(self, call: Callable[..., Any]) -> Any:
        _local.step = self
        try:
            result = call(*self._args, **self._kwargs)
        finally:
            _local.step = None
            reported = self._first_steps and self._settle()
        if reported:
            eager.current.reported = result
        return result

    def join(self, gate: Gate) -> None:
        """Call before each of the gate's updates."""
        self._first_steps.setdefault(gate, gate.monitor.step)

    def remember(self, variables: Iterable[Any]) -> None:
        """Keeps, for a replay, the values of variables that the step is about to change."""
        for variable in variables:
            if id(variable) not in self._start:
                self._start[id(variable)] = variable, variable.read_value()

    def remember_start(self, gate: Gate, buffers: Sequence[Buffer] = ()) -> None:
        """A skip puts everything back by itself; under other policies a bad update runs."""
        policy = gate.monitor.policy
        if policy.replay and policy.action in ("warn", "sanitize"):
            for (variable, _, _), before in buffers:
                self._start.setdefault(id(variable), (variable, before))
            self.remember([*gate.weights, *gate.buffers.values()])

    def _settle(self) -> bool:
        """Case by case, since each has its own replay. True if there were any."""
        gates = {gate.monitor: gate for gate in self._first_steps}
        guards = {gate.guard: None for gate in self._first_steps}
        cases = [case for guard in guards for case in guard._take_cases()]
        error = None
        for case in cases:
            gate = gates[case.monitor]
            replay = self._replay_of(gate, case)
            gate.guard._cases.append(case)
            try:
                gate.guard._settle(replay=replay, batch=replay and (self._args, self._kwargs))
            except NonFiniteError as stop:
                error = error or stop
        if error is not None:
            raise error
        return any(case.kind != "spike" for case in cases)

    def _replay_of(self, gate: Gate, case: Case) -> Callable[[], Any] | None:
        earlier = case.step - self._first_steps[gate]
        if earlier >= _MOST_REPEATED or not self.replayable:
            return None
        updates = sum(each.monitor.step - first for each, first in self._first_steps.items())
        doubt = _replay.LATER_WEIGHTS if updates > 1 else None
        plan = _replay.Plan(
            functools.partial(self._function, *self._args, **self._kwargs),
            list(self._first_steps),
            gate,
            earlier,
            list(self._start.values()),
            self._random,
            case.evidence.origin or 0,
            "which ran without XLA" if self.xla else doubt,
        )
        return functools.partial(_replay.replay, plan)


def after_graph(gates: Sequence[Gate]) -> None:
    """Reads the journals. Outside any step, settles at once."""
    step = current()
    for gate in gates:
        if step is not None:
            step.join(gate)
        gate.collect()
    if step is None or (step.watched and not step.replayable):
        for gate in gates:
            gate.guard._settle()
