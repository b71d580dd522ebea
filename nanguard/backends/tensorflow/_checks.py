"""`check_numerics`: a failure belongs to the guarded update of its step, or else it raises."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from nanguard.backends.tensorflow import (
    _ancestry,
    _dispatch,
    _internals,
    _listeners,
    _replay,
    _steps,
)
from nanguard.backends.tensorflow import _reductions as reductions
from nanguard.backends.tensorflow._passes import Check, current_notes, current_pass, in_reach
from nanguard.core.incident import NonFiniteError, printable
from nanguard.core.scan import measure

# Taken now, because `nanguard run` replaces it with a hook that calls this module.
_plain_check = tf.debugging.check_numerics
_KINDS = ("NaN", "+inf", "-inf")


class CheckFailed(NonFiniteError, tf.errors.InvalidArgumentError):
    """Both what nanguard raises, and what code written for TensorFlow's own check catches."""

    def __init__(self, message: str) -> None:
        tf.errors.InvalidArgumentError.__init__(self, None, None, message)
        self.incident = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.message,)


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
        if stats.finite:
            return _plain_check(tensor, message, name)  # which also checks the gradient
        return _defer_or_raise(Check(label, tensor, CheckFailed(_describe(label, stats[:3]))))

    def check(value: tf.Tensor) -> tf.Tensor:
        with tf.control_dependencies([_complain(label, reductions.counts(value))]):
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


def _describe(label: str, counts: Any) -> str:
    found = ", ".join(f"{n} {kind}" for n, kind in zip(counts, _KINDS, strict=True) if n)
    return f"{printable(label)}: the tensor has {found}"


def _defer_or_raise(check: Check) -> tf.Tensor:
    found, step, replay = current_pass(), _steps.current(), _replay.current()
    if replay is not None:
        replay.note_failed_check(check.tensor)
    elif any(check.tensor is each for each in tf.nest.flatten(found.reported)):
        pass  # the guard has just dealt with this very value
    elif (step is not None and step.watched) or _dispatch.update_expected(found):
        found.checks.append(check)
    else:
        assert check.error is not None
        raise check.error
    return tf.identity(check.tensor)


def _build(label: str, tensor: tf.Tensor, check: Callable[[tf.Tensor], tf.Tensor]) -> tf.Tensor:
    """The check, with a switch by which an update that is built later can take it over."""
    found = current_pass()
    with tf.name_scope("nanguard"):
        armed = tf.compat.v1.placeholder_with_default(True, ())
        in_session = not tf.compat.v1.executing_eagerly_outside_functions()
        if in_session and not _ancestry.at_top_level(armed):
            return check(tensor)  # nothing can be fed here
        found.checks.append(Check(label, tensor, armed=armed))
        if found.reported is not None and in_reach(found.reported):
            armed &= ~found.reported  # it follows an update, which has answered for a bad step
        checked = check(tf.where(armed, tensor, tf.zeros((), tensor.dtype)))
        return tf.where(armed, checked, tensor)


def _complain(label: str, counts: tf.Tensor) -> Any:
    if _internals.in_xla() and tf.compat.v1.executing_eagerly_outside_functions():
        _listeners.install()
        alarm = _Alarm(label)
        current_notes().alarms[alarm] = None
        return alarm.counts.assign_add(tf.cast(counts, tf.int64), read_value=False)
    heading = f"{label}: the tensor's counts of {', '.join(_KINDS)} are"
    return tf.debugging.Assert(tf.reduce_all(tf.equal(counts, 0)), [heading, counts])


class _Alarm:
    """XLA drops every operation that could raise. So the graph counts, and the host raises."""

    def __init__(self, label: str) -> None:
        self._label = label
        self.counts = _internals.private_variable(np.zeros(3, np.int64), "check")

    def raise_if_set(self) -> None:
        counts = self.counts.numpy()
        if counts.any():
            self.counts.assign(np.zeros_like(counts))
            raise CheckFailed(_describe(self._label, counts))
