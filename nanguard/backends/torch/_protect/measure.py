"""Measures one attempted update, for one host sync."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice, repeat
from typing import Any, NamedTuple

import torch

from nanguard.backends.torch import _internals
from nanguard.backends.torch._arrays import scan_tensors
from nanguard.backends.torch._arrays.deferred import Pending, Scan, Transfer, scan_later
from nanguard.backends.torch._arrays.device import Detail, download, join
from nanguard.backends.torch._device import headroom, masks
from nanguard.backends.torch._device.schedule import UNSEEN, Schedule
from nanguard.backends.torch._device.summary import Summary, Unsummarised, summarise
from nanguard.backends.torch._protect.backward import Pass, Scalar
from nanguard.backends.torch._protect.buffers import Buffers
from nanguard.backends.torch._protect.parameters import Named, Parameters
from nanguard.backends.torch._protect.settings import read_settings
from nanguard.backends.torch._protect.snapshot import state_tensors
from nanguard.backends.torch._thread import thread
from nanguard.core import rules
from nanguard.core.measurements import Fault, Measurements, Role, WeightBaseline, scalar_faults
from nanguard.core.stats import ScanResult

_WIDE = frozenset({torch.float64, torch.complex128})
_FULL_RANGE = _WIDE | {torch.float32, torch.complex64, torch.bfloat16}


class OwnClip(NamedTuple):
    """A call of our clip that took in some of this step's gradients."""

    ids: list[int]  # of all that it clipped, as they are at the update
    before: Scan


@dataclass(slots=True)
class MeasuredStep:
    """The measurements of a step, with what the adapter needs beside them."""

    measurements: Measurements
    passes: list[Pass]
    applied: ScanResult  # the gradients as the optimizer would get them
    scale: float = 1.0  # the scaler's
    culprit: Pass | None = None  # the first with a bad loss or gradient


class StepMeter:
    def __init__(
        self, parameters: Parameters, baseline: WeightBaseline, schedule: Schedule
    ) -> None:
        self.parameters = parameters
        self.baseline = baseline
        self.schedule = schedule
        self.has_verified = False
        self._clips_seen = thread.clips

    def start(
        self,
        optimizer: torch.optim.Optimizer,
        passes: list[Pass],
        stated: list[Scalar],
        buffers: Sequence[Buffers],
        scaler: torch.amp.GradScaler | None,
        verify: bool,
    ) -> MeasuredStep | Reading:
        """`stated` are losses that the script has named. `verify` adds the weights."""
        gradients = self.parameters.gradients()
        scan = scan_later(*gradients, Detail.GLANCE)
        clippings = self._clippings(gradients[1]) if self._clips_seen != thread.clips else ()
        suspects, doubtful, rate = settings = read_settings(optimizer)
        limit, narrow = limits = _limits(gradients[1])
        if len(passes) == 1 and not (buffers or scaler or verify or suspects or doubtful or narrow):
            plain = _plainly_sound(passes[0], stated, scan, clippings, limit, rate)
            if plain is not None:
                return plain
        reading = Reading(self, passes, stated, settings, limits)
        reading.add_gradients(scan, clippings, gradients)
        reading.add_state(optimizer, buffers, scaler, verify)
        return reading

    def dead_weights(self, optimizer: torch.optim.Optimizer) -> list[Fault]:
        return self.baseline.dead_weights(scan_tensors(*self.weights(optimizer)))

    def weights(self, optimizer: torch.optim.Optimizer) -> Named:
        names, weights = self.parameters.weights()
        state_names, state = state_tensors(optimizer, self.parameters)
        return [*names, *state_names], [*weights, *state]

    def _clippings(self, gradients: Sequence[torch.Tensor]) -> list[OwnClip]:
        """Calls of our own clip on these gradients since the last update."""
        seen, self._clips_seen = self._clips_seen, thread.clips
        recent = thread.recent_clips[seen - self._clips_seen :] if self._clips_seen > seen else ()
        ids = set(map(id, gradients))
        found = [OwnClip([id(it()) for it in each.gradients], each.before) for each in recent]
        return [each for each in found if not ids.isdisjoint(each.ids)]


