"""All that the integration patches in Keras."""

from __future__ import annotations

import tempfile
from pathlib import Path

import keras
import numpy as np

from nanguard.integrations.keras import _auto, _checkpoints
from nanguard.integrations.keras._callback import order_callbacks
from nanguard.integrations.keras._moments import AUTOMATIC, CALLBACK, LOADING
from nanguard.patching.patches import Patch, table


def _model() -> keras.Model:
    return keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])


def _save_and_load() -> None:
    with tempfile.TemporaryDirectory() as folder:
        model, path = _model(), Path(folder, "model.keras")
        model.save_weights(Path(folder, "model.weights.h5"))
        model.save(path)
        keras.saving.load_model(path).load_weights(path)


def _fit() -> None:
    model, x = _model(), np.ones((1, 1), "float32")
    model.compile("sgd", "mse", run_eagerly=True)
    model.fit(x, x, verbose=0)
    model.train_on_batch(x, x)


_SAVING = (
    "A callback can neither add the guard's state to a checkpoint nor keep a poisoned one out."
)
_LOADING = "Keras tells no callback which checkpoint a model was loaded from."
_ATTACHING = "A script that knows nothing of nanguard passes no `GuardCallback`."

PATCHES = table(
    Patch("keras:Model.save", _checkpoints.on_save, CALLBACK, _SAVING, _save_and_load),
    Patch("keras:Model.save_weights", _checkpoints.on_save, CALLBACK, _SAVING, _save_and_load),
    Patch(
        "keras:Model.load_weights", _checkpoints.on_load_weights, LOADING, _LOADING, _save_and_load
    ),
    # Private, but the one place behind all public names of `load_model`, however imported.
    Patch(
        "keras.src.saving.saving_lib:load_model",
        _checkpoints.on_load_model,
        LOADING,
        _LOADING,
        _save_and_load,
    ),
    Patch(
        "keras:callbacks.CallbackList.on_train_begin",
        order_callbacks,
        CALLBACK,
        "Loggers and checkpoints see the guard's counters only if its callback comes first.",
        _fit,
    ),
    Patch(
        "keras:callbacks.CallbackList.on_train_begin",
        _auto.on_train_begin,
        AUTOMATIC,
        _ATTACHING,
        _fit,
    ),
    Patch("keras:Model.train_on_batch", _auto.on_train_on_batch, AUTOMATIC, _ATTACHING, _fit),
)
