"""Makes one measurement of all ranks' measurements, so that all take the same decision."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from nanguard.backends.torch import _ranks
from nanguard.backends.torch._deferred_scan import collect
from nanguard.backends.torch._gauge import Measurement
from nanguard.backends.torch._ranks import Ranks
from nanguard.core.measurements import Fault, Role
from nanguard.core.stats import ScanResult, Stats
from nanguard.kernels.figures import combine

_NO_GRADIENTS = ScanResult([], [])


def agree(ranks: Ranks, measurement: Measurement) -> None:
    """One small collective if the step is sound on every rank."""
    evidence = measurement.evidence
    gradients = evidence.gradients or _NO_GRADIENTS
    # A scaler's overflow is routine, and needs no details unless something else is wrong too.
    bad = bool(evidence.faults) or not math.isfinite(evidence.loss or 0.0)
    bad = bad or not (gradients.finite or measurement.overflowed)
    flags = (bad, evidence.loss is not None, evidence.clipped, measurement.overflowed)
    figures = (evidence.loss or 0.0, gradients.norm, measurement.norm_now, evidence.limit)
    rows = ranks.gather([*flags, measurement.doubtful, *figures])
    bads, has_losses, clips, overflows, doubts, losses, norms, norms_now, limits = zip(
        *rows, strict=True
    )
    known = [loss for loss, has_loss in zip(losses, has_losses, strict=True) if has_loss]
    evidence.loss = sum(loss / len(known) for loss in known) if known else None
    evidence.clipped, evidence.limit = any(clips), min(limits)
    measurement.overflowed, measurement.doubtful = any(overflows), any(doubts)
    measurement.norm_now = ranks.total_norm(norms_now)
    items: Sequence[Any] = gradients.items()
    if any(bads):
        items = _merge_gradients(ranks, ranks.exchange(items))
        evidence.faults = share_faults(ranks, evidence.faults)
    total = (*combine(stats for _, stats in items)[:4], ranks.total_norm(norms))
    evidence.gradients = ScanResult([name for name, _ in items], [s for _, s in items], total)


def share_faults(ranks: Ranks, faults: Sequence[Fault]) -> list[Fault]:
    messages = ranks.exchange([(role.name, name, stats) for role, name, stats in faults])
    unique = {(role, name): stats for each in messages[::-1] for role, name, stats in each}
    return [Fault(Role[role], name, Stats(*stats)) for (role, name), stats in unique.items()]


def suspicion(measurement: Measurement) -> list[float]:
    """How much speaks for this rank as the origin; take it before `agree`. Weightiest first."""
    evidence = measurement.evidence
    received = evidence.gradients or _NO_GRADIENTS
    return [not math.isfinite(evidence.loss or 0.0), bool(evidence.faults), not received.finite]


def find_origin(ranks: Ranks, measurement: Measurement, signs: Sequence[float]) -> int:
    """The rank whose own gradients were bad, or else largest, before they were averaged."""
    own = collect([scan for each in measurement.passes for scan in each.own_gradients])[0]
    spoiled = not all(scan.finite for scan in own)
    norm = math.hypot(*(scan.norm for scan in own))
    # Among ranks with the same signs of a fault, the first is named.
    size = 0.0 if spoiled or any(signs) else norm
    return -int(max(ranks.gather([spoiled, *signs, size, -_ranks.rank()]))[-1])


def trust_only_gradients(measurement: Measurement) -> None:
    """For ranks that cannot confer: all of them see the same averaged gradients, and only those."""
    evidence = measurement.evidence
    evidence.loss = None
    evidence.faults = [fault for fault in evidence.faults if fault.role is not Role.BUFFER]


def _merge_gradients(ranks: Ranks, messages: list[Any]) -> list[tuple[str, Any]]:
    parts: dict[str, list[Stats]] = {}
    for items in messages:
        for name, figures in items:
            parts.setdefault(name, []).append(Stats(*figures))
    if ranks.sharded:
        return [(name, combine(shards)) for name, shards in parts.items()]
    return [(name, min(copies, key=lambda each: each.finite)) for name, copies in parts.items()]
