"""What a verdict does to gradients and buffers. It is the same eagerly and in a graph."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from nanguard.backends.tensorflow._protect.measure import limit_for
from nanguard.backends.tensorflow._step import reductions
from nanguard.backends.tensorflow._step.passes import Buffer
from nanguard.backends.tensorflow._step.update import Gradients
from nanguard.backends.tensorflow._step.variables import is_inexact
from nanguard.backends.tensorflow._step.writes import Kind
from nanguard.core import rules


def repair(gradients: Gradients, sanitize: Any, scale: Any, loss_scale: Any) -> Gradients:
    """Scales the gradients. To sanitize, zeroes each element that could overflow their norm."""
    values = [reductions.values_of(each) for each in gradients.values()]
    wide = reductions.wide_dtype(values)
    size = tf.cast(tf.add_n([tf.size(each, tf.int64) for each in values]), wide)
    bound = rules.sanitize_bound(limit_for(values), size)
    if loss_scale is not None:
        bound = tf.minimum(bound * tf.cast(loss_scale, wide), float(wide.max))

    def mend(part: tf.Tensor) -> tf.Tensor:
        keep = tf.logical_not(sanitize) | (tf.cast(abs(part), wide) <= bound)
        return tf.where(keep, part, tf.zeros_like(part)) * tf.cast(scale, part.dtype)

    return {key: reductions.map_values(mend, each) for key, each in gradients.items()}


def poison(gradients: Gradients, condition: tf.Tensor) -> Gradients:
    """Shows every replica an overflow: Keras's loss scaler looks only at the first replica."""
    key, first = next(iter(gradients.items()))
    factor = tf.where(condition, math.nan, 1.0)
    spoilt = reductions.map_values(lambda part: part * tf.cast(factor, part.dtype), first)
    return {**gradients, key: spoilt}


def restore_buffers(buffers: Sequence[Buffer], only_bad: Any = False) -> None:
    for (variable, _, kind), before in buffers:
        if only_bad is False and kind is not Kind.WEIGHT:
            variable.assign(before)
        else:
            now = variable.read_value()
            sound = reductions.surely_finite([now] if is_inexact(now) else [])
            variable.assign(
                tf.where(sound if kind is Kind.WEIGHT else sound & only_bad, now, before)
            )
