"""Judges an update that no hook can withhold by what it has written, and undoes it if need be."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from nanguard.backends.tensorflow._protect.measure import limit_for
from nanguard.backends.tensorflow._protect.optimizer import ProtectedVariables
from nanguard.backends.tensorflow._protect.snapshot import holds_nan, size_of
from nanguard.backends.tensorflow._step.variables import EAGER
from nanguard.core.measurements import Fault, Measurements, Role, faults_in
from nanguard.core.pending import PendingIncident
from nanguard.core.scan import scan_arrays, to_numpy
from nanguard.guard.interfaces import Gate
from nanguard.guard.memory import require_room


class ResultGate(Gate):
    """Made before the update. `state` is whatever else it may write."""

    def __init__(self, target: ProtectedVariables, state: Sequence[Any] = ()) -> None:
        self._target, self._store = target, target.store
        values = self._store.read([*target.weights, *state])
        self._before = values[: len(target.weights)]
        self._state = {
            id(it): (it, value)
            for it, value in zip(state, values[len(self._before) :], strict=True)
        }
        self._loss: float | None = None

    def keep(self, variable: Any, value: Any = None) -> None:
        """For state that shows only as it is about to be written."""
        if id(variable) not in self._state:
            self._state[id(variable)] = variable, variable.read_value() if value is None else value

    def release(self, other: ResultGate | None = None) -> None:
        """Leaves the state that belongs to another update, or all state, as it is."""
        self._state = {k: v for k, v in self._state.items() if other and k not in other._state}

    def start(self) -> list[tuple[Any, Any]]:
        """The variables with their values before the update."""
        return [*zip(self._target.weights, self._before, strict=True), *self._state.values()]

    def settle(self, loss: float | None = None) -> PendingIncident | None:
        """Counts the step. Where gradients are out of sight, the changes stand in for them."""
        self._loss = loss
        return self._target.tracker.finish(self._target.tracker.admit(self))

    def measure(self, verify_weights: bool) -> Measurements:
        names, after = self._target.names, self._store.read(self._target.weights)
        with np.errstate(all="ignore"):
            # A variable of no fixed shape may have grown.
            both = zip(after, self._before, strict=True)
            pairs = [(new, old if old.shape == new.shape else new * 0) for new, old in both]
            self._changes = [new - old for new, old in pairs]
            changes = scan_arrays(names, self._changes)
            if not changes.finite:  # A deliberate Inf that stays is no change.
                pairs = [(to_numpy(new), to_numpy(old)) for new, old in pairs]
                changes = scan_arrays(names, [np.where(a == b, 0, a - b) for a, b in pairs])
        dead, limit = self.dead_weights() if verify_weights else (), limit_for(after)
        return Measurements(self._loss, changes, dead, limit, unfixable=True, measured="update")

    def dead_weights(self) -> Sequence[Fault]:
        before = scan_arrays(self._target.names, self._before)
        return self._target.tracker.baseline.dead_weights(before)

    def sanitize(self, limit: float) -> None:
        """Never asked for: a bad step is `unfixable`."""

    def scale_gradients(self, factor: float) -> None:
        pairs = zip(self._before, self._changes, strict=True)
        self._store.write(self._target.weights, [old + factor * change for old, change in pairs])

    def prepare_undo(self) -> None:
        """The copy was made before the update."""

    def result_faults(self) -> Sequence[Fault]:
        names = self._target.names
        now = scan_arrays(names, self._store.read(self._target.weights))
        return () if now.finite else faults_in(Role.RESULT, now, scan_arrays(names, self._before))

    def undo(self) -> None:
        # A spoiled sum of gradients must keep the zeros that the update has left in it.
        sound = [(variable, value) for variable, value in self.start() if not holds_nan([value])]
        self._store.write([each for each, _ in sound], [value for _, value in sound])

    def undo_if_ruined(self) -> Sequence[Fault]:
        """For a step that was counted when its gradients were judged."""
        faults = self.result_faults()
        if faults and self._target.tracker.policy.action != "warn":
            self.undo()
        return faults


def gate_for(target: ProtectedVariables, state: Sequence[Any] = ()) -> ResultGate | None:
    """None where the copy cannot be made."""
    uninitialised = contextlib.suppress(
        tf.errors.FailedPreconditionError
    )  # The update will say so.
    with target.supervisor.warn_on_error("the copy for undoing an update"), uninitialised:
        if not target.has_room:
            require_room(size_of([*target.weights, *state]))
            target.has_room = True
        return ResultGate(target, state)
    return None


def has_changed(variables: Sequence[Any], values: Sequence[Any]) -> bool:
    """NaN counts as a change."""
    pairs = zip(EAGER.read(variables), values, strict=True)
    return not all(a.shape == b.shape and tf.reduce_all(tf.equal(a, b)) for a, b in pairs)
