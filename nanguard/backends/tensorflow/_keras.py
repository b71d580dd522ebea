"""Keras 3 optimizers, on Keras's TensorFlow backend."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from nanguard.backends.tensorflow import _dispatch, _internals, _listeners, _replay, _writes
from nanguard.backends.tensorflow._dispatch import Protection, protected
from nanguard.backends.tensorflow._gate import Gate
from nanguard.backends.tensorflow._hooks import hook_method
from nanguard.backends.tensorflow._passes import current_pass
from nanguard.backends.tensorflow._update import Gradients, Update, as_gradient, needs_verifying
from nanguard.backends.tensorflow._variables import key
from nanguard.backends.tensorflow._writes import Kind

Optimizer, LossScaleOptimizer = keras.optimizers.Optimizer, keras.optimizers.LossScaleOptimizer


def on_tensorflow() -> bool:
    return keras.backend.backend() == "tensorflow"


@functools.cache
def install() -> None:
    if not on_tensorflow():
        return
    hook_method(Optimizer, "apply", _on_apply)
    hook_method(LossScaleOptimizer, "apply", _on_apply)
    hook_method(LossScaleOptimizer, "scale_loss", _on_scale_loss)
    hook_method(keras.Variable, _internals.KERAS_WRITE, _listeners.on_write)
    _writes.WRITERS[:0] = [
        (Optimizer, Kind.OPTIMIZER),
        (keras.metrics.Metric, Kind.TALLY),
        (keras.random.SeedGenerator, Kind.COUNTER),
        (keras.layers.Layer, Kind.BUFFER),
    ]


def core_of(optimizer: Any) -> Any:
    """Protection goes by the inner optimizer, since `compile` may wrap it in a loss scaler."""
    return optimizer.inner_optimizer if isinstance(optimizer, LossScaleOptimizer) else optimizer


def _on_scale_loss(original: Any, optimizer: Any, loss: Any) -> Any:
    scaled = original(optimizer, loss)
    current_pass().scaled = scaled, loss
    return scaled


def _on_apply(original: Any, optimizer: Any, grads: Any, trainable_variables: Any = None) -> None:
    protection, replay = protected.get(core_of(optimizer)), _replay.local.replay
    if protection is None and replay is not None:
        return None
    if protection is None or protection.busy() or _internals.exporting():
        return original(optimizer, grads, trainable_variables)
    grads = list(grads)
    given = None if trainable_variables is None else list(trainable_variables)
    gate = _gate_for(protection, optimizer, given) if grads else None
    keys = [key(each) for each in (_internals.built_on(optimizer) if given is None else given)]
    pairs = list(zip(keys, grads, strict=False))
    gradients = {k: as_gradient(gradient) for k, gradient in pairs if gradient is not None}
    if gate is None or not gradients or len(keys) != len(grads) or set(keys) - set(gate.places):
        return original(optimizer, grads, given)  # for Keras's own error

    def run(changed: Gradients) -> None:
        with protection.updating():
            original(optimizer, [g if g is None else changed[k] for k, g in pairs], given)

    update = _describe(optimizer, gate, gradients, run)
    if replay is not None:
        return replay.note_update(gate, update)
    _dispatch.submit(gate, update)
    return None


def _gate_for(protection: Protection, optimizer: Any, given: Sequence[Any] | None) -> Gate | None:
    if not optimizer.built:
        if given is None:
            return None
        # Not in the branch, whose variables a skip would leave uninitialised.
        with keras.name_scope(optimizer.name, caller=optimizer):
            optimizer.build(given)
        optimizer.built = True
    if id(optimizer) not in protection.gates:
        rate = core_of(optimizer).learning_rate  # a scheduler's to set, and no rollback's
        state = [each for each in optimizer.variables if each is not rate]
        protection.add_gate(id(optimizer), _internals.built_on(optimizer), state)
    return protection.gates[id(optimizer)]


def _describe(optimizer: Any, gate: Gate, gradients: Gradients, run: Any) -> Update:
    core = core_of(optimizer)

    def scaled_rate(factor: Any) -> Any:
        rate = tf.convert_to_tensor(core.learning_rate)
        return _internals.keras_rate(core, rate * tf.cast(factor, rate.dtype))

    dynamic = core is not optimizer
    return Update(
        gradients,
        run,
        lambda: core.learning_rate,
        scaled_rate,
        needs_verifying(core, getattr(core, "epsilon", None), gate.weights),
        tf.convert_to_tensor(optimizer.dynamic_scale) if dynamic else core.loss_scale_factor,
        dynamic,
    )
