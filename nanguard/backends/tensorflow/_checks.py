"""`check_numerics`: a failure belongs to the guarded update of its step, or else it raises."""

from __future__ import annotations

import atexit
import logging
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from nanguard.backends.tensorflow import _internals
from nanguard.backends.tensorflow._explain.replay import running_replay
from nanguard.backends.tensorflow._graph_facts import GraphFacts, note
from nanguard.backends.tensorflow._moments import CALLS
from nanguard.backends.tensorflow._optimizers import dispatch
from nanguard.backends.tensorflow._step import reductions
from nanguard.backends.tensorflow._step.errors import KINDS, CheckFailed
from nanguard.backends.tensorflow._step.passes import Check, in_reach, passes_of
from nanguard.backends.tensorflow._step_call import TrainingCall
from nanguard.backends.tensorflow._thread import current_pass, local
from nanguard.backends.tensorflow._v1 import ancestry
from nanguard.core.scan import measure
from nanguard.reporting.console import say

# Taken now, because `install` replaces it with a hook that calls this module.
_plain_check = tf.debugging.check_numerics


@tf.autograph.experimental.do_not_convert
def check_numerics(tensor: Any, message: str, name: str | None = None) -> tf.Tensor:
    """`tf.debugging.check_numerics`, but it counts the bad elements, and works under XLA.

    In a step with a guarded update, a failure marks the step bad and the policy decides.
    Otherwise it raises `tf.errors.InvalidArgumentError`: under XLA, when the function returns.
    """
    tensor = tf.convert_to_tensor(tensor)
    if not tensor.dtype.is_floating:
        raise TypeError(f"check_numerics needs a floating-point tensor, not {tensor.dtype.name}")
    label = _label(tensor, message, name)
    if tf.executing_eagerly():
        stats = measure(tensor)
        if stats.finite and _in_guarded_step():
            return tf.identity(tensor)
        if stats.finite:
            return _plain_check(tensor, message, name)  # which also checks the gradient
        return _defer_or_raise(Check(label, tensor, CheckFailed(label, stats[:3])))

    def check(value: tf.Tensor) -> tf.Tensor:
        with tf.control_dependencies([_complain(label, value)]):
            return tf.identity(value, name) if _internals.in_xla() else _plain_check(value, message)

    return _build(label, tensor, check)


def on_plain_check(original: Any, tensor: Any, message: str, name: str | None = None) -> tf.Tensor:
    if not tf.executing_eagerly():
        tensor = tf.convert_to_tensor(tensor)
        label = _label(tensor, message, name)
        return _build(
            label, tensor, lambda value: original(tensor=value, message=message, name=name)
        )
    try:
        return original(tensor=tensor, message=message, name=name)
    except tf.errors.InvalidArgumentError as error:
        tensor = tf.convert_to_tensor(tensor)
        if not tensor.dtype.is_floating or measure(tensor).finite:
            raise
        failed = Check(_label(tensor, message, name), tensor, error)
    return _defer_or_raise(failed)


def _label(tensor: tf.Tensor, message: Any, name: str | None) -> str:
    text = message.decode(errors="replace") if isinstance(message, bytes) else str(message)
    own = name or (None if tf.executing_eagerly() else getattr(tensor, "name", None))
    return f"{text} ({own})" if own and text else text or own or "tensor"


def _in_guarded_step() -> bool:
    step = TrainingCall.running()
    watched = running_replay() is not None or (step is not None and step.watched)
    return watched or dispatch.update_expected(local.eager_pass)


def _defer_or_raise(check: Check) -> tf.Tensor:
    found, replay = current_pass(), running_replay()
    if replay is not None:
        replay.note_failed_check(check.tensor)
    elif any(check.tensor is each for each in tf.nest.flatten(found.reported)):
        pass  # the guard has just dealt with this very value
    elif _in_guarded_step():
        found.checks.append(check)
    else:
        assert check.error is not None
        raise check.error
    return tf.identity(check.tensor)


def _build(label: str, tensor: tf.Tensor, check: Callable[[tf.Tensor], tf.Tensor]) -> tf.Tensor:
    """The check, with a switch by which an update that is built later can take it over."""
    found = current_pass()
    in_session = not tf.compat.v1.executing_eagerly_outside_functions()
    if not in_session and _called_by_training_step():
        _DeferredCheck(label).count(tensor)  # the update cannot reach into this function
        return tf.identity(tensor)
    with tf.name_scope("nanguard"):
        armed = tf.compat.v1.placeholder_with_default(True, ())
        if in_session and not ancestry.at_top_level(armed):
            return check(tensor)  # nothing can be fed here
        counts = reductions.counts(tensor) if in_session else None
        found.checks.append(Check(label, tensor, armed=armed, counts=counts))
        if found.reported is not None and in_reach(found.reported):
            armed &= ~found.reported  # it follows an update, which has answered for a bad step
        checked = check(tf.where(armed, tensor, tf.zeros((), tensor.dtype)))
        return tf.where(armed, checked, tensor)


def _called_by_training_step() -> bool:
    """Whether the tape that is open was opened outside the function or branch being traced."""
    if not dispatch.protected or _internals.exporting():
        return False
    here = tf.compat.v1.get_default_graph()
    graphs = _internals.enclosing_functions()
    passes = [found for each in graphs for found in passes_of(each).values() if found.origin]
    if passes:
        return passes[0].graph is not here
    return bool(local.eager_pass.tapes) and dispatch.update_expected(local.eager_pass)


def _complain(label: str, tensor: tf.Tensor) -> Any:
    if _internals.in_xla() and tf.compat.v1.executing_eagerly_outside_functions():
        return _DeferredCheck(label).count(tensor)  # XLA drops every operation that could raise
    counts = reductions.counts(tensor)
    heading = f"{label}: the tensor's counts of {', '.join(KINDS)} are"
    return tf.debugging.Assert(tf.reduce_all(tf.equal(counts, 0)), [heading, counts])


class _DeferredCheck:
    """A check that the graph only counts for. The host answers when the call has returned."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._counts = _internals.private_variable(np.zeros(3, np.int64), "check")
        CALLS.apply(self)
        note(GraphFacts(deferred_checks={self: None}))

    def count(self, tensor: tf.Tensor) -> Any:
        counts = tf.cast(reductions.counts(tensor), tf.int64)
        return self._counts.assign_add(counts, read_value=False)

    def answer(self, step_was_bad: bool) -> None:
        counts = self._counts.numpy()
        if not counts.any():
            return
        self._counts.assign(np.zeros_like(counts))
        if not step_was_bad:
            alike = tf.repeat([np.nan, np.inf, -np.inf], counts)
            _defer_or_raise(Check(self._label, alike, CheckFailed(self._label, counts)))


@atexit.register
def _report_unanswered_checks() -> None:
    for check in local.eager_pass.checks:
        failure = CheckFailed(check.name, measure(check.tensor)[:3])
        text = f"a check failed, and the update that was to answer for it never came: {failure}"
        say(text, logging.ERROR)
