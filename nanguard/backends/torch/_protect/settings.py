"""Checks an optimizer's learning rate and its like."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterator
from typing import Any

import torch

from nanguard.core.rules import is_safe_epsilon

# Inf in another setting may be meant, as in `max_grad_norm=inf`.
_CHECKED = ("lr", "weight_decay", "momentum", "alpha", "rho", "eps", "betas")


def read_settings(optimizer: torch.optim.Optimizer) -> tuple[dict[str, Any], bool, float]:
    """The settings that are not finite or are still on a device, by name; whether an epsilon is
    too small to trust; and the largest learning rate."""
    suspects: dict[str, Any] = {}
    doubtful, rate = False, 0.0
    for number, group in enumerate(optimizer.param_groups):
        if _plainly_sound(group):
            if group["lr"] > rate:
                rate = group["lr"]
            continue
        for key, value in _numbers_in(group):
            if isinstance(value, torch.Tensor) or not math.isfinite(value):
                alone = len(optimizer.param_groups) == 1
                suspects[key if alone else f"{key} of group {number}"] = value
            elif key == "eps":
                doubtful = doubtful or not is_safe_epsilon(value)
            elif key == "lr":
                rate = max(rate, abs(value))
    return suspects, doubtful, rate


def _plainly_sound(group: dict[str, Any]) -> bool:
    """The usual case, at a fifth of the cost: a sum of numbers is finite only if each is."""
    total, eps = group.get("lr"), group.get("eps", 1.0)
    if type(total) is not float:
        return False
    try:
        total += eps + group.get("weight_decay", 0.0) + group.get("momentum", 0.0)
        total += group.get("alpha", 0.0) + group.get("rho", 0.0)
        for beta in group.get("betas", ()):
            total += beta
    except TypeError:
        return False
    return type(total) is float and math.isfinite(total) and is_safe_epsilon(eps)


def _numbers_in(group: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for key in _CHECKED:
        setting: Any = group.get(key)
        for value in setting if type(setting) in (tuple, list) else (setting,):
            if isinstance(value, torch.Tensor):
                yield key, value.sum().item() if value.is_cpu else value.sum()
            elif isinstance(value, numbers.Real):
                yield key, value
