"""Finds again the tensors that left a module other than as its result, as through a hook."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from nanguard.backends.torch import _internals
from nanguard.backends.torch._explain.ops.call import tensors_in
from nanguard.guard.replay.log import Outside


class Strays(TorchFunctionMode):
    """The log has held each such tensor. A replayed one with the same values is its twin."""

    def __init__(self, wanted: Iterable[Outside]) -> None:
        self._wanted = [(each, each.array()) for each in wanted]
        self._candidates: dict[Outside, list[torch.Tensor]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not _internals.inside_transform():
            self.consider(tensors_in(result))
        return result

    def consider(self, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in tensors:
            for outside, real in self._wanted:
                if _are_alike(real, tensor):
                    self._candidates.setdefault(outside, []).append(tensor)

    def twins(self) -> dict[Outside, torch.Tensor]:
        """NaN makes many tensors alike. The last that the same operation has made is taken."""
        found = {}
        for outside, real in self._wanted:
            candidates = self._candidates.get(outside, [])
            fitting = [it for it in candidates if it.requires_grad == real.requires_grad]
            exact = [it for it in fitting if _maker(it) == _maker(real)]
            if fitting:
                found[outside] = (exact or fitting)[-1]
        return found


def _maker(tensor: torch.Tensor) -> Any:
    return tensor.grad_fn and (tensor.grad_fn.name(), tensor.output_nr)


def _are_alike(real: torch.Tensor, other: torch.Tensor) -> bool:
    if other is real or other.is_nested or other.layout is not torch.strided:
        return False
    if (real.dtype, real.device, real.shape) != (other.dtype, other.device, other.shape):
        return False
    # Compiled code and atomic additions round differently each time.
    tolerance = 64 * torch.finfo(real.dtype).eps if real.is_floating_point() else 0
    with _internals.unrecorded(), torch.no_grad():
        return bool(torch.allclose(real, other, tolerance, tolerance**2, equal_nan=True))
