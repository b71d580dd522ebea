"""Keeps a skipped batch out of the metrics, where one NaN would last to the end of the epoch."""

from __future__ import annotations

from typing import Any

import keras

from nanguard.guard.base import supervisor_of


class Tallies:
    """The values of a model's metric variables before a step."""

    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self._before = {id(each): keras.ops.copy(each.value) for each in model.metrics_variables}

    def sound(self) -> Any:
        """Whether the step has put no NaN or Inf into them, as a tensor."""
        ops = keras.ops
        flags = [
            ops.all(ops.isfinite(each) | ~ops.isfinite(self._before.get(id(each), 0.0)))
            for each in self._model.metrics_variables
        ]
        return ops.all(ops.stack([True, *flags]))

    def restore(self, logs: Any) -> Any:
        """Puts the values back, and returns the step's logs as they would then have been."""
        for variable in self._model.metrics_variables:
            before = self._before.get(id(variable))  # a metric may be built by its first step
            variable.assign(keras.ops.zeros_like(variable) if before is None else before)
        if not isinstance(logs, dict):
            return logs
        results = self._model.get_metrics_result()
        return {name: _like(value, results.get(name)) for name, value in logs.items()}


def withheld_steps(guard: Any) -> int:
    """Grows with each step whose batch must not count: a bad one, unless the guard only warns."""
    supervisor = supervisor_of(guard)
    if supervisor.policy.action == "warn":
        return 0
    return sum(each.bad_steps for each in supervisor.trackers.values())


def _like(logged: Any, result: Any) -> Any:
    """A custom step may log anything under a metric's name."""
    if result is None or not keras.ops.is_tensor(logged) or logged.shape != result.shape:
        return logged
    return keras.ops.cast(result, logged.dtype)
