"""One call of a training step, watched or compiled. Its incidents are reported when it returns."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, cast

import tensorflow as tf

from nanguard.backends.tensorflow._explain import notices, tracing
from nanguard.backends.tensorflow._explain.batches import FunctionCall
from nanguard.backends.tensorflow._explain.replay import ReplayPlan, leaves_of
from nanguard.backends.tensorflow._graph_facts import GraphFacts, facts_of
from nanguard.backends.tensorflow._protect.optimizer import ProtectedVariables
from nanguard.backends.tensorflow._step.passes import Buffer
from nanguard.backends.tensorflow._step.update import UpdateTarget
from nanguard.backends.tensorflow._step.writes import Kind, Written
from nanguard.backends.tensorflow._thread import local
from nanguard.core.measurements import Role
from nanguard.core.pending import PendingIncident
from nanguard.guard.interfaces import Replayable
from nanguard.guard.replay.sandbox import RandomState, StepInfo
from nanguard.guard.step import StepCall
from nanguard.guard.supervisor import Report, Supervisor, report_all

if TYPE_CHECKING:
    from nanguard.backends.tensorflow._explain.flight.playback import LoggedStep

# A replay also runs the passes of the updates that came before the bad one in the same call.
_MOST_REPEATED = 8
_LARGEST_REWOUND = 1 << 16  # elements; to keep a variable's value makes its next write a copy

_BadCalls = dict[tuple[UpdateTarget, int], FunctionCall]  # by the number of their step


class TrainerCall(StepCall):
    """A trainer's own step function, which calls a compiled one."""

    compiled: TrainingCall | None = None


