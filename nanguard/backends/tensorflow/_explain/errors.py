"""Explains an exception or an exit that a NaN has caused. Any other gets no word."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from nanguard.backends.tensorflow._explain import notices, tracing
from nanguard.backends.tensorflow._explain.flight.selection import TensorId
from nanguard.backends.tensorflow._internals import recording as internals
from nanguard.core.measurements import Role
from nanguard.guard.interfaces import Replayable
from nanguard.guard.replay.failures import (
    Evidence,
    causes_of,
    evidence_in,
    host_floats,
    is_about_numbers,
    notice_failure,
)
from nanguard.guard.supervisor import Supervisor

_LATEST = 200  # operations, among which the failed check is looked for


def explain_error(supervisor: Supervisor, error: BaseException) -> None:
    if not supervisor.policy.replay:
        return
    chain, evidence = list(causes_of(error)), evidence_in(error, _array_in)
    failed = next(filter(None, map(notices.failed_call, chain)), None)
    if failed is not None and any(is_about_numbers(each) for each in chain):
        source = failed(supervisor, (), _mark_failure)
    else:
        source = _from_log(supervisor, evidence)
    if source is not None:
        with tracing.log_paused():
            notice_failure(supervisor, error, evidence, source)


def _array_in(value: Any) -> Any:
    variable = internals.as_variable(value)
    if variable is None and internals.tensor_id(value) is None:
        return host_floats(value)
    value = value if variable is None else variable
    return value if value.dtype.is_floating else None


def _from_log(supervisor: Supervisor, evidence: Evidence) -> Replayable | None:
    log, everything = tracing.current_log(), tracing.logged_step(supervisor, [])
    if not evidence.lines or log is None or everything is None:
        return None
    goals = list(evidence.values.values())
    if log.bad_read is not None and any(
        np.ndim(each) == 0 and not tf.is_tensor(each) for each in goals
    ):
        goals = [each for each in goals if tf.is_tensor(each)] or [log.bad_read]
    for entry in everything.logged[-_LATEST:]:
        if evidence.is_at(entry.caller.stack.site):
            goals += [TensorId(each) for each in (*entry.inputs, *entry.outputs) if each]
    step = tracing.logged_step(supervisor, [(Role.LOSS, goals)])
    if step is None or not step.goals:
        return None
    # What a skipped step has returned was reported with that step.
    reported = any(each.bad_steps for each in list(supervisor.trackers.values()))
    return None if reported and not step.uses_weights() else step


def _mark_failure(recorder: Any, result: Any, error: Exception | None) -> None:
    """A compiled call has failed, and now its replay has."""
    if error is not None:
        evidence = Evidence(error, _array_in)
        recorder.target(Role.LOSS, list(evidence.values.values()))
        for record in recorder.trace.records[-_LATEST:]:
            for value in (*record.inputs, *record.outputs) if evidence.is_at(record.site) else ():
                recorder.trace.target(Role.LOSS, value)
