"""`compat.v1` optimizers: eagerly, in a `tf.function`, and in a graph for a session."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from nanguard.backends.tensorflow import _internals
from nanguard.backends.tensorflow._explain.replay import running_replay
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
from nanguard.backends.tensorflow._v1.graph import build_session_update
from nanguard.patching.patches import shadowed

Optimizer = tf.compat.v1.train.Optimizer


def on_init(original: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
    original(optimizer, *args, **kwargs)
    if not isinstance(optimizer, tf.compat.v1.train.experimental.MixedPrecisionLossScaleOptimizer):
        dispatch.protection_of(optimizer)


def inner_optimizer(optimizer: Any) -> Any:
    """The optimizer that does the work. One that wraps it, to scale the loss say, calls it."""
    wrapped = [each for each in vars(optimizer).values() if isinstance(each, Optimizer)]
    return inner_optimizer(wrapped[0]) if len(wrapped) == 1 else optimizer


def on_apply_gradients(
    original: Any,
    optimizer: Any,
    grads_and_vars: Any,
    global_step: Any = None,
    name: str | None = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    protection, replay = dispatch.protection_of(optimizer), running_replay()
    if protection is None and replay is not None:
        return None
    pairs = list(grads_and_vars)
    gradients = {key(v): as_gradient(g) for g, v in pairs if g is not None}
    if protection is None or not gradients or _internals.exporting():
        return original(optimizer, pairs, global_step, name, *args, **kwargs)
    target = _target_for(protection, optimizer, [v for g, v in pairs if g is not None], global_step)
    recorded = list(tf.compat.v1.get_collection(tf.compat.v1.GraphKeys.TRAIN_OP))

    def run(changed: Gradients) -> Any:
        given = [(g if g is None else changed[key(v)], v) for g, v in pairs]
        return original(optimizer, given, global_step, None, *args, **kwargs)

    update = _describe(optimizer, target, gradients, run)
    if replay is not None:
        return replay.note_update(target, update)
    if tf.compat.v1.executing_eagerly_outside_functions():
        dispatch.submit(target, update)
        return tf.no_op()
    train_op = tf.group(build_session_update(target, update), name=name or optimizer.get_name())
    tf.compat.v1.get_collection_ref(tf.compat.v1.GraphKeys.TRAIN_OP)[:] = [*recorded, train_op]
    return train_op


def _target_for(
    protection: Protection, optimizer: Any, weights: Sequence[Any], step: Any
) -> ProtectedVariables:
    name = frozenset(map(key, weights))
    if name not in protection.targets:
        _internals.create_slots(optimizer, weights)
        slots = optimizer.get_slot_names()
        state = [optimizer.get_slot(each, slot) for each in weights for slot in slots]
        state += [*_internals.non_slot_variables(optimizer), step]
        protection.add_target(
            name, optimizer, weights, [each for each in state if each is not None]
        )
    return protection.targets[name]


def _describe(optimizer: Any, target: ProtectedVariables, gradients: Gradients, run: Any) -> Update:
    attribute = next((each for each in _internals.V1_RATES if hasattr(optimizer, each)), None)

    def rate() -> Any:
        value = attribute and getattr(optimizer, attribute)
        return value() if callable(value) else value

    def scaled_rate(factor: Any) -> contextlib.AbstractContextManager[None]:
        if attribute is None:
            raise TypeError(
                f"rollbacks must scale the learning rate, and {type(optimizer).__name__} keeps it "
                f"in none of the attributes {', '.join(_internals.V1_RATES)}"
            )
        value = tf.convert_to_tensor(rate(), dtype_hint=tf.float32)
        return shadowed(optimizer, attribute, value * tf.cast(factor, value.dtype))

    verify = needs_verifying(optimizer, _internals.v1_epsilon(optimizer), target.weights)
    return Update(gradients, run, rate, scaled_rate, verify)
