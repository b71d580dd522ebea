"""Takes an optimizer's call to its guard, and down the eager path or into the graph."""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import tensorflow as tf

from nanguard.backends.tensorflow._explain import tracing
from nanguard.backends.tensorflow._graph_facts import GraphFacts, current_facts, note
from nanguard.backends.tensorflow._internals import in_loop, in_xla, set_default, set_input
from nanguard.backends.tensorflow._moments import probe_untested_release
from nanguard.backends.tensorflow._protect import graph_gate
from nanguard.backends.tensorflow._protect.gate import EagerGate
from nanguard.backends.tensorflow._protect.graph_gate import Outcome
from nanguard.backends.tensorflow._protect.optimizer import ProtectedVariables
from nanguard.backends.tensorflow._step.passes import Pass, in_reach
from nanguard.backends.tensorflow._step.update import CheckedTensors, Update, take_checked
from nanguard.backends.tensorflow._step.variables import key, variables_of
from nanguard.backends.tensorflow._step_call import (
    TrainingCall,
    after_replicas,
    watched_call,
)
from nanguard.backends.tensorflow._thread import current_pass
from nanguard.core.measurements import Role
from nanguard.guard import run
from nanguard.guard.step import thread
from nanguard.guard.supervisor import Supervisor
from nanguard.patching.patches import shadowed

_MOST_IDLE_PASSES = 2  # as many as SAM has


@dataclass
class Protection:
    """Which supervisor guards an optimizer, and what it has seen that optimizer update."""

    supervisor: Supervisor
    # Weakly, since a compiled model holds its optimizer, which is this object's key.
    model: Callable[[], Any] = lambda: None
    # One for each set of variables: a `compat.v1` optimizer can serve several.
    targets: dict[Hashable, ProtectedVariables] = field(default_factory=dict)
    idle_passes: int = 0  # eager backward passes before its first update
    _threads: set[int] = field(default_factory=set)

    @contextlib.contextmanager
    def updating(self) -> Iterator[None]:
        """While it lasts, the call of a loss scaler to its inner optimizer passes the gate."""
        self._threads.add(_caller())
        try:
            yield
        finally:
            self._threads.discard(_caller())

    def busy(self) -> bool:
        return _caller() in self._threads

    def add_target(
        self, label: Hashable, optimizer: Any, weights: Sequence[Any], state: Sequence[Any]
    ) -> ProtectedVariables:
        probe_untested_release()
        own, model = set(map(key, weights)), self.model()
        rest = [each for each in variables_of(model) if key(each) not in own and not each.trainable]
        target = ProtectedVariables(self.supervisor, weights, state, rest, type(optimizer).__name__)
        target.model = self.model
        self.targets[label] = target
        register(target)
        return target


def _caller() -> int:
    # A strategy moves one update from thread to thread.
    return 0 if tf.distribute.has_strategy() else threading.get_ident()


# Not on the optimizers themselves, which are pickled, copied and searched for variables.
protected: weakref.WeakKeyDictionary[Any, Protection] = weakref.WeakKeyDictionary()
# Also those whose optimizer has been freed, while a graph still updates them.
_targets: weakref.WeakSet[ProtectedVariables] = weakref.WeakSet()
_lock = threading.RLock()  # Threads may build models at once.
# Under `install`: gives the supervisor of all that the script has not protected itself.
automatic: Callable[[], Any] | None = None
# The lines whose gradient tapes have been seen to lead to a guarded update.
_training_lines: set[Any] = set()


def automatic_supervisor() -> Any:
    assert automatic is not None
    return automatic()


def register(target: ProtectedVariables) -> None:
    with _lock:
        _targets.add(target)


def all_targets() -> list[ProtectedVariables]:
    with _lock:
        return list(_targets)


def protections() -> list[tuple[Any, Protection]]:
    optimizers = [each for reference in protected.keyrefs() if (each := reference()) is not None]
    return [(each, found) for each in optimizers if (found := protected.get(each)) is not None]


