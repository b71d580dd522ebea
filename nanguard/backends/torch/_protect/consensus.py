"""Makes one measurement of all ranks' measurements, so that all take the same decision."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from nanguard.backends.torch._arrays.deferred import collect
from nanguard.backends.torch._arrays.device import join
from nanguard.backends.torch._protect.backward import Pass
from nanguard.backends.torch._protect.measure import MeasuredStep, Reading
from nanguard.backends.torch._protect.ranks import Ranks, rank
from nanguard.core import rules
from nanguard.core.measurements import Fault, Measurements, Role
from nanguard.core.stats import ScanResult, Stats
from nanguard.guard.tracker import Tracker
from nanguard.kernels.figures import combine

_NO_GRADIENTS = ScanResult([], [])
# Within these, an update is never in doubt.
_PLAIN_RATE, _PLAIN_NORM = 1e3, 1e12


class _Row(NamedTuple):
    """What each rank tells the others at each step."""

    has_loss: float
    doubtful: float
    verified: float
    has_been_alone: float
    limit: float
    clipped: float
    overflow: float
    bad: float
    # A device fills these in itself.
    loss: float
    norm: float
    norm_now: float


class Standing(NamedTuple):
    """This rank's as it is given, and whether that holds for any rank as it is returned."""

    verified: bool  # the weights are scanned in this step
    has_been_alone: bool


def send_early(ranks: Ranks, reading: MeasuredStep | Reading, standing: Standing) -> torch.Tensor:
    """Starts the conference on the device, so that its result shares the step's one host sync."""
    summary = reading.summary() if isinstance(reading, Reading) else None
    if not isinstance(reading, Reading) or summary is None or _needs_the_host(ranks, reading):
        unsure = _Row._make([1.0] * len(_Row._fields))
        row = torch.tensor(unsure, dtype=torch.float64, device="cpu")
        return ranks.gather_tensor(row).flatten()
    losses = reading.losses()
    own = [bool(losses), reading.doubtful, *standing, reading.limit, 0, 0]
    known = torch.tensor([*own, 0], dtype=torch.float64, device="cpu")
    loss = losses[0] if losses else summary.norm
    if len(losses) > 1:
        loss = join([each.reshape(1) for each in losses]).double().mean()
    filled = [each.double().reshape(1) for each in (loss, summary.norm, summary.norm_now)]
    row = torch.cat([known.to(loss.device, non_blocking=True), *filled])
    return ranks.gather_tensor(row).flatten()


def _needs_the_host(ranks: Ranks, reading: Reading) -> bool:
    """Shards must also agree on whether to verify a result, which no device can tell."""
    if reading.rate > _PLAIN_RATE or (reading.narrow and ranks.sharded):
        return True
    return not all(isinstance(each, torch.Tensor) for each in reading.losses())


def agree(
    ranks: Ranks, measurements: Measurements, standing: Standing, early: Sequence[float] = ()
) -> Standing:
    """Merges the ranks' measurements. That takes one small collective if the step is sound.

    `early` are the values from `send_early`, which then stand for that collective.
    """
    gradients = measurements.gradients or _NO_GRADIENTS
    width = len(_Row._fields)
    rows = [_Row(*early[at : at + width]) for at in range(0, len(early), width)]
    if not rows or not all(row.norm < _PLAIN_NORM and not row.bad for row in rows):
        rows = list(map(_Row._make, ranks.gather(_own_row(measurements, gradients, standing))))
    merged: Any = _Row._make(zip(*rows, strict=True))
    measurements.loss = rules.mean_loss([row.loss for row in rows if row.has_loss])
    measurements.clipped, measurements.limit = any(merged.clipped), min(merged.limit)
    measurements.scaler_overflow = any(merged.overflow)
    measurements.doubtful |= any(merged.doubtful)
    measurements.norm_now = ranks.total_norm(merged.norm_now)
    items: Sequence[Any] = gradients.items()
    if any(merged.bad):
        items = _merge_gradients(ranks, ranks.exchange(items))
        measurements.faults = share_faults(ranks, measurements.faults)
    total = (*combine(stats for _, stats in items)[:4], ranks.total_norm(merged.norm))
    measurements.gradients = ScanResult([name for name, _ in items], [s for _, s in items], total)
    return Standing(any(merged.verified), any(merged.has_been_alone))


def _own_row(measurements: Measurements, gradients: ScanResult, standing: Standing) -> _Row:
    # A scaler's overflow is routine, and needs no details unless something else is wrong too.
    bad = bool(measurements.faults) or not math.isfinite(measurements.loss or 0.0)
    return _Row(
        measurements.loss is not None,
        measurements.doubtful,
        *standing,
        measurements.limit,
        measurements.clipped,
        measurements.scaler_overflow,
        bad or not (gradients.finite or measurements.scaler_overflow),
        measurements.loss or 0.0,
        gradients.norm,
        measurements.norm_now or 0.0,
    )


def share_history(ranks: Ranks, tracker: Tracker) -> None:
    """Ranks that have trained apart would judge the same step differently. All take the first's."""
    own = tracker.state_dict()
    history = {key: own[key] for key in ("decision", "trend", "rollbacks_used")}
    tracker.load_state_dict(own | ranks.exchange(history)[0])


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


class Origin(NamedTuple):
    rank: int
    seen: bool  # something of its own was bad
    alone: bool  # no other rank had the same signs


def find_origin(ranks: Ranks, passes: Sequence[Pass], signs: Sequence[float]) -> Origin:
    """The rank whose own gradients were bad first, or else largest, before they were averaged."""
    own = collect([scan for each in passes for scan in each.own_gradients])[0]
    # A pass that is averaged leaves its NaN with all ranks, whose later passes then show it too.
    ages = [len(passes) - at for at, each in enumerate(passes) for _ in each.own_gradients]
    age = max((age for age, scan in zip(ages, own, strict=True) if not scan.finite), default=0)
    norm = math.hypot(*(scan.norm for scan in own))
    # Among ranks with the same signs of a fault, the first is named.
    size = 0.0 if age or any(signs) else norm
    first, *others = sorted(ranks.gather([age, *signs, size, -rank()]), reverse=True)
    return Origin(-int(first[-1]), any(first[:3]), all(row[:3] != first[:3] for row in others))


def _merge_gradients(ranks: Ranks, messages: list[Any]) -> list[tuple[str, Any]]:
    parts: dict[str, list[Stats]] = {}
    for items in messages:
        for name, figures in items:
            parts.setdefault(name, []).append(Stats(*figures))
    if ranks.sharded:
        return [(name, combine(shards)) for name, shards in parts.items()]
    return [(name, min(copies, key=lambda each: each.finite)) for name, copies in parts.items()]
