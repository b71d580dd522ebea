"""What `nanguard run` does to a script that has imported Keras."""

from __future__ import annotations

import functools
from typing import Any

import keras

from nanguard.integrations._hooks import hook
from nanguard.integrations.keras._callback import BACKENDS, GuardCallback, attach, backend
from nanguard.integrations.keras._link import link_of
from nanguard.integrations.keras._optimizers import optimizers_of


class _Attached(GuardCallback):
    def __init__(self, guard: Any) -> None:
        keras.callbacks.Callback.__init__(self)
        self.guard = guard


@functools.cache
def install() -> None:
    if keras.backend.backend() in BACKENDS:  # the others cannot train
        hook(keras.callbacks.CallbackList, "on_train_begin", _on_train_begin)
        hook(keras.Model, "train_on_batch", _on_train_on_batch)


def _on_train_begin(original: Any, callbacks: Any, *args: Any, **kwargs: Any) -> Any:
    guarded = any(isinstance(each, GuardCallback) for each in callbacks.callbacks)
    model = callbacks.model
    # A custom loop may drive callbacks too. It has no train function, and so needs no new one.
    if not guarded and getattr(model, "train_function", None) and optimizers_of(model):
        callback = _Attached(_guard_for(model))
        callback.set_model(model)
        callbacks.callbacks.insert(0, callback)
    return original(callbacks, *args, **kwargs)


def _on_train_on_batch(original: Any, model: keras.Model, *args: Any, **kwargs: Any) -> Any:
    if optimizers_of(model):
        attach(_guard_for(model), model)
    return original(model, *args, **kwargs)


def _guard_for(model: keras.Model) -> Any:
    """Nothing is guarded twice: a guard that the script has given the model goes on."""
    known = [*map(backend().guard_of, optimizers_of(model)), link_of(model).guard]
    return next(filter(None, known), None) or backend().Guard()
