"""The spike detector: a value far above the recent history of its kind."""

from __future__ import annotations

from typing import NamedTuple

from nanguard.core.ops import Flag, Ops, Scalar

# The count stops here, which turns the plain mean into an exponential one with the centre of mass
# of a 128-step window.
WARM_UP = 64.0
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


def is_spike(ops: Ops, level: Level, value: Scalar) -> Flag:
    gap = value - level.mean
    doubled = gap > abs(level.mean)
    if doubled is False:
        return False
    # A history of exact zeros, as before a layer is unfrozen, has no scale to measure against.
    ready = (level.count >= WARM_UP) & (abs(level.mean) + level.variance > 0.0)
    return ready & doubled & (gap > SIGMAS * ops.sqrt(level.variance)) & (gap > PEAKS * level.peak)


def learn(ops: Ops, level: Level, value: Scalar, admit: Flag, forget: Flag) -> Level:
    """The level after `value`, which counts only where `admit`. `forget` restarts the warm-up."""
    count, mean, variance, peak = level
    admit = admit & (abs(value) < LARGEST)
    weight, gap = 1.0, value - mean
    if admit is not True:
        weight, gap = ops.where(admit, 1.0, 0.0), ops.where(admit, gap, 0.0)
    rate = weight / (count + 1.0)
    keep = 1.0 if forget is False else ops.where(forget, 0.0, 1.0)
    return Level(
        keep * ops.where(count < WARM_UP, count + weight, count),
        mean + rate * gap,
        (1.0 - rate) * (variance + rate * gap * gap),
        keep * ops.maximum(peak * PEAK_DECAY, gap * (1.0 - rate)),
    )
