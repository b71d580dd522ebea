"""Measures one attempted update, for one host sync."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, islice, repeat
from typing import Any

import torch

from nanguard.backends.torch import _internals
from nanguard.backends.torch._arrays import scan_tensors
from nanguard.backends.torch._arrays.deferred import collect, scan_later
from nanguard.backends.torch._protect.backward import Pass, Scalar, Scan
from nanguard.backends.torch._protect.buffers import Buffers
from nanguard.backends.torch._protect.parameters import Named, Parameters
from nanguard.backends.torch._protect.settings import read_settings
from nanguard.backends.torch._protect.snapshot import state_tensors
from nanguard.backends.torch._thread import Clipping, thread
from nanguard.core import rules
from nanguard.core.measurements import Fault, Measurements, Role, WeightBaseline, scalar_faults
from nanguard.core.stats import ScanResult

_WIDE = frozenset({torch.float64, torch.complex128})
_FULL_RANGE = _WIDE | {torch.float32, torch.complex64, torch.bfloat16}


@dataclass(slots=True)
class MeasuredStep:
    """The measurements of a step, with what the adapter needs beside them."""

    measurements: Measurements
    passes: list[Pass]
    scale: float = 1.0  # the scaler's
    culprit: Pass | None = None  # the first with a bad loss or gradient


class _Download:
    """Brings scans and scalars from their devices in one transfer.

    Each list that it is given holds host values after `finish`.
    """

    def __init__(self) -> None:
        self._scans: list[list[Any]] = []
        self._scalars: list[list[Any]] = []

    def scans(self, scans: Iterable[Scan]) -> list[ScanResult]:
        self._scans.append(list(scans))
        return self._scans[-1]

    def scalars(self, scalars: Iterable[Scalar]) -> list[float]:
        self._scalars.append(list(scalars))
        return self._scalars[-1]

    def finish(self) -> None:
        scans, scalars = collect(list(chain(*self._scans)), list(chain(*self._scalars)))
        for lists, values in ((self._scans, iter(scans)), (self._scalars, iter(scalars))):
            for each in lists:
                each[:] = islice(values, len(each))


class StepMeter:
    def __init__(self, parameters: Parameters) -> None:
        self._parameters = parameters
        self._baseline = WeightBaseline()
        self._clips_seen = thread.clips

    def measure(
        self,
        optimizer: torch.optim.Optimizer,
        passes: list[Pass],
        stated: list[Scalar],
        buffers: Sequence[Buffers],
        scaler: torch.amp.GradScaler | None,
        verify: bool,
    ) -> MeasuredStep:
        """`stated` are losses that the script has named. `verify` adds the weights."""
        names, tensors = gradients = self._parameters.gradients()
        scan = scan_later(names, tensors)
        clippings = self._clippings(tensors) if self._clips_seen != thread.clips else ()
        suspects, doubtful, rate = read_settings(optimizer)
        limit, narrow = _limits(tensors)
        if len(passes) == 1 and not (buffers or scaler or verify or suspects or doubtful or narrow):
            plain = _plainly_sound(passes[0], stated, scan, clippings, limit, rate)
            if plain is not None:
                return plain

        download = _Download()
        at_step = download.scans([scan])
        delivered = download.scans(each.gradients for each in passes)
        unclipped = download.scans(each.before for each in clippings)
        buffer_scans = download.scans(scan_later(*each.current()) for each in buffers)
        weights = download.scans([scan_later(*self._weights(optimizer))] if verify else [])
        losses = [download.scalars(each.losses) for each in passes]
        stated, settings = download.scalars(stated), download.scalars(suspects.values())
        scaling = download.scalars(_internals.scaler_state(scaler, optimizer) if scaler else [1.0])
        download.finish()

        scale, *overflows = scaling
        fused = getattr(optimizer, "grad_scale", None) is not None  # It unscales for itself.
        now = rules.unscaled(at_step[0], scale if fused else 1.0)
        kept = slice(_first_kept(delivered), None)
        stages = [rules.unscaled(each, scale) for each in delivered[-1:]]
        stages += map(_renamed, unclipped, clippings, repeat(gradients))
        worst = rules.worst_stage([*stages, now])
        faults = [
            *chain(*map(Buffers.faults, buffers, buffer_scans)),
            *chain(*map(self._baseline.dead_weights, weights)),
            *chain(*map(scalar_faults, repeat(Role.RATE), suspects, settings)),
        ]
        clipped = bool(clippings) and worst.norm > limit >= now.norm
        measurements = Measurements(
            _loss(stated, losses[kept]),
            worst,
            faults,
            limit,
            clipped,
            norm_now=now.norm,
            doubtful=doubtful or narrow or rules.is_huge_update(rate, now.norm, limit),
            scaler_overflow=any(overflows),
        )
        culprit = _culprit(passes[kept], delivered[kept], losses[kept])
        return MeasuredStep(measurements, passes[kept], scale, culprit)

    def dead_weights(self, optimizer: torch.optim.Optimizer) -> list[Fault]:
        return self._baseline.dead_weights(scan_tensors(*self._weights(optimizer)))

    def _weights(self, optimizer: torch.optim.Optimizer) -> Named:
        names, weights = self._parameters.weights()
        state_names, state = state_tensors(optimizer, self._parameters)
        return [*names, *state_names], [*weights, *state]

    def _clippings(self, gradients: Sequence[torch.Tensor]) -> list[Clipping]:
        """Calls of our own clip on these gradients since the last update."""
        seen, self._clips_seen = self._clips_seen, thread.clips
        recent = thread.recent_clips[seen - self._clips_seen :] if self._clips_seen > seen else ()
        ids = set(map(id, gradients))
        return [each for each in recent if not ids.isdisjoint(each.ids)]


def _plainly_sound(
    only: Pass,
    stated: list[Scalar],
    now: Scan,
    clippings: Sequence[Clipping],
    limit: float,
    rate: float,
) -> MeasuredStep | None:
    """Measures the usual step on the CPU in few calls, which small models need. Else None."""
    delivered, losses = only.gradients, only.losses + stated
    unclipped = [each.before for each in clippings] if clippings else ()
    for scan in (delivered, now, *unclipped):
        if type(scan) is not ScanResult or not scan.finite or scan.norm > delivered.norm:
            return None
    if len(stated or only.losses) != 1 or rules.is_huge_update(rate, delivered.norm, limit):
        return None
    for loss in losses:
        if type(loss) is not float or not math.isfinite(loss):
            return None
    return MeasuredStep(Measurements(losses[-1], delivered, (), limit, False, now.norm), [only])


def _limits(gradients: Sequence[torch.Tensor]) -> tuple[float, bool]:
    """The largest safe norm, and whether a dtype is too narrow for any norm to be safe."""
    dtypes = {each.dtype for each in gradients}
    limit = rules.norm_limit(bool(dtypes) and dtypes <= _WIDE)
    return limit, not dtypes <= _FULL_RANGE


def _first_kept(delivered: Sequence[ScanResult]) -> int:
    """A NaN survives accumulation. If it is gone, the script has dropped that batch itself."""
    for index in range(len(delivered) - 1, 0, -1):
        if delivered[index].finite and not delivered[index - 1].finite:
            return index
    return 0


def _loss(stated: list[float], by_pass: Sequence[Sequence[float]]) -> float | None:
    """Observed losses take the place of those of the backward passes, unless one is not finite."""
    loss = rules.mean_loss([*stated, *chain(*by_pass)])
    return rules.mean_loss(stated) if stated and math.isfinite(loss or 0.0) else loss


def _culprit(
    passes: Sequence[Pass], scans: Sequence[ScanResult], losses: Sequence[Sequence[float]]
) -> Pass | None:
    for each, scan, values in zip(passes, scans, losses, strict=True):
        if not (scan.finite and math.isfinite(sum(values))):
            return each
    return None


def _renamed(scan: ScanResult, clipping: Clipping, gradients: Named) -> ScanResult:
    """The part of a clip's scan that is this optimizer's, under its names."""
    names = dict(zip(map(id, gradients[1]), gradients[0], strict=True))
    rows = zip(clipping.ids, scan.items(), strict=True)
    ours = {names[key]: stats for key, (_, stats) in rows if key in names}
    return ScanResult(list(ours), list(ours.values()))
