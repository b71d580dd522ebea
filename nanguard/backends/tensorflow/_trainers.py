"""All that the Keras integration uses of this adapter, beyond its public names."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from nanguard.backends.tensorflow._auto import install_for_keras
from nanguard.backends.tensorflow._explain import tracing
from nanguard.backends.tensorflow._guard import Guard
from nanguard.backends.tensorflow._optimizers import dispatch
from nanguard.backends.tensorflow._step.passes import in_reach
from nanguard.backends.tensorflow._step.variables import components
from nanguard.backends.tensorflow._step_call import TrainerCall
from nanguard.backends.tensorflow._supervisor import unwrapped
from nanguard.backends.tensorflow._thread import current_pass
from nanguard.core.measurements import Role
from nanguard.guard.base import guard_around
from nanguard.guard.interfaces import Replayable
from nanguard.guard.supervisor import Supervisor

__all__ = ["call_step", "guard_of", "install_for_keras", "take_applied"]


def guard_of(optimizer: Any) -> Guard | None:
    """A guard with the supervisor that protects this optimizer, if one does."""
    protection = dispatch.protection_of(unwrapped(optimizer))
    return None if protection is None else guard_around(Guard, protection.supervisor)


def take_applied() -> Any:
    """After a step's updates: whether the policy let them all run. In a graph, a tensor."""
    found = current_pass()
    applied, found.applied = found.applied, True
    return applied if in_reach(applied) else True


def call_step(
    supervisor: Supervisor, function: Callable[..., Any], args: tuple[Any, ...], eager: bool
) -> tuple[Any, Callable[[str, Sequence[Any]], Replayable | None]]:
    """Returns the step's logs, and a way to explain one of them, given the metrics' variables."""
    if eager:
        logs = function(*args)
        if (log := tracing.current_log()) is not None:
            log.silence()  # Keras reads the logs, and its integration gives the notice.
        return logs, lambda name, _: tracing.logged_step(supervisor, [(Role.LOSS, logs[name])])
    with tracing.log_paused(), TrainerCall(function, args, {}) as call:
        logs = function(*args)

    def source(name: str, metrics: Sequence[Any]) -> Replayable | None:
        def mark(recorder: Any, result: Any, error: Exception | None) -> None:
            recorder.target(Role.LOSS, result.get(name) if isinstance(result, dict) else None)

        empty = [(it, tf.zeros(it.shape, it.dtype)) for each in metrics for it in components(each)]
        return call.compiled.plan_to_mark(supervisor, empty, mark) if call.compiled else None

    return logs, source