class TrainingCall(StepCall):
    """`info` is given for a watched function. That of a compiled one is read only if need be."""

    def __init__(self, call: FunctionCall, info: StepInfo | None = None) -> None:
        super().__init__(*call)
        self.call = call  # the one to replay, which may turn out to be an earlier one
        self._incidents: list[tuple[ProtectedVariables, PendingIncident]] = []
        self.watched = info is not None
        self._info = info
        self._random = self._random_state() if info and self.replayable else None
        self._logged: LoggedStep | None = None
        self._metrics: list[Written] = []
        self.last_graph: tuple[Any, Sequence[Any]] | None = None  # a trace and its inputs
        self._first_steps: dict[ProtectedVariables, int] = {}
        self._start: dict[int, tuple[Any, Any]] = {}  # variables, and their earlier values
        self._graphs: list[GraphFacts] = []

    @functools.cached_property
    def replayable(self) -> bool:
        """Only a compiled function runs again. An eager one is in the flight recorder's log."""
        if not isinstance(self.function, tf.types.experimental.PolymorphicFunction):
            return False
        info = self._info or StepInfo(self.call.function)
        return not info.draws_data(self.call.args, self.call.kwargs)

    def run(self, function: Callable[..., Any]) -> Any:
        if (trainer := TrainerCall.running()) is not None:
            trainer.compiled = self
        result = None
        try:
            with self:
                result = function(*self.args, **self.kwargs)
        except tf.errors.OpError as error:
            notices.note_failure(error, self.plan_to_mark)
            raise
        finally:
            bad = self._incidents and self.report(result)
        if bad:
            local.eager_pass.reported = result
        if self._metrics:
            notices.check_metrics(self._metrics, self.plan_to_mark)
        return result

    def join(self, target: ProtectedVariables) -> None:
        """Call before each of the gate's updates."""
        self._first_steps.setdefault(target, target.tracker.step)

    def join_graph(self, facts: GraphFacts) -> None:
        """Call before a graph with guarded updates runs."""
        self._graphs.append(facts)
        supervisor = next(iter(facts.targets)).supervisor
        role = Role.LOSS if facts.differentiates else Role.GRADIENT
        self._logged = tracing.logged_arguments(supervisor, role, self.call, facts.targets)
        if not facts.differentiates:  # it only applies what it is given
            source = cast(TrainingCall | None, local.eager_pass.source)
            self.replayable = source is not None and source.replayable
            if source is not None:
                self.call, self._start = source.call, source._start
        for target in facts.targets:
            self.join(target)
            self.remember_start(target)

    def join_evaluation(self, graph: tf.Graph, facts: GraphFacts) -> None:
        """Call after a graph that has written variables, and taken no gradient."""
        self._graphs.append(facts)
        if notices.is_evaluation(self.function, graph):
            self._metrics = [each for each in facts.written.values() if each.kind is Kind.METRIC]

    def before_write(self, written: Written) -> None:
        """A replay needs the seeds as they were, and the sums that the script keeps itself."""
        variable = written.variable
        small = (variable.shape.num_elements() or _LARGEST_REWOUND) < _LARGEST_REWOUND
        is_state = written.kind is Kind.METRIC and small and not notices.is_keras_own(self.function)
        if variable.dtype.is_integer or is_state:
            self.remember([variable])

    def remember(self, variables: Iterable[Any]) -> None:
        """Keeps, for a replay, the values of variables that the step is about to change."""
        for variable in variables:
            if id(variable) not in self._start:
                self._start[id(variable)] = variable, variable.read_value()

    def rewind(self, facts: GraphFacts, start: Iterable[tuple[Any, Any]]) -> None:
        """For a graph whose update has no gate, with the values that were kept from before it."""
        if not facts.targets:  # or `join_graph` has it
            self._graphs.append(facts)
        self._start.update((id(variable), (variable, value)) for variable, value in start)

    def remember_start(self, target: ProtectedVariables, buffers: Sequence[Buffer] = ()) -> None:
        """A skip puts everything back by itself; under other policies a bad update runs."""
        if target.replay_needs_copies:
            for (variable, _, _), before in buffers:
                self._start.setdefault(id(variable), (variable, before))
            self.remember([*target.weights, *target.buffers.values()])

    def hold(self, target: ProtectedVariables, incidents: Iterable[PendingIncident]) -> None:
        """Keeps incidents until the call ends. Only then is it known how to replay each."""
        self._incidents += [(target, pending) for pending in incidents]

    def report(self, result: Any = None) -> bool:
        """Reports the incidents that are held. True if a step was bad."""
        incidents, self._incidents = self._incidents, []
        bad_calls = self._take_bad_calls()
        reports = [
            Report(each.supervisor, pending, self._plan(each, pending, bad_calls))
            for each, pending in incidents
        ]
        for source in filter(None, (each.source for each in reports)):
            source.results = leaves_of(result)
        report_all(reports)
        return any(pending.kind != "spike" for _, pending in incidents)

    def _take_bad_calls(self) -> _BadCalls:
        taken = [(each.target, each.take()) for facts in self._graphs for each in facts.bad_calls]
        return {(target, kept[0]): kept[1] for target, kept in taken if kept is not None}

    def _plan(
        self, target: ProtectedVariables, pending: PendingIncident, bad_calls: _BadCalls
    ) -> Replayable | None:
        bad_call = bad_calls.get((target, pending.step))
        earlier = 0 if bad_call else pending.step - self._first_steps[target]
        batches = [each for facts in self._graphs for each in facts.draws]
        if earlier >= _MOST_REPEATED or not (bad_call or batches or self.replayable):
            applied = self._logged is not None and not any(f.differentiates for f in self._graphs)
            return self._logged if applied else None
        call = bad_call or self.call
        updates = sum(each.tracker.step - first for each, first in self._first_steps.items())
        return ReplayPlan(
            call,
            [] if bad_call else [batch.contents() for batch in batches],
            list(self._first_steps),
            target,
            earlier,
            list(self._start.values()),
            self._random or StepInfo(call.function).random_state(call.args, call.kwargs),
            replica=pending.measurements.origin or 0,
            xla=any(facts.xla for facts in self._graphs),
            exact=updates == 1,
            supervisor=target.supervisor,
            logged=self._logged if call.function is self.function else None,
            compiled=self._as_compiled(target) if updates == 1 else None,
            overwritten=self._overwritten() if pending.streak <= 1 else (),
        )

    def _overwritten(self) -> list[Any]:
        written = (each for facts in self._graphs for each in facts.written.values())
        state = (each.variable for each in written if each.kind in (Kind.BUFFER, Kind.METRIC))
        return [each for each in state if each.dtype.is_floating and id(each) not in self._start]

    def plan_to_mark(self, supervisor: Supervisor, start: Any, mark: Any) -> ReplayPlan | None:
        """For a call that has gone wrong without a bad update. `start` is as in `ReplayPlan`."""
        draws = [each.contents() for facts in self._graphs for each in facts.draws]
        if not (draws or self.replayable):
            return None
        return ReplayPlan(
            self.call,
            draws,
            list(self._first_steps),
            None,
            0,
            [*self._start.values(), *start],
            self._random or self._random_state(),
            replica=0,
            xla=False,
            exact=False,
            supervisor=supervisor,
            logged=self._logged or tracing.logged_arguments(supervisor, Role.LOSS, self.call),
            mark=mark,
        )

    def _as_compiled(self, target: ProtectedVariables) -> tuple[Any, ...] | None:
        function, inputs = self.last_graph or (None, ())
        facts = function and facts_of(function.graph)
        if not (function and facts and target in facts.goals):
            return None
        return function.graph, [*inputs, *function.captured_inputs], facts.goals[target], facts.xla

    def _random_state(self) -> RandomState:
        return (self._info or StepInfo(self.call.function)).random_state(*self.call[1:])


def watched_call() -> FunctionCall | None:
    call = TrainingCall.running()
    return None if call is None else call.call


def after_replicas(target: ProtectedVariables, strategy: Any, sources: Any) -> None:
    """Reports an eager update under a strategy, from the log of the replica at fault."""
    own = strategy.experimental_local_results(sources)
    report_all(
        Report(target.supervisor, each, own[min(each.measurements.origin or 0, len(own) - 1)])
        for each in target.collect()
    )


def after_graph(targets: Sequence[ProtectedVariables]) -> bool:
    """Reads the journals; true if a step was bad. Reports at once where no replay is to come."""
    call, bad, reports = TrainingCall.running(), False, []
    for target in targets:
        if call is not None:
            call.join(target)
        if incidents := target.collect():
            bad |= any(pending.kind != "spike" for pending in incidents)
            if call is None or (call.watched and not call.replayable):
                reports += [Report(target.supervisor, pending) for pending in incidents]
            else:
                call.hold(target, incidents)
    if reports:
        report_all(reports)
    return bad
