"""Builds the decision into a graph, and puts the update behind it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from nanguard.backends.tensorflow import _internals
from nanguard.backends.tensorflow._moments import CALLS, SESSION
from nanguard.backends.tensorflow._protect.journal import ARRAY_OPS, OPS, GraphJournal, HostFlags
from nanguard.backends.tensorflow._protect.measure import (
    Figures,
    WatchedTensor,
    combine,
    measure_step,
    watched_tensors,
)
from nanguard.backends.tensorflow._protect.optimizer import ProtectedVariables
from nanguard.backends.tensorflow._protect.repair import poison, repair, restore_buffers
from nanguard.backends.tensorflow._protect.side_state import mend_outside_branch
from nanguard.backends.tensorflow._step import reductions
from nanguard.backends.tensorflow._step.passes import Buffer, replica_id
from nanguard.backends.tensorflow._step.update import CheckedTensors, Gradients, Update
from nanguard.backends.tensorflow._step.variables import is_inexact, name_of
from nanguard.core import decision, journal, rules
from nanguard.core.decision import DecisionInput, State, Verdict
from nanguard.core.measurements import FATAL, UNFIXABLE, Role


class Outcome(NamedTuple):
    done: Any  # the operations that end the step
    bad: tf.Tensor
    applied: tf.Tensor
    halted_before: tf.Tensor
    scale: Any  # for the gradients; below 1 where a spike is clipped


def build(target: ProtectedVariables, update: Update, checked: CheckedTensors) -> Outcome:
    """Under a strategy, call it in each replica; it also works eagerly there."""
    with tf.name_scope("nanguard"):
        if target.tracker.policy.action != "warn" and not tf.distribute.has_strategy():
            mend_outside_branch(checked)
        others = watched_tensors(update, checked)
        step = _GraphGate(target, update, checked, others)
        loss = step.flags.loss if checked.loss is None else checked.loss
        figures = measure_step(update, checked, loss, others)
        gradients = list(update.gradients.values())
        if not tf.distribute.has_strategy():
            return step.finish(figures, 0, lambda run: run(gradients), checked.buffers)
        # The update calls `merge_call`, which must not happen in the branch of one replica.
        context = tf.distribute.get_replica_context()
        return context.merge_call(step.finish_together, args=(figures, gradients, step))


class _GraphGate:
    def __init__(
        self,
        target: ProtectedVariables,
        update: Update,
        checked: CheckedTensors,
        others: Sequence[WatchedTensor],
    ) -> None:
        self._target, self._update, self._checked = target, update, checked
        self._policy = target.tracker.policy
        self._results = [each for each in target.updated() if update.verify and is_inexact(each)]
        self._slots = [(each.role, each.name) for each in others]
        self._may_collapse = update.dynamic_scale and update.can_back_off is None
        self._slots += [(Role.SCALE, "the loss scale has collapsed")] * self._may_collapse
        self._result_slots = [(Role.RESULT, name_of(each)) for each in self._results]
        if target.journal is None:
            target.journal = GraphJournal(
                target.tracker, target.names, self._slots + self._result_slots
            )
            # A graph cannot be unguarded again, so its hooks stay for as long as it does.
            (SESSION if target.journal.in_session else CALLS).apply(target)
        self._journal = target.journal
        self._journal.set_site(checked.site or _internals.user_site())
        if tf.executing_eagerly() and replica_id() == 0:
            target.prepare(checked.buffers)
        self._contents, self.flags, self._replaced = self._journal.load()

    def finish_together(
        self, strategy: Any, figures: Figures, gradients: Any, gates: Any
    ) -> Outcome:
        def in_each_replica(run: Callable[[Any], Any]) -> Any:
            done = strategy.extended.call_for_each_replica(run, args=(gradients,))
            return strategy.experimental_local_results(done)

        # Keras 2's statistics are written by each replica for itself.
        each_gate = strategy.experimental_local_results(gates)[::-1]
        buffers = {id(b.written.variable): b for gate in each_gate for b in gate._checked.buffers}
        return self.finish(*combine(strategy, figures), in_each_replica, list(buffers.values()))

    def finish(
        self, figures: Figures, origin: Any, dispatch: Callable[..., Any], buffers: Sequence[Buffer]
    ) -> Outcome:
        before = decision.unflatten(tf.unstack(self._contents.state))
        given, counts = self._read(figures, self.flags)
        state, verdict = decision.decide(OPS, self._policy, before, given)
        copies = [_copy(each) for each in self._target.updated()] if self._update.verify else []
        with tf.control_dependencies(copies):
            done = _when(verdict.apply, lambda: self._apply(dispatch, before, given, verdict))
        verdict = verdict._replace(apply=done)
        if self._update.verify:
            with tf.control_dependencies([done]):
                given, counts = self._verify(copies, given, counts)
            state, verdict = decision.decide(OPS, self._policy, before, given)
            done = _when(done & ~verdict.apply, lambda: self._undo(copies))
        if buffers:
            restore = functools.partial(restore_buffers, buffers, verdict.sanitize)
            _when(~verdict.apply | verdict.sanitize, restore)
        places = [[self._target.places[key]] for key in self._update.gradients]
        norms = tf.scatter_nd(places, figures.norms, [len(self._target.names)])
        counts = tf.reshape(counts, [-1])
        written = journal.write(
            OPS, ARRAY_OPS, self._contents, state, given, verdict, norms, counts, origin
        )
        first = tf.argmax(figures.replaced, output_type=tf.int32)
        place, count = tf.gather(places, first)[0], tf.reduce_max(figures.replaced)
        replaced = tf.where(count > 0, [self._contents.counters[0], place, count], self._replaced)
        with tf.control_dependencies([done]):
            saved = self._journal.save(written, replaced)
        bad = given.nonfinite | given.overflow
        return Outcome(saved, bad, verdict.apply, before.halted > 0.0, verdict.scale)

    def _read(self, figures: Figures, flags: HostFlags) -> tuple[DecisionInput, tf.Tensor]:
        """The decision's input, and the counts for each slot of the journal."""
        others = figures.other_counts
        bad_gradient = tf.reduce_any(figures.gradient_counts > 0)
        if self._may_collapse:
            collapsed = bad_gradient & ~rules.scale_can_fall(self._update.loss_scale)
            collapsed &= ~(tf.reduce_any(others > 0) | flags.faulty)
            others = tf.concat([others, [tf.cast(collapsed, tf.int32) * [0, 1, 0]]], 0)
        roles = [Role.LOSS, *(role for role, _ in self._slots)]

        def mask(wanted: Any) -> np.ndarray:
            return np.array([[role in wanted] for role in roles], np.int32)

        if Role.CHECK in roles:  # of the norm, most likely: then the fault is the overflow
            explained = tf.cast(figures.overflow & ~bad_gradient, tf.int32)
            others *= 1 - explained * mask({Role.CHECK})
        bad_other = tf.reduce_any(others > 0) | flags.faulty
        fatal = tf.reduce_any(others * mask(FATAL) > 0) | flags.fatal
        scaler_overflow = bad_gradient & self._update.dynamic_scale
        can_back_off = True if self._update.can_back_off is None else self._update.can_back_off
        unfixable = tf.reduce_any(others * mask(UNFIXABLE) > 0) | fatal | scaler_overflow
        if (
            self._target.by_hand
        ):  # Its finite elements are used only where NaN is all that is wrong.
            unfixable |= bad_other | figures.overflow | ~tf.reduce_any(figures.norms > 0.0)
            unfixable |= tf.reduce_any(figures.gradient_counts[:, 1:] > 0)
        given = DecisionInput(
            figures.loss,
            flags.has_loss | (self._checked.loss is not None),
            tf.norm(figures.norms),
            bad_gradient | bad_other,
            figures.overflow,
            unfixable=unfixable,
            fatal=fatal,
            clipped=~figures.still_bad & (self._checked.clip is not None),
            excused=scaler_overflow & ~bad_other & can_back_off,
        )
        rows = [1 + self._target.places[key] for key in self._update.gradients]
        rows += [0, *map(self._journal.row_of, self._slots)]
        return given, self._spread(rows, tf.concat([figures.gradient_counts, others], 0))

    def _spread(self, rows: Sequence[int], counts: tf.Tensor) -> tf.Tensor:
        shape = [len(self._journal.layout.slots), 3]
        return tf.scatter_nd([[row] for row in rows], counts, shape)

    def _apply(
        self, dispatch: Callable[..., Any], state: State, given: DecisionInput, verdict: Verdict
    ) -> Any:
        update, policy = self._update, self._policy

        def run(values: Sequence[Any]) -> Any:
            gradients: Gradients = dict(zip(update.gradients, values, strict=True))
            if policy.action == "sanitize" or policy.spike == "clip":
                factor = self._spike_factor(gradients, given, verdict)
                gradients = repair(gradients, verdict.sanitize, factor, update.loss_scale)
            if update.dynamic_scale and tf.distribute.has_strategy():
                gradients = poison(gradients, given.excused)
            return update.run(gradients)

        rescaled = policy.rollbacks or self._target.tracker.state.lr_scale != 1.0
        with update.scaled_rate(state.lr_scale) if rescaled else contextlib.nullcontext():
            return dispatch(run)

    def _spike_factor(self, gradients: Gradients, given: DecisionInput, verdict: Verdict) -> Any:
        """The script may have clipped the gradients since they were measured."""
        if self._policy.spike != "clip" or len(self._checked.stages) == 1:
            return verdict.scale
        values = [reductions.values_of(each) for each in gradients.values()]
        wide, loss_scale = reductions.wide_dtype(values), self._update.loss_scale
        norm = tf.sqrt(tf.reduce_sum(reductions.squares(values, wide)))
        norm /= tf.cast(1.0 if loss_scale is None else loss_scale, wide)
        # `given.norm` is a sum over the replicas, so each takes its share.
        norm *= tf.distribute.get_strategy().num_replicas_in_sync
        return rules.spike_factor(OPS, verdict.scale, given.norm, tf.cast(norm, tf.float32))

    def _verify(
        self, copies: Sequence[tf.Tensor], given: DecisionInput, counts: tf.Tensor
    ) -> tuple[DecisionInput, tf.Tensor]:
        before = [each for each in copies if is_inexact(each)]
        after = [_copy(each) for each in self._results]
        ruined = tf.cond(
            reductions.surely_finite(after) | given.nonfinite,
            lambda: tf.zeros((len(after), 3), tf.int32),
            lambda: tf.stack(list(map(reductions.new_counts, after, before))),
        )
        bad = tf.reduce_any(ruined > 0)
        if self._policy.action == "sanitize":  # the update may have run although the step was bad
            bad |= given.nonfinite & ~reductions.surely_finite(after)
        counts += self._spread(list(map(self._journal.row_of, self._result_slots)), ruined)
        nonfinite, unfixable = given.nonfinite | bad, given.unfixable | bad
        return given._replace(nonfinite=nonfinite, unfixable=unfixable), counts

    def _undo(self, copies: Sequence[tf.Tensor]) -> list[Any]:
        pairs = zip(self._target.updated(), copies, strict=True)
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
