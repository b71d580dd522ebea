"""Runs a `tf.function` again, eagerly and traced, up to its update, and undoes its writes."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from nanguard.backends.tensorflow import _internals
from nanguard.backends.tensorflow._explain import tracing
from nanguard.backends.tensorflow._explain.batches import FunctionCall, by_name
from nanguard.backends.tensorflow._moments import KERAS_OPTIMIZER, REPLAY, STRATEGY, V1_OPTIMIZER
from nanguard.backends.tensorflow._step.passes import new_eager_pass
from nanguard.backends.tensorflow._step.update import CheckedTensors, Update, UpdateTarget
from nanguard.backends.tensorflow._step.variables import is_inexact
from nanguard.backends.tensorflow._thread import local
from nanguard.core.measurements import Role
from nanguard.core.scan import measure
from nanguard.diagnosis.trace import Trace
from nanguard.guard.interfaces import Replayable
from nanguard.guard.replay.sandbox import RandomState, ReplayEnd, replay_sandbox
from nanguard.guard.step import StepCall, thread
from nanguard.guard.supervisor import Supervisor
from nanguard.patching.patches import shadowed
from nanguard.remedies.trial import Trial
from nanguard.reporting.reporter import Batch

if TYPE_CHECKING:
    from nanguard.backends.tensorflow._explain.flight.playback import LoggedStep
    from nanguard.backends.tensorflow._explain.recorder import TensorFlowRecorder

LATER_STATE = "which saw variables that the step had already changed"
UNOPTIMISED = "which ran without TensorFlow's graph optimiser"


@dataclass
class ReplayPlan(Replayable):
    """What is needed to run one call of a step again."""

    call: FunctionCall
    draws: Sequence[Any]  # what its iterators gave it
    targets: Sequence[UpdateTarget]  # all that the step updates
    target: UpdateTarget | None  # whose update was bad
    earlier: int  # how many of its updates came before that one, in the same call
    start: Sequence[tuple[Any, Any]]  # variables, and their values when the step began
    random: RandomState | None
    replica: int
    xla: bool
    exact: bool
    supervisor: Supervisor
    logged: LoggedStep | None = None  # the eager operations that made its arguments
    compiled: tuple[Any, ...] | None = None  # the fields of a `GraphCall`
    # Without a `target`: marks what has to be finite, given the call's result or its error.
    mark: Callable[[TensorFlowRecorder, Any, Exception | None], None] | None = None
    # State whose earlier value is lost. A NaN in it is taken to be the bad step's own work.
    overwritten: Sequence[Any] = ()
    taped: bool = False  # it calls `tf.gradients`, for which a tape has to stand in

    def can_replay(self) -> bool:
        return True

    def explaining(self) -> contextlib.AbstractContextManager[object]:
        return tracing.log_paused()

    def batch(self) -> Batch:
        args, kwargs = (tuple(self.draws), {}) if self.draws else self.call[1:]
        return of_replica(args, self.replica), of_replica(kwargs, self.replica)

    def replay(self) -> Trace | None:
        was_taped, trace = self.taped, Replay(self).run()
        if self.taped and not was_taped:
            trace = Replay(self).run()
        if trace is not None and all(value.stats.finite for _, value in trace.targets):
            return Replay(self).run_compiled() or trace
        return trace

    def rerun(self, trial: Trial) -> Trace | None:
        from nanguard.backends.tensorflow._explain.trial import edited

        # A method that has been traced goes through AutoGraph, which would read the unedited file.
        with edited(trial):
            return tf.autograph.experimental.do_not_convert(Replay(self).run)()


class Replay(StepCall):
    """A replay that is under way. The hooks find it by `running_replay`."""

    def __init__(self, plan: ReplayPlan) -> None:
        super().__init__(*plan.call)
        self._plan = plan
        self._recorder = tracing.new_recorder(plan.targets, plan.supervisor.warn_on_error, plan.xla)
        self._draws = list(plan.draws)
        self._updates_left = plan.earlier
        self._trace: Trace | None = None
        self._saved: dict[int, tuple[Any, Any]] = {}
        self._tape = tf.GradientTape(persistent=True) if plan.taped else None

    def run(self) -> Trace | None:
        plan = self._plan
        function, args, kwargs = plan.call
        if isinstance(function, tf.types.experimental.PolymorphicFunction):
            args, kwargs = as_traced(function, args, kwargs)
        with replay_sandbox(plan.random, draws_kept=bool(plan.draws)), self._sandbox():
            for variable, value in plan.start:
                variable.assign(value)
            for variable in (each for each in plan.overwritten if measure(each).nan):
                variable.assign(
                    tf.where(tf.math.is_nan(variable), tf.zeros_like(variable), variable)
                )
            drawn = plan.draws[0] if len(plan.draws) == 1 else plan.draws
            named = {"batch": drawn} if plan.draws else by_name(function, args, kwargs)
            if plan.logged is not None:
                plan.logged.play_for(self._recorder.log)
            self._recorder.inputs(of_replica(named, plan.replica))
            with self._recorder, self._tape or contextlib.nullcontext():
                self._watch([args, kwargs, plan.draws])
                self._call(function, args, kwargs)
        return self._trace

    def run_compiled(self) -> Trace | None:
        """For a step that is finite when it runs eagerly."""
        from nanguard.backends.tensorflow._explain.optimised import GraphCall

        plan = self._plan
        if plan.compiled is None:
            return None
        variables = [each for target in plan.targets for each in target.named_variables]
        with replay_sandbox(), self._sandbox(), contextlib.suppress(Exception):
            for variable, value in plan.start:
                variable.assign(value)
            return GraphCall(*plan.compiled).trace(variables)
        return None  # Its graph cannot be taken apart.

    def _call(self, function: Any, args: Any, kwargs: Any) -> None:
        plan, result, failure = self._plan, None, None
        try:
            result = function(*args, **kwargs)
        except Exception as error:
            if plan.mark is None:
                raise
            failure = error
        if plan.mark is not None:
            plan.mark(self._recorder, result, failure)
            self._recorder.trace.inexact = LATER_STATE
            self._trace = self._recorder.result()
        elif plan.target is not None:
            weights = plan.target.places.keys()
            if any(each.keys & weights for each in local.eager_pass.backwards):
                self._end()  # the update was left to the caller

    def _end(self) -> None:
        found, trace = local.eager_pass, self._recorder.trace
        self._recorder.target(Role.LOSS, found.observed.take(self))
        checked = CheckedTensors([], buffers=list(found.buffers.values()))
        with self._recorder.paused():
            self._recorder.target(Role.BUFFER, tracing.sound_buffers(checked))
        # What it has written outside the tape, such as a sum of gradients, was not rewound.
        rewound = {*found.buffers, *(id(each) for each, _ in self._plan.start)}
        changed = [each for at, (each, _) in self._saved.items() if at not in rewound]
        if any(map(is_inexact, changed)) or not self._plan.exact:
            trace.inexact = trace.inexact or LATER_STATE
        trace.inexact = trace.inexact or UNOPTIMISED
        self._trace = self._recorder.result()
        raise ReplayEnd

    def note_write(self, variable: Any) -> None:
        if id(variable) not in self._saved:
            with self._recorder.paused():
                self._saved[id(variable)] = variable, variable.read_value()

    def note_failed_check(self, tensor: Any) -> None:
        self._recorder.target(Role.CHECK, tensor)

    def note_update(self, target: UpdateTarget, update: Update) -> None:
        """Stands in for every optimizer's update, and ends the replay at the bad one."""
        self._updates_left -= target is self._plan.target
        if self._updates_left < 0:
            self._recorder.target(Role.GRADIENT, list(update.gradients.values()))
            self._recorder.target(Role.RATE, update.rate())
            self._end()

    def gradients(self, ys: Any, xs: Any, weights: Any) -> list[Any]:
        """Stands in for `tf.gradients`, which works only in a graph."""
        if self._tape is None:
            self._plan.taped = True
            raise ReplayEnd
        given = None if weights is None else tf.nest.flatten(weights)
        return self._tape.gradient(tf.nest.flatten(ys), tf.nest.flatten(xs), given)

    def _watch(self, structure: Any) -> None:
        if self._tape is not None:
            tensors = (each for each in leaves_of(structure) if isinstance(each, tf.Tensor))
            self._tape.watch(list(filter(is_inexact, tensors)))

    def stands_in_for(self, source: object) -> bool:
        return isinstance(source, tf.data.Iterator | tf.distribute.DistributedIterator)

    def draw(self) -> Any:
        """Stands in for an iterator, whose next batch belongs to the run."""
        if not self._draws:
            raise ReplayEnd
        return self._draws.pop(0)

    @contextlib.contextmanager
    def _sandbox(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.callback(self._put_back)
            stack.callback(setattr, local, "eager_pass", local.eager_pass)
            stack.enter_context(_internals.spare_seeds())
            stack.enter_context(tf.summary.record_if(False))
            # Optimizers that are not protected must not update twice either.
            for moment in (REPLAY, KERAS_OPTIMIZER, V1_OPTIMIZER, STRATEGY):
                stack.enter_context(moment.applied())
            stack.enter_context(self)
            local.eager_pass = new_eager_pass()
            yield

    def _put_back(self) -> None:
        with shadowed(local.eager_pass, "updating", True):  # These are not the script's writes.
            for variable, value in self._saved.values():
                variable.assign(value)

    def run_replica(self, fn: Any, args: Any = (), kwargs: Any = None, options: Any = None) -> Any:
        """Runs only the replica at fault, and in this thread, where the recorder listens."""
        args, kwargs = of_replica((args, kwargs or {}), self._plan.replica)
        with _internals.lone_replica():
            return fn(*args, **kwargs)


def running_replay() -> Replay | None:
    return Replay.running() if thread.replaying else None


def on_strategy_run(original: Any, strategy: Any, /, *args: Any, **kwargs: Any) -> Any:
    replay = running_replay()
    if replay is None:
        return original(strategy, *args, **kwargs)
    return replay.run_replica(*args, **kwargs)


def of_replica(structure: Any, replica: int) -> Any:
    def select(value: Any) -> Any:
        spread = isinstance(value, tf.distribute.DistributedValues)
        return value.values[replica] if spread and not isinstance(value, tf.Variable) else value

    if not any(isinstance(each, tf.distribute.DistributedValues) for each in leaves_of(structure)):
        return structure
    return tf.nest.map_structure(select, structure)


def leaves_of(structure: Any) -> list[Any]:
    try:
        return tf.nest.flatten(structure)
    except TypeError:  # a dict whose keys cannot be sorted, as a `MonitoredSession` fetches
        parts = structure.values() if isinstance(structure, Mapping) else structure
        is_known = isinstance(structure, Mapping | list | tuple)
        return [leaf for part in parts for leaf in leaves_of(part)] if is_known else []


def as_traced(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The arguments as tracing converts them, which a function that is run eagerly does not."""

    def convert(value: Any, spec: Any = None) -> Any:
        if isinstance(spec, tf.TensorSpec):
            return tf.convert_to_tensor(value, spec.dtype)
        if tf.nest.is_nested(value):
            return tf.nest.map_structure(convert, value)
        return tf.constant(value) if isinstance(value, np.ndarray | np.generic) else value

    signature = function.input_signature or ()
    if signature and kwargs:
        bound = inspect.signature(function).bind(*args, **kwargs)
        args, kwargs = bound.args, bound.kwargs
    specs = [*signature, *[None] * len(args)]
    return tuple(map(convert, args, specs)), convert(kwargs)
