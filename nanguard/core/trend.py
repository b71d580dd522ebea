"""The last steps' losses and norms: what tells divergence from one bad batch."""

from __future__ import annotations

import itertools
import math
import statistics
from collections import deque
from collections.abc import Callable, Iterable
from typing import NamedTuple

from nanguard.core.stats import Stats

LayerStats = Callable[[], Iterable[tuple[str, Stats]]]

BLOCK = 10
_LENGTH = 64
_RUNAWAY = 1e3
_LULL = 20  # steps
_GROWTH_STEPS, _GROWTH_LAYERS = 32, 5


class Point(NamedTuple):
    loss: float | None
    norm: float
    layers: LayerStats = tuple  # lazy: only an incident needs them

    def badness(self) -> float:
        return self.norm if self.loss is None else abs(self.loss)


class Divergence(NamedTuple):
    quantity: str
    start: float
    end: float
    steps: int


class Trend:
    """Steps with finite readings, oldest first."""

    def __init__(self, points: Iterable[Point] = ()) -> None:
        self.points = deque(points, maxlen=_LENGTH)
        self._first = self.points[0] if self.points else None
        self._lowest = math.inf

    def add(self, point: Point) -> None:
        self.points.append(point)
        self._first = self._first or point

    def lasting_growth(self) -> tuple[float, float] | None:
        """The lowest level of the loss and its level now, if that has stayed a thousand times
        higher. Call it every `BLOCK` steps."""
        recent = itertools.islice(reversed(self.points), BLOCK)
        losses = [abs(point.loss) for point in recent if point.loss is not None]
        if len(losses) < BLOCK or self._first is None or self._first.loss is None:
            return None
        first = abs(self._first.loss)
        self._lowest = min(self._lowest, first, max(losses))
        # A loss that starts near zero, as a policy's does, grows a thousandfold in good health.
        high = min(losses) > max(_RUNAWAY * self._lowest, 10 * first, 100.0)
        return (self._lowest, losses[0]) if high else None

    def is_runaway(self, steps: int) -> bool:
        """Whether, finite as it is, the run has been far worse than at its start for `steps`."""
        if self._first is None or len(self.points) <= steps:
            return False
        start = self._first.badness()
        recent = (self.points[-back].badness() for back in range(1, steps + 1))
        if not all(value > _RUNAWAY * start for value in recent):
            return False
        rise = self.divergence()
        return rise is not None and rise.steps >= steps and rise.end > _RUNAWAY * rise.start

    def divergence(self) -> Divergence | None:
        """The rise that led up to now, if the loss or the norm grew for several steps."""
        losses = [abs(point.loss) for point in self.points if point.loss is not None]
        norms = [point.norm for point in self.points]
        loss, norm = _rise("loss", losses), _rise("gradient norm", norms)
        # A loss that is falling, or a norm that stays put, speaks against it.
        if loss and (norm or not any(norms) or _rise("", norms, least=5.0)):
            return loss
        if norm and (not losses or _rise("", losses, least=3.0)):
            return norm
        return _before_a_lull(losses)

    def growth(self) -> dict[str, list[float]]:
        """The recent gradient norms of the few layers in which they grew most."""
        series: dict[str, list[float]] = {}
        for point in list(self.points)[-_GROWTH_STEPS:]:
            for name, stats in point.layers():
                series.setdefault(name, []).append(float(f"{min(stats.norm, 1e308):.4g}"))

        def gain(name: str) -> float:
            return series[name][-1] / (statistics.median_low(series[name]) or 1e-30)

        return {name: series[name] for name in sorted(series, key=gain)[::-1][:_GROWTH_LAYERS]}


def _before_a_lull(losses: list[float]) -> Divergence | None:
    """A loss that has blown up falls back to chance once a normalisation saturates."""
    peak = max(range(len(losses))[-_LULL:], key=losses.__getitem__, default=0)
    rise = _rise("loss", losses[: peak + 1], least=_RUNAWAY)
    # One that is below its start again has recovered.
    if rise is None or min(losses[peak:][-3:]) < rise.start / 2:
        return None
    return rise._replace(steps=rise.steps + len(losses) - 1 - peak)


def _rise(quantity: str, values: list[float], least: float = 30.0) -> Divergence | None:
    if len(values) < 3:
        return None
    usual = sorted(values)[len(values) // 4] if len(values) > 7 else min(values)
    end = values[-1]
    # One outlier is a bad batch. Divergence is high on the step before as well, and climbing.
    elevated = values[-2] > 2 * usual and max(values[-3:]) >= max(values) / 10
    if not (usual > 0 and end > least * usual and elevated):
        return None
    start = max(index for index, value in enumerate(values) if value <= 2 * usual)
    while start and values[start - 1] < values[start] / 1.1:  # the climb may fill the window
        start -= 1
    return Divergence(quantity, values[start], end, len(values) - 1 - start)
