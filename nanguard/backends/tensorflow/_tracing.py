"""Turns the recorder on for eager steps that cannot be replayed: from the tape to the update."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING

from nanguard.backends.tensorflow._gate import Gate
from nanguard.backends.tensorflow._passes import Buffer, Pass
from nanguard.backends.tensorflow._update import Update
from nanguard.core import session
from nanguard.core.measurements import Role
from nanguard.core.scan import measure
from nanguard.reporting.failures import WarnOnError

if TYPE_CHECKING:
    from nanguard.backends.tensorflow._recorder import Recorder

# A tape does not say which optimizer it is for. So an optimizer that wants its next step traced
# has this many passes traced; and so many accumulated passes share one trace.
_PASSES = 16

_wanted: weakref.WeakKeyDictionary[Gate, int] = weakref.WeakKeyDictionary()
_shield = WarnOnError()


def new_recorder(gates: Sequence[Gate], shield: WarnOnError, xla: bool = False) -> Recorder:
    from nanguard.backends.tensorflow._recorder import Recorder

    return Recorder([each for gate in gates for each in gate.named_variables], shield, xla=xla)


def asked_for(step: int) -> bool:
    run = session.current()
    return run is not None and run.trace_from is not None and step >= run.trace_from


def plan(gate: Gate) -> None:
    """Call after an update."""
    monitor = gate.monitor
    if asked_for(monitor.step) or (monitor.bad_steps and gate.guard._tracing(monitor.step)):
        _wanted[gate] = _PASSES
    else:
        _wanted.pop(gate, None)


def begin(found: Pass) -> None:
    """Call before the outermost tape opens."""
    accumulating = found.origin is not None and bool(found.backwards)
    if found.recorder is not None and accumulating and found.passes_recorded < _PASSES:
        found.passes_recorded += 1
        return
    end(found)
    if not (_wanted or asked_for(0)):
        return
    gates = list(_wanted)
    for gate in gates:
        _wanted[gate] -= 1
        if not _wanted[gate]:
            del _wanted[gate]
    with _shield("the tracer"):
        recorder = new_recorder(gates, _shield)
        recorder.start()
        found.recorder, found.passes_recorded = recorder, 1


def resume(found: Pass) -> None:
    """For a second optimizer's gradients, from the same forward pass."""
    if found.recorder is not None:
        found.recorder.start()


def pause(found: Pass, update: Update) -> None:
    if found.recorder is not None:
        mark_update(found.recorder, update)
        found.recorder.stop()


def end(found: Pass) -> None:
    if found.recorder is not None:
        found.recorder.stop()
        found.recorder = None


def mark_update(recorder: Recorder, update: Update) -> None:
    """The recorder has the loss and the gradients as they were differentiated; this is the rest."""
    recorder.target(Role.GRADIENT, list(update.gradients.values()))
    rate = update.rate()
    if rate is not None:
        recorder.target(Role.RATE, rate)


def mark_buffers(recorder: Recorder | None, buffers: Sequence[Buffer]) -> None:
    if recorder is not None:
        sound = [each.written.variable for each in buffers if measure(each.before).finite]
        recorder.target(Role.BUFFER, sound)
