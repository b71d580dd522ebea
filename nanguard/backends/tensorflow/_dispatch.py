"""Takes an optimizer's call to its guard, and down the eager path or into the graph."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from nanguard.backends.tensorflow import _eager_update, _graph_update, _steps, _tracing
from nanguard.backends.tensorflow._gate import Gate
from nanguard.backends.tensorflow._graph_update import Outcome
from nanguard.backends.tensorflow._internals import in_loop, in_xla, set_default
from nanguard.backends.tensorflow._passes import Notes, Pass, current_pass, in_reach, note
from nanguard.backends.tensorflow._update import Suspects, Update, take_suspects
from nanguard.backends.tensorflow._variables import key

if TYPE_CHECKING:
    from nanguard.backends.tensorflow._guard import Guard


@dataclass
class Protection:
    guard: Guard
    # Weakly, since a compiled model holds its optimizer, which is this object's key.
    model: Callable[[], Any] = lambda: None
    # One for each set of variables: a `compat.v1` optimizer can serve several.
    gates: dict[Hashable, Gate] = field(default_factory=dict)
    _threads: set[int] = field(default_factory=set)

    @contextlib.contextmanager
    def updating(self) -> Iterator[None]:
        """While it lasts, the call of a loss scaler to its inner optimizer passes the gate."""
        self._threads.add(_caller())
        try:
            yield
        finally:
            self._threads.discard(_caller())

    def busy(self) -> bool:
        return _caller() in self._threads

    def add_gate(self, name: Hashable, weights: Sequence[Any], state: Sequence[Any]) -> Gate:
        own, model = set(map(key, weights)), self.model()
        everything = getattr(model, "weights", None) or getattr(model, "variables", ())
        rest = [each for each in everything if key(each) not in own and not each.trainable]
        self.gates[name] = Gate(self.guard, weights, state, rest)
        self.guard._gates.add(self.gates[name])
        return self.gates[name]


def _caller() -> int:
    # A strategy moves one update from thread to thread.
    return 0 if tf.distribute.has_strategy() else threading.get_ident()


# Not on the optimizers themselves, which are pickled, copied and searched for variables.
protected: weakref.WeakKeyDictionary[Any, Protection] = weakref.WeakKeyDictionary()
# The lines whose gradient tapes have been seen to lead to a guarded update.
_training_lines: set[Any] = set()


def update_expected(found: Pass) -> bool:
    """Whether the eager pass that is under way looks like the start of a guarded update."""
    if found.origin is None:
        return False
    return found.origin in _training_lines or any(not each.gates for each in protected.values())


def submit(gate: Gate, update: Update) -> Outcome | None:
    """Runs the update, or builds it into the graph, as the guard's policy allows."""
    found = current_pass()
    if tf.executing_eagerly():
        _training_lines.update(
            each.origin for each in found.backwards if not each.keys.isdisjoint(update.gradients)
        )
        _tracing.pause(found, update)
    suspects = take_suspects(found, update.gradients, update.loss_scale)
    if not tf.executing_eagerly():
        for check in suspects.checks:
            set_default(check.armed, False)
        outcome = build(gate, update, suspects)
        found.reported = outcome.bad
        found.applied = outcome.applied & (found.applied if in_reach(found.applied) else True)
        return outcome
    if tf.distribute.has_strategy():
        found.applied &= _graph_update.build(gate, update, suspects).applied
        tf.distribute.get_replica_context().merge_call(lambda _: _steps.after_graph([gate]))
    else:
        _submit_eagerly(gate, update, suspects, found)
    return None


def build(gate: Gate, update: Update, suspects: Suspects) -> Outcome:
    note(Notes(gates={gate: None}, xla=in_xla(), looped=in_loop()))
    gate.add_buffers(each.written.variable for each in suspects.buffers)
    return _graph_update.build(gate, update, suspects)


def _submit_eagerly(gate: Gate, update: Update, suspects: Suspects, found: Pass) -> None:
    step = _steps.local.step or found.source
    evidence = _eager_update.examine(gate, update, suspects)
    reading = evidence.reading()
    if step is not None:
        step.join(gate)
    if (reading.nonfinite or reading.overflow) and not reading.excused:
        found.reported = [suspects.loss, suspects.clip and suspects.clip.norm]
        _tracing.mark_buffers(found.recorder, suspects.judged_buffers)
        if step is not None:
            step.remember_start(gate, suspects.buffers)
    ruling = _eager_update.carry_out(gate, update, suspects, evidence)
    found.applied &= ruling.verdict.apply
    gate.guard._conclude(gate.monitor, evidence, ruling)
    if step is None or not step.replayable:
        try:
            gate.guard._settle(trace=found.recorder.trace if found.recorder else None)
        finally:
            _tracing.plan(gate)
    elif step is not _steps.local.step:  # the compiled call has already returned
        step.settle()
