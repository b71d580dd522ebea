"""Bit patterns with known figures, which each kernel must get right before it is trusted."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from nanguard.kernels import formats
from nanguard.kernels.figures import Figures


class Pattern(NamedTuple):
    """The array `bits[start::step]`, whose elements are of the format `element`."""

    name: str
    element: int
    bits: np.ndarray
    expected: Figures
    start: int = 0
    step: int = 1

    @property
    def view(self) -> np.ndarray:
        return self.bits[self.start :: self.step]


class ScanPath(NamedTuple):
    """How one device is scanned, and why not by its kernel if that failed."""

    device: str
    method: str
    failure: str | None = None


def verify(
    scan_patterns: Callable[[list[Pattern]], Sequence[Figures]], cases: list[Pattern] | None = None
) -> None:
    """Raise ArithmeticError if a kernel gets any pattern wrong."""
    cases = cases or patterns()
    for case, found in zip(cases, scan_patterns(cases), strict=True):
        exact = tuple(found[:4]) == case.expected[:4]
        if not exact or not math.isclose(found[4], case.expected[4], rel_tol=1e-4):
            raise ArithmeticError(f"{case.name} gave {tuple(found)}, not {case.expected}")


def warn_of(error: Exception, kernel: str, instead: str) -> str:
    """Say that a kernel will not be used, and return why."""
    failure = f"{type(error).__name__}: {error}"
    logging.getLogger("nanguard").warning(
        "nanguard: %s failed its self-test, so %s. %s", kernel, instead, failure
    )
    return failure


def patterns() -> list[Pattern]:
    return [case for name, code in formats.CODES.items() for case in _patterns_of(name, code)]


def _patterns_of(dtype: str, element: int) -> Iterator[Pattern]:
    size, mantissa = formats.ITEM_SIZES[element], formats.MANTISSA_BITS[element]
    minus = 1 << (8 * size - 1)
    inf = minus - (1 << mantissa)
    bias = (inf >> mantissa) // 2
    nan, half_step = inf + 1, 1 << (mantissa - 1)

    def power_of_two(exponent: int) -> int:
        return (bias + exponent) << mantissa

    def pattern(name: str, bits: list[int], times: int, expected: Figures, **view: int) -> Pattern:
        array = np.tile(np.array(bits, f"u{size}"), times)
        return Pattern(f"{dtype}, {name}", element, array, expected, **view)

    one, three, four = power_of_two(0), power_of_two(1) + half_step, power_of_two(2)
    nans = [nan, inf + half_step, 2 * minus - 1]  # signalling, quiet and negative
    specials = [*nans, inf, minus + inf, minus + inf, three, minus + four, minus]
    yield pattern("NaN and Inf", specials, 1, (3, 1, 2, 4.0, 5.0))
    yield pattern("ordinary values", [three, minus + four], 71**2, (0, 0, 0, 4.0, 5.0 * 71))
    for name, exponent in (("huge values", bias - 3), ("the smallest normal value", 1 - bias)):
        value = 2.0**exponent
        yield pattern(name, [power_of_two(exponent)], 64, (0, 0, 0, value, 8 * value))
    yield pattern("a strided view", [nan, three, inf], 9, (0, 0, 0, 3.0, 9.0), start=1, step=3)
    yield pattern("an empty array", [], 1, (0, 0, 0, 0.0, 0.0))
    long = pattern("a long array", [one], 256**2 + 2, (1, 0, 1, 1.0, 256.0))
    long.bits[1001], long.bits[-1] = minus + inf, nan
    yield long
