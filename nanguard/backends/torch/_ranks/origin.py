"""Scans this rank's gradients before they are averaged, to tell where a fault arose."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from nanguard.backends.torch import _internals
from nanguard.backends.torch._arrays.deferred import Scan, scan_later
from nanguard.backends.torch._arrays.device import Detail
from nanguard.guard.step import replaying

_SAMPLES = 4


class OwnGradients:
    """Each must be read in a hook of its own, which on a GPU is a launch for each.

    So there, only a few are read after the first pass. A NaN flows on to the gradients that are
    computed later, and the last of all is among those few.

    With `on_arrival`, a gradient is read before it is added to `.grad`, from where DeepSpeed takes
    it at once.
    """

    def __init__(self, tensors: Sequence[torch.Tensor], on_arrival: bool = False) -> None:
        self._on_arrival = on_arrival
        self.wanted = True  # for the coming pass
        self.sampled = False
        self._may_sample = True
        self._scans: list[Scan] = []
        self._order: list[int] = []
        self._handles: dict[int, Any] = {}
        self._tensors = list(map(weakref.ref, tensors))
        self._hook_all()
        weakref.finalize(self, _remove, self._handles).atexit = False

    def take(self) -> list[Scan] | None:
        """The scans of the pass that has ended, or None if it has delivered no gradient."""
        scans, order, self._scans, self._order = self._scans, self._order, [], []
        first = self._tensors[order[0]]() if order else None
        if first is not None and not first.is_cpu and self._may_sample and not self.sampled:
            once = list(dict.fromkeys(order))
            kept = once[:: -math.ceil(len(once) / _SAMPLES)]
            self.sampled = len(kept) < len(once)
            for index in self._handles.keys() - kept if self.sampled else ():
                self._handles.pop(index).remove()
        return scans if order else None

    def read_all(self) -> None:
        """From now on, since the few have missed a fault."""
        self.sampled = self._may_sample = False
        self._hook_all()

    def _hook_all(self) -> None:
        for index, tensor in enumerate(each() for each in self._tensors):
            if tensor is None or index in self._handles or hasattr(tensor, "to_local"):
                continue
            if tensor.requires_grad and tensor.is_leaf and not torch.nn.parameter.is_lazy(tensor):
                hook = functools.partial(_on_gradient, weakref.ref(self), index)
                if self._on_arrival:
                    self._handles[index] = tensor.register_hook(hook)
                else:
                    self._handles[index] = tensor.register_post_accumulate_grad_hook(hook)


def _on_gradient(reference: weakref.ref[OwnGradients], index: int, given: torch.Tensor) -> None:
    own = reference()
    if own is None or replaying():
        return
    gradient = given if own._on_arrival else given.grad
    if gradient is not None:
        own._order.append(index)
        if own.wanted or gradient.is_cpu:
            with _internals.unrecorded():
                own._scans.append(scan_later([""], [gradient], Detail.NORM))


def _remove(handles: dict[int, Any]) -> None:
    while handles:
        handles.popitem()[1].remove()
