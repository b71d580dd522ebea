"""What an adapter measured in one step, and how that reads to the decision and to a person."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from nanguard.core import rules
from nanguard.core.decision import DecisionInput
from nanguard.core.incident import TensorCounts
from nanguard.core.sites import Site
from nanguard.core.stats import ScanResult, Stats
from nanguard.core.trend import Divergence

# Weights that start near zero grow manyfold in good health, so they count as this large.
_SMALL_WEIGHT, _GROWTH_PER_STEP = 0.1, 10


class Role(Enum):
    """What a bad tensor is to the run. The value is its plural in messages."""

    LOSS = "losses"
    GRADIENT = "gradients"
    BUFFER = "buffers"  # newly non-finite after the forward pass
    CHECK = "checked tensors"  # failed a check of the user's own
    RATE = "optimizer settings"  # the learning rate and its like
    RESULT = "updated tensors"  # weights or optimizer state, had the update been kept
    WEIGHT = "weights"  # non-finite before the step
    SCALE = "loss scales"  # collapsed; `absmax` holds the scale


UNFIXABLE = frozenset({Role.RATE, Role.RESULT, Role.WEIGHT, Role.SCALE})
FATAL = frozenset({Role.WEIGHT, Role.SCALE})


class Fault(NamedTuple):
    role: Role
    name: str
    stats: Stats


@dataclass(slots=True)
class Measurements:
    loss: float | None = None
    gradients: ScanResult | None = None  # before any clipping, with any loss scale divided out
    faults: Sequence[Fault] = ()  # whatever else is bad
    limit: float = rules.FLOAT32_LIMIT
    clipped: bool = False  # an overflow-proof clip has tamed a norm beyond the limit
    norm_now: float | None = None  # as the optimizer would get them, if not that of `gradients`
    doubtful: bool = False  # sound gradients do not prove this update safe
    unfixable: bool = False  # if the step is bad, zeroing gradients would not help
    scaler_overflow: bool = False  # a dynamic loss scaler will skip the update and back off
    excused: bool = False  # and that is all that is wrong
    origin: int | None = None  # the rank where the fault arose, if not this one
    site: Site | None = None  # of the clipping or the update; by default, the running line
    measured: str = "gradient"  # or "update", where changes of the weights stand in for gradients

    def allow_for_scaler(self, loss_scale: float) -> None:
        """Notes a scaler's overflow. It is excused if nothing else is wrong and the scale can fall.

        Call it once the loss and the faults are in.
        """
        self.scaler_overflow = self.unfixable = True
        if not self.faults and math.isfinite(self.loss or 0.0):
            if rules.scale_can_fall(loss_scale):
                self.excused = True
            else:
                self.faults = [Fault(Role.SCALE, "loss scale", Stats(absmax=loss_scale))]

    def for_decision(self) -> DecisionInput:
        loss, gradients = self.loss, self.gradients
        norm = 0.0 if gradients is None else gradients.norm
        nonfinite = (loss is not None and not math.isfinite(loss)) or not (
            gradients is None or gradients.finite
        )
        unfixable, fatal = self.unfixable, False
        for fault in self.faults:
            nonfinite = True
            unfixable |= fault.role in UNFIXABLE
            fatal |= fault.role in FATAL
        return DecisionInput(
            loss or 0.0,
            loss is not None,
            norm,
            nonfinite,
            norm > self.limit,
            unfixable,
            fatal,
            self.clipped,
            self.excused and not self.faults,
        )

    def all_faults(self) -> list[Fault]:
        """Every non-finite tensor: the loss, then gradients, then the rest."""
        loss = [] if self.loss is None else scalar_faults(Role.LOSS, "loss", self.loss)
        gradients = [] if self.gradients is None else faults_in(Role.GRADIENT, self.gradients)
        return [*loss, *gradients, *self.faults]

    def symptom(self) -> Hashable:
        """The same for steps that went bad in the same way, as far as statistics can tell."""
        return tuple((role, name, stats.nan > 0) for role, name, stats in self.all_faults())


def scalar_faults(role: Role, name: str, value: float) -> list[Fault]:
    """One fault if `value` is non-finite, else none."""
    stats = Stats(int(math.isnan(value)), int(value == math.inf), int(value == -math.inf))
    return [] if stats.finite else [Fault(role, name, stats)]


def faults_in(role: Role, now: ScanResult, before: ScanResult | None = None) -> list[Fault]:
    """The bad leaves of `now`; given `before`, only those that have grown worse since.

    Some state is non-finite by design: masks, forbidden transitions, an observer's initial range.
    """
    if now.finite:
        return []
    known = {} if before is None else dict(before.items())
    return [
        Fault(role, name, stats)
        for name, stats in now.items()
        if _worse(stats, known.get(name, Stats()))
    ]


class WeightBaseline:
    """Earlier scans of a model's weights. Inf that was in the first counts as deliberate."""

    def __init__(self) -> None:
        self.updates = 0  # good ones so far, as its tracker counts them
        self._at_start: dict[str, Stats] | None = None
        self._scans: dict[int, ScanResult] = {}  # the last two, by `updates`

    @property
    def taken(self) -> bool:
        return self._at_start is not None

    def dead_weights(self, now: ScanResult) -> list[Fault]:
        """The weights that hold NaN, or more Inf than at the start."""
        faults = faults_in(Role.WEIGHT, now)
        self._scans = dict(list({**self._scans, self.updates: now}.items())[-2:])
        if self._at_start is None:
            self._at_start = {name: stats._replace(nan=0) for _, name, stats in faults}
        known = self._at_start
        return [each for each in faults if _worse(each.stats, known.get(each.name, Stats()))]

    def forget(self, start_too: bool = False) -> None:
        """For weights that have been replaced."""
        self._scans = {}
        self._at_start = None if start_too else self._at_start

    def blow_up(self) -> Divergence | None:
        """Whether the updates since the scan before this step's have thrown the weights far out.

        The losses cannot show that where the very first update does it, or a layer saturates.
        """
        if len(self._scans) < 2 or self.updates not in self._scans:
            return None
        (then, before), (now, after) = self._scans.items()
        known, factor = dict(before.items()), _GROWTH_PER_STEP * (now - then)
        pairs = [(s.absmax, known[name].absmax) for name, s in after.items() if name in known]
        grown = [(end, start) for end, start in pairs if end >= factor * max(start, _SMALL_WEIGHT)]
        if not grown or 3 * len(grown) < len(pairs):
            return None
        end, start = max(grown)
        return Divergence("largest weight", start, end, now - then)


def _worse(now: Stats, before: Stats) -> bool:
    return now.nan > before.nan or now.posinf > before.posinf or now.neginf > before.neginf


def tensor_counts(faults: Sequence[Fault]) -> list[TensorCounts]:
    return [
        TensorCounts(name=name, nan=int(s.nan), posinf=int(s.posinf), neginf=int(s.neginf))
        for _, name, s in faults
    ]
