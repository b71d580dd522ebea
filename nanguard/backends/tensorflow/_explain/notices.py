"""Notices a loss or metric that is not finite, where no update follows from it."""

from __future__ import annotations

import contextlib
import functools
import math
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from nanguard.backends.tensorflow._explain import tracing
from nanguard.backends.tensorflow._step.variables import is_inexact
from nanguard.backends.tensorflow._step.writes import Written
from nanguard.core.measurements import Fault, Measurements, Role, scalar_faults
from nanguard.core.scan import measure
from nanguard.core.sites import is_own_file, is_user_file
from nanguard.diagnosis import limits
from nanguard.diagnosis.blame import find_origins, looks_deliberate
from nanguard.guard.interfaces import Replayable
from nanguard.guard.step import thread
from nanguard.guard.supervisor import Supervisor
from nanguard.reporting.console import say
from nanguard.reporting.failures import WarnOnError

# Given a supervisor, variables with their values at the start, and `ReplayPlan.mark`.
PlanMaker = Callable[[Supervisor, Any, Any], "Replayable | None"]

HEADLINE = "a loss or metric of the evaluation is not finite"

_warn_on_error = WarnOnError()
_poisoned: set[int] = set()  # the metrics' variables that were not finite at the last look
_failures: weakref.WeakKeyDictionary[BaseException, PlanMaker] = weakref.WeakKeyDictionary()


def addressee() -> Supervisor | None:
    """Of several guards, the one that has last seen an update, or else the newest."""

    def last_update(supervisor: Supervisor) -> int:
        return max((each.last_update for each in list(supervisor.trackers.values())), default=0)

    return max(reversed(list(tracing.supervisors)), key=last_update, default=None)


def on_read(original: Any, tensor: Any) -> Any:
    """The device has been waited for already, so a look at a single number costs nothing."""
    array = original(tensor)
    is_number = getattr(array, "ndim", 1) == 0 and array.dtype.kind in "fV"
    if is_number and not thread.replaying and (log := tracing.current_log()) is not None:
        with _warn_on_error("the check of a value"):
            if array.dtype.isbuiltin and not math.isfinite(array) and _is_the_scripts():
                log.bad_read = tensor
                _notice_read(log, tensor, float(array))
    return array


def _is_the_scripts() -> bool:
    """Whether the read, above the hook and the libraries' frames, is not nanguard's."""
    frame: Any = sys._getframe()
    for inside in (is_own_file, lambda file: not (is_user_file(file) or is_own_file(file))):
        while frame.f_back is not None and inside(frame.f_code.co_filename):
            frame = frame.f_back
    return not is_own_file(frame.f_code.co_filename)


def _notice_read(log: Any, tensor: Any, number: float) -> None:
    """A training loss is left to the update that it feeds."""
    supervisor = addressee()
    if supervisor is None or not log.may_look():
        return
    with tracing.log_paused():
        step = tracing.logged_step(supervisor, [(Role.LOSS, tensor)])
        if step is None or not step.is_evaluation() or (math.isinf(number) and is_mask(step)):
            return
    log.silence()
    faults = scalar_faults(Role.CHECK, "the value", number)
    supervisor.notice(HEADLINE, Measurements(faults=faults), step)


def is_mask(step: Replayable) -> bool:
    """Whether an infinity was meant, as the least of some masked scores is."""
    slow = functools.partial(say, "looking for the origin of an infinite value")
    with contextlib.suppress(limits.Abandoned), limits.limited(slow):
        targets = trace.targets if (trace := step.replay()) else ()
        origins = find_origins([value for _, value in targets if value.marks is not None])
        return not origins or looks_deliberate(origins[0])
    return True


def is_keras_own(function: Any) -> bool:
    return str(getattr(function, "__module__", "")).startswith(("keras.", "tf_keras."))


def is_evaluation(function: Any, graph: Any) -> bool:
    """Whether a compiled function uses weights. Keras's own are left to its integration."""
    return not is_keras_own(function) and any(each.trainable for each in graph.variables)


def check_metrics(written: Sequence[Written], plan: PlanMaker) -> None:
    """Call after a compiled evaluation. Its metrics show a bad batch only when they are read."""
    log = tracing.current_log()
    if log is None or log.silenced:
        return
    faults, spoiled = [], []
    with _warn_on_error("the check of the metrics"), tracing.log_paused():
        for variable, name, *_ in written:
            if not is_inexact(variable) or np.isfinite(variable.read_value()).all():
                _poisoned.discard(id(variable))
            elif id(variable) not in _poisoned:
                _poisoned.add(id(variable))
                stats = measure(variable)
                # The least or the greatest so far begins as an infinity.
                if stats.nan or not name.endswith(("min", "max")):
                    faults.append(Fault(Role.CHECK, name, stats))
                    spoiled.append(variable)
    if faults and (supervisor := addressee()) is not None:
        log.silence()
        start = [(each, tf.zeros_like(each)) for each in spoiled]
        source = plan(supervisor, start, lambda recorder, *_: recorder.target(Role.LOSS, spoiled))
        supervisor.notice(HEADLINE, Measurements(faults=faults), source)


def note_failure(error: BaseException, plan: PlanMaker) -> None:
    """Keeps the compiled call that has raised, in case nothing catches its error."""
    if not isinstance(error, tf.errors.OutOfRangeError):
        _failures.clear()
        with contextlib.suppress(TypeError):
            _failures[error] = plan


def failed_call(error: BaseException) -> PlanMaker | None:
    return _failures.get(error) if isinstance(error, tf.errors.OpError) else None
