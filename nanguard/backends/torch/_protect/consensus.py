"""Makes one measurement of all ranks' measurements, so that all take the same decision."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from nanguard.backends.torch._arrays.deferred import collect
from nanguard.backends.torch._protect.backward import Pass
from nanguard.backends.torch._protect.ranks import Ranks, rank
from nanguard.core import rules
from nanguard.core.measurements import Fault, Measurements, Role
from nanguard.core.stats import ScanResult, Stats
from nanguard.kernels.figures import combine

_NO_GRADIENTS = ScanResult([], [])


def agree(ranks: Ranks, measurements: Measurements) -> None:
    """Merges the ranks' measurements. That takes one small collective if the step is sound."""
    gradients = measurements.gradients or _NO_GRADIENTS
    # A scaler's overflow is routine, and needs no details unless something else is wrong too.
    bad = bool(measurements.faults) or not math.isfinite(measurements.loss or 0.0)
    bad = bad or not (gradients.finite or measurements.scaler_overflow)
    flags = (bad, measurements.loss is not None, measurements.clipped, measurements.scaler_overflow)
    figures = (
        measurements.loss or 0.0,
        gradients.norm,
        measurements.norm_now or 0.0,
        measurements.limit,
    )
    rows = ranks.gather([*flags, measurements.doubtful, *figures])
    bads, has_losses, clips, overflows, doubts, losses, norms, norms_now, limits = zip(
        *rows, strict=True
    )
    known = [loss for loss, has_loss in zip(losses, has_losses, strict=True) if has_loss]
    measurements.loss = rules.mean_loss(known)
    measurements.clipped, measurements.limit = any(clips), min(limits)
    measurements.scaler_overflow, measurements.doubtful = any(overflows), any(doubts)
    measurements.norm_now = ranks.total_norm(norms_now)
    items: Sequence[Any] = gradients.items()
    if any(bads):
        items = _merge_gradients(ranks, ranks.exchange(items))
        measurements.faults = share_faults(ranks, measurements.faults)
    total = (*combine(stats for _, stats in items)[:4], ranks.total_norm(norms))
    measurements.gradients = ScanResult([name for name, _ in items], [s for _, s in items], total)


def share_faults(ranks: Ranks, faults: Sequence[Fault]) -> list[Fault]:
    messages = ranks.exchange([(role.name, name, stats) for role, name, stats in faults])
    unique = {(role, name): stats for each in messages[::-1] for role, name, stats in each}
    return [Fault(Role[role], name, Stats(*stats)) for (role, name), stats in unique.items()]


def suspicion(measurements: Measurements) -> list[float]:
    """How much speaks for this rank as the origin; take it before `agree`. Weightiest first."""
    received = measurements.gradients or _NO_GRADIENTS
    return [
        not math.isfinite(measurements.loss or 0.0),
        bool(measurements.faults),
        not received.finite,
    ]


def find_origin(ranks: Ranks, passes: Sequence[Pass], signs: Sequence[float]) -> int:
    """The rank whose own gradients were bad, or else largest, before they were averaged."""
    own = collect([scan for each in passes for scan in each.own_gradients])[0]
    spoiled = not all(scan.finite for scan in own)
    norm = math.hypot(*(scan.norm for scan in own))
    # Among ranks with the same signs of a fault, the first is named.
    size = 0.0 if spoiled or any(signs) else norm
    return -int(max(ranks.gather([spoiled, *signs, size, -rank()]))[-1])


def trust_only_gradients(measurements: Measurements) -> None:
    """For ranks that cannot confer: all of them see the same averaged gradients, and only those."""
    measurements.loss = None
    measurements.faults = [fault for fault in measurements.faults if fault.role is not Role.BUFFER]


def _merge_gradients(ranks: Ranks, messages: list[Any]) -> list[tuple[str, Any]]:
    parts: dict[str, list[Stats]] = {}
    for items in messages:
        for name, figures in items:
            parts.setdefault(name, []).append(Stats(*figures))
    if ranks.sharded:
        return [(name, combine(shards)) for name, shards in parts.items()]
    return [(name, min(copies, key=lambda each: each.finite)) for name, copies in parts.items()]
