"""Turns the recorders on, and tells the flight recorder of tapes, gradients and updates."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from nanguard.backends.tensorflow._explain.batches import FunctionCall
from nanguard.backends.tensorflow._step.update import CheckedTensors, Update, UpdateTarget
from nanguard.backends.tensorflow._step.variables import key
from nanguard.core.measurements import Role
from nanguard.core.scan import measure
from nanguard.guard import run
from nanguard.guard.interfaces import Replayable
from nanguard.guard.step import thread
from nanguard.guard.supervisor import Supervisor
from nanguard.reporting.failures import WarnOnError

if TYPE_CHECKING:
    from nanguard.backends.tensorflow._explain.flight.log import FlightLog
    from nanguard.backends.tensorflow._explain.flight.playback import LoggedStep
    from nanguard.backends.tensorflow._explain.recorder import TensorFlowRecorder

Goals = list[tuple[Role, Any]]

supervisors: weakref.WeakKeyDictionary[Supervisor, None] = weakref.WeakKeyDictionary()
_warn_on_error = WarnOnError()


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


@functools.cache
def _flight() -> Any:
    """Likewise imported late. None if that fails."""
    with _warn_on_error("the flight recorder"):
        return importlib.import_module(f"{__package__}.flight.log")
    return None


def _is_wanted() -> bool:
    settings = run.current()
    asked = settings is not None and settings.trace_from is not None
    return any(asked or each.policy.replay for each in list(supervisors))


def enlist(supervisor: Supervisor) -> None:
    supervisors[supervisor] = None
    start_log()


def dismiss(supervisor: Supervisor) -> None:
    supervisors.pop(supervisor, None)
    if not _is_wanted() and _flight() is not None:
        _flight().stop()


def start_log() -> FlightLog | None:
    if thread.replaying or not (_is_wanted() and tf.executing_eagerly()) or _flight() is None:
        return None
    return _flight().start(_is_wanted)


def current_log() -> FlightLog | None:
    """This thread's, unless it is resting or paused."""
    log = _flight() and _flight().current()
    return log if log is not None and not log.pauses else None


def log_paused() -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext() if _flight() is None else _flight().paused()


def open_tape(tape: tf.GradientTape, outermost: bool) -> None:
    log = start_log() if outermost else current_log()
    if log is not None and not log.pauses:
        if outermost and tape not in log.tapes:
            log.begin_pass()
        log.tapes.add(tape)


def close_tape() -> None:
    if (log := current_log()) is not None:
        log.keep_whole()


def differentiate(gradient: Callable[[], Any], target: Any, sources: Any) -> Any:
    log = current_log() if tf.executing_eagerly() else None
    if log is None:
        return gradient()
    log.backward += 1
    try:
        gradients = gradient()
    finally:
        log.backward -= 1
    if not log.backward:  # as it is within `tf.recompute_grad`
        pairs = zip(tf.nest.flatten(sources), tf.nest.flatten(gradients), strict=False)
        reached = (it for it, found in pairs if found is not None and not isinstance(it, tf.Tensor))
        log.note_pass(target, gradients, map(key, reached))
    return gradients


def logged_step(
    supervisor: Supervisor, goals: Goals, targets: Iterable[UpdateTarget] = ()
) -> LoggedStep | None:
    """All that the log has now, to be played back as far as it leads to the `goals`."""
    log = _flight() and _flight().current()
    if log is None:
        return None
    from nanguard.backends.tensorflow._explain.flight.playback import LoggedStep

    return LoggedStep(log, goals, targets, supervisor.warn_on_error)


def logged_arguments(
    supervisor: Supervisor, role: Role, call: FunctionCall, targets: Iterable[UpdateTarget] = ()
) -> LoggedStep | None:
    """The eager operations behind a compiled call's tensors. Most often there are none."""
    log = _flight() and _flight().current()
    if log is None or not any(each.entries for each in log.stretches()):
        return None
    with contextlib.suppress(TypeError):  # a dict whose keys cannot be sorted
        flat = tf.nest.flatten(call[1:], expand_composites=True)
        tensors = [each for each in flat if isinstance(each, tf.Tensor | tf.Variable)]
        return logged_step(supervisor, [(role, tensors)], targets)
    return None


def note_update(target: UpdateTarget) -> None:
    if (log := _flight() and _flight().current()) is not None:
        log.note_update(target.places)
    else:
        start_log()


class EagerUpdate:
    """Keeps the log while an update is judged, and for longer only if that is bad."""

    def __init__(self, target: UpdateTarget, update: Update, checked: CheckedTensors) -> None:
        self.update = dataclasses.replace(update, run=self._run)
        self._target, self._given, self._checked = target, update, checked
        self._log = current_log()
        # Replicas share the log, and the next one begins its pass while this one waits here.
        self._pauses = 0 if tf.distribute.has_strategy() else 1
        self._step = target.tracker.step
        self._logged: LoggedStep | None = None

    def __enter__(self) -> EagerUpdate:
        if self._log is not None:
            self._log.pauses += self._pauses
        return self

    def __exit__(self, *error: object) -> None:
        self.update = self._given  # which ends a cycle that would keep the gradients alive
        if self._log is not None:
            self._log.pauses -= self._pauses
            self._log.note_update(self._target.places)

    def on_bad_step(self) -> None:
        """Call while weights and buffers are as the step left them."""
        target = self._target
        with target.supervisor.warn_on_error("the flight recorder"):
            goals = [*goals_of(self._checked), (Role.RATE, self._rate())]
            self._logged = logged_step(target.supervisor, goals, [target])
            if self._logged is not None:
                self._logged.freeze()

    def source(self, call: FunctionCall | None) -> Replayable:
        """`call` is of the watched function that made the update."""
        step = self._logged or logged_step(self._target.supervisor, [])
        if step is None or self._log is None:
            return _Unlogged(call)
        step.call, step.always = call, asked_for(self._step)
        return step

    def _rate(self) -> Any:
        if self._log is None:
            return None
        with self._log.following_optimizer():
            return self._given.rate()

    def _run(self, gradients: Any) -> Any:
        if self._log is None:
            return self._given.run(gradients)
        self._log.note_update(self._target.places)
        with self._log.stepping_aside():
            return self._given.run(gradients)


class _Unlogged(Replayable):
    def __init__(self, call: FunctionCall | None) -> None:
        self._call = call

    def batch(self) -> Any:
        return self._call and self._call[1:]


def sound_buffers(checked: CheckedTensors) -> list[Any]:
    return [each.written.variable for each in checked.judged_buffers if measure(each.before).finite]


def goals_of(checked: CheckedTensors) -> Goals:
    return [
        (Role.LOSS, checked.loss),
        *((Role.GRADIENT, list(stage.values())) for stage in checked.stages),
        (Role.BUFFER, sound_buffers(checked)),
        (Role.CHECK, [check.tensor for check in checked.checks]),
    ]
