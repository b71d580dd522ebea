"""Tells infinities that someone put there from those that a fault left. NaN is never deliberate."""

from __future__ import annotations

import math
import re

from nanguard.checkpoints.tensors import Tensor

# The last word of the name of something that training changes.
_TRAINED = re.compile(
    r"weight|kernel|embedding|gamma|beta|exp_avg|momentum|running_|moving_|gradient|^(w|mu|nu)\d*$"
)
# A bias is trained too, and often starts as zeros. But GPT's causal mask goes by that name.
_BIAS = re.compile(r"bias|offset|intercept|(^|_)b\d*($|_)")
_MASK = re.compile(r"masks?(_?(\d+|value|cache|buffer))?$|^masked_bias$")
# What starts at infinity: the best score so far, a quantisation observer's range, L-BFGS's records.
_EXTREME = re.compile(
    r"best(_\w+)?$|best_k_models|kth_value|(^|\.)(min|max)_vals?$"
    r"|(decrease|curvature)_error$|opt_state[.\d]*value$"
)


def deliberate_use(tensor: Tensor) -> str | None:
    """What the tensor's infinities look like, in a few words; None if they look like a fault."""
    name = tensor.name.lower()
    last_word = re.split(r"[./]", re.sub(r"(\.value|:\d+)$", "", name))[-1]
    stats = tensor.stats
    if stats.nan:
        return None
    if _MASK.search(last_word) and not stats.posinf:
        return "a mask"
    if _TRAINED.search(last_word):
        return None
    if _BIAS.search(last_word):
        return "a mask" if _is_causal(tensor) else None
    if _EXTREME.search(name) and _is_untouched(tensor):
        return "a starting value"
    return "a mask" if _is_causal(tensor) or _is_additive_mask(tensor) else None


def _is_untouched(tensor: Tensor) -> bool:
    return math.prod(tensor.shape) in (tensor.stats.posinf, tensor.stats.neginf)


def _side(tensor: Tensor) -> int:
    """The side of a square, or of a stack of squares, that has no +inf; otherwise 0."""
    is_square = len(tensor.shape) > 1 and tensor.shape[-1] == tensor.shape[-2]
    return tensor.shape[-1] if is_square and not tensor.stats.posinf else 0


def _is_additive_mask(tensor: Tensor) -> bool:
    """A square of zeros and -inf. A mask that hid everything would be of no use."""
    return _side(tensor) > 1 and tensor.stats.absmax == 0 and not _is_untouched(tensor)


def _is_causal(tensor: Tensor) -> bool:
    """A square with exactly a triangle's worth of -inf. The rest may be any, as in ALiBi."""
    side = _side(tensor)
    fits = tensor.stats.neginf * 2 * side == math.prod(tensor.shape) * (side - 1)
    return fits and (side > 3 or (side > 1 and tensor.stats.absmax == 0))
