"""What `nanguard.install` does once Keras is imported."""

from __future__ import annotations

import sys
import weakref
from typing import Any

from nanguard.guard.automatic import on_uninstall
from nanguard.guard.base import new_automatic_guard, supervisor_of
from nanguard.guard.run import RunSettings
from nanguard.integrations.keras._callback import (
    BACKENDS,
    GuardCallback,
    attach,
    backend,
    put_in_order,
)
from nanguard.integrations.keras._link import link_of, unlink
from nanguard.integrations.keras._moments import AUTOMATIC, CALLBACK, LOADING
from nanguard.integrations.keras._optimizers import optimizers_of
from nanguard.integrations.keras._versions import PACKAGES, Callback, keras_of, trains_in_session

_models: weakref.WeakSet[Any] = weakref.WeakSet()  # that have trained under `install`


class _Attached(GuardCallback):
    def __init__(self, guard: Any) -> None:
        Callback.__init__(self)
        self.guard = guard


def install(settings: RunSettings) -> None:
    for package in filter(None, map(sys.modules.get, PACKAGES)):
        _install(package, settings)


def _install(package: Any, settings: RunSettings) -> None:
    name = package.backend.backend()
    if name in BACKENDS:  # the others cannot train
        CALLBACK.apply(settings)
        LOADING.apply(settings)
        AUTOMATIC.apply(settings)
        on_uninstall.callback(_detach_all)
    if name == "tensorflow":  # whose adapter also guards Keras's optimizers outside `fit`
        backend(package).install_for_keras(settings)


def on_train_begin(original: Any, callbacks: Any, *args: Any, **kwargs: Any) -> Any:
    guarded = any(isinstance(each, GuardCallback) for each in callbacks.callbacks)
    model = getattr(callbacks, "model", None)
    # A custom loop may drive callbacks too. It has no train function, and so needs no new one.
    if not guarded and getattr(model, "train_function", None) and _can_attach(model):
        callback = _Attached(_guard_for(model))
        callback.set_model(model)
        callbacks.callbacks.insert(0, callback)
        put_in_order(callbacks.callbacks)
    return original(callbacks, *args, **kwargs)


def on_train_on_batch(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    if _can_attach(model):
        attach(_guard_for(model), model)
    return original(model, *args, **kwargs)


def _can_attach(model: Any) -> bool:
    """In a session, the TensorFlow adapter has guarded the optimizer as the graph was built."""
    return bool(optimizers_of(model)) and not trains_in_session(model)


def _guard_for(model: Any) -> Any:
    """Nothing is guarded twice: a guard that the script has given the model goes on."""
    _models.add(model)
    joined = backend(keras_of(model))
    known = [*map(joined.guard_of, optimizers_of(model)), link_of(model).guard]
    return next(filter(None, known), None) or new_automatic_guard(joined.Guard)


def _detach_all() -> None:
    while _models:
        model = _models.pop()
        guard = link_of(model).guard
        if guard is not None and supervisor_of(guard).automatic:
            supervisor_of(guard).close()
            supervisor_of(guard).dismiss()
            unlink(model)
