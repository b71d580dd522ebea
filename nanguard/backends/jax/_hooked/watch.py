"""`Guard.watch`: checks what only the host can see of a step, its arguments and its result."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from nanguard.backends.jax import _internals
from nanguard.backends.jax._explain.replay import StepReplay
from nanguard.backends.jax._hooked import calls
from nanguard.backends.jax._leaves import is_deleted
from nanguard.backends.jax._protect.carried import CarriedState, StepWrapper, loss_in
from nanguard.backends.jax._protect.gradients import marking_gradients
from nanguard.backends.jax._protect.snapshot import capture
from nanguard.backends.jax._thread import UpdateCall, WatchedCall, report, thread
from nanguard.core.measurements import Measurements
from nanguard.guard.losses import loss_value
from nanguard.guard.supervisor import Report, Supervisor


class WatchedStep(StepWrapper):
    _compiled_whole = False  # whether the last call's graphs had all of its state

    def _run(self, args: Any, kwargs: Any) -> Any:
        if WatchedCall.running() is not None or not _internals.at_top_level():
            with marking_gradients():
                return self._step(*args, **kwargs)
        state = CarriedState((args, kwargs), None if self._compiled_whole else self._reachable)
        with WatchedCall(self._step, args, kwargs) as call, marking_gradients():
            result = self._step(*args, **kwargs)
        return self._check(call, state, result) if call.updates else result

    def _check(self, call: WatchedCall, state: CarriedState, result: Any) -> Any:
        self._compiled_whole = all(each.program.carries_weights for each in call.updates)
        loss = None
        try:
            found = loss_in(result)
            if self._compiled_whole and (found is None or id(found) in call.checked):
                return result  # without waiting for the device
            loss = None if found is None else loss_value(found)
        except Exception as error:
            self._supervisor.warn_on_error.warn("reading the step's result", error)
        calls.settle()
        if self._compiled_whole and (
            _is_finite(loss) or not all(each.healthy for each in call.updates)
        ):
            return result
        return self._finish(call, state.after(result), loss)

    def _finish(self, call: WatchedCall, state: CarriedState, loss: float | None) -> Any:
        """Does on the host what the graph does for a step that it sees whole."""
        updates = call.updates
        optimizers = list(dict.fromkeys(each.optimizer for each in updates))
        # The arguments of a function that trains for an epoch are not the state before one step.
        single = len(optimizers) == len(updates) and not any(each.program.loops for each in updates)
        undoable = single and bool(state.old) and not any(map(is_deleted, state.old))
        seen = Measurements(loss)
        if undoable and not self._compiled_whole:
            for optimizer in optimizers:
                tracker = optimizer.tracker
                tracker.snapshot_if_due(lambda: capture(state.old), step=tracker.step - 1)
            seen.faults = state.faults()
        judge_again(self._supervisor, updates, seen, StepReplay(call, state, undoable))
        for optimizer in optimizers:
            snapshot = optimizer.take_restored()
            if snapshot is not None and undoable:
                return state.with_values(snapshot.replace(state.new))
        if undoable and all(each.tracker.skipped for each in optimizers):
            return state.skipped(repeated=optimizers[-1].tracker.state.streak > 1)
        if seen.faults and self._supervisor.policy.action == "sanitize":
            return state.without(seen.faults)
        return state.result


def judge_again(
    supervisor: Supervisor,
    updates: Sequence[UpdateCall],
    seen: Measurements,
    source: StepReplay | None = None,
) -> None:
    """Judges a step again, where what it returned is bad although the graph saw nothing wrong."""
    if (_is_finite(seen.loss) and not seen.faults) or not all(each.healthy for each in updates):
        return
    mine = [
        each
        for each in updates
        if each.optimizer.supervisor is supervisor and not each.program.loops
    ]
    if mine:
        thread.last_updates = []  # so that observing the same loss does not count it twice
        undone = source is not None and source.undoable
        if pending := mine[-1].optimizer.tracker.revise_last(seen, undone=undone):
            report([Report(supervisor, pending, source)])


def _is_finite(loss: float | None) -> bool:
    return loss is None or math.isfinite(loss)