class Reading:
    """The measurements of a step while they are on their way from the device.

    It keeps no gradient alive, so it can be finished a step later, and once for each replay of a
    CUDA graph. Each list from `_scans` or `_scalars` holds host values from `finish` on.
    """

    def __init__(
        self,
        meter: StepMeter,
        passes: list[Pass],
        stated: list[Scalar],
        settings: tuple[dict[str, Any], bool, float],
        limits: tuple[float, bool],
    ) -> None:
        self.passes = passes
        self._suspects, self.doubtful, self.rate = settings
        self.limit, self.narrow = limits
        self._meter = meter
        self._scan_lists: list[list[Any]] = []
        self._scalar_lists: list[list[Any]] = []
        self._losses = [self._scalars(each.losses) for each in passes]
        self._stated = self._scalars(stated)
        self._settings = self._scalars(self._suspects.values())

    def add_gradients(self, now: Scan, clippings: Sequence[OwnClip], gradients: Named) -> None:
        self._now = self._scans([now])
        self._delivered = self._scans(each.gradients for each in self.passes)
        self._unclipped = self._scans(each.before for each in clippings)
        self.clippings = clippings
        self._names = dict(
            zip(map(id, gradients[1]), gradients[0], strict=True) if clippings else ()
        )
        last = self._delivered[-1] if self.passes else None
        self._clip_came_next = bool(clippings) and (
            last is UNSEEN or (isinstance(last, Pending) and last.same_as(self._unclipped[0]))
        )

    def add_state(
        self,
        optimizer: torch.optim.Optimizer,
        buffers: Sequence[Buffers],
        scaler: torch.amp.GradScaler | None,
        verify: bool,
    ) -> None:
        self._buffers = buffers
        self._buffer_scans = [each.masks.scan(*each.current()) for each in buffers]
        self._ordinary = self._scans(each.ordinary for each in self._buffer_scans)
        self._masks = self._scans(each.masks for each in self._buffer_scans)
        self._weights = self._scans([scan_later(*self._meter.weights(optimizer))] if verify else [])
        self._idle: Collection[str] = ()
        if verify and not self._meter.has_verified:
            self._meter.has_verified, self._idle = True, self._meter.parameters.without_gradients()
        self._scaling = self._scalars(_internals.scaler_state(scaler, optimizer) if scaler else [])
        self._unscales = getattr(optimizer, "grad_scale", None) is not None  # as fused ones do
        self._groups = optimizer.param_groups
        self._largest = self._scalars(headroom.largest_values(optimizer) if self.narrow else ())
        self._transfer = Transfer(list(chain(*self._scan_lists)), list(chain(*self._scalar_lists)))
        self.vectors = self._transfer.vectors

    def summary(self) -> Summary | None:
        """None if the device alone cannot tell whether the step is sound."""
        if not all(self._names.keys() >= set(each.ids) for each in self.clippings):
            return None
        scale, *overflows = self._scaling or [None]
        stages = [(each, scale) for each in self._delivered[-1:]]
        stages += [(each, None) for each in self._unclipped]
        stages.append((self._now[0], scale if self._unscales else None))
        others = [*chain(*self._losses), *self._stated, *self._settings]
        others += [*self._ordinary, *self._weights]
        try:
            return summarise(stages, others, self._masks, overflows)
        except Unsummarised:
            return None

    def losses(self) -> list[Scalar]:
        """Those whose mean is the loss of a sound step."""
        return self._stated or list(chain(*self._losses))

    def wait(self, beside: torch.Tensor | None = None) -> tuple[MeasuredStep, list[float]]:
        """Finishes now. The values of the vector `beside` come along in the same transfer."""
        if beside is None:
            return self.finish(iter(download(self.vectors))), []
        *own, values = download([*self.vectors, beside])
        return self.finish(iter(own)), values

    def joined(self, beside: torch.Tensor) -> torch.Tensor:
        return join([*self.vectors, beside])

    def finish(self, downloads: Iterator[list[float]]) -> MeasuredStep:
        """Takes the values of `vectors`."""
        results: tuple[list[Any], ...] = self._transfer.finish(downloads)
        for lists, found in zip((self._scan_lists, self._scalar_lists), results, strict=True):
            values = iter(found)
            for each in lists:
                each[:] = islice(values, len(each))

        scale, *overflows = self._scaling or [1.0]
        delivered, limit = self._delivered, self.limit
        now = rules.unscaled(self._now[0], scale if self._unscales else 1.0)
        kept = slice(_first_kept(delivered), None)
        seen = [each for each in delivered[kept] if each is not UNSEEN]
        stages = [rules.unscaled(each, scale) for each in seen[-1:]]
        stages += map(_renamed, self._unclipped, self.clippings, repeat(self._names))
        worst = rules.worst_stage([*stages, now])
        loss = _loss(self._stated, self._losses[kept])
        faults = [
            *self._buffer_faults(),
            *(self._dead_weights(loss) if self._weights else ()),
            *chain(*map(scalar_faults, repeat(Role.RATE), self._suspects, self._settings)),
        ]
        unproven = self.narrow and not headroom.is_safe(self._groups, self._largest, now.absmax)
        measurements = Measurements(
            loss,
            worst,
            faults,
            limit,
            clipped=bool(self.clippings) and worst.norm > limit >= now.norm,
            norm_now=now.norm,
            doubtful=self.doubtful or unproven or rules.is_huge_update(self.rate, now.norm, limit),
            scaler_overflow=any(overflows),
        )
        self._update_schedule(stages, worst)
        passes = self.passes[kept]
        last = worst if delivered and delivered[-1] is UNSEEN and not stages[1:] else None
        scans = [*delivered[kept][:-1], last] if last else delivered[kept]
        return MeasuredStep(
            measurements, passes, now, scale, _culprit(passes, scans, self._losses[kept])
        )

    def _dead_weights(self, loss: float | None) -> list[Fault]:
        """Weights that were never initialised or used, and 4-bit codes that are stored as floats,
        look like NaN from the start. A finite loss shows that they do no harm."""
        found = self._meter.baseline.dead_weights(self._weights[0])
        if loss is None or not math.isfinite(loss):
            return found
        self._meter.parameters.excused.update(it.name for it in found if it.name in self._idle)
        return [each for each in found if each.name not in self._idle]

    def _buffer_faults(self) -> Iterator[Fault]:
        results = map(masks.merged, self._ordinary, self._masks)
        for buffers, scan, result in zip(self._buffers, self._buffer_scans, results, strict=True):
            faults = buffers.faults(result)
            if not faults:
                buffers.masks.learn(scan, result)
            yield from faults

    def _update_schedule(self, stages: Sequence[ScanResult], worst: ScanResult) -> None:
        # Versions miss a write through `.data`, such as a loss scaler's.
        unchanged = self._clip_came_next and math.isclose(stages[0].norm, stages[:2][-1].norm)
        self._meter.schedule.clip_follows = unchanged and not self._scaling
        if not worst.finite:
            self._meter.schedule.be_thorough()

    def _scans(self, scans: Iterable[Scan]) -> list[Any]:
        self._scan_lists.append(list(scans))
        return self._scan_lists[-1]

    def _scalars(self, scalars: Iterable[Scalar]) -> list[Any]:
        self._scalar_lists.append(list(scalars))
        return self._scalar_lists[-1]


