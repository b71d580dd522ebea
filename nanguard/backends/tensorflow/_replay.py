"""Runs a step again, eagerly and traced, up to its update, and puts back what it wrote."""

from __future__ import annotations

import contextlib
import inspect
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from nanguard.backends.tensorflow import _internals, _tracing
from nanguard.backends.tensorflow._gate import Gate
from nanguard.backends.tensorflow._hooks import around, replaced
from nanguard.backends.tensorflow._passes import eager, new_eager_pass
from nanguard.backends.tensorflow._stash import Call
from nanguard.backends.tensorflow._update import Suspects, Update
from nanguard.backends.tensorflow._variables import is_inexact
from nanguard.core.measurements import Role
from nanguard.diagnosis.trace import Trace
from nanguard.guard.replay.sandbox import RandomState, ReplayEnd, replay_sandbox
from nanguard.reporting.reporter import Batch

LATER_STATE = "which saw variables that the step had already changed"


class _Local(threading.local):
    replay: Replay | None = None


local = _Local()


class Plan(NamedTuple):
    call: Call
    draws: Sequence[Any]  # what its iterators gave it
    gates: Sequence[Gate]  # all that the step updates
    gate: Gate  # whose update was bad
    earlier: int  # how many of its updates came before that one, in the same call
    start: Sequence[tuple[Any, Any]]  # variables, and their values when the step began
    random: RandomState | None
    replica: int
    xla: bool
    exact: bool

    @property
    def batch(self) -> Batch:
        args, kwargs = (tuple(self.draws), {}) if self.draws else self.call[1:]
        return of_replica(args, self.replica), of_replica(kwargs, self.replica)

    def replay(self) -> Trace | None:
        return Replay(self).run()


class Replay:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._recorder = _tracing.new_recorder(plan.gates, plan.gate.guard._shield, plan.xla)
        self._draws = list(plan.draws)
        self._updates_left = plan.earlier
        self._trace: Trace | None = None
        self._saved: dict[int, tuple[Any, Any]] = {}

    def run(self) -> Trace | None:
        from nanguard.backends.tensorflow._recorder import by_name

        plan = self._plan
        function, args, kwargs = plan.call
        if isinstance(function, _internals.FUNCTION_CALL[0]):
            args, kwargs = as_traced(function, args, kwargs)
        with replay_sandbox(plan.random), self._sandbox():
            for variable, value in plan.start:
                variable.assign(value)
            named = {"batch": plan.draws} if plan.draws else by_name(function, args, kwargs)
            self._recorder.inputs(of_replica(named, plan.replica))
            with self._recorder:
                function(*args, **kwargs)
                if any(each.keys & plan.gate.places.keys() for each in eager.current.backwards):
                    self._end()  # the update was left to the caller
        return self._trace

    def _end(self) -> None:
        found, trace = eager.current, self._recorder.trace
        if found.observed is not None:
            self._recorder.target(Role.LOSS, found.observed)
        buffers = Suspects([], buffers=list(found.buffers.values())).judged_buffers
        _tracing.mark_buffers(self._recorder, buffers)
        # What it has written outside the tape, such as a sum of gradients, was not rewound.
        changed = [each for at, (each, _) in self._saved.items() if at not in found.buffers]
        if any(map(is_inexact, changed)) or not self._plan.exact:
            trace.inexact = trace.inexact or LATER_STATE
        self._trace = trace
        raise ReplayEnd

    def note_write(self, variable: Any) -> None:
        if id(variable) not in self._saved:
            with self._recorder.paused():
                self._saved[id(variable)] = variable, variable.read_value()

    def note_failed_check(self, tensor: Any) -> None:
        self._recorder.target(Role.CHECK, tensor)

    def note_update(self, gate: Gate, update: Update) -> None:
        """Stands in for every optimizer's update, and ends the replay at the bad one."""
        self._updates_left -= gate is self._plan.gate
        if self._updates_left < 0:
            _tracing.mark_update(self._recorder, update)
            self._end()

    def draw(self) -> Any:
        """Stands in for an iterator, whose next batch belongs to the run."""
        if not self._draws:
            raise ReplayEnd
        return self._draws.pop(0)

    @contextlib.contextmanager
    def _sandbox(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.callback(self._put_back)
            stack.callback(setattr, eager, "current", eager.current)
            stack.enter_context(_internals.spare_seeds())
            stack.enter_context(tf.summary.record_if(False))
            for owner in (tf.distribute.Strategy, tf.compat.v1.distribute.Strategy):
                stack.enter_context(replaced(owner, "run", around(owner.run, self._run_replica)))
            local.replay, eager.current = self, new_eager_pass()
            yield

    def _put_back(self) -> None:
        local.replay = None
        for variable, value in self._saved.values():
            variable.assign(value)

    def _run_replica(
        self, original: Any, strategy: Any, fn: Any, args: Any = (), kwargs: Any = None, **rest: Any
    ) -> Any:
        """Runs only the replica at fault, and in this thread, where the recorder listens."""
        if local.replay is not self:
            return original(strategy, fn, args, kwargs, **rest)
        args, kwargs = of_replica((args, kwargs or {}), self._plan.replica)
        with _internals.lone_replica():
            return fn(*args, **kwargs)


def of_replica(structure: Any, replica: int) -> Any:
    def select(value: Any) -> Any:
        spread = isinstance(value, tf.distribute.DistributedValues)
        return value.values[replica] if spread and not isinstance(value, tf.Variable) else value

    if not any(isinstance(each, tf.distribute.DistributedValues) for each in _leaves(structure)):
        return structure
    return tf.nest.map_structure(select, structure)


def _leaves(structure: Any) -> list[Any]:
    try:
        return tf.nest.flatten(structure)
    except TypeError:  # a dict whose keys cannot be sorted
        return []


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
