"""Clipping by a norm that cannot overflow."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import _dynet
import numpy as np

from nanguard.backends.dynet._protect.parameters import access, handles_of
from nanguard.core.rules import clip_factor
from nanguard.core.scan import scan_arrays

_PARAMETERS = (_dynet.Parameters, _dynet.LookupParameters)

# By what each parameter's gradient has been scaled since its last guarded update.
factors: dict[Hashable, float] = {}


def clip_by_global_norm(grads: Any, max_norm: float) -> tuple[Any, float]:
    """Scales gradients so that their joint norm is at most `max_norm`. Returns (clipped, norm).

    `grads` is a `ParameterCollection` or some parameters, whose gradients are clipped in place, or
    a list or dict of NumPy arrays, which are copied. The norm is from before the clip and covers
    the finite elements: NaN and Inf stay where they are, for the guard to find.
    """
    if isinstance(grads, _dynet.ParameterCollection):
        return grads, _clip_in_place(handles_of(grads), max_norm)
    if isinstance(grads, Mapping):
        clipped, norm = clip_by_global_norm(list(grads.values()), max_norm)
        return dict(zip(grads, clipped, strict=True)), norm
    if isinstance(grads, (_dynet.Expression, np.ndarray)) or not isinstance(grads, Iterable):
        clipped, norm = clip_by_global_norm([grads], max_norm)
        return clipped[0], norm
    given = list(grads)
    if all(isinstance(each, _PARAMETERS) for each in given):
        return given, _clip_in_place(given, max_norm)
    if not all(isinstance(each, np.ndarray | np.floating) for each in given):
        kinds = ", ".join(sorted({type(each).__name__ for each in given}))
        raise TypeError(
            f"expected a ParameterCollection, DyNet parameters or NumPy arrays, not {kinds}"
        )
    return _clip_arrays([np.asarray(each) for each in given], max_norm)


def _clip_in_place(handles: list[Any], max_norm: float) -> float:
    distinct = dict(zip(access(handles).keys, handles, strict=True))
    parameters = access(list(distinct.values()))
    before = parameters.scan_gradients()
    factor = clip_factor(before, max_norm)
    if factor < 1.0:
        parameters.scale_gradients(factor)
        factors.update(dict.fromkeys(distinct, factor))
    return before.norm


def _clip_arrays(arrays: list[np.ndarray], max_norm: float) -> tuple[list[np.ndarray], float]:
    before = scan_arrays([str(index) for index in range(len(arrays))], arrays)
    factor = clip_factor(before, max_norm)
    scaled = [np.multiply(each, factor, dtype=np.float64).astype(each.dtype) for each in arrays]
    return scaled, before.norm
