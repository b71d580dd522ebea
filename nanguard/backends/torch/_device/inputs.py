"""Tells whether a step's inputs outlast it, as they must if it is to be explained a step later."""

from __future__ import annotations

import weakref

import torch

from nanguard.backends.torch import _internals
from nanguard.backends.torch._explain.flight import kinds
from nanguard.backends.torch._explain.replay.plan import Plan
from nanguard.backends.torch._explain.update import StepLog


class Inputs:
    """Some scripts copy each batch into the same tensor."""

    def __init__(self) -> None:
        self.last: bool | None = None  # whether they outlast it; None until that has been seen
        self._versions: list[tuple[weakref.ref[torch.Tensor], int]] | None = None

    def note(self, log: StepLog) -> None:
        """Call at an update."""
        passes = [each for each in log.entries if each.kind == kinds.BACKWARD]
        outside = Plan(log.entries, passes, log.since).outside
        tensors = [each.array() for each in outside if not each.facts.tracked]
        self._versions = [(weakref.ref(t), _internals.version(t)) for t in tensors if t is not None]

    def compare(self) -> None:
        """Call at the next."""
        if self._versions is not None:
            noted, self._versions = self._versions, None
            alive = [(t, version) for reference, version in noted if (t := reference()) is not None]
            self.last = all(_internals.version(tensor) == version for tensor, version in alive)
