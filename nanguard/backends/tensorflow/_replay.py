"""Runs a step again, eagerly and traced, up to its update, and puts back what it wrote."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from nanguard.backends.tensorflow import _internals, _tracing
from nanguard.backends.tensorflow._gate import Gate
from nanguard.backends.tensorflow._hooks import around, replaced
from nanguard.backends.tensorflow._passes import eager, new_eager_pass
from nanguard.backends.tensorflow._update import Suspects, Update
from nanguard.core.evidence import Role
from nanguard.diagnosis.replay import RandomState, ReplayEnd, rehearsal
from nanguard.diagnosis.trace import Trace

LATER_WEIGHTS = "which saw weights that the same call had updated"

_local = threading.local()


class Plan(NamedTuple):
    call: Callable[[], Any]
    gates: Sequence[Gate]  # all that the step updates
    gate: Gate  # whose update was bad
    earlier: int  # how many of its updates came before that one, in the same call
    start: Sequence[tuple[Any, Any]]  # variables, and their values when the step began
    random: RandomState | None
    replica: int
    inexact: str | None


def current() -> Replay | None:
    return getattr(_local, "replay", None)


def replay(plan: Plan) -> Trace | None:
    return Replay(plan).run()


class Replay:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._recorder = _tracing.new_recorder(plan.gates, plan.gate.guard._shield)
        self._updates_left = plan.earlier
        self._saved: dict[int, tuple[Any, Any]] = {}
        self._reached = False

    def run(self) -> Trace | None:
        with rehearsal(self._plan.random), self._sandbox():
            for variable, value in self._plan.start:
                variable.assign(value)
            with self._recorder:
                self._plan.call()
        if not self._reached:
            return None
        trace = self._recorder.trace
        trace.inexact = trace.inexact or self._plan.inexact or doubt_about_draws(trace)
        return trace

    def note_write(self, variable: Any) -> None:
        if id(variable) not in self._saved:
            with self._recorder.paused():
                self._saved[id(variable)] = variable, variable.read_value()

    def note_failed_check(self, tensor: Any) -> None:
        self._recorder.target(Role.CHECK, tensor)

    def note_update(self, gate: Gate | None, update: Update) -> None:
        """Stands in for every optimizer's update, and ends the replay at the bad one."""
        if gate is not self._plan.gate:
            return
        self._updates_left -= 1
        if self._updates_left < 0:
            found = eager.current
            if found.observed is not None:
                self._recorder.target(Role.LOSS, found.observed)
            _tracing.mark_update(self._recorder, update)
            buffers = Suspects([], buffers=list(found.buffers.values())).judged_buffers
            _tracing.mark_buffers(self._recorder, buffers)
            self._reached = True
            raise ReplayEnd

    @contextlib.contextmanager
    def _sandbox(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.callback(self._put_back)
            stack.callback(setattr, eager, "current", eager.current)
            stack.enter_context(_internals.spare_seeds())
            stack.enter_context(tf.summary.record_if(False))
            for owner, name in _internals.ITERATOR_DRAWS:
                stack.enter_context(replaced(owner, name, around(getattr(owner, name), _on_draw)))
            for owner in (tf.distribute.Strategy, tf.compat.v1.distribute.Strategy):
                stack.enter_context(replaced(owner, "run", around(owner.run, _on_strategy_run)))
            _local.replay, eager.current = self, new_eager_pass()
            yield

    def _put_back(self) -> None:
        _local.replay = None
        for variable, value in self._saved.values():
            variable.assign(value)


def doubt_about_draws(trace: Trace) -> str | None:
    """Keras's seeds and `tf.random.Generator` are rewound. Stateful random ops cannot be."""
    names = (each.name.lower() for each in trace.records if each.op == "constant")
    stateful = any("random" in name and "stateless" not in name for name in names)
    return "which may have drawn other random numbers" if stateful else None


def _on_draw(original: Any, *args: Any, **kwargs: Any) -> Any:
    if current() is not None:  # it would take a batch away from the run
        raise ReplayEnd
    return original(*args, **kwargs)


def _on_strategy_run(
    original: Any, strategy: Any, fn: Any, args: Any = (), kwargs: Any = None, options: Any = None
) -> Any:
    """Runs only the replica at fault, in this thread, where the recorder listens."""
    active = current()
    if active is None:
        return original(strategy, fn, args, kwargs, options)

    def local(value: Any) -> Any:
        if isinstance(value, tf.distribute.DistributedValues) and not hasattr(value, "assign"):
            return strategy.experimental_local_results(value)[active._plan.replica]
        return value

    args, kwargs = tf.nest.map_structure(local, (args, kwargs or {}))
    return fn(*args, **kwargs)
