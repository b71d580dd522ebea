"""Proves that an update of float16 weights stays in range, so that it needs no copy for undoing.

The bounds hold for CUDA's kernels of SGD and Adam, which compute in float32 and store float16.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from nanguard.backends.torch import _internals
from nanguard.backends.torch._arrays.values import local

_LARGEST = 60_000.0  # float16 ends at 65,504, and rounding needs some room
_SMALLEST = 1e-7  # and below this it rounds to 0, or nearly
_STATE: dict[type, tuple[str, ...]] = {
    torch.optim.SGD: ("momentum_buffer",),
    torch.optim.Adam: ("exp_avg", "exp_avg_sq"),
    torch.optim.AdamW: ("exp_avg", "exp_avg_sq"),
}
_WIDER = (torch.float32, torch.bfloat16, torch.float64)


def largest_values(optimizer: torch.optim.Optimizer) -> list[torch.Tensor | float]:
    """The absmax of the float16 weights and of each kind of their state, still on the device.

    It is empty where no bound is known.
    """
    keys = _STATE.get(type(optimizer))
    trained = [p for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
    weights = [each for each in trained if each.dtype not in _WIDER]
    kinds = {(each.dtype, each.device, each.grad.layout) for each in weights}
    if keys is None or not weights or not weights[0].is_cuda:
        return []
    if kinds != {(torch.float16, weights[0].device, torch.strided)}:
        return []
    states = [optimizer.state.get(each, {}) for each in weights]
    columns = [weights, *([state.get(key) for state in states] for key in keys)]
    with torch.no_grad():
        columns = [[v for t in c if t is not None and (v := local(t)).numel()] for c in columns]
        if not columns[0]:
            return [0.0] * len(columns)
        sizes = torch.stack(_internals.norm_all([t for c in columns for t in c], math.inf))
        parts = sizes.float().split(list(map(len, columns)))
        return [part.amax() if len(part) else 0.0 for part in parts]


def is_safe(groups: Sequence[dict[str, Any]], largest: Sequence[float], gradient: float) -> bool:
    """Takes the values of `largest_values`, and a bound on the gradients' elements."""
    if not largest or not math.isfinite(sum(largest)):
        return False
    bounds = _sgd if len(largest) == 2 else _adam
    for group in groups:
        settings = [group["lr"], group["weight_decay"], *group.get("betas", ())]
        if any(isinstance(each, torch.Tensor) for each in settings):
            return False  # Reading one would take a sync.
        decayed = gradient + abs(group["weight_decay"]) * largest[0]
        if not all(each < _LARGEST for each in (decayed, *bounds(group, decayed, *largest))):
            return False
    return True


def _sgd(group: dict[str, Any], gradient: float, weight: float, buffer: float) -> list[float]:
    momentum = abs(group["momentum"])
    buffer = momentum * buffer + gradient * max(1.0, abs(1 - group["dampening"]))
    direction = max(buffer, gradient + momentum * buffer)  # The second is Nesterov's.
    return [direction, weight + abs(group["lr"]) * direction]


def _adam(
    group: dict[str, Any], gradient: float, weight: float, mean: float, square: float
) -> list[float]:
    (beta1, beta2), rate, epsilon = group["betas"], abs(group["lr"]), group["eps"] / 2
    step_size = rate / (1 - beta1)  # at its largest, in the first step
    # Only the fused kernel adds epsilon before the denominator is rounded.
    if not group["eps"] >= (1e-18 if group.get("fused") else _SMALLEST) or step_size > 1:
        return [math.inf]
    # A gradient is divided by its own size, unless its square is lost. So may the old mean's be.
    lost = min(gradient, math.sqrt(_SMALLEST / (1 - beta2)))
    direction = (beta1 * mean + (1 - beta1) * lost) / epsilon + 2 / math.sqrt(1 - beta2)
    weight *= 1 + rate * abs(group["weight_decay"])
    return [beta2 * square + (1 - beta2) * gradient * gradient, weight + step_size * direction]
