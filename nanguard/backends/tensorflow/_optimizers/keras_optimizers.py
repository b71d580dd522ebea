"""Keras 3 optimizers, on Keras's TensorFlow backend. This module does not import Keras."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from nanguard.backends.tensorflow import _internals
from nanguard.backends.tensorflow._explain.replay import running_replay
from nanguard.backends.tensorflow._internals import keras2
from nanguard.backends.tensorflow._optimizers import dispatch
from nanguard.backends.tensorflow._optimizers.dispatch import Protection
from nanguard.backends.tensorflow._protect.optimizer import ProtectedVariables
from nanguard.backends.tensorflow._step.update import (
    Gradients,
    Update,
    as_gradient,
    needs_verifying,
)
from nanguard.backends.tensorflow._step.variables import key
from nanguard.backends.tensorflow._thread import current_pass


def is_optimizer(candidate: Any) -> bool:
    keras = sys.modules.get("keras")
    is_keras_3 = keras is not None and "keras" not in keras2.PACKAGES
    return is_keras_3 and isinstance(candidate, sys.modules["keras"].optimizers.Optimizer)


def on_tensorflow() -> bool:
    return sys.modules["keras"].backend.backend() == "tensorflow"


def on_init(original: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
    original(optimizer, *args, **kwargs)
    if not _is_scaler(optimizer):
        dispatch.protection_of(optimizer)


def _is_scaler(optimizer: Any) -> bool:
    return isinstance(optimizer, sys.modules["keras"].optimizers.LossScaleOptimizer)


def inner_optimizer(optimizer: Any) -> Any:
    """Protection goes by the inner optimizer, since `compile` may wrap it in a loss scaler."""
    return optimizer.inner_optimizer if _is_scaler(optimizer) else optimizer


def on_scale_loss(original: Any, optimizer: Any, loss: Any) -> Any:
    scaled = original(optimizer, loss)
    current_pass().scaled = scaled, loss
    return scaled


def on_apply(original: Any, optimizer: Any, grads: Any, trainable_variables: Any = None) -> None:
    protection, replay = dispatch.protection_of(inner_optimizer(optimizer)), running_replay()
    if protection is None and replay is not None:
        return None
    if protection is None or protection.busy() or _internals.exporting():
        return original(optimizer, grads, trainable_variables)
    grads = list(grads)
    given = None if trainable_variables is None else list(trainable_variables)
    target = _target_for(protection, optimizer, given) if grads else None
    keys = [key(each) for each in (_internals.built_on(optimizer) if given is None else given)]
    pairs = list(zip(keys, grads, strict=False))
    gradients = {k: as_gradient(gradient) for k, gradient in pairs if gradient is not None}
    if target is None or not gradients or len(keys) != len(grads) or set(keys) - set(target.places):
        return original(optimizer, grads, given)  # for Keras's own error

    def run(changed: Gradients) -> None:
        with protection.updating():
            original(optimizer, [g if g is None else changed[k] for k, g in pairs], given)

    update = _describe(optimizer, target, gradients, run)
    if replay is not None:
        return replay.note_update(target, update)
    dispatch.submit(target, update)
    return None


def _target_for(
    protection: Protection, optimizer: Any, given: Sequence[Any] | None
) -> ProtectedVariables | None:
    if not optimizer.built:
        if given is None:
            return None
        # Not in the branch, whose variables a skip would leave uninitialised.
        with sys.modules["keras"].name_scope(optimizer.name, caller=optimizer):
            optimizer.build(given)
        optimizer.built = True
    if id(optimizer) not in protection.targets:
        rate = inner_optimizer(optimizer).learning_rate  # a scheduler's to set, and no rollback's
        state = [each for each in optimizer.variables if each is not rate]
        weights = _internals.built_on(optimizer)
        protection.add_target(id(optimizer), inner_optimizer(optimizer), weights, state)
    return protection.targets[id(optimizer)]


def _describe(optimizer: Any, target: ProtectedVariables, gradients: Gradients, run: Any) -> Update:
    core = inner_optimizer(optimizer)

    def scaled_rate(factor: Any) -> Any:
        rate = tf.convert_to_tensor(core.learning_rate)
        return _internals.keras_rate(core, rate * tf.cast(factor, rate.dtype))

    dynamic = core is not optimizer
    return Update(
        gradients,
        run,
        lambda: core.learning_rate,
        scaled_rate,
        needs_verifying(core, getattr(core, "epsilon", None), target.weights),
        tf.convert_to_tensor(optimizer.dynamic_scale) if dynamic else core.loss_scale_factor,
        dynamic,
    )
