"""Verifies an eager update by hand once it has written each weight, and undoes a bad one."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from nanguard.backends.tensorflow._explain import tracing
from nanguard.backends.tensorflow._protect.optimizer import ProtectedVariables
from nanguard.backends.tensorflow._protect.result_gate import ResultGate, gate_for
from nanguard.backends.tensorflow._step.passes import Pass
from nanguard.backends.tensorflow._step.variables import key
from nanguard.patching.patches import shadowed


@dataclass(eq=False)
class _Unverified:
    target: ProtectedVariables
    gate: ResultGate
    unwritten: set[int]
    counted: bool  # as a good step, by its gradients


def begin(found: Pass, target: ProtectedVariables, counted: bool) -> None:
    """Call before the first weight is written."""
    with tracing.log_paused():
        gate = gate_for(target)
    if gate is not None:
        for variable, value in found.written_early.values():
            gate.keep(variable, value)
        others = [each for each in found.unverified if each.target is not target]
        found.unverified = [*others, _Unverified(target, gate, set(target.places), counted)]


def note_write(found: Pass, variable: Any) -> None:
    """Call before a write of the script's."""
    for each in found.unverified:
        each.unwritten.discard(key(variable))
        if key(variable) not in each.target.places and not variable.trainable:
            with tracing.log_paused():
                each.gate.keep(variable)


def verify(found: Pass, *, all_done: bool) -> None:
    """With `all_done`, no further write is to come."""
    for update in [each for each in found.unverified if all_done or not each.unwritten]:
        found.unverified.remove(update)
        for other in found.unverified:
            other.gate.release(update.gate)
        # With no write at all, the gradients were only added to a sum.
        if len(update.unwritten) < len(update.target.places) or update.target.written_unseen:
            with shadowed(found, "updating", True):
                _verify(found, update)


def _verify(found: Pass, update: _Unverified) -> None:
    target, gate = update.target, update.gate
    if update.unwritten:  # Its end was not seen, so the later writes may be an evaluation's.
        gate.release()
    with tracing.log_paused():
        if update.counted:
            pending = target.revise(ruined) if (ruined := gate.undo_if_ruined()) else None
        else:
            pending = gate.settle()
    if pending is not None:
        found.mending |= pending.kind != "spike" and pending.action != "warn"
        target.supervisor.report(pending, tracing.logged_step(target.supervisor, []))
