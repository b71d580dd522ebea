"""Measures one attempted update, for one host sync."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from nanguard.backends.torch import _clip, _internals
from nanguard.backends.torch._arrays import scan_tensors
from nanguard.backends.torch._buffers import Buffers
from nanguard.backends.torch._deferred_scan import collect, scan_later
from nanguard.backends.torch._intake import Pass, Scalar
from nanguard.backends.torch._parameters import Named, Parameters
from nanguard.backends.torch._snapshot import state_tensors
from nanguard.core.decision import FLOAT32_LIMIT, FLOAT64_LIMIT
from nanguard.core.evidence import Evidence, Fault, Role, dead_weights, scalar_faults
from nanguard.core.stats import ScanResult, Stats

# Inf in another setting may be meant, as in `max_grad_norm=inf`.
_FINITE_SETTINGS = frozenset({"lr", "weight_decay", "momentum", "eps", "betas", "alpha", "rho"})
# A scaler halves its scale to find one that fits. If this does not, none will.
_COLLAPSED_SCALE = 2.0**-8
_WIDE = (torch.float64, torch.complex128)
_FULL_RANGE = (*_WIDE, torch.float32, torch.complex64, torch.bfloat16)
# An update is safe while its size stays this far below the limit and epsilon above this.
_MARGIN, _SMALLEST_EPS = 1e-3, 1e-30


@dataclass(slots=True)
class Measurement:
    evidence: Evidence
    passes: list[Pass]
    norm_now: float  # of the gradients as the optimizer would get them
    doubtful: bool  # sound gradients do not prove this update safe
    overflowed: bool = False  # a loss scaler will skip the update
    scale: float = 1.0  # the scaler's
    culprits: list[Pass] = field(default_factory=list)


class Gauge:
    def __init__(self, parameters: Parameters, buffers: Sequence[Buffers]) -> None:
        self._parameters = parameters
        self._buffers = buffers
        self._weights_at_start: ScanResult | None = None
        self._clips_seen = _clip.thread.serial

    def measure(
        self,
        optimizer: torch.optim.Optimizer,
        passes: list[Pass],
        stated: Sequence[Scalar],
        scaler: torch.amp.GradScaler | None,
        verify: bool,
    ) -> Measurement:
        """`stated` are losses that the script has named. `verify` adds the weights."""
        gradients = self._parameters.gradients()
        clippings = self._clippings(gradients)
        buffers = [each for each in self._buffers if each.present]
        weights = [scan_later(*self._weights(optimizer))] if verify else []
        settings, doubtful, rate = _read_settings(optimizer)
        scaling = [] if scaler is None else _scaler_figures(scaler, optimizer)
        scans, numbers = _collect_groups(
            [
                [scan_later(*gradients)],
                [each.gradients for each in passes],
                [each.before for each in clippings],
                [scan_later(*each.current()) for each in buffers],
                weights,
            ],
            [stated, list(settings.values()), scaling, *(each.losses for each in passes)],
        )
        (now,), delivered, unclipped, buffer_scans, weights = scans
        stated, values, scaling, *losses = numbers

        scale, overflowed = (scaling[0], any(scaling[1:])) if scaling else (1.0, False)
        if scaler is not None and getattr(optimizer, "grad_scale", None) is not None:
            now = _divided(now, scale)  # A fused optimizer unscales for itself.
        first = _first_kept(delivered)
        stages = [_divided(delivered[-1], scale)] if delivered else []
        stages += [_renamed(*pair, gradients) for pair in zip(unclipped, clippings, strict=True)]
        limit, narrow = _limits(gradients[1])
        worst = _worst([*stages, now])
        evidence = Evidence(_loss(stated, losses[first:]), worst, limit=limit)
        evidence.clipped = bool(clippings) and worst.norm > limit >= now.norm
        evidence.faults = faults = []
        for name, value in zip(settings, values, strict=True):
            faults += scalar_faults(Role.RATE, name, value)
        for each, scan in zip(buffers, buffer_scans, strict=True):
            faults += each.faults(scan)
        if verify:
            faults += self._dead(weights[0])

        doubtful = doubtful or narrow or max(rate, 1.0) * max(now.norm, 1.0) > limit * _MARGIN
        measurement = Measurement(evidence, passes[first:], now.norm, doubtful, overflowed, scale)
        if not (worst.finite and math.isfinite(evidence.loss or 0.0)):
            measurement.culprits = _culprits(passes[first:], delivered[first:], losses[first:])
        return measurement

    def dead_weights(self, optimizer: torch.optim.Optimizer) -> list[Fault]:
        return self._dead(scan_tensors(*self._weights(optimizer)))

    def _dead(self, now: ScanResult) -> list[Fault]:
        if self._weights_at_start is None:
            self._weights_at_start = now
        return dead_weights(now, self._weights_at_start)

    def _weights(self, optimizer: torch.optim.Optimizer) -> Named:
        names, weights = self._parameters.weights()
        state_names, state = state_tensors(optimizer, self._parameters)
        return [*names, *state_names], [*weights, *state]

    def _clippings(self, gradients: Named) -> list[_clip.Clipping]:
        """Calls of our own clip on these gradients since the last update."""
        seen, self._clips_seen = self._clips_seen, _clip.thread.serial
        if seen == self._clips_seen:
            return []
        ids = set(map(id, gradients[1]))
        recent = _clip.thread.recent
        return [each for each in recent if each.serial > seen and not ids.isdisjoint(each.ids)]


def allow_for_scaler(measurement: Measurement) -> None:
    """A scaler's overflow is excused if nothing else is wrong and its scale can still fall."""
    evidence = measurement.evidence
    if measurement.overflowed and not evidence.faults and math.isfinite(evidence.loss or 0.0):
        if measurement.scale > _COLLAPSED_SCALE:
            evidence.excused = True
        else:
            evidence.faults = [Fault(Role.SCALE, "loss scale", Stats(absmax=measurement.scale))]


