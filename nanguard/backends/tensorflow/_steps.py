"""One call of a training step, watched or compiled. Its incidents are settled when it returns."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from nanguard.backends.tensorflow import _replay
from nanguard.backends.tensorflow._gate import Gate
from nanguard.backends.tensorflow._passes import Buffer, Notes, eager
from nanguard.backends.tensorflow._stash import Call
from nanguard.core.incident import NonFiniteError
from nanguard.core.monitor import Case
from nanguard.guard.replay.sandbox import StepInfo

# A replay also runs the passes of the updates that came before the bad one in the same call.
_MOST_REPEATED = 8


class _Local(threading.local):
    step: Step | None = None


local = _Local()


class Step:
    """`habits` are those of a watched function; a compiled one's are read only if need be."""

    def __init__(self, call: Call, habits: StepInfo | None = None) -> None:
        self.call = call
        self.watched = habits is not None
        self._habits = habits
        self._random = habits and habits.random_state(call.args, call.kwargs)
        self._first_steps: dict[Gate, int] = {}
        self._start: dict[int, tuple[Any, Any]] = {}  # variables, and their earlier values
        self._graphs: list[Notes] = []

    @functools.cached_property
    def replayable(self) -> bool:
        habits = self._habits or StepInfo(self.call.function)
        return not habits.draws_data(self.call.args, self.call.kwargs)

    def run(self, function: Callable[..., Any]) -> Any:
        outer, local.step = local.step, self
        try:
            result = function(*self.call.args, **self.call.kwargs)
        finally:
            local.step = outer
            bad = self._first_steps and self.settle()
        if bad:
            eager.current.reported = result
        return result

    def join(self, gate: Gate) -> None:
        """Call before each of the gate's updates."""
        self._first_steps.setdefault(gate, gate.monitor.step)

    def join_graph(self, notes: Notes) -> None:
        """Call before a graph with guarded updates runs."""
        self._graphs.append(notes)
        if not (self.watched or notes.differentiates):  # it only applies what it is given
            source = eager.current.source
            self.replayable = source is not None and source.replayable
            if source is not None:
                self.call, self._start = source.call, source._start
        for gate in notes.gates:
            self.join(gate)
            self.remember_start(gate)

    def remember(self, variables: Iterable[Any]) -> None:
        """Keeps, for a replay, the values of variables that the step is about to change."""
        for variable in variables:
            if id(variable) not in self._start:
                self._start[id(variable)] = variable, variable.read_value()

    def remember_start(self, gate: Gate, buffers: Sequence[Buffer] = ()) -> None:
        """A skip puts everything back by itself; under other policies a bad update runs."""
        if gate.replay_needs_copies:
            for (variable, _, _), before in buffers:
                self._start.setdefault(id(variable), (variable, before))
            self.remember([*gate.weights, *gate.buffers.values()])

    def settle(self) -> bool:
        """Case by case, since each has its own replay. True if a step was bad."""
        gates = {gate.monitor: gate for gate in self._first_steps}
        guards = {gate.guard: None for gate in self._first_steps}
        cases = [case for guard in guards for case in guard._take_cases()]
        excerpts = self._take_excerpts() if cases else {}
        error = None
        for case in cases:
            gate = gates[case.monitor]
            plan = self._plan(gate, case, excerpts.get((gate, case.step)))
            gate.guard._queue(gate.monitor, [case])
            try:
                if plan is None:
                    gate.guard._settle()
                else:
                    gate.guard._settle(replay=plan.replay, batch=plan.batch)
            except NonFiniteError as stop:
                error = error or stop
        if error is not None:
            raise error
        return any(case.kind != "spike" for case in cases)

    def _take_excerpts(self) -> dict[tuple[Gate, int], Call]:
        taken = [(each.gate, each.take()) for notes in self._graphs for each in notes.excerpts]
        return {(gate, kept[0]): kept[1] for gate, kept in taken if kept is not None}

    def _plan(self, gate: Gate, case: Case, excerpt: Call | None) -> _replay.Plan | None:
        earlier = 0 if excerpt else case.step - self._first_steps[gate]
        # A watched function may also draw in Python, where nothing can stand in for its source.
        stashes = [each for notes in self._graphs for each in notes.draws if not self.watched]
        if earlier >= _MOST_REPEATED or not (excerpt or stashes or self.replayable):
            return None
        call = excerpt or self.call
        updates = sum(each.monitor.step - first for each, first in self._first_steps.items())
        return _replay.Plan(
            call,
            [] if excerpt else [stash.contents() for stash in stashes],
            list(self._first_steps),
            gate,
            earlier,
            list(self._start.values()),
            self._random or StepInfo(call.function).random_state(call.args, call.kwargs),
            replica=case.evidence.origin or 0,
            xla=any(notes.xla for notes in self._graphs),
            exact=updates == 1,
        )


def after_graph(gates: Sequence[Gate]) -> bool:
    """Reads the journals; true if a step was bad. Settles at once where no replay is to come."""
    step, cases = local.step, []
    for gate in gates:
        if step is not None:
            step.join(gate)
        cases += gate.collect()
    if step is None or (step.watched and not step.replayable):
        for gate in gates:
            gate.guard._settle()
    return any(case.kind != "spike" for case in cases)
