"""The arithmetic of `clip_by_global_norm` that all adapters share."""

from __future__ import annotations

from numbers import Real

from nanguard.core.stats import ScanResult


def check_max_norm(max_norm: object) -> None:
    if isinstance(max_norm, Real) and not max_norm > 0:  # type: ignore[operator]
        raise ValueError(f"max_norm must be above 0, not {max_norm!r}")


def clip_factor(gradients: ScanResult, max_norm: float) -> float:
    """What to multiply the gradients by. The norm covers their finite elements.

    So a NaN stays where it is, for the guard to find, and the other gradients are still clipped.
    The factor can be too small for the gradients' dtype: multiply twice by its square root then.
    """
    check_max_norm(max_norm)
    return max_norm / gradients.norm if gradients.norm > max_norm else 1.0
