"""The guard that users of TensorFlow hold."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import tensorflow as tf

from nanguard.backends.tensorflow._supervisor import TensorFlowSupervisor
from nanguard.backends.tensorflow._thread import current_pass
from nanguard.guard.base import BaseGuard, require_function

Optimizer = TypeVar("Optimizer")
Loss = TypeVar("Loss")


class Guard(BaseGuard[TensorFlowSupervisor]):
    """Keeps bad steps from the optimizers that it protects, and reports them."""

    _supervisor_type = TensorFlowSupervisor

    def protect(self, optimizer: Optimizer, model: Any = None) -> Optimizer:
        """Guards every update of a Keras or `compat.v1` optimizer, and returns the optimizer.

        Call it before the training step is traced or built. Buffers are found as the forward pass
        writes them; with `model`, a rollback also restores those that are written elsewhere.
        """
        # Keras 2 raises if the variables of a model are read before it is built.
        if not (model is None or hasattr(type(model), "variables") or hasattr(model, "variables")):
            raise TypeError(
                f"model must be a Keras model or a tf.Module, not {type(model).__name__}"
            )
        self._supervisor.protect(optimizer, model)
        return optimizer

    def watch(self, step: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps a training step, outside any `tf.function`, so that it is explained by replay."""
        require_function(step)
        return self._supervisor.watch(step)

    @tf.autograph.experimental.do_not_convert
    def observe(self, loss: Loss) -> Loss:
        """Names a loss of the coming update, where that is not the target of its gradients."""
        try:
            tensor = loss if tf.is_tensor(loss) else tf.constant(loss, tf.float64)
        except (TypeError, ValueError) as error:
            raise TypeError(f"observe needs a loss, not {type(loss).__name__}") from error
        current_pass().observed.add(tensor)
        return loss
