"""Turns the recorder on for eager steps that cannot be replayed: from the tape to the update."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from nanguard.backends.tensorflow._step.passes import Buffer, Pass
from nanguard.backends.tensorflow._step.update import Update, UpdateTarget
from nanguard.backends.tensorflow._thread import local
from nanguard.core.measurements import Role
from nanguard.core.scan import measure
from nanguard.diagnosis.trace import Trace
from nanguard.guard import run
from nanguard.guard.interfaces import Replayable
from nanguard.guard.replay.recorder import Recorder
from nanguard.guard.supervisor import Supervisor
from nanguard.reporting.failures import WarnOnError

if TYPE_CHECKING:
    from nanguard.backends.tensorflow._explain.recorder import TensorFlowRecorder

# A tape does not say which optimizer it is for. So an optimizer that wants its next step traced
# has this many passes traced; and so many accumulated passes share one trace.
_PASSES = 16

_wanted: weakref.WeakKeyDictionary[UpdateTarget, int] = weakref.WeakKeyDictionary()
_warn_on_error = WarnOnError()


class RecordedStep(Replayable):
    """A step that cannot be replayed, and may have run traced."""

    def __init__(self, recorder: Recorder | None) -> None:
        self._recorder = recorder

    def recorded(self) -> Trace | None:
        return None if self._recorder is None else self._recorder.result()


def recorder_type() -> type[TensorFlowRecorder]:
    """It is imported late, so that a change in the private API that it needs costs only traces."""
    from nanguard.backends.tensorflow._explain.recorder import TensorFlowRecorder

    return TensorFlowRecorder


def new_recorder(
    targets: Sequence[UpdateTarget], warn_on_error: WarnOnError, xla: bool = False
) -> TensorFlowRecorder:
    variables = [each for target in targets for each in target.named_variables]
    return recorder_type()(variables, warn_on_error, xla=xla)


def on_gradient(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    recorder = _listening()
    return recorder.gradient(original, *args, **kwargs) if recorder else original(*args, **kwargs)


def on_cross_entropy(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    recorder = _listening()
    if recorder is None or not recorder.xla:
        return original(*args, **kwargs)
    return recorder.cross_entropy_of_xla(original, *args, **kwargs)


def _listening() -> TensorFlowRecorder | None:
    recorder = recorder_type().current()
    return recorder if recorder and recorder.recording and tf.executing_eagerly() else None


def asked_for(step: int) -> bool:
    settings = run.current()
    return settings is not None and settings.trace_from is not None and step >= settings.trace_from


def plan(target: UpdateTarget) -> None:
    """Call after an update."""
    tracker = target.tracker
    if asked_for(tracker.step) or (
        tracker.bad_steps and target.supervisor.wants_trace(tracker.step)
    ):
        _wanted[target] = _PASSES
    else:
        _wanted.pop(target, None)


def begin(found: Pass) -> None:
    """Call before the outermost tape opens."""
    accumulating = found.origin is not None and bool(found.backwards)
    if found.recorder is not None and accumulating and found.passes_recorded < _PASSES:
        found.passes_recorded += 1
        return
    end(found)
    if not (_wanted or asked_for(0)):
        return
    targets = list(_wanted)
    for target in targets:
        _wanted[target] -= 1
        if not _wanted[target]:
            del _wanted[target]
    with _warn_on_error("the tracer"):
        recorder = new_recorder(targets, _warn_on_error)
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


def cancel(supervisor: Supervisor) -> None:
    """Ends this thread's trace, and has none of the supervisor's later steps traced."""
    end(local.eager_pass)
    for target in [each for each in _wanted if each.supervisor is supervisor]:
        del _wanted[target]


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
