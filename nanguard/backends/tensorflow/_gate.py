"""The host's side of one protected optimizer: its variables, its monitor and its journal."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from nanguard.backends.tensorflow import _snapshot
from nanguard.backends.tensorflow._internals import native
from nanguard.backends.tensorflow._journal import GraphJournal, Inbox
from nanguard.backends.tensorflow._passes import Buffer, eager
from nanguard.backends.tensorflow._repair import restore_buffers
from nanguard.backends.tensorflow._update import Suspects, take_outside, total
from nanguard.backends.tensorflow._variables import (
    EAGER,
    Store,
    components,
    is_inexact,
    key,
    names_of,
)
from nanguard.core.measurements import FATAL, Fault, Role, dead_weights, faults_in
from nanguard.core.monitor import Case
from nanguard.core.scan import measure, scan_arrays
from nanguard.core.stats import ScanResult

if TYPE_CHECKING:
    from nanguard.backends.tensorflow._guard import Guard


class Gate:
    """It does not refer to the optimizer, which is freed as if it were not protected.

    Args:
        weights: the variables that the optimizer updates.
        state: the optimizer's own variables, but for its learning rate.
        rest: the model's other variables, if it is known.
    """

    def __init__(
        self, guard: Guard, weights: Sequence[Any], state: Sequence[Any], rest: Sequence[Any]
    ) -> None:
        self.guard = guard
        self.named_variables = [*weights, *rest]
        self.names = names_of(weights)
        self.weights = [native(each) for each in weights]
        self.places = {key(each): place for place, each in enumerate(weights)}
        self.buffers = {id(each): each for variable in rest for each in components(variable)}
        self.journal: GraphJournal | None = None
        self.store: Store = EAGER
        restore = weakref.WeakMethod(self._restore)  # the guard keeps its monitors for ever
        self.monitor = guard._new_monitor(lambda snapshot: restore()(snapshot))  # type: ignore[misc]
        self._state = [native(each) for each in state]
        self._at_start: ScanResult | None = None
        self._outside = Suspects([])
        self._known_faults: list[Fault] = []

    @property
    def replay_needs_copies(self) -> bool:
        """Whether a bad update may run, and change the weights that its replay must see."""
        policy = self.monitor.policy
        return policy.replay and policy.action in ("warn", "sanitize")

    def updated(self) -> list[Any]:
        """All that an update may write."""
        return [*self.weights, *self._state]

    def add_buffers(self, variables: Iterable[Any]) -> None:
        self.buffers.update((id(each), each) for each in variables)

    def check_up(self, buffers: Sequence[Buffer]) -> list[Fault]:
        """Before an update: takes a snapshot and verifies the weights, where either is due."""
        self.monitor.snapshot_if_due(lambda: self._capture(buffers))
        return self.dead_weights() if self.monitor.verification_due() else []

    def dead_weights(self) -> list[Fault]:
        places = [place for place, each in enumerate(self.weights) if is_inexact(each)]
        values = self.store.read([self.weights[place] for place in places])
        now = scan_arrays([self.names[place] for place in places], values)
        self._at_start = self._at_start or now
        return dead_weights(now, self._at_start)

    def prepare(self, buffers: Sequence[Buffer] = ()) -> None:
        """Call before a graph that holds this gate runs, with any buffers already written."""
        assert self.journal is not None
        if self.store is EAGER:
            self._outside = take_outside(eager.current, self.places)
        outside = self._outside
        faults = buffer_faults(outside) + check_faults(outside)
        # A first call may be the one that initialises the variables.
        with contextlib.suppress(tf.errors.FailedPreconditionError, tf.errors.NotFoundError):
            faults += self.check_up(buffers or outside.buffers)
        self._known_faults = faults
        fatal = any(fault.role in FATAL for fault in faults)
        loss = host_loss(outside)
        self.journal.send(self.store, Inbox(loss is not None, loss or 0.0, bool(faults), fatal))

    def collect(self) -> list[Case]:
        """Call after it has run. The cases are queued with the guard, and also returned."""
        assert self.journal is not None
        outside, self._outside = self._outside, Suspects([])
        cases = self.journal.receive(self.store)
        if cases is None:
            return []
        self.guard._queue(self.monitor, cases)
        for case in cases:
            case.evidence.faults = [*case.evidence.faults, *self._known_faults]
        last = cases[-1] if cases else None
        if last is not None and last.action in ("skip", "raise", "sanitize"):
            restore_buffers(outside.buffers, last.action == "sanitize")
            self._look_for_dead_weights(last)
        return cases

    def _look_for_dead_weights(self, case: Case) -> None:
        """The graph cannot afford to; and with dead weights, skipping would not help."""
        if case.kind == "nonfinite" and not any(f.role in FATAL for f in case.evidence.faults):
            dead = self.dead_weights()
            if dead:
                case.evidence.faults = [*case.evidence.faults, *dead]
                case.action = "raise"

    def _capture(self, buffers: Sequence[Buffer]) -> _snapshot.Snapshot | None:
        self.add_buffers(each.written.variable for each in buffers)
        if self.dead_weights():
            return None
        return _snapshot.capture(self.store, [*self.updated(), *self.buffers.values()], buffers)

    def _restore(self, snapshot: _snapshot.Snapshot) -> None:
        snapshot.restore(self.store)


def host_loss(suspects: Suspects) -> float | None:
    return None if suspects.loss is None else float(total(suspects.loss))


def buffer_faults(suspects: Suspects) -> list[Fault]:
    buffers = suspects.judged_buffers
    if not buffers:
        return []
    names = [each.written.name for each in buffers]
    now = scan_arrays(names, [each.written.variable for each in buffers])
    if now.finite:
        return []
    return faults_in(Role.BUFFER, now, scan_arrays(names, [each.before for each in buffers]))


def check_faults(suspects: Suspects) -> list[Fault]:
    return [Fault(Role.CHECK, check.name, measure(check.tensor)) for check in suspects.checks]
