"""How Keras 2 differs from Keras 3. It is `keras` up to TensorFlow 2.15, and `tf_keras` since."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from types import SimpleNamespace
from typing import Any

from nanguard.core.frameworks import packages_of, require

PACKAGES = ("keras", "tf_keras")


def _main_package() -> Any:
    only_legacy = not importlib.util.find_spec("keras") and importlib.util.find_spec("tf_keras")
    return require("tf_keras" if only_legacy else "keras", "keras")


keras = _main_package()  # whose `Callback` ours is, and whose backend its guard is for


def keras_of(thing: object) -> Any:
    """The package that a model, an optimizer or a callback comes from."""
    found = [each for each in packages_of(type(thing)) if each in PACKAGES]
    return sys.modules[found[0]] if found else keras


def is_keras_2(thing: object) -> bool:
    return not hasattr(keras_of(thing), "ops")


def trains_in_session(model: Any) -> bool:
    """Whether this is Keras 2 with eager execution off, whose `fit` has no train step to wrap."""
    return any(each.__module__.endswith(".training_v1") for each in type(model).__mro__)


def optimizer_classes(model: Any) -> tuple[type, ...]:
    optimizers = keras_of(model).optimizers
    legacy = [optimizers.legacy.Optimizer] if is_keras_2(model) else []
    return (optimizers.Optimizer, *legacy)


def is_scaler(optimizer: Any) -> bool:
    return isinstance(optimizer, keras_of(optimizer).mixed_precision.LossScaleOptimizer)


def variables_of(optimizer: Any) -> list[Any]:
    found = optimizer.variables
    return list(found() if callable(found) else found)


def weights_of(model: Any) -> list[Any]:
    """Keras 2 lists vocabularies too, and raises until the first batch has built the model."""
    try:
        return [each for each in model.weights if hasattr(each, "dtype")]
    except ValueError:
        return []


def metrics_variables(model: Any) -> list[Any]:
    if not is_keras_2(model):
        return model.metrics_variables
    return list({id(v): v for metric in model.metrics for v in metric.variables}.values())


def path_of(variable: Any) -> str:
    return getattr(variable, "path", None) or variable.name.partition(":")[0]


def value_of(variable: Any) -> Any:
    return variable.read_value() if callable(variable.value) else variable.value


def ops_for(model: Any) -> Any:
    """`keras.ops`, or as much of it as the integration uses."""
    if not is_keras_2(model):
        return keras_of(model).ops
    tf = importlib.import_module("tensorflow")
    return SimpleNamespace(
        all=tf.reduce_all,
        cast=tf.cast,
        convert_to_numpy=tf.get_static_value,
        copy=tf.identity,
        is_tensor=tf.is_tensor,
        isfinite=lambda values: tf.math.is_finite(tf.cast(values, tf.float64)),
        stack=tf.stack,
        where=tf.where,
        zeros_like=tf.zeros_like,
    )


class Callback(keras.callbacks.Callback):  # type: ignore[name-defined]
    """A callback without hooks for batches, which Keras 2 also takes where it is Keras 3's."""

    _supports_tf_logs = False

    def _implements_train_batch_hooks(self) -> bool:
        return False

    _implements_test_batch_hooks = _implements_predict_batch_hooks = _implements_train_batch_hooks
