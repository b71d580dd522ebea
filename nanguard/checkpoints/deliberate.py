"""Tells infinities that someone put there from those that a fault left. NaN is never deliberate."""

from __future__ import annotations

import math
import re

from nanguard.checkpoints.tensors import Tensor

# The last word of the name of something that training changes.
_TRAINED = re.compile(
    r"weight|kernel|embedding|gamma|beta|exp_avg|momentum|running_|moving_|gradient|^(w|mu|nu)\d*$"
)
# What starts at infinity: the best score so far, a quantisation observer's range, L-BFGS's records.
_EXTREME = re.compile(
    r"best(_\w+)?$|best_k_models|kth_value|(^|\.)(min|max)_vals?$"
    r"|(decrease|curvature)_error$|opt_state[.\d]*value$"
)


def deliberate_use(tensor: Tensor) -> str | None:
    """What the tensor's infinities look like, in a few words; None if they look like a fault."""
    name = tensor.name.lower()
    last_word = re.split(r"[./]", name.removesuffix(".value"))[-1]
    if tensor.stats.nan or ("mask" not in last_word and _TRAINED.search(last_word)):
        return None
    if _EXTREME.search(name) and _is_untouched(tensor):
        return "a starting value"
    if not tensor.stats.posinf and ("mask" in last_word or _is_additive_mask(tensor)):
        return "a mask"
    return None


def _is_untouched(tensor: Tensor) -> bool:
    return math.prod(tensor.shape) in (tensor.stats.posinf, tensor.stats.neginf)


def _is_additive_mask(tensor: Tensor) -> bool:
    """Zeros and -inf, or any values with exactly a triangle's worth of -inf, as ALiBi has."""
    size, stats = math.prod(tensor.shape), tensor.stats
    if stats.absmax == 0:
        return size > 1
    side = tensor.shape[-1]
    return (
        side > 3
        and tensor.shape[-2:] == (side, side)
        and stats.neginf * 2 * side == size * (side - 1)
    )