def _collect_groups(
    scans: Sequence[Sequence[Any]], scalars: Sequence[Sequence[Scalar]]
) -> tuple[list[Any], list[Any]]:
    found, numbers = collect(
        [each for group in scans for each in group], [each for group in scalars for each in group]
    )
    return _regroup(found, scans), _regroup(numbers, scalars)


def _regroup(items: list[Any], like: Sequence[Sequence[Any]]) -> list[list[Any]]:
    groups, start = [], 0
    for group in like:
        groups.append(items[start : start + len(group)])
        start += len(group)
    return groups


def _read_settings(optimizer: torch.optim.Optimizer) -> tuple[dict[str, Scalar], bool, float]:
    """The settings to check, whether any invites a bad update, and the largest learning rate."""
    suspects: dict[str, Scalar] = {}
    doubtful, rate = False, 0.0
    for number, group in enumerate(optimizer.param_groups):
        for key in _FINITE_SETTINGS.intersection(group):
            setting = group[key]
            for value in setting if type(setting) in (tuple, list) else (setting,):
                if isinstance(value, torch.Tensor):
                    if value.numel() == 1 and not value.is_cpu:
                        suspects[_setting_name(optimizer, number, key)] = value
                        continue
                    value = value.sum().item()
                if not isinstance(value, float | int):
                    continue
                if not math.isfinite(value):
                    suspects[_setting_name(optimizer, number, key)] = value
                elif key == "eps":
                    doubtful = doubtful or value < _SMALLEST_EPS
                elif key == "lr":
                    rate = max(rate, abs(value))
    return suspects, doubtful, rate


def _setting_name(optimizer: torch.optim.Optimizer, number: int, key: str) -> str:
    return key if len(optimizer.param_groups) == 1 else f"{key} of group {number}"


def _scaler_figures(
    scaler: torch.amp.GradScaler, optimizer: torch.optim.Optimizer
) -> list[torch.Tensor]:
    return [_internals.loss_scale(scaler), *_internals.overflow_flags(scaler, optimizer)]


def _limits(gradients: Sequence[torch.Tensor]) -> tuple[float, bool]:
    """The largest safe norm, and whether a dtype is too narrow for any norm to be safe."""
    dtypes = {each.dtype for each in gradients}
    limit = FLOAT64_LIMIT if dtypes and dtypes.issubset(_WIDE) else FLOAT32_LIMIT
    return limit, not dtypes.issubset(_FULL_RANGE)


def _first_kept(delivered: Sequence[ScanResult]) -> int:
    """A NaN survives accumulation. If it is gone, the script has dropped that batch itself."""
    for index in range(len(delivered) - 1, 0, -1):
        if delivered[index].finite and not delivered[index - 1].finite:
            return index
    return 0


def _loss(stated: Sequence[float], by_pass: Sequence[Sequence[float]]) -> float | None:
    seen = [value for losses in by_pass for value in losses]
    for value in (*stated, *seen):
        if not math.isfinite(value):
            return value
    values = stated or seen
    return sum(value / len(values) for value in values) if values else None


def _worst(stages: Sequence[ScanResult]) -> ScanResult:
    """The earliest stage with a NaN or Inf, or else the one with the largest norm."""
    worst = stages[0]
    for stage in stages:
        if not stage.finite:
            return stage
        if stage.norm > worst.norm:
            worst = stage
    return worst


def _culprits(
    passes: Sequence[Pass], scans: Sequence[ScanResult], losses: Sequence[Sequence[float]]
) -> list[Pass]:
    rows = zip(passes, scans, losses, strict=True)
    return [each for each, scan, loss in rows if not (scan.finite and math.isfinite(sum(loss)))][:1]


def _divided(scan: ScanResult, scale: float) -> ScanResult:
    if scale == 1.0 or not 0 < scale < math.inf:
        return scan
    items = scan.items()
    rows = [(*stats[:3], stats.absmax / scale, stats.norm / scale) for _, stats in items]
    return ScanResult([name for name, _ in items], rows)


def _renamed(scan: ScanResult, clipping: _clip.Clipping, gradients: Named) -> ScanResult:
    """The part of a clip's scan that is this optimizer's, under its names."""
    names = dict(zip(map(id, gradients[1]), gradients[0], strict=True))
    rows = zip(clipping.ids, scan.items(), strict=True)
    ours = {names[key]: stats for key, (_, stats) in rows if key in names}
    return ScanResult(list(ours), list(ours.values()))
