"""Where a value lies on a chart, and which values get a label."""

from __future__ import annotations

import math

import numpy as np

_LOG_RATIO = 50


class ValueAxis:
    """Logarithmic if the values span orders of magnitude, as those of a diverging run do."""

    def __init__(self, values: np.ndarray) -> None:
        values = values[~np.isnan(values)]
        positive = values[values > 0]
        # Python's floats, since NumPy's would warn when the ends are far apart.
        low, high = float(values.min()), float(values.max())
        self.logarithmic = low >= 0 and high > 0 and high > float(positive.min()) * _LOG_RATIO
        self._floor = float(positive.min()) if self.logarithmic else low
        self._unit = max(abs(low), abs(high), 1e-300)
        self._low, self._high = self._scaled(np.array([low, high])).tolist()
        margin = (self._high - self._low) * 0.05 if self._high - self._low > 1e-9 else 0.5
        self._low, self._high = self._low - margin, self._high + margin

    def _scaled(self, values: np.ndarray) -> np.ndarray:
        return (
            np.log10(np.maximum(values, self._floor)) if self.logarithmic else values / self._unit
        )

    def fraction(self, values: np.ndarray) -> np.ndarray:
        """0 at the bottom of the chart and 1 at its top."""
        return (self._scaled(values) - self._low) / (self._high - self._low)

    def ticks(self) -> list[tuple[float, str]]:
        """The fraction and the label of each."""
        size = self._high - self._low
        if self.logarithmic:
            powers = round_steps(self._low, self._high, 4, least=1)
            return [((power - self._low) / size, _power_of_ten(int(power))) for power in powers]
        magnitude = 10.0 ** math.floor(math.log10(self._unit))
        mantissa = self._unit / magnitude
        marks = round_steps(self._low * mantissa, self._high * mantissa, 4)
        return [((mark / mantissa - self._low) / size, f"{mark * magnitude:.6g}") for mark in marks]


def round_steps(low: float, high: float, about: int, least: float = 0) -> list[float]:
    """Evenly spaced round numbers between two ends."""
    rough = max((high - low) / (about + 1), least)
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    return [index * step for index in range(math.ceil(low / step), math.floor(high / step) + 1)]


def _power_of_ten(power: int) -> str:
    return f"{10.0**power:g}" if -3 <= power <= 3 else f"1e{power}"
