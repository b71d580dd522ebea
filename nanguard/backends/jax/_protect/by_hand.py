"""Under `install`, guards gradients that the script applies outside the call that takes them.

No trace shows that update. But if the next gradients are taken at weights that have moved exactly
against the last ones, and no optimizer has run, they train. Those of a saliency map do not.
"""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from nanguard.backends.jax._compile import markers
from nanguard.backends.jax._leaves import is_deleted
from nanguard.backends.jax._protect.optimizer import ProtectedOptimizer
from nanguard.backends.jax._protect.update import UpdateTag
from nanguard.backends.jax._thread import thread

_MOST_TRIES, _ENOUGH_ELEMENTS = 4, 16


@dataclasses.dataclass
class _Evidence:
    trains: bool = False
    tries: int = 0
    updates_made: int = -1  # by optimizers, when `last` was taken
    last: Sequence[tuple[Any, Any]] = ()  # a few weights, with their gradients
    donated: bool = False


_evidence: weakref.WeakKeyDictionary[ProtectedOptimizer, _Evidence] = weakref.WeakKeyDictionary()


def guard_if_training(
    tag: UpdateTag, weights: Sequence[Any], gradients: Sequence[Any]
) -> list[Any]:
    """The gradients for the script: zero in a bad step, once they are known to train."""
    evidence = _evidence.setdefault(tag.optimizer, _Evidence())
    # NumPy's arrays come from an optimizer such as SciPy's, which handles a NaN itself.
    if not weights or not getattr(weights[0], "is_fully_addressable", False):
        return list(gradients)
    if evidence.updates_made != thread.updates_made:  # An optimizer has taken them, or others.
        evidence.trains, evidence.last = False, ()
    if not evidence.trains and evidence.tries < _MOST_TRIES:
        _weigh(evidence, list(zip(weights, gradients, strict=True)))
    found = list(gradients)
    if evidence.trains:
        firm = dataclasses.replace(tag, tentative=False)
        entered = markers.mark(markers.ENTER, UpdateTag(tag.optimizer, (len(found),)), found)
        found = markers.mark(markers.LEAVE, firm, [*entered, *gradients, *weights])
    evidence.updates_made = thread.updates_made
    return found


def _weigh(evidence: _Evidence, pairs: list[tuple[Any, Any]]) -> None:
    now, size = [], 0
    for pair in sorted(pairs, key=lambda each: np.size(each[0])):
        if size < _ENOUGH_ELEMENTS:
            now.append(pair)
            size += np.size(pair[0])
    last, evidence.last = evidence.last, now
    if any(is_deleted(each) for pair in last for each in pair):
        evidence.donated = True
    elif last and any(old[0] is not new[0] for old, new in zip(last, now, strict=True)):
        before, gradient, after = (
            np.concatenate(
                [np.asarray(jax.device_get(pair[at]), complex).real.ravel() for pair in side]
            )
            for side, at in ((last, 0), (last, 1), (now, 0))
        )
        evidence.tries += 1
        evidence.trains = _follows(after - before, gradient)
    if evidence.trains or evidence.tries >= _MOST_TRIES:
        evidence.last = ()
    elif evidence.donated:
        evidence.last = jax.tree.map(jax.numpy.copy, now)


def _follows(change: np.ndarray, gradient: np.ndarray) -> bool:
    """Whether this is a first step of descent or ascent, or of Adam, which goes by the signs."""

    def cosine(direction: np.ndarray) -> float:
        with np.errstate(all="ignore"):
            return change @ direction / np.linalg.norm(change) / np.linalg.norm(direction)

    # Few numbers line up by chance, and one always does.
    least = 0.98 if change.size >= 8 else 0.99999
    return change.size > 1 and (abs(cosine(gradient)) > least or -cosine(np.sign(gradient)) > least)
