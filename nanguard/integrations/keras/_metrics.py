"""Keeps a skipped batch out of the metrics, where one NaN would last to the end of the epoch."""

from __future__ import annotations

from typing import Any

from nanguard.guard.base import supervisor_of
from nanguard.integrations.keras._versions import metrics_variables, ops_for, value_of


class Tallies:
    """The values of a model's metric variables before a step."""

    def __init__(self, model: Any) -> None:
        self._model, self._ops = model, ops_for(model)
        self._before = {id(v): self._ops.copy(value_of(v)) for v in metrics_variables(model)}

    def sound(self) -> Any:
        """Whether the step has put no NaN or Inf into them, as a tensor."""
        ops = self._ops
        flags = [
            ops.all(ops.isfinite(each) | ~ops.isfinite(self._before.get(id(each), 0.0)))
            for each in metrics_variables(self._model)
        ]
        return ops.all(ops.stack([True, *flags]))

    def restore(self, logs: Any, unless: Any = None) -> Any:
        """Puts the values back, and returns the step's logs as they would then have been.

        `unless` is a graph's flag. A branch will not do: Keras 2's metrics may leave their replica.
        """
        ops = self._ops

        def choose(now: Any, before: Any) -> Any:
            return before if unless is None else ops.where(unless, now, before)

        def like(logged: Any, result: Any) -> Any:
            """A custom step may log anything under a metric's name."""
            if result is None or not ops.is_tensor(logged) or logged.shape != result.shape:
                return logged
            return choose(logged, ops.cast(result, logged.dtype))

        for variable in metrics_variables(self._model):
            before = self._before.get(id(variable))  # a metric may be built by its first step
            before = ops.zeros_like(variable) if before is None else before
            variable.assign(choose(value_of(variable), before))
        if not isinstance(logs, dict):
            return logs
        results = self._model.get_metrics_result()
        return {name: like(value, results.get(name)) for name, value in logs.items()}


def withheld_steps(guard: Any) -> int:
    """Grows with each step whose batch must not count: a bad one, unless the guard only warns."""
    supervisor = supervisor_of(guard)
    if supervisor.policy.action == "warn":
        return 0
    return sum(each.bad_steps for each in supervisor.trackers.values())
