"""For each patch, a use of TensorFlow's public API that must pass through its target."""

from __future__ import annotations

import importlib
from typing import Any

import tensorflow as tf

from nanguard.backends.tensorflow import _internals

v1 = tf.compat.v1


def tape() -> None:
    x = tf.constant(1.0)
    with tf.GradientTape() as recording:
        recording.watch(x)
    recording.gradient(x, x)


def gradients() -> None:
    with tf.Graph().as_default():
        x = tf.constant(1.0)
        tf.gradients(x, x)
        v1.gradients(x, x)


def write(method: str) -> None:
    """Writes to a variable, and to the result of an assignment, which is of another class."""
    arguments: tuple[Any, ...] = ([1.0],)
    if "_nd_" in method:
        arguments = [[0]], [1.0]
    elif "scatter" in method:
        arguments = (tf.IndexedSlices(tf.ones(1), tf.constant([0])),)
    variable = tf.Variable([1.0])
    for each in (variable, variable.assign([1.0])):
        getattr(each, method)(*arguments)


def keras_write() -> None:
    importlib.import_module(_internals.KERAS_BACKEND).Variable(0.0).assign(1.0)


def read() -> None:
    float(tf.constant(1.0))


def random_draw() -> None:
    tf.random.Generator.from_seed(0).normal(())


def average() -> None:
    tf.train.ExponentialMovingAverage(0.5).apply([tf.Variable(0.0)])


def function() -> None:
    tf.function(tf.identity, autograph=False)(tf.constant(1.0))


def draws() -> None:
    data = tf.data.Dataset.range(4).batch(1)
    spread = tf.distribute.OneDeviceStrategy("CPU:0").experimental_distribute_dataset(data)
    for iterator in (iter(data), iter(spread)):
        next(iterator)
        iterator.get_next_as_optional()


def strategies() -> None:
    tf.distribute.OneDeviceStrategy("CPU:0").run(lambda: None)
    v1.distribute.OneDeviceStrategy("CPU:0").run(lambda: None)


def keras_update() -> None:
    keras = importlib.import_module("keras")
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD())
    optimizer.scale_loss(keras.ops.ones(()))
    optimizer.apply_gradients([(keras.ops.ones(()), keras.Variable(0.0))])


def keras_2_update(package: str) -> None:
    keras, variable = importlib.import_module(package), tf.Variable(0.0)
    for family in (keras.optimizers, keras.optimizers.legacy):
        optimizer = keras.mixed_precision.LossScaleOptimizer(family.SGD())
        with tf.GradientTape() as recording:
            loss = 2.0 * variable
        optimizer.minimize(loss, [variable], tape=recording)


def v1_update() -> None:
    v1.train.GradientDescentOptimizer(1.0).apply_gradients([(tf.ones(()), tf.Variable(0.0))])


def session() -> None:
    with tf.Graph().as_default(), v1.Session() as running:
        x = tf.constant(1.0)
        v1.add_check_numerics_ops()
        running.run(x)
        running.make_callable(x)
        _internals.run_as_keras_2(running, x)


def histogram() -> None:
    with tf.Graph().as_default():
        v1.summary.histogram("probe", [0.0])


def nan_hook() -> None:
    v1.train.NanTensorHook(None).after_run(None, v1.train.SessionRunValues(0.0, None, None))


def branch() -> None:
    with tf.Graph().as_default():
        tf.cond(tf.constant(True), lambda: 0.0, lambda: 1.0)


def clip() -> None:
    tf.clip_by_global_norm([tf.ones(1)], 1.0)


def checks() -> None:
    x = tf.ones(1)
    tf.debugging.check_numerics(x, "")
    tf.debugging.assert_all_finite(x, "")
    tf.raw_ops.CheckNumerics(tensor=x, message="")


def cross_entropy() -> None:
    tf.nn.sparse_softmax_cross_entropy_with_logits([0], [[0.0, 0.0]])
