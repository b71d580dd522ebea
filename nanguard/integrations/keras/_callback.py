"""The callback. Its backend's adapter does the guarding; this ties that to Keras's trainer."""

from __future__ import annotations

import functools
import importlib
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

from nanguard.core.incident import Incident
from nanguard.core.policy import Policy
from nanguard.guard.base import supervisor_of
from nanguard.integrations.keras import _checkpoints
from nanguard.integrations.keras._explain.logs import LogWatch
from nanguard.integrations.keras._link import link_of
from nanguard.integrations.keras._moments import CALLBACK
from nanguard.integrations.keras._optimizers import optimizers_of
from nanguard.integrations.keras._versions import Callback, keras, keras_of, trains_in_session

BACKENDS = ("tensorflow", "jax", "torch")


class GuardCallback(Callback):
    """Protects the model that `fit` trains, and explains its bad steps by replay.

    Args:
        policy: what to do about a bad step; by default, skip it.
        out: a folder for the incident log, the run's history and the offending batches.
        on_incident: called with each `Incident`.

    Attributes:
        guard: the `Guard` of Keras's backend, with the incidents and the `state_dict`.
    """

    _starting = False

    def __init__(
        self,
        policy: Policy | None = None,
        *,
        out: str | os.PathLike[str] | None = None,
        on_incident: Callable[[Incident], object] | None = None,
    ) -> None:
        super().__init__()
        self.guard = backend().Guard(policy, out=out, on_incident=on_incident)
        CALLBACK.apply(supervisor_of(self.guard))
        self._settings: dict[str, Any] = {"policy": policy, "out": out, "on_incident": on_incident}

    def __reduce__(self) -> tuple[Any, ...]:
        """Tuners copy their callbacks for each trial. A copy has a fresh guard."""
        return functools.partial(type(self), **self._settings), ()

    def on_train_begin(self, logs: dict[str, Any] | None = None) -> None:
        attach(self.guard, self.model)
        self._starting = True

    def on_epoch_begin(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        if self._starting:  # only now has BackupAndRestore loaded its checkpoint
            self._starting = False
            _checkpoints.begin_fit(self.model)

    def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        supervisor = supervisor_of(self.guard)
        supervisor.poll()
        supervisor.raise_postponed()
        if (watch := link_of(self.model).logs) is not None:  # `uninstall` may have come between
            watch.end()
        if logs is not None:
            logs.update(supervisor.counters())

    def on_train_end(self, logs: dict[str, Any] | None = None) -> None:
        link_of(self.model).at_start = None


class _HideCounters(Callback):
    """Goes before the progress bar. Incidents have their own message there."""

    def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        for name in [name for name in logs or () if name.startswith("nanguard/")]:
            del logs[name]  # type: ignore[union-attr]


def backend(package: Any = keras) -> ModuleType:
    name = package.backend.backend()
    if name not in BACKENDS:
        raise RuntimeError(
            f"GuardCallback needs Keras to run on {', '.join(BACKENDS)}, not on {name}"
        )
    return importlib.import_module(f"{__package__}._on_{name}")


def attach(guard: Any, model: Any) -> None:
    """Replaces the model's train function with a guarded one, which lasts until `compile`."""
    link, optimizers = link_of(model), optimizers_of(model)
    if trains_in_session(model):
        raise TypeError(
            "GuardCallback needs eager execution, which is switched off. Use nanguard.install(), "
            "or give the optimizer to nanguard.backends.tensorflow.Guard().protect before fit"
        )
    joined = backend(keras_of(model))
    if not isinstance(guard, joined.Guard):
        raise TypeError("for Keras 2, GuardCallback needs KERAS_BACKEND=tensorflow")
    if not optimizers:
        raise TypeError("GuardCallback needs a model that was compiled with a Keras optimizer")
    same_guard = link.guard is not None and supervisor_of(link.guard) is supervisor_of(guard)
    if link.training is None or not same_guard or link.optimizers != optimizers:
        link.guard, link.optimizers = guard, optimizers
        link.training = joined.Training(guard, model)
    elif model.train_function is link.train_function:
        return
    link.logs = LogWatch(supervisor_of(guard), model, training=True)
    model.train_function = link.train_function = link.logs.around(link.training.train_function())


def order_callbacks(original: Any, callbacks: Any, *args: Any, **kwargs: Any) -> Any:
    put_in_order(callbacks.callbacks)
    return original(callbacks, *args, **kwargs)


def put_in_order(listed: list[Any]) -> None:
    """Orders the callbacks so that loggers and checkpoints see the counters, wherever it stood."""
    guards = [each for each in listed if isinstance(each, GuardCallback)]
    if len(guards) > 1:
        raise ValueError(f"fit takes one GuardCallback, and got {len(guards)}")
    if guards:
        listed.sort(key=lambda each: each is not guards[0])
        shown = isinstance(listed[-1], keras_of(listed[-1]).callbacks.ProgbarLogger)
        if shown and not isinstance(listed[-2], _HideCounters):
            listed.insert(-1, _HideCounters())
