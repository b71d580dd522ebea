"""What `nanguard run` does to a script that has imported TensorFlow."""

from __future__ import annotations

import functools
from typing import Any

import tensorflow as tf

from nanguard.backends.tensorflow import _checks, _clip, _internals, _v1
from nanguard.backends.tensorflow._dispatch import Protection, protected
from nanguard.backends.tensorflow._guard import Guard
from nanguard.backends.tensorflow._hooks import hook_function, hook_method
from nanguard.patching.import_hooks import when_imported


@functools.cache
def install() -> None:
    guard = Guard()
    wrappers: list[type] = [tf.compat.v1.train.experimental.MixedPrecisionLossScaleOptimizer]

    def on_new_optimizer(original: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        for monitor in guard._monitors.keys() - {gate.monitor for gate in guard._gates}:
            guard._drop_monitor(monitor)  # of optimizers that have been freed
        if not isinstance(optimizer, tuple(wrappers)):
            protected.setdefault(optimizer, Protection(guard))  # the script's `protect` replaces it

    def install_for_keras() -> None:
        from nanguard.backends.tensorflow import _keras

        if _keras.on_tensorflow():
            wrappers.append(_keras.LossScaleOptimizer)
            hook_method(_keras.Optimizer, "__init__", on_new_optimizer)

    hook_method(_v1.Optimizer, "__init__", on_new_optimizer)
    when_imported("keras", install_for_keras)
    hook_function(tf.clip_by_global_norm, _clip.on_plain_clip)
    for check in {tf.debugging.check_numerics, tf.raw_ops.CheckNumerics, _internals.INNER_CHECK}:
        hook_function(check, _checks.on_plain_check)