def _plainly_sound(
    only: Pass,
    stated: list[Scalar],
    now: Any,
    clippings: Sequence[OwnClip],
    limit: float,
    rate: float,
) -> MeasuredStep | None:
    """Measures the usual step on the CPU in few calls, which small models need. Else None."""
    delivered: Any = only.gradients
    losses = only.losses + stated
    unclipped = [each.before for each in clippings] if clippings else ()
    for scan in (delivered, now, *unclipped):
        if type(scan) is not ScanResult or not scan.finite or scan.norm > delivered.norm:
            return None
    if len(stated or only.losses) != 1 or rules.is_huge_update(rate, delivered.norm, limit):
        return None
    for loss in losses:
        if type(loss) is not float or not math.isfinite(loss):
            return None
    measurements = Measurements(losses[-1], delivered, (), limit, False, now.norm)
    return MeasuredStep(measurements, [only], now)


def _limits(gradients: Sequence[torch.Tensor]) -> tuple[float, bool]:
    """The largest safe norm, and whether a dtype is too narrow for any norm to be safe."""
    dtypes = {each.dtype for each in gradients}
    limit = rules.norm_limit(bool(dtypes) and dtypes <= _WIDE)
    return limit, not dtypes <= _FULL_RANGE


def _first_kept(delivered: Sequence[ScanResult]) -> int:
    """A NaN survives accumulation. If it is gone, the script has dropped that batch itself."""
    for index in range(len(delivered) - 1, 0, -1):
        scan = delivered[index]
        if scan.finite and scan is not UNSEEN and not delivered[index - 1].finite:
            return index
    return 0


def _loss(stated: list[float], by_pass: Sequence[Sequence[float]]) -> float | None:
    """Observed losses take the place of those of the backward passes, unless one is not finite."""
    loss = rules.mean_loss([*stated, *chain(*by_pass)])
    return rules.mean_loss(stated) if stated and math.isfinite(loss or 0.0) else loss


def _culprit(
    passes: Sequence[Pass], scans: Sequence[ScanResult], losses: Sequence[Sequence[float]]
) -> Pass | None:
    """None also where the fault may be in a pass that was not read."""
    before = None
    for each, scan, values in zip(passes, scans, losses, strict=True):
        if not math.isfinite(sum(values)):
            return each
        if not scan.finite:
            return None if before is UNSEEN else each
        before = scan
    return None


def _renamed(scan: ScanResult, clipping: OwnClip, names: dict[int, str]) -> ScanResult:
    """The part of a clip's scan that is this optimizer's, under its names."""
    rows = zip(clipping.ids, scan.items(), strict=True)
    ours = {names[key]: stats for key, (_, stats) in rows if key in names}
    return ScanResult(list(ours), list(ours.values()))
