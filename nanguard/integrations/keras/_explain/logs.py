"""Notices a validation loss or a metric that ends up non-finite, and the batch that made it so."""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

from nanguard.core.measurements import Measurements, Role, scalar_faults
from nanguard.guard.base import supervisor_of
from nanguard.guard.batches import completing
from nanguard.guard.interfaces import Replayable
from nanguard.guard.supervisor import Supervisor
from nanguard.integrations.keras._explain.again import SourceMaker, call_step, unlogged
from nanguard.integrations.keras._explain.samples import DataSet, add_samples
from nanguard.integrations.keras._versions import trains_in_session
from nanguard.patching.patches import shadowed


class LogWatch:
    """A running value may be 0/0 until its first good batch, so only the end of a pass counts."""

    def __init__(self, supervisor: Supervisor, model: Any, training: bool) -> None:
        self._supervisor, self._model, self._training = supervisor, model, training
        self._bad: dict[str, tuple[float, Replayable | None]] = {}
        self._waiting: tuple[Any, SourceMaker] | None = None
        self._bad_steps = self._count_bad_steps()

    def around(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function, updated=())
        def watched(*args: Any) -> Any:
            result, logs, source = call_step(self._supervisor, self._model, function, args)
            self._look()
            self._waiting = logs, source
            if self._supervisor.framework != "jax":  # whose step is still running
                self._look()
            return result

        return watched

    def end(self) -> None:
        """Call when an epoch or an evaluation is over."""
        self._look()
        bad, self._bad = self._bad, {}
        before, self._bad_steps = self._bad_steps, self._count_bad_steps()
        # Where bad batches are not skipped, they spoil the metrics, and have been reported.
        counted = self._bad_steps > before and self._supervisor.policy.action == "warn"
        for name in sorted(bad, key=lambda name: name != "loss")[: 0 if counted else 1]:
            (value, source), place = bad[name], "training" if self._training else "evaluation"
            measurements = Measurements(faults=scalar_faults(Role.CHECK, name, value))
            headline = f"the {name} of the {place} is not finite"
            self._supervisor.notice(headline, measurements, source, once=True)

    def _look(self) -> None:
        waiting, self._waiting = self._waiting, None
        if waiting is None or not isinstance(waiting[0], Mapping):
            return
        with self._supervisor.warn_on_error("the check of the logs"):
            for name, logged in waiting[0].items():
                if (self._training and name == "loss") or getattr(logged, "shape", None) != ():
                    continue
                if math.isfinite(value := _number(logged)):
                    self._bad.pop(name, None)
                elif name not in self._bad:
                    self._bad[name] = value, waiting[1](name)

    def _count_bad_steps(self) -> int:
        return sum(each.bad_steps for each in list(self._supervisor.trackers.values()))


def _number(logged: Any) -> float:
    try:
        return float(logged.detach() if hasattr(logged, "detach") else logged)
    except (TypeError, ValueError):  # A custom step may log anything.
        return 0.0


def on_fit(original: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    given = _arguments(original, model, args, kwargs)
    data_sets = [DataSet([given.get(name) for name in ("x", "y", "sample_weight")])]
    if given.get("validation_data") is not None:
        data_sets.append(DataSet(given["validation_data"], "the validation data"))
    with completing(functools.partial(add_samples, data_sets)):
        return original(model, *args, **kwargs)


def on_evaluate(original: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    link = vars(model).get("_nanguard_link")
    if link is None or link.guard is None or trains_in_session(model) or not _is_compiled(model):
        return original(model, *args, **kwargs)
    given = _arguments(original, model, args, kwargs)
    data_sets = [DataSet([given.get(name) for name in ("x", "y", "sample_weight")])]
    # Within `fit`, samples count in what that was given, which `validation_split` has cut up.
    in_fit = kwargs.get("_use_cached_eval_dataset")
    samples = (
        contextlib.nullcontext()
        if in_fit
        else completing(functools.partial(add_samples, data_sets))
    )
    supervisor = supervisor_of(link.guard)
    watch = LogWatch(supervisor, model, training=False)
    model.make_test_function()
    watched = shadowed(model, "test_function", watch.around(model.test_function))
    with samples, watched, unlogged(supervisor):
        result = original(model, *args, **kwargs)
        watch.end()
    return result


def _is_compiled(model: Any) -> bool:
    return bool(getattr(model, "compiled", False) or getattr(model, "_is_compiled", False))


def _arguments(method: Any, model: Any, args: Any, kwargs: Any) -> Mapping[str, Any]:
    try:
        return _signature(method).bind(model, *args, **kwargs).arguments
    except TypeError:  # Keras says what is wrong.
        return {}


_signature = functools.cache(inspect.signature)
