"""Recognises weights that are new tensors at each step, as in `w = (w - lr * g).detach()`.

Samplers, line searches and saliency maps also differentiate new tensors of the same shapes, and
need their NaN. So the evidence must be strict: the tensors have moved as an optimizer moves them
at its first step, in proportion to the gradient or, like Adam, by its sign.
"""

from __future__ import annotations

import enum
import sys
from collections.abc import Sequence
from types import FrameType
from typing import NamedTuple

import torch

from nanguard.backends.torch._protect.by_hand.candidates import are_finite, sample
from nanguard.backends.torch._protect.snapshot import copies_of, load
from nanguard.core.sites import current_site, is_user_file

Shapes = tuple[torch.Size, ...]

_MOST_REMEMBERED = 8
_PARALLEL = 1 - 1e-6  # as a cosine
_FEWEST_SIGNS, _SAME_SIGN = 32, 0.95


class Verdict(enum.Enum):
    UNRELATED = enum.auto()
    TRAINED = enum.auto()
    RESTORED = enum.auto()  # trained, with a bad first gradient whose update has been undone


class _Pass(NamedTuple):
    values: torch.Tensor  # some of each tensor's, in one vector
    gradients: torch.Tensor
    copies: list[torch.Tensor]  # of the whole tensors, if this first pass may ruin them


class Successors:
    def __init__(self) -> None:
        self._last: dict[Shapes, _Pass] = {}

    def judge(self, tensors: Sequence[torch.Tensor], gradients: Sequence[torch.Tensor]) -> Verdict:
        """Takes all that a pass has differentiated, if no pass before has seen any of it."""
        if any(each.layout != torch.strided for each in gradients) or not is_the_scripts_loop():
            return Verdict.UNRELATED
        before = self._last.pop(shapes_of(tensors), None)
        values, slopes = (torch.cat(list(map(sample, each))) for each in (tensors, gradients))
        if before is not None and before.values.shape == values.shape:
            if before.copies and torch.equal(values.isfinite(), before.gradients.isfinite()):
                if not are_finite(tensors):
                    load(list(zip(tensors, before.copies, strict=True)))
                    return Verdict.RESTORED
            elif _is_an_update(values - before.values, before.gradients):
                return Verdict.TRAINED
        at_risk = before is None and not are_finite(gradients) and are_finite(tensors)
        copies = [each for _, each in copies_of(tensors, "cpu")] if at_risk else []
        self._last = dict(list(self._last.items())[1 - _MOST_REMEMBERED :])
        self._last[shapes_of(tensors)] = _Pass(values, slopes, copies)
        return Verdict.UNRELATED


def shapes_of(tensors: Sequence[torch.Tensor]) -> Shapes:
    return tuple(each.shape for each in tensors)


def _is_an_update(move: torch.Tensor, gradient: torch.Tensor) -> bool:
    # A point that moves along a grid or a diagonal has equal elements, and so has its gradient.
    if not (move.isfinite().all() and gradient.isfinite().all()) or len(gradient.unique()) < 2:
        return False
    if abs(torch.cosine_similarity(move, gradient, 0, 1e-30).item()) > _PARALLEL:
        return True
    signs = (move * gradient).sign()
    count = signs.count_nonzero().item()
    return count >= _FEWEST_SIGNS and (1 + abs(signs.sum().item()) / count) / 2 >= _SAME_SIGN


def is_the_scripts_loop() -> bool:
    """A library's solver starts along the gradient too, and would take a zero for convergence."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if str(frame.f_globals.get("__name__")).startswith("scipy."):
            return False
        frame = frame.f_back
    site = current_site()
    return site is not None and site.inside is None and is_user_file(site.file)
