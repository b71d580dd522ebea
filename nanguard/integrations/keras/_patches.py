"""All that the integration patches in Keras."""

from __future__ import annotations

import functools
import importlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from nanguard.integrations.keras import _auto, _checkpoints
from nanguard.integrations.keras._callback import order_callbacks
from nanguard.integrations.keras._explain import logs
from nanguard.integrations.keras._moments import AUTOMATIC, CALLBACK, LOADING
from nanguard.integrations.keras._versions import PACKAGES
from nanguard.patching.patches import Patch, table


def _model(package: str) -> Any:
    keras = importlib.import_module(package)
    return keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])


def _save_and_load(package: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        model, path = _model(package), f"{Path(folder, 'model')}.keras"
        model.save_weights(f"{Path(folder, 'model')}.weights.h5")
        model.save(path)
        importlib.import_module(package).saving.load_model(path).load_weights(path)


def _fit(package: str) -> None:
    model, x = _model(package), np.ones((1, 1), "float32")
    model.compile("sgd", "mse", run_eagerly=True)
    model.fit(x, x, verbose=0)
    model.train_on_batch(x, x)
    model.test_on_batch(x, x)
    model.evaluate(x, x, verbose=0)


_SAVING = (
    "A callback can neither add the guard's state to a checkpoint nor keep a poisoned one out."
)
_LOADING = "Keras tells no callback which checkpoint a model was loaded from."
_ORDER = "Loggers and checkpoints see the guard's counters only if its callback comes first."
_SAMPLES = "Keras shows a callback neither the data set nor the indices of a batch."
_EVALUATING = "A callback sees that a validation loss is NaN, but not the batch that made it so."
_ATTACHING = "A script that knows nothing of nanguard passes no `GuardCallback`."


def _rows(package: str) -> Iterator[Patch]:
    saving, fit = functools.partial(_save_and_load, package), functools.partial(_fit, package)
    model, begin = f"{package}:Model", f"{package}:callbacks.CallbackList.on_train_begin"
    # Private, but the one place behind all public names of `load_model`, however imported.
    load_model = f"{package}.src.saving.saving_lib:load_model"
    yield Patch(f"{model}.save", _checkpoints.on_save, CALLBACK, _SAVING, saving)
    yield Patch(f"{model}.save_weights", _checkpoints.on_save, CALLBACK, _SAVING, saving)
    yield Patch(f"{model}.load_weights", _checkpoints.on_load_weights, LOADING, _LOADING, saving)
    yield Patch(load_model, _checkpoints.on_load_model, LOADING, _LOADING, saving)
    yield Patch(f"{model}.fit", logs.on_fit, CALLBACK, _SAMPLES, fit)
    yield Patch(f"{model}.evaluate", logs.on_evaluate, CALLBACK, _EVALUATING, fit)
    yield Patch(f"{model}.test_on_batch", logs.on_evaluate, CALLBACK, _EVALUATING, fit)
    yield Patch(begin, order_callbacks, CALLBACK, _ORDER, fit)
    yield Patch(begin, _auto.on_train_begin, AUTOMATIC, _ATTACHING, fit)
    yield Patch(f"{model}.train_on_batch", _auto.on_train_on_batch, AUTOMATIC, _ATTACHING, fit)


PATCHES = table(*(row for package in PACKAGES for row in _rows(package)))
