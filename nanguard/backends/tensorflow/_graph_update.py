"""Builds the decision into a graph, and puts the update behind it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from nanguard.backends.tensorflow import _internals, _measure
from nanguard.backends.tensorflow import _reductions as reductions
from nanguard.backends.tensorflow._gate import Gate
from nanguard.backends.tensorflow._journal import ARRAY_OPS, OPS, GraphJournal, Inbox
from nanguard.backends.tensorflow._measure import Figures, Probe
from nanguard.backends.tensorflow._passes import replica_id
from nanguard.backends.tensorflow._repair import poison, repair, restore_buffers
from nanguard.backends.tensorflow._update import (
    COLLAPSE,
    Gradients,
    Suspects,
    Update,
)
from nanguard.backends.tensorflow._variables import is_inexact, name_of
from nanguard.core import decision, journal
from nanguard.core.decision import COLLAPSED_SCALE, DecisionInput, State, Verdict
from nanguard.core.measurements import FATAL, UNFIXABLE, Role


class Outcome(NamedTuple):
    done: Any  # the operations that end the step
    bad: tf.Tensor
    applied: tf.Tensor
    halted_before: tf.Tensor


def build(gate: Gate, update: Update, suspects: Suspects) -> Outcome:
    """Under a strategy, call it in each replica; it also works eagerly there."""
    with tf.name_scope("nanguard"):
        probes = _measure.probes_of(update, suspects)
        step = _Step(gate, update, suspects, probes)
        loss = step.inbox.loss if suspects.loss is None else suspects.loss
        figures = _measure.measure(update, suspects, loss, probes)
        gradients = list(update.gradients.values())
        if not tf.distribute.has_strategy():
            return step.finish(figures, 0, lambda run: run(gradients))
        # The update calls `merge_call`, which must not happen in the branch of one replica.
        context = tf.distribute.get_replica_context()
        return context.merge_call(step.finish_together, args=(figures, gradients))


class _Step:
    def __init__(
        self, gate: Gate, update: Update, suspects: Suspects, probes: Sequence[Probe]
    ) -> None:
        self._gate, self._update, self._suspects = gate, update, suspects
        self._policy = gate.monitor.policy
        self._results = [each for each in gate.updated() if update.verify and is_inexact(each)]
        self._slots = [(probe.role, probe.name) for probe in probes]
        self._slots += [(Role.SCALE, COLLAPSE)] * update.dynamic_scale
        self._result_slots = [(Role.RESULT, name_of(each)) for each in self._results]
        if gate.journal is None:
            gate.journal = GraphJournal(gate.monitor, gate.names, self._slots + self._result_slots)
        self._journal = gate.journal
        self._journal.set_site(suspects.site or _internals.user_site())
        if tf.executing_eagerly() and replica_id() == 0:
            gate.prepare(suspects.buffers)
        self._contents, self.inbox = self._journal.load()

    def finish_together(self, strategy: Any, figures: Figures, gradients: Any) -> Outcome:
        def in_each_replica(run: Callable[[Any], Any]) -> Any:
            done = strategy.extended.call_for_each_replica(run, args=(gradients,))
            return strategy.experimental_local_results(done)

        return self.finish(*_measure.combine(strategy, figures), in_each_replica)

    def finish(self, figures: Figures, origin: Any, dispatch: Callable[..., Any]) -> Outcome:
        before = decision.unflatten(tf.unstack(self._contents.state))
        reading, counts = self._read(figures, self.inbox)
        state, verdict = decision.decide(OPS, self._policy, before, reading)
        copies = [_copy(each) for each in self._gate.updated()] if self._update.verify else []
        with tf.control_dependencies(copies):
            done = _when(verdict.apply, lambda: self._apply(dispatch, before, reading, verdict))
        verdict = verdict._replace(apply=done)
        if self._update.verify:
            with tf.control_dependencies([done]):
                reading, counts = self._verify(copies, reading, counts)
            state, verdict = decision.decide(OPS, self._policy, before, reading)
            done = _when(done & ~verdict.apply, lambda: self._undo(copies))
        if self._suspects.buffers:
            restore = functools.partial(restore_buffers, self._suspects.buffers, verdict.sanitize)
            _when(~verdict.apply | verdict.sanitize, restore)
        places = [[self._gate.places[key]] for key in self._update.gradients]
        norms = tf.scatter_nd(places, figures.norms, [len(self._gate.names)])
        counts = tf.reshape(counts, [-1])
        written = journal.write(
            OPS, ARRAY_OPS, self._contents, state, reading, verdict, norms, counts, origin
        )
        with tf.control_dependencies([done]):
            saved = self._journal.save(written)
        bad = reading.nonfinite | reading.overflow
        return Outcome(saved, bad, verdict.apply, before.halted > 0.0)

    def _read(self, figures: Figures, inbox: Inbox) -> tuple[DecisionInput, tf.Tensor]:
        """The reading, and the counts for each slot of the journal."""
        others = figures.probe_counts
        bad_gradient = tf.reduce_any(figures.gradient_counts > 0)
        if self._update.dynamic_scale:
            collapsed = bad_gradient & (self._update.loss_scale < COLLAPSED_SCALE)
            others = tf.concat([others, [tf.cast(collapsed, tf.int32) * [0, 1, 0]]], 0)
        roles = [Role.LOSS, *(role for role, _ in self._slots)]

        def mask(wanted: Any) -> np.ndarray:
            return np.array([[role in wanted] for role in roles], np.int32)

        if Role.CHECK in roles:  # of the norm, most likely: then the fault is the overflow
            explained = tf.cast(figures.overflow & ~bad_gradient, tf.int32)
            others *= 1 - explained * mask({Role.CHECK})
        bad_other = tf.reduce_any(others > 0) | inbox.faulty
        fatal = tf.reduce_any(others * mask(FATAL) > 0) | inbox.fatal
        reading = DecisionInput(
            figures.loss,
            inbox.has_loss | (self._suspects.loss is not None),
            tf.norm(figures.norms),
            bad_gradient | bad_other,
            figures.overflow,
            unfixable=tf.reduce_any(others * mask(UNFIXABLE) > 0) | fatal,
            fatal=fatal,
            clipped=~figures.untamed & (self._suspects.clip is not None),
            excused=bad_gradient & ~bad_other & self._update.dynamic_scale,
        )
        rows = [1 + self._gate.places[key] for key in self._update.gradients]
        rows += [0, *map(self._journal.row_of, self._slots)]
        return reading, self._spread(rows, tf.concat([figures.gradient_counts, others], 0))

    def _spread(self, rows: Sequence[int], counts: tf.Tensor) -> tf.Tensor:
        shape = [len(self._journal.layout.slots), 3]
        return tf.scatter_nd([[row] for row in rows], counts, shape)

    def _apply(
        self, dispatch: Callable[..., Any], state: State, reading: DecisionInput, verdict: Verdict
    ) -> Any:
        update, policy = self._update, self._policy

        def run(given: Sequence[Any]) -> Any:
            gradients: Gradients = dict(zip(update.gradients, given, strict=True))
            if policy.action == "sanitize" or policy.spike == "clip":
                gradients = repair(gradients, verdict.sanitize, verdict.scale, update.loss_scale)
            if update.dynamic_scale and tf.distribute.has_strategy():
                gradients = poison(gradients, reading.excused)
            return update.run(gradients)

        rescaled = policy.rollbacks or self._gate.monitor.state.lr_scale != 1.0
        with update.scaled_rate(state.lr_scale) if rescaled else contextlib.nullcontext():
            return dispatch(run)

    def _verify(
        self, copies: Sequence[tf.Tensor], reading: DecisionInput, counts: tf.Tensor
    ) -> tuple[DecisionInput, tf.Tensor]:
        before = [each for each in copies if is_inexact(each)]
        after = [_copy(each) for each in self._results]
        ruined = tf.cond(
            reductions.surely_finite(after) | reading.nonfinite,
            lambda: tf.zeros((len(after), 3), tf.int32),
            lambda: tf.stack(list(map(reductions.new_counts, after, before))),
        )
        bad = tf.reduce_any(ruined > 0)
        if self._policy.action == "sanitize":  # the update may have run although the step was bad
            bad |= reading.nonfinite & ~reductions.surely_finite(after)
        counts += self._spread(list(map(self._journal.row_of, self._result_slots)), ruined)
        nonfinite, unfixable = reading.nonfinite | bad, reading.unfixable | bad
        return reading._replace(nonfinite=nonfinite, unfixable=unfixable), counts

    def _undo(self, copies: Sequence[tf.Tensor]) -> list[Any]:
        pairs = zip(self._gate.updated(), copies, strict=True)
        return [variable.assign(copy, read_value=False) for variable, copy in pairs]


def _when(condition: tf.Tensor, action: Callable[[], Any]) -> tf.Tensor:
    """`condition`, once the action has run if it holds."""

    def run() -> tf.Tensor:
        effects = [each for each in tf.nest.flatten(action()) if isinstance(each, tf.Operation)]
        with tf.control_dependencies(effects):
            return _internals.opaque(tf.identity(condition))

    return tf.cond(condition, run, lambda: tf.constant(False))


def _copy(variable: Any) -> tf.Tensor:
    # A v1 reference variable's value changes with it.
    value = variable.read_value()
    return value if variable.dtype == variable.dtype.base_dtype else tf.raw_ops.DeepCopy(x=value)
