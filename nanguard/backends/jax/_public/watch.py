"""`Guard.watch` without hooks: the host checks a step's result, and puts its state back."""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp

from nanguard.backends.jax._leaves import is_deleted
from nanguard.backends.jax._protect.carried import CarriedState, StepWrapper, loss_in
from nanguard.backends.jax._public.updates import Update, UpdateLog
from nanguard.backends.jax._thread import report
from nanguard.backends.jax._versions import revive
from nanguard.core.incident import NonFiniteError
from nanguard.core.measurements import Measurements
from nanguard.guard.losses import loss_value
from nanguard.guard.supervisor import Report

# Arguments that a step may donate are copied, the smallest first. Those are the buffers, while
# the update itself holds back the weights and the optimizer's state.
_MOST_COPIED_BYTES = 64 << 20


class WatchedStep(StepWrapper):
    _supervisor: UpdateLog
    _donates = True  # until a call shows otherwise

    def _run(self, args: Any, kwargs: Any) -> Any:
        log, leaves = self._supervisor, jax.tree.leaves((args, kwargs))
        if log.held is not None or any(isinstance(each, jax.core.Tracer) for each in leaves):
            return self._step(*args, **kwargs)
        state = CarriedState((args, kwargs), self._reachable)
        given = [*state.old, *leaves]
        copies = _copies(given) if self._donates else {}
        with log.holding() as updates:
            result = self._step(*args, **kwargs)
        self._donates = any(map(is_deleted, given))

        originals = list(state.after(result).old)
        kept = [copies.get(id(each), each) for each in originals]
        state.old = [
            new if is_deleted(old) else old for old, new in zip(kept, state.new, strict=True)
        ]
        # The arguments of a function that trains for an epoch are not the state before one step.
        if len({each.tracker for each in updates}) == len(updates) > 0:
            whole = bool(kept) and not any(map(is_deleted, kept))
            result = self._check(updates, state, whole)
        try:
            report([Report(log, each.pending) for each in updates if each.pending])
        except NonFiniteError:
            for original, value in zip(originals, state.old, strict=True):
                if is_deleted(original):
                    revive(original, value)
            raise
        return result

    def _check(self, updates: list[Update], state: CarriedState, whole: bool) -> Any:
        if any(each.spared for each in updates):
            return state.result
        last, faults = updates[-1].tracker, state.faults()
        if not any(each.pending or each.tracker.skipped for each in updates):
            loss = loss_in(state.result)
            seen = Measurements(None if loss is None else loss_value(loss), faults=faults)
            if faults or not math.isfinite(seen.loss or 0.0):
                updates[-1] = Update(last, last.revise_last(seen, undone=whole))
        # A loss scaler's overflow is no incident, and its scale must fall.
        if all(each.tracker.skipped and each.pending for each in updates):
            return state.skipped(repeated=last.state.streak > 1)
        if faults and self._supervisor.policy.action == "sanitize":
            return state.without(faults)
        return state.result


def _copies(leaves: list[Any]) -> dict[int, Any]:
    arrays = [each for each in leaves if isinstance(each, jax.Array) and not each.is_deleted()]
    copies, size = {}, 0
    for array in sorted(arrays, key=lambda each: each.size):
        size += array.size * array.dtype.itemsize
        if size <= _MOST_COPIED_BYTES:
            copies[id(array)] = jnp.copy(array)
    return copies
