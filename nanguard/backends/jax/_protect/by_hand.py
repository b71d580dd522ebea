"""Under `install`, guards gradients that the script applies outside the call that takes them.

No trace shows that update. But if the next gradients are taken at weights that have moved exactly
against the last ones, and no optimizer has run, they train. Those of a saliency map do not.
Gradients that are bad before this is known go out as they are. If the next weights then hold their
NaN, they train too, and those weights get their old values back.
"""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from nanguard.backends.jax import _versions
from nanguard.backends.jax._compile import markers
from nanguard.backends.jax._leaves import is_deleted
from nanguard.backends.jax._protect.optimizer import ProtectedOptimizer
from nanguard.backends.jax._protect.update import UpdateTag
from nanguard.backends.jax._thread import GradientCall, thread
from nanguard.core.scan import scan

_MOST_TRIES, _ENOUGH_ELEMENTS = 4, 16
_MOST_SCANS = 16  # Each waits for the device.


class _Call(NamedTuple):
    weights: Sequence[Any]
    gradients: Sequence[Any]
    calls: Sequence[GradientCall]


@dataclasses.dataclass
class _Evidence:
    trains: bool = False
    tries: int = 0
    updates_made: int = -1  # by optimizers, when `last` was taken
    last: Sequence[tuple[Any, Any]] = ()  # a few weights, with their gradients
    donated: bool = False
    scans: int = 0


_evidence: weakref.WeakKeyDictionary[ProtectedOptimizer, _Evidence] = weakref.WeakKeyDictionary()


def guard_if_training(
    tag: UpdateTag, weights: Sequence[Any], gradients: Sequence[Any]
) -> list[Any]:
    """The gradients for the script: zero in a bad step, once they are known to train."""
    evidence = _evidence.setdefault(tag.optimizer, _Evidence())
    found = list(gradients)
    if not weights or not getattr(gradients[0], "is_fully_addressable", False):
        return found
    if evidence.updates_made != thread.updates_made:  # An optimizer has taken them, or others.
        evidence.trains, evidence.last = False, ()
    # NumPy's arrays are first weights, or those of an optimizer such as SciPy's, which handles NaN.
    on_device = isinstance(weights[0], jax.Array)
    kept = thread.unguarded_gradients.pop(tag.optimizer, None)
    evidence.scans += kept is not None
    bad = kept if kept is not None and _is_bad(kept) else None
    if bad is not None and bad.weights[0] is weights[0]:  # They are being accumulated.
        thread.unguarded_gradients[tag.optimizer] = bad
    elif bad is not None and on_device and _has_spoiled(bad, weights):
        evidence.trains, evidence.last = True, ()
        return _take_back(tag, bad, weights)
    if on_device and not evidence.trains and evidence.tries < _MOST_TRIES:
        _weigh(evidence, list(zip(weights, gradients, strict=True)))
    evidence.updates_made = thread.updates_made
    if evidence.trains and on_device:
        return _guarded(tag, weights, gradients)
    if evidence.scans < _MOST_SCANS:
        call = _Call(weights, gradients, list(thread.gradient_calls)[-1:])
        thread.unguarded_gradients.setdefault(tag.optimizer, call)
    return found


def _is_bad(call: _Call) -> bool:
    """Whether the gradients are not finite, although the weights were."""
    if any(map(is_deleted, call.gradients)) or scan(list(call.gradients)).finite:
        return False
    return not scan([each for each in call.weights if not is_deleted(each)]).nan


def _guarded(tag: UpdateTag, weights: Sequence[Any], gradients: Sequence[Any]) -> list[Any]:
    firm = dataclasses.replace(tag, tentative=False)
    entered = markers.mark(markers.ENTER, UpdateTag(tag.optimizer, (len(gradients),)), gradients)
    return markers.mark(markers.LEAVE, firm, [*entered, *gradients, *weights])


def _has_spoiled(bad: _Call, weights: Sequence[Any]) -> bool:
    """Whether the weights are non-finite wherever the bad gradients are."""
    if any(map(is_deleted, weights)):
        return False
    pairs = zip(jax.device_get(list(bad.gradients)), jax.device_get(list(weights)), strict=True)
    hit = [np.isfinite(weight)[~np.isfinite(gradient)] for gradient, weight in pairs]
    # A frozen tensor is not moved at all.
    return any(each.size and not each.any() for each in hit)


def _take_back(tag: UpdateTag, bad: _Call, weights: Sequence[Any]) -> list[Any]:
    """Judges the bad call now, in the place of this one, which was made at spoiled weights."""
    lost = any(map(is_deleted, bad.weights))
    if not lost and tag.optimizer.policy.action != "warn":
        for old, new in zip(bad.weights, weights, strict=True):
            if isinstance(new, jax.Array) and new is not old:
                values = np.array(old, new.dtype)
                _versions.revive(
                    new, jax.device_put(values, new.sharding if new.committed else None)
                )
    thread.gradient_calls.clear()
    thread.gradient_calls.extend(bad.calls)
    return _guarded(tag, weights, bad.gradients)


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
