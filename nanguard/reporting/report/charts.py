"""Charts as inline SVG. Their size is bounded by their pixels, whatever the length of the run."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from nanguard.reporting.report.axes import ValueAxis, round_steps
from nanguard.reporting.report.markup import Markup, tag
from nanguard.reporting.report.reading import Curve

_WIDTH, _HEIGHT = 520, 210
_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 506, 24, 186
_BADGE = 9
_HEADROOM = 100


class Mark(NamedTuple):
    """An incident on a chart."""

    step: int
    origin: int
    style: str
    link: str
    tooltip: str


def chart(
    title: str, curves: Sequence[Curve], marks: Sequence[Mark], span: tuple[int, int]
) -> Markup:
    """The mean of `curves` as a line, in a band from the lowest to the highest value."""
    xs, low, mean, high = _by_pixel(curves, span)
    layers: list[Markup | Iterator[Markup]] = [_step_labels(span)]
    note = "not recorded"
    if len(xs):
        peak, top = high.max(), _ceiling(high)
        low, mean, high = (np.minimum(values, top) for values in (low, mean, high))
        axis = ValueAxis(np.concatenate([low, high]))
        note = "log scale" if axis.logarithmic else "linear scale"
        if peak > top:
            note += f", off the top: {peak:.3g}"
        low, mean, high = (_y(axis.fraction(values)) for values in (low, mean, high))
        band = _points(np.concatenate([xs, xs[::-1]]), np.concatenate([high, low[::-1]]))
        layers += [
            _value_labels(axis),
            tag("polygon", class_="band", points=band),
            tag("polyline", class_="line", points=_points(xs, mean)),
            tag("circle", class_="end", cx=xs[-1], cy=mean[-1], r=2),
        ]
    picture = tag(
        "svg",
        _draw_marks([mark for mark in marks if span[0] <= mark.step <= span[1]], span),
        layers,
        viewBox=f"0 0 {_WIDTH} {_HEIGHT}",
        role="img",
        aria_label=f"{title}, by step",
    )
    return tag("figure", tag("figcaption", title, " ", tag("small", note)), picture)


def sparkline(values: Sequence[float]) -> Markup:
    """Drawn from zero, or noise would look like growth."""
    array = np.array(values)
    ys = 20 - 18 * ValueAxis(np.append(array, 0)).fraction(array)
    line = tag("polyline", class_="line", points=_points(np.linspace(2, 118, len(array)), ys))
    return tag("svg", line, class_="spark", viewBox="0 0 120 22", aria_hidden="true")


def _ceiling(highs: np.ndarray) -> float:
    """A run's last steps may reach 1e30, on which scale all the others would lie flat."""
    usual = float(np.sort(highs)[int(len(highs) * 0.9)])
    return usual * _HEADROOM if 0 < usual * _HEADROOM**2 < highs.max() else math.inf


def _by_pixel(curves: Sequence[Curve], span: tuple[int, int]) -> tuple[np.ndarray, ...]:
    """The x, lowest, mean and highest value of each column that has any, over all ranks."""
    if not curves:
        return (np.empty(0),) * 4
    first, last, low, mean, high = (np.concatenate(column) for column in zip(*curves, strict=True))
    known = ~np.isnan(low + 0 * high + 0 * mean) & (first >= span[0])
    xs, column = np.unique(np.round(_x((first + last)[known] / 2, span)), return_inverse=True)
    lows, highs = np.full(len(xs), np.inf), np.full(len(xs), -np.inf)
    np.minimum.at(lows, column, low[known])
    np.maximum.at(highs, column, high[known])
    means = np.bincount(column, mean[known] / np.bincount(column)[column])
    return xs, lows, np.clip(means, lows, highs), highs


def _x(steps: np.ndarray | float, span: tuple[int, int]) -> np.ndarray:
    return _LEFT + (_RIGHT - _LEFT) * (np.asarray(steps) - span[0]) / max(span[1] - span[0], 1)


def _y(fraction: np.ndarray | float) -> np.ndarray:
    return _BOTTOM - (_BOTTOM - _TOP) * np.asarray(fraction)


def _points(xs: np.ndarray, ys: np.ndarray) -> str:
    return " ".join(f"{x:.4g},{y:.1f}" for x, y in zip(xs, ys, strict=True))


def _step_labels(span: tuple[int, int]) -> Iterator[Markup]:
    yield tag("line", class_="axis", x1=_LEFT, x2=_RIGHT, y1=_BOTTOM, y2=_BOTTOM)
    yield tag("text", "step", class_="value", x=_LEFT - 22, y=_BOTTOM + 17)
    for step in round_steps(*span, about=5, least=1):
        x = float(_x(step, span))
        yield tag("line", class_="axis", x1=x, x2=x, y1=_BOTTOM, y2=_BOTTOM + 4)
        yield tag("text", f"{step:,.0f}", class_="step", x=x, y=_BOTTOM + 17)


def _value_labels(axis: ValueAxis) -> Iterator[Markup]:
    for fraction, label in axis.ticks():
        y = float(_y(fraction))
        yield tag("line", class_="grid", x1=_LEFT, x2=_RIGHT, y1=y, y2=y)
        yield tag("text", label, class_="value", x=_LEFT - 6, y=y + 4)


def _draw_marks(marks: Sequence[Mark], span: tuple[int, int]) -> Iterator[Markup]:
    """A line for each, and its origin's number where there is room. Earlier marks take it first."""
    lines: set[int] = set()
    badges: list[float] = []
    for mark, x in zip(marks, _x(np.array([m.step for m in marks]), span).tolist(), strict=True):
        if round(x) in lines:
            continue
        lines.add(round(x))
        parts = [tag("title", mark.tooltip), tag("line", x1=x, x2=x, y1=_TOP - 4, y2=_BOTTOM)]
        if all(abs(x - other) >= 2 * _BADGE for other in badges):
            badges.append(x)
            parts.append(tag("circle", cx=x, cy=_BADGE + 2, r=_BADGE))
            parts.append(tag("text", str(mark.origin), x=x, y=_BADGE + 6))
        yield tag("a", parts, class_=f"mark {mark.style}", href=mark.link)
