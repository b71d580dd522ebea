"""The numeric rules that all adapters follow.

A rule that takes `ops`, or uses only operators, also works on the scalars of a graph.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from numbers import Real

from nanguard.core.ops import Flag, Ops, Scalar
from nanguard.core.stats import ScanResult

# Above the square root of a dtype's maximum, a norm or Adam's second moment overflows.
# 16-bit state takes the float32 limit too: there the result is verified instead.
FLOAT32_LIMIT = 1.8e19
FLOAT64_LIMIT = 1.3e154

_COLLAPSED_SCALE = 2.0**-8
_SMALLEST_EPSILON = 1e-18
_MARGIN = 1e-3  # An update is safe while its size stays this far below the limit.


def norm_limit(all_float64: bool) -> float:
    """The largest gradient norm that is no overflow."""
    return FLOAT64_LIMIT if all_float64 else FLOAT32_LIMIT


def mean_loss(losses: Sequence[float]) -> float | None:
    """The loss of an update that had several: the first that is not finite, or else the mean."""
    for loss in losses:
        if not math.isfinite(loss):
            return loss
    return sum(loss / len(losses) for loss in losses) if losses else None


def sanitize_bound(limit: float, elements: Scalar) -> Scalar:
    """Sanitizing zeroes each element whose size is not within this bound.

    `elements` counts those of all gradients, so that what is kept cannot overflow their norm.
    """
    return limit / elements**0.5


def spike_factor(ops: Ops, scale: Scalar, norm: Scalar, norm_now: Scalar) -> Scalar:
    """What to multiply a spike's gradients by, given the verdict's `scale` for `norm`.

    The script's own clipping may have brought them to `norm_now` already.
    """
    wanted = scale * norm
    above = (scale < 1.0) & (norm_now > wanted)
    return ops.where(above, wanted / ops.where(above, norm_now, 1.0), 1.0)


def is_safe_epsilon(epsilon: float) -> bool:
    """A smaller one, or its square, is zero in float32, so the update's result is verified."""
    return epsilon >= _SMALLEST_EPSILON


def is_huge_update(rate: Scalar, norm: Scalar, limit: float) -> Flag:
    """Whether a finite rate times a finite norm could overflow weights or state."""
    return (abs(rate) + 1.0) * (norm + 1.0) > limit * _MARGIN


def scale_can_fall(loss_scale: Scalar) -> Flag:
    """Whether a dynamic loss scale is still looking for its level. Below it, it has collapsed."""
    return loss_scale > _COLLAPSED_SCALE


def worst_stage(stages: Sequence[ScanResult]) -> ScanResult:
    """Which view of the gradients tells the truth, from as differentiated to as applied.

    It is the earliest with a NaN or Inf, or else the largest: clipping spreads or hides a fault.
    """
    worst = stages[0]
    for stage in stages:
        if not stage.finite:
            return stage
        if stage.norm > worst.norm:
            worst = stage
    return worst


def replaced_on_purpose(differentiated: ScanResult, applied: ScanResult) -> bool:
    """Whether the script has taken NaN out of its gradients itself, as with `nan_to_num`.

    Where the loss is finite too, the update then runs. An Inf that is gone proves no purpose,
    since any clamp hides it.
    """
    return bool(differentiated.nan) and applied.finite


def unscaled(gradients: ScanResult, loss_scale: float) -> ScanResult:
    """The figures with a loss scale divided out."""
    if loss_scale == 1.0 or not 0 < loss_scale < math.inf:
        return gradients
    items = gradients.items()
    rows = [(*each[:3], each.absmax / loss_scale, each.norm / loss_scale) for _, each in items]
    return ScanResult([name for name, _ in items], rows)


def check_max_norm(max_norm: object) -> None:
    if isinstance(max_norm, Real) and not max_norm > 0:  # type: ignore[operator]
        raise ValueError(f"max_norm must be above 0, not {max_norm!r}")


def clip_factor(gradients: ScanResult, max_norm: float) -> float:
    """What `clip_by_global_norm` multiplies by. The norm covers the finite elements.

    So a NaN stays where it is, for the guard to find, and the other gradients are still clipped.
    The factor can be too small for the gradients' dtype: multiply twice by its square root then.
    """
    check_max_norm(max_norm)
    return max_norm / gradients.norm if gradients.norm > max_norm else 1.0
