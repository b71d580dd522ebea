"""Reduces the measurements of a step to a few numbers on the device, without a host sync."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from nanguard.backends.torch._arrays.deferred import Pending, Scan
from nanguard.backends.torch._arrays.device import join


class Summary(NamedTuple):
    """Tensors without axes."""

    norm: torch.Tensor  # the largest that the gradients have had; NaN or Inf if anything is bad
    norm_now: torch.Tensor  # as the optimizer would get them
    beside: torch.Tensor | None  # NaN if anything but the gradients is bad, and else 0


class Unsummarised(Exception):
    """Part of the step is not on that device, or is already known to be bad."""


def summarise(
    stages: Sequence[tuple[Scan, Any]],
    others: Sequence[Any],
    masks: Sequence[Scan],
    overflows: Sequence[torch.Tensor],
) -> Summary:
    """Raises `Unsummarised` if the device alone cannot tell whether the step is sound.

    Args:
        stages: scans of the gradients, the present one last, each with its loss scale or None.
        others: scans and scalars that must be finite.
        masks: scans that must hold no NaN.
        overflows: a loss scaler's flags.
    """
    now = stages[-1][0]
    if not isinstance(now, Pending) or any(_on_host(scan)[4] for scan, _ in stages):
        raise Unsummarised
    device = now.reductions[0].numbers.device
    norms = []
    for scan, scale in stages:
        if parts := _norms(scan, device):
            norm = functools.reduce(torch.hypot, [each.double() for each in parts])
            norms.append(norm if scale is None else norm / scale)
    finite = [each for other in others for each in _values(other, device)]
    finite += [each.clamp(max=0) for scan in masks for each in _norms(scan, device)]
    largest, beside = functools.reduce(torch.maximum, norms), None
    if finite:
        finite.sort(key=lambda each: str(each.dtype))
        beside = join([each.reshape(1) for each in finite]).mul_(0).sum()
        largest = largest + beside
    for (flag,) in (_values(each, device) for each in overflows):
        largest = largest.masked_fill(flag.reshape(()).bool(), math.inf)
    return Summary(largest, norms[-1], beside)


def _values(given: Any, device: torch.device) -> list[torch.Tensor]:
    if isinstance(given, torch.Tensor):
        if given.device != device:
            raise Unsummarised
        return [given]
    if isinstance(given, float | int):
        if not math.isfinite(given):
            raise Unsummarised
        return []
    return _norms(given, device)


def _norms(scan: Scan, device: torch.device) -> list[torch.Tensor]:
    reductions = scan.reductions if isinstance(scan, Pending) else []
    if any(_on_host(scan)[:3]) or any(each.numbers.device != device for each in reductions):
        raise Unsummarised
    return [each.plain_norm() for each in reductions]


def _on_host(scan: Scan) -> tuple[float, ...]:
    if isinstance(scan, Pending):
        return scan.on_host
    return scan.nan, scan.posinf, scan.neginf, scan.absmax, scan.norm
