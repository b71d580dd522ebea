"""Joins Keras to the TensorFlow adapter, which takes Keras's optimizers as they are."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from nanguard.backends.tensorflow import Guard
from nanguard.backends.tensorflow._trainers import guard_of, install_for_keras, take_applied
from nanguard.guard.base import supervisor_of
from nanguard.integrations.keras._link import rebuilt_train_function
from nanguard.integrations.keras._metrics import Tallies
from nanguard.integrations.keras._optimizers import optimizers_of

__all__ = ["Guard", "Training", "guard_of", "install_for_keras"]


class Training:
    def __init__(self, guard: Guard, model: Any) -> None:
        self._guard, self._model = guard, model
        for optimizer in optimizers_of(model):
            guard.protect(optimizer, model)

    def train_function(self) -> Callable[..., Any]:
        train_step = self._model.train_step

        def step(data: Any) -> Any:
            tallies = Tallies(self._model)
            logs = train_step(data)
            applied = take_applied()
            if supervisor_of(self._guard).policy.action == "sanitize":
                applied &= tallies.sound()
            if tf.executing_eagerly() or not tf.is_tensor(applied):
                return logs if applied else tallies.restore(logs)
            return tallies.restore(logs, unless=applied)

        # The adapter watches a compiled step by itself.
        watched = self._guard.watch(step) if self._model.run_eagerly else step
        return rebuilt_train_function(self._model, watched)
