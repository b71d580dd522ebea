"""The host's side of one protected optimizer: its variables, its tracker and its journal."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, cast

import tensorflow as tf

from nanguard.backends.tensorflow._internals import native
from nanguard.backends.tensorflow._protect import saving, side_state, snapshot
from nanguard.backends.tensorflow._protect.journal import GraphJournal, HostFlags
from nanguard.backends.tensorflow._protect.repair import restore_buffers
from nanguard.backends.tensorflow._step.passes import Buffer
from nanguard.backends.tensorflow._step.update import CheckedTensors, mean_of, take_outside
from nanguard.backends.tensorflow._step.variables import (
    EAGER,
    Store,
    components,
    is_inexact,
    key,
    names_of,
)
from nanguard.backends.tensorflow._thread import local
from nanguard.core import decision
from nanguard.core.measurements import FATAL, Fault, Measurements, Role, faults_in
from nanguard.core.pending import PendingIncident
from nanguard.core.scan import measure, scan_arrays
from nanguard.core.stats import Stats
from nanguard.guard.interfaces import SavedWeights
from nanguard.guard.supervisor import Supervisor

_REPLACED = "the script replaces NaN in its gradients; such updates run, and this is said once"
_BY_HAND = {
    "skip": "had its gradients zeroed, and bad buffers restored",
    "sanitize": "had the bad elements of its gradients zeroed",
}
_UNDONE = "made the weights non-finite, and they were put back"
_BY_HAND_LIMIT = (
    "no Keras or compat.v1 optimizer makes this update, so it still runs: its momentum, weight "
    "decay and counters move. Such an optimizer's step would be skipped whole"
)


class ProtectedVariables:
    """What one optimizer updates.

    It does not refer to the optimizer, which is freed as if it were not protected.

    Args:
        weights: the variables that the optimizer updates.
        state: the optimizer's own variables, but for its learning rate.
        rest: the model's other variables, if it is known.
        name: the optimizer's class.
    """

    def __init__(
        self,
        supervisor: Supervisor,
        weights: Sequence[Any],
        state: Sequence[Any],
        rest: Sequence[Any],
        name: str,
    ) -> None:
        self.supervisor = supervisor
        self.named_variables = [*weights, *rest]
        self.names = names_of(weights)
        self.weights = [native(each) for each in weights]
        self.places = {key(each): place for place, each in enumerate(weights)}
        self.buffers = {id(each): each for variable in rest for each in components(variable)}
        self.journal: GraphJournal | None = None
        self.store: Store = EAGER
        self.model: Callable[[], Any] = lambda: None
        # For weights that are updated by hand: the lines whose gradients are known to train them.
        self.by_hand = False
        self.training_sites: set[Any] = set()
        self.written_unseen = False  # by raw operations
        self.has_room = False  # for the copy by which an update is undone
        self.ruined: Sequence[Fault] = ()  # by the graph that has just run, and since undone
        self.superseded = False  # An optimizer has turned out to update them too, and reports.
        self.outcome: str | None = None  # of a bad step, if it is not the usual one
        self.tracker = supervisor.track(self, next(iter(self.weights), None), name)
        self._state = [native(each) for each in state]
        self._outside = CheckedTensors([])
        self._known_faults: list[Fault] = []

    @property
    def replay_needs_copies(self) -> bool:
        """Whether a bad update may run, and change the weights that its replay must see."""
        policy = self.tracker.policy
        return policy.replay and policy.action in ("warn", "sanitize")

    def updated(self) -> list[Any]:
        """All that an update may write."""
        return [*self.weights, *self._state]

    def add_buffers(self, variables: Iterable[Any]) -> None:
        self.buffers.update((id(each), each) for each in variables)

    def begin_step(self, buffers: Sequence[Buffer]) -> None:
        """Raises a stop that a poll has found, and takes a snapshot if one is due."""
        self.supervisor.raise_postponed()
        self.tracker.snapshot_if_due(lambda: self._capture(buffers))

    def dead_weights(self, buffers: Sequence[Buffer] = ()) -> list[Fault]:
        """`buffers` have the values of any weights that the step itself has moved."""
        places = [place for place, each in enumerate(self.weights) if is_inexact(each)]
        values = self.store.read([self.weights[place] for place in places])
        earlier = {id(each.written.variable): each.before for each in buffers}
        values = [
            earlier.get(id(self.weights[at]), v) for at, v in zip(places, values, strict=True)
        ]
        now = scan_arrays([self.names[place] for place in places], values)
        return self.tracker.baseline.dead_weights(now)

    def prepare(self, buffers: Sequence[Buffer] = ()) -> None:
        """Call before a graph that updates these runs, with any buffers already written."""
        assert self.journal is not None
        if self.store is EAGER:
            self._outside = take_outside(local.eager_pass, self.places)
        outside = self._outside
        faults = buffer_faults(outside) + check_faults(outside)
        # A first call may be the one that initialises the variables.
        with contextlib.suppress(tf.errors.FailedPreconditionError, tf.errors.NotFoundError):
            self.begin_step(buffers or outside.buffers)
            if self.tracker.verification_due():
                faults += self.dead_weights()
        self._known_faults = faults
        fatal = any(fault.role in FATAL for fault in faults)
        loss = host_loss(outside)
        self.journal.send(self.store, HostFlags(loss is not None, loss or 0.0, bool(faults), fatal))

    def collect(self) -> list[PendingIncident]:
        """Call after the graph has run. The caller reports the incidents."""
        assert self.journal is not None
        outside, self._outside = self._outside, CheckedTensors([])
        incidents = self.journal.receive(self.store)
        if incidents is None:
            return []
        if self.superseded:
            self.tracker.state, self.tracker.changed = decision.State(), True
            return []
        for pending in incidents:
            pending.measurements.faults = [*pending.measurements.faults, *self._known_faults]
            self.qualify(pending)
        ruined, self.ruined = self.ruined, ()
        if ruined and not any(
            it.step == self.tracker.step - 1 and it.kind != "spike" for it in incidents
        ):
            incidents += filter(None, [self.revise(ruined)])
        elif ruined:
            incidents[-1].outcome, incidents[-1].caveat = _UNDONE, None
        last = incidents[-1] if incidents else None
        if last is not None and last.action in ("skip", "raise", "sanitize"):
            restore_buffers(outside.buffers, last.action == "sanitize")
            self._look_for_dead_weights(last)
        if self.journal.replaced is not None:
            step, place, count = self.journal.replaced
            found = Measurements(faults=[Fault(Role.GRADIENT, self.names[place], Stats(count))])
            incidents[:0] = filter(None, [self.tell_of_replacing(step, found)])
        return incidents

    def revise(self, ruined: Sequence[Fault]) -> PendingIncident | None:
        """For an update by hand that has made NaN from good gradients."""
        undone = self.tracker.policy.action != "warn"
        pending = self.tracker.revise_last(Measurements(faults=ruined), undone=undone)
        self.tracker.changed = True
        if pending is not None and undone:
            pending.outcome = _UNDONE
        return pending

    def supersede(self) -> None:
        self.superseded, self.tracker.progress = True, None
        self.supervisor.drop(self.tracker)

    def qualify(self, pending: PendingIncident) -> None:
        """The usual words for a skip promise more than can be done for an update by hand."""
        if self.by_hand and pending.action in _BY_HAND:
            pending.outcome = self.outcome or _BY_HAND[pending.action]
            pending.caveat = _BY_HAND_LIMIT
            if pending.action == "sanitize" and self.tracker.progress is not None:
                self.tracker.progress.good_step()  # The rest of the gradient trains the model.

    def tell_of_replacing(self, step: int, found: Measurements) -> PendingIncident | None:
        if not self.supervisor.is_new(_REPLACED):
            return None
        pending = self.tracker.describe(step, decision.NONFINITE, decision.WARN, found)
        pending.headline = _REPLACED
        return pending

    def _look_for_dead_weights(self, pending: PendingIncident) -> None:
        """The graph cannot afford to; and with dead weights, skipping would not help."""
        faults = pending.measurements.faults
        if pending.kind != "spike" and not any(each.role in FATAL for each in faults):
            dead = self.dead_weights()
            pending.blow_up = self.tracker.baseline.blow_up()
            if dead:
                pending.measurements.faults = [*pending.measurements.faults, *dead]
                pending.action = "raise"

    def _capture(self, buffers: Sequence[Buffer]) -> snapshot.Snapshot | None:
        self.add_buffers(each.written.variable for each in buffers)
        if self.dead_weights(buffers):
            return None
        return snapshot.capture(self.store, [*self.updated(), *self.buffers.values()], buffers)

    def restore(self, saved: object) -> None:
        variables = [*self.updated(), *self.buffers.values()]
        snapshot.restore(self.store, variables, cast(snapshot.Snapshot, saved))
        if self.store is EAGER:  # A session's averages are among its buffers.
            side_state.restart_averages([*self.named_variables, *self.weights])

    def save(self, stem: Path, saved: object | None) -> SavedWeights | None:
        if not self.store.is_open():
            return None
        variables = [*self.weights, *self.buffers.values()]
        present = self.store.read(variables)
        if snapshot.holds_nan(present):
            if saved is None:
                return None
            snapshot.restore(self.store, variables, cast(snapshot.Snapshot, saved))
        try:
            if self.store is not EAGER:
                return saving.save_by_name(stem, variables, self.store.read(variables))
            if (model := self.model()) is not None:
                return saving.save_model(stem, model)
            return saving.save_variables(stem, self.weights, list(self.buffers.values()))
        finally:
            self.store.write(variables, present)


def host_loss(checked: CheckedTensors) -> float | None:
    return None if checked.loss is None else float(mean_of(checked.loss))


def buffer_faults(checked: CheckedTensors) -> list[Fault]:
    buffers = checked.judged_buffers
    if not buffers:
        return []
    names = [each.written.name for each in buffers]
    now = scan_arrays(names, [each.written.variable for each in buffers])
    if now.finite:
        return []
    return faults_in(Role.BUFFER, now, scan_arrays(names, [each.before for each in buffers]))


def check_faults(checked: CheckedTensors) -> list[Fault]:
    return [Fault(Role.CHECK, check.name, measure(check.tensor)) for check in checked.checks]