def unclaimed(keys: Collection[int], expected: bool = True) -> list[int]:
    """Those of the variables that no optimizer has updated, or is `expected` to for its model."""
    claimed = {k for each in all_targets() if not each.by_hand for k in each.places.keys() & keys}
    for _, each in protections():
        if expected and not each.targets and each.idle_passes <= _MOST_IDLE_PASSES:
            claimed.update(key(it) for it in variables_of(each.model()) if it.trainable)
    return [each for each in keys if each not in claimed]


def note_backward() -> None:
    """A `train_step` may update by hand, and never use the optimizer of `compile`."""
    for _, each in protections():
        each.idle_passes += not each.targets


def protection_of(optimizer: Any) -> Protection | None:
    """Under `install` this also protects an optimizer that was made before it."""
    installed = automatic is not None and run.current() is not None
    if installed and optimizer not in protected and not thread.replaying:
        automatic_supervisor().protect(optimizer)
    return protected.get(optimizer)


def update_expected(found: Pass) -> bool:
    """Whether the eager pass that is under way looks like the start of a guarded update."""
    if found.origin is None:
        return False
    return found.origin in _training_lines or any(not each.targets for _, each in protections())


def submit(target: ProtectedVariables, update: Update) -> Outcome | None:
    """Runs the update, or builds it into the graph, as the guard's policy allows."""
    found = current_pass()
    with shadowed(found, "updating", True):
        return _submit(target, update, found)


def _submit(target: ProtectedVariables, update: Update, found: Pass) -> Outcome | None:
    if tf.executing_eagerly():
        _training_lines.update(
            each.origin for each in found.backwards if not each.keys.isdisjoint(update.gradients)
        )
    elif not target.by_hand:
        _reclaim(found, update)
    checked = take_checked(found, update.gradients, update.loss_scale)
    if not tf.executing_eagerly():
        for check in checked.checks:
            set_default(check.armed, False)
        outcome = build(target, update, checked)
        found.reported = outcome.bad
        found.applied = outcome.applied & (found.applied if in_reach(found.applied) else True)
        return outcome
    if tf.distribute.has_strategy():
        with tracing.EagerUpdate(target, update, checked) as logged:
            logged.on_bad_step()  # Only the graph's journal will tell whether it is one.
            found.applied &= graph_gate.build(target, update, checked).applied
            merge_call = tf.distribute.get_replica_context().merge_call
            merge_call(functools.partial(after_replicas, target), (logged.source(None),))
    else:
        _submit_eagerly(target, update, checked, found)
    return None


def _reclaim(found: Pass, update: Update) -> None:
    """What seemed updates by hand were moves ahead of this one, as in SAM. They stay guarded, in
    silence, and the optimizer gets the last gradients as they were differentiated."""
    own = [each for each in found.rewired if each.backward.keys <= update.gradients.keys()]
    found.rewired = [each for each in found.rewired if all(each is not it for it in own)]
    for each in own:
        each.supersede()
    if own and not any(each.keys & own[-1].backward.keys for each in found.backwards):
        found.backwards.append(own[-1].backward)
        for tap, gradient in own[-1].taps.items():
            set_input(tap, gradient)


def build(target: ProtectedVariables, update: Update, checked: CheckedTensors) -> Outcome:
    note(GraphFacts(targets={target: None}, xla=in_xla(), looped=in_loop()))
    target.add_buffers(each.written.variable for each in checked.buffers)
    gradients = list(checked.stages[0].values())
    current_facts().goals[target] = [(Role.LOSS, checked.loss), (Role.GRADIENT, gradients)]
    return graph_gate.build(target, update, checked)


def _submit_eagerly(
    target: ProtectedVariables, update: Update, checked: CheckedTensors, found: Pass
) -> None:
    call = cast(TrainingCall | None, found.source)  # the compiled one that took the gradients
    if call is not None:
        call.join(target)

    def on_bad_step() -> None:
        found.reported = [checked.loss, checked.clip and checked.clip.norm]
        logged.on_bad_step()
        if call is not None:
            call.remember_start(target, checked.buffers)

    with tracing.EagerUpdate(target, update, checked) as logged:
        attempt, pending = EagerGate(target, logged.update, checked, on_bad_step).run()
    found.applied &= attempt.applies
    if pending is not None and call is not None and call.replayable:
        call.hold(target, [pending])
        call.report()
    elif pending is not None:
        target.supervisor.report(pending, logged.source(watched_call()))
