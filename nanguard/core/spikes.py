"""The spike detector: a value far above the recent history of its kind."""

from __future__ import annotations

from typing import NamedTuple

from nanguard.core.ops import Flag, Ops, Scalar

WARM_UP = 64.0
# An exponential mean with this rate has the centre of mass of a 128-step window.
RATE = 1 / 64
SIGMAS = 6.0
# Losses and norms have heavy tails, on which six sigmas alone cry wolf. A spike must also stand
# this many times as far above the mean as the recent peak, and at least double the mean.
PEAKS = 3.0
PEAK_DECAY = 0.99
# Keeps the variance finite in float32.
LARGEST = 1e18


class Level(NamedTuple):
    count: Scalar = 0.0
    mean: Scalar = 0.0
    variance: Scalar = 0.0
    peak: Scalar = 0.0  # height above the mean


def threshold(ops: Ops, level: Level) -> Scalar:
    margin = ops.maximum(SIGMAS * ops.sqrt(level.variance), PEAKS * level.peak)
    return level.mean + ops.maximum(margin, abs(level.mean))


def is_spike(ops: Ops, level: Level, value: Scalar) -> Flag:
    # A history of exact zeros, as before a layer is unfrozen, has no scale to measure against.
    ready = (level.count >= WARM_UP) & (abs(level.mean) + level.variance > 0.0)
    return ready & (value > threshold(ops, level))


def learn(ops: Ops, level: Level, value: Scalar, admit: Flag, forget: Flag) -> Level:
    """The level after `value`, which counts only where `admit`. `forget` restarts the warm-up."""
    admit = admit & (abs(value) < LARGEST)
    rate = ops.where(admit, ops.maximum(1.0 / (level.count + 1.0), RATE), 0.0)
    gap = ops.where(admit, value - level.mean, 0.0)
    keep = ops.where(forget, 0.0, 1.0)
    rise = ops.where(level.count > 0.0, gap, 0.0)
    return Level(
        keep * (level.count + ops.where(admit & (level.count < WARM_UP), 1.0, 0.0)),
        level.mean + rate * gap,
        (1.0 - rate) * (level.variance + rate * gap * gap),
        keep * ops.maximum(level.peak * PEAK_DECAY, rise),
    )
