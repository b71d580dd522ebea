"""Measures a step inside its graph: one pass over the gradients, and more only if that fails."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from nanguard.backends.tensorflow import _reductions as reductions
from nanguard.backends.tensorflow._update import LARGEST_RATE, Suspects, Update, total
from nanguard.core.decision import FLOAT32_LIMIT, FLOAT64_LIMIT
from nanguard.core.measurements import Role

RATE_NAME = "learning_rate"


class Probe(NamedTuple):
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
    probe_counts: tf.Tensor  # the loss's, then each probe's
    overflow: tf.Tensor
    untamed: tf.Tensor  # whether the gradients are still bad as the optimizer gets them


def probes_of(update: Update, suspects: Suspects) -> list[Probe]:
    probes = [Probe(Role.CHECK, check.name, check.tensor) for check in suspects.checks]
    probes += [Probe(Role.BUFFER, name, tensor) for name, tensor in suspects.incoming]
    for (variable, name, _), before in suspects.judged_buffers:
        probes.append(Probe(Role.BUFFER, name, variable.read_value(), before))
    rate = update.rate()
    if rate is not None:
        rate = tf.cast(rate, tf.float32)
        rate *= tf.where(abs(rate) > LARGEST_RATE, tf.float32.max, 1.0)  # which makes it Inf
        probes.append(Probe(Role.RATE, RATE_NAME, rate))
    return probes


def limit_for(gradients: Sequence[Any]) -> float:
    wide = all(tf.as_dtype(each.dtype).real_dtype == tf.float64 for each in gradients)
    return FLOAT64_LIMIT if wide else FLOAT32_LIMIT


def measure(update: Update, suspects: Suspects, loss: Any, probes: Sequence[Probe]) -> Figures:
    stages = [[reductions.values_of(each[k]) for k in update.gradients] for each in suspects.stages]
    dtype, limit = reductions.wide_dtype(stages[-1]), limit_for(stages[-1])
    scale = tf.cast(1.0 if update.loss_scale is None else update.loss_scale, dtype)
    loss = total(loss)
    telling = stages[:-1] if suspects.just_clipped else stages
    squares = [reductions.squares(stage, dtype) for stage in telling]
    calm = reductions.surely_finite([loss, *(probe.tensor for probe in probes)])
    for each in squares:
        calm &= tf.sqrt(tf.reduce_sum(each)) / scale <= limit

    def healthy() -> Figures:
        norms = tf.cast(tf.sqrt(squares[0]) / scale, tf.float32)
        clean = [tf.zeros((rows, 3), tf.int32) for rows in (len(stages[0]), 1 + len(probes))]
        return Figures(loss, norms, clean[0], clean[1], tf.constant(False), tf.constant(False))

    def suspect() -> Figures:
        *earlier, (untamed, norms, counts, overflow) = (
            _measure_stage(stage, dtype, scale, limit) for stage in stages
        )
        # The first stage that is bad tells the truth: clipping spreads a NaN, or hides an Inf.
        for bad, *figures in reversed(earlier):
            later = norms, counts, overflow
            norms, counts, overflow = (
                tf.where(bad, *pair) for pair in zip(figures, later, strict=True)
            )
        others = tf.stack([reductions.counts(loss), *(probe.counts() for probe in probes)])
        return Figures(loss, norms, counts, others, overflow, untamed)

    return tf.cond(calm, healthy, suspect)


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
        faults = tf.concat([own.gradient_counts, own.probe_counts[:1]], 0)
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
