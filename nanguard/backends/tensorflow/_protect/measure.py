"""Measures a step inside its graph: one pass over the gradients, and more only if that fails."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from nanguard.backends.tensorflow._step import reductions
from nanguard.backends.tensorflow._step.update import LARGEST_RATE, CheckedTensors, Update, mean_of
from nanguard.core import rules
from nanguard.core.measurements import Role

RATE_NAME = "learning_rate"


class WatchedTensor(NamedTuple):
    """A tensor, other than a gradient, that has to be finite or no worse than `before`."""

    role: Role
    name: str
    tensor: Any
    before: Any = None

    def counts(self) -> tf.Tensor:
        if self.before is None:
            return reductions.counts(self.tensor)
        return reductions.new_counts(self.tensor, self.before)


class Figures(NamedTuple):
    loss: tf.Tensor
    norms: tf.Tensor  # of each gradient of the update
    gradient_counts: tf.Tensor  # three columns, like the next
    other_counts: tf.Tensor  # the loss's, then each watched tensor's
    overflow: tf.Tensor
    still_bad: tf.Tensor  # whether the gradients are still bad as the optimizer gets them
    replaced: tf.Tensor  # for each gradient, how many NaN the script has taken out of it


def watched_tensors(update: Update, checked: CheckedTensors) -> list[WatchedTensor]:
    others = [WatchedTensor(Role.CHECK, check.name, check.tensor) for check in checked.checks]
    others += [WatchedTensor(Role.BUFFER, name, tensor) for name, tensor in checked.incoming]
    for (variable, name, _), before in checked.judged_buffers:
        now = (
            checked.mended[id(variable)]
            if id(variable) in checked.mended
            else variable.read_value()
        )
        others.append(WatchedTensor(Role.BUFFER, name, now, before))
    rate = update.rate()
    if rate is not None:
        rate = tf.cast(rate, tf.float32)
        rate = rate * tf.where(abs(rate) > LARGEST_RATE, tf.float32.max, 1.0)  # which makes it Inf
        others.append(WatchedTensor(Role.RATE, RATE_NAME, rate))
    return others


def limit_for(gradients: Sequence[Any]) -> float:
    wide = all(tf.as_dtype(each.dtype).real_dtype == tf.float64 for each in gradients)
    return rules.norm_limit(wide)


def measure_step(
    update: Update, checked: CheckedTensors, loss: Any, others: Sequence[WatchedTensor]
) -> Figures:
    stages = [[reductions.values_of(each[k]) for k in update.gradients] for each in checked.stages]
    dtype, limit = reductions.wide_dtype(stages[-1]), limit_for(stages[-1])
    scale = tf.cast(1.0 if update.loss_scale is None else update.loss_scale, dtype)
    loss = mean_of(loss)
    telling = stages[:-1] if checked.just_clipped else stages
    squares = [reductions.squares(stage, dtype) for stage in telling]
    sound = reductions.surely_finite([loss, *(each.tensor for each in others)])
    for each in squares:
        sound &= tf.sqrt(tf.reduce_sum(each)) / scale <= limit

    def healthy() -> Figures:
        largest = squares[0]
        for each in squares[1:]:
            largest = tf.where(tf.reduce_sum(each) > tf.reduce_sum(largest), each, largest)
        norms = tf.cast(tf.sqrt(largest) / scale, tf.float32)
        clean = [tf.zeros((rows, 3), tf.int32) for rows in (len(stages[0]), 1 + len(others))]
        no = tf.constant(False)
        return Figures(loss, norms, clean[0], clean[1], no, no, tf.zeros(len(stages[0]), tf.int32))

    def suspect() -> Figures:
        *earlier, (still_bad, norms, counts, overflow) = (
            _measure_stage(stage, dtype, scale, limit) for stage in stages
        )
        # As `rules.worst_stage`: the first stage that is bad, or else the largest.
        later_bad, applied = still_bad, (norms, counts, overflow)
        for bad, *figures in reversed(earlier):
            worse = bad | (~later_bad & (tf.norm(figures[0]) >= tf.norm(norms)))
            later, later_bad = (norms, counts, overflow), later_bad | bad
            norms, counts, overflow = (
                tf.where(worse, *pair) for pair in zip(figures, later, strict=True)
            )
        other_counts = tf.stack([reductions.counts(loss), *(each.counts() for each in others)])
        # As `rules.replaced_on_purpose`.
        on_purpose = tf.reduce_any(counts[:, 0] > 0) & ~tf.reduce_any(applied[1] > 0)
        on_purpose &= ~tf.reduce_any(other_counts > 0)
        replaced = counts[:, 0] * tf.cast(on_purpose, tf.int32)
        norms, counts, overflow = (
            tf.where(on_purpose, *pair)
            for pair in zip(applied, (norms, counts, overflow), strict=True)
        )
        return Figures(loss, norms, counts, other_counts, overflow, still_bad, replaced)

    return tf.cond(sound, healthy, suspect)


def _measure_stage(
    gradients: Sequence[tf.Tensor], dtype: tf.DType, scale: tf.Tensor, limit: float
) -> tuple[tf.Tensor, ...]:
    counts = tf.stack([reductions.counts(each) for each in gradients])
    norms, root = reductions.finite_norms(gradients, dtype)
    overflow = root / tf.sqrt(scale) > math.sqrt(limit)
    bad = overflow | tf.reduce_any(counts > 0)
    return bad, tf.cast(norms / scale, tf.float32), counts, overflow


def combine(strategy: tf.distribute.Strategy, figures: Figures) -> tuple[Figures, tf.Tensor]:
    """All replicas' figures, from one small reduction, and the first replica with a fault.

    The sum of the replicas' norms is at least the norm of the gradient that they sum to.
    """
    replicas = strategy.num_replicas_in_sync

    def pack(own: Figures) -> tf.Tensor:
        faults = tf.concat([own.gradient_counts, own.other_counts[:1]], 0)
        at_fault = tf.cast(own.overflow | tf.reduce_any(faults > 0), tf.float32)
        place = tf.one_hot(tf.distribute.get_replica_context().replica_id_in_sync_group, replicas)
        parts = [tf.reshape(tf.cast(each, tf.float32), [-1]) for each in (*own, at_fault * place)]
        return tf.concat(parts, 0)

    packed = strategy.extended.call_for_each_replica(pack, args=(figures,))
    like = strategy.experimental_local_results(figures)[0]
    sizes = [each.shape.num_elements() for each in like]
    *parts, at_fault = tf.split(strategy.reduce("SUM", packed, axis=None), [*sizes, replicas])
    summed = Figures._make(
        tf.cast(tf.reshape(part, each.shape), each.dtype)
        for part, each in zip(parts, like, strict=True)
    )
    return summed, tf.argmax(at_fault, output_type=tf.int32)
