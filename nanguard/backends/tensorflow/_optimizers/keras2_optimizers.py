"""Keras 2 optimizers, legacy ones and loss scalers too. This module does not import Keras."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from nanguard.backends.tensorflow import _internals
from nanguard.backends.tensorflow._explain.replay import running_replay
from nanguard.backends.tensorflow._internals import keras2
from nanguard.backends.tensorflow._optimizers import dispatch
from nanguard.backends.tensorflow._protect.optimizer import ProtectedVariables
from nanguard.backends.tensorflow._step.update import (
    Gradients,
    Update,
    as_gradient,
    needs_verifying,
)
from nanguard.backends.tensorflow._step.variables import key
from nanguard.backends.tensorflow._thread import current_pass
from nanguard.backends.tensorflow._v1.graph import build_session_update

_LOWEST_SCALE = 1.0  # Keras 2 lowers a dynamic loss scale no further.


def is_optimizer(candidate: Any) -> bool:
    current = any(isinstance(candidate, each.optimizers.Optimizer) for each in keras2.loaded())
    return current or keras2.is_legacy(candidate)


def _is_scaler(optimizer: Any) -> bool:
    scalers = tuple(each.mixed_precision.LossScaleOptimizer for each in keras2.loaded())
    return isinstance(optimizer, scalers)


def inner_optimizer(optimizer: Any) -> Any:
    """Protection goes by the inner optimizer, since `compile` may wrap it in a loss scaler."""
    return optimizer.inner_optimizer if _is_scaler(optimizer) else optimizer


def on_init(original: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
    original(optimizer, *args, **kwargs)
    dispatch.protection_of(optimizer)


def on_scale_loss(original: Any, optimizer: Any, loss: Any) -> Any:
    if callable(loss):
        return lambda: on_scale_loss(original, optimizer, loss())
    scaled = original(optimizer, loss)
    current_pass().scaled = scaled, loss
    return scaled


def on_unscale(original: Any, optimizer: Any, grads: Any) -> Any:
    """Unlike Keras 3's, these optimizers are given gradients with the scale divided out."""
    grads = list(grads)
    unscaled = original(optimizer, grads)
    current_pass().replace_gradients(grads, unscaled)
    return unscaled


def on_apply_gradients(
    original: Any, optimizer: Any, grads_and_vars: Any, *args: Any, **kwargs: Any
) -> Any:
    core = inner_optimizer(optimizer)
    protection, replay = dispatch.protection_of(core), running_replay()
    if protection is None and replay is not None:
        return None
    if protection is None or protection.busy() or _internals.exporting():
        return original(optimizer, grads_and_vars, *args, **kwargs)
    pairs = list(grads_and_vars)
    gradients = {key(v): as_gradient(g) for g, v in pairs if g is not None}
    if not gradients:
        return original(optimizer, pairs, *args, **kwargs)
    label = frozenset(gradients)
    if label not in protection.targets:
        weights = list({key(v): v for g, v in pairs if g is not None}.values())
        # Not in the branch, whose variables a skip would leave uninitialised.
        state = keras2.build(core, [v for _, v in pairs], weights, kwargs.get("name"))
        protection.add_target(label, core, weights, state)
    target = protection.targets[label]
    # A shared weight may be listed twice, each time with a gradient of its own.
    last = {key(v): at for at, (g, v) in enumerate(pairs) if g is not None}

    def run(changed: Gradients) -> Any:
        given = list(pairs)
        for each, at in last.items():
            given[at] = changed[each], pairs[at][1]
        with protection.updating():
            done = original(optimizer, given, *args, **kwargs)
        return done.op if in_session and tf.is_tensor(done) else done

    in_session = not tf.compat.v1.executing_eagerly_outside_functions()
    update = _describe(optimizer, target, gradients, run)
    if replay is not None:
        return replay.note_update(target, update)
    if in_session:
        return tf.group(build_session_update(target, update))
    dispatch.submit(target, update)
    return core.iterations


def _describe(optimizer: Any, target: ProtectedVariables, gradients: Gradients, run: Any) -> Update:
    core = inner_optimizer(optimizer)

    def scaled_rate(factor: Any) -> Any:
        if (rate := keras2.rate(core)) is None:
            name = type(core).__name__
            raise TypeError(f"rollbacks must scale the learning rate, and {name} has none")
        rate = tf.convert_to_tensor(rate)
        return keras2.using_rate(core, rate * tf.cast(factor, rate.dtype))

    verify = needs_verifying(core, getattr(core, "epsilon", None), target.weights)
    update = Update(gradients, run, lambda: keras2.rate(core), scaled_rate, verify)
    if core is not optimizer and optimizer.dynamic:
        update.dynamic_scale, update.can_back_off = True, optimizer.loss_scale > _LOWEST_SCALE
    return update
