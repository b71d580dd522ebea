"""Where Keras 2 is, and the private parts of its two families of optimizers.

It is `keras` up to TensorFlow 2.15 and `tf_keras` since, where Keras 3 may be loaded beside it.
"""

from __future__ import annotations

import contextlib
import importlib.metadata
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from nanguard.patching.patches import shadowed


def _keras_is_2() -> bool:
    try:
        version = getattr(sys.modules.get("keras"), "__version__", None)
        return (version or importlib.metadata.version("keras")).startswith("2.")
    except importlib.metadata.PackageNotFoundError:
        return False


PACKAGES = ("keras", "tf_keras") if _keras_is_2() else ("tf_keras",)
# The public name of the loss scalers is that of a base class, with none of their methods.
SCALERS = [
    f"src.mixed_precision.loss_scale_optimizer:LossScaleOptimizer{suffix}" for suffix in ("", "V3")
]


def loaded() -> list[Any]:
    """The packages of Keras 2 that have been imported in full."""
    return [each for each in map(sys.modules.get, PACKAGES) if hasattr(each, "__version__")]


def is_legacy(optimizer: Any) -> bool:
    return any(isinstance(optimizer, each.optimizers.legacy.Optimizer) for each in loaded())


def build(optimizer: Any, variables: Sequence[Any], updated: Sequence[Any], name: Any) -> list[Any]:
    """Makes the optimizer's variables as its first update would. Returns those that are state."""
    if is_legacy(optimizer):
        with tf.name_scope(optimizer._name), tf.init_scope():
            optimizer._create_all_weights(list(updated))
        return list(optimizer.weights)
    with tf.name_scope(name or optimizer.name or "optimizer"), tf.init_scope():
        optimizer.build(tuple(variables))
    return list(optimizer.variables)


def rate(optimizer: Any) -> Any:
    """Of the coming update, or None. `learning_rate` is a schedule, or its value last time."""
    if is_legacy(optimizer):
        known = "learning_rate" in optimizer._hyper
        found = optimizer._get_hyper("learning_rate") if known else None
        return found(tf.cast(optimizer.iterations, tf.float32)) if callable(found) else found
    found = getattr(optimizer, "_learning_rate", None)
    return found(optimizer.iterations) if callable(found) else found


@contextlib.contextmanager
def using_rate(optimizer: Any, value: Any) -> Iterator[None]:
    """Makes the optimizer use this rate, without touching its variable or its schedule."""
    if is_legacy(optimizer):
        with shadowed(optimizer, "_hyper", {**optimizer._hyper, "learning_rate": value}):
            yield
        return
    optimizer._compute_current_learning_rate()  # which callbacks log
    # Its compiled update is traced once, and would keep the first value.
    with shadowed(optimizer, "_learning_rate", value), shadowed(optimizer, "jit_compile", False):
        yield
