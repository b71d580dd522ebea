"""Tiny models, batches and steps that the tests of the TensorFlow adapter share."""

import inspect

import keras
import numpy as np
import tensorflow as tf

ROWS = 4
COMPILERS = {
    "eager": lambda step: step,
    "function": tf.function,
    "xla": tf.function(jit_compile=True),
}


def batch(seed, bad_row=None):
    rng = np.random.default_rng(seed)
    x, y = (rng.normal(size=(ROWS, width)).astype("float32") for width in (3, 1))
    if bad_row is not None:
        x[bad_row, 0] = np.nan
    return x, y


def epoch(steps, bad=()):
    """The arrays for `fit`, with a NaN in row 2 of the `bad` steps."""
    batches = [batch(step, 2 if step in bad else None) for step in steps]
    return tuple(np.concatenate(each) for each in zip(*batches, strict=True))


def network(*middle, dtype=None):
    def dense(width, seed):
        start = keras.initializers.GlorotUniform(seed)
        return keras.layers.Dense(width, kernel_initializer=start, dtype=dtype)

    return keras.Sequential([keras.Input((3,)), dense(4, 1), *middle, dense(1, 2)])


def normalized():
    return network(keras.layers.BatchNormalization())


def step_for(model, optimizer):
    def train_step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((tf.cast(model(x, training=True), tf.float32) - y) ** 2)
            scaled = optimizer.scale_loss(loss)
        optimizer.apply(tape.gradient(scaled, model.trainable_weights), model.trainable_weights)
        return loss

    return train_step


def values(*owners):
    return [np.array(each.numpy()) for owner in owners for each in owner.variables]


def assert_close(left, right):
    for one, other in zip(left, right, strict=True):
        assert np.isfinite(one).all()
        np.testing.assert_allclose(one, other, rtol=1e-4, atol=1e-6)


def summary(incidents):
    return [(each.step, each.kind, each.action) for each in incidents]


def names(incident):
    return [each["name"] for each in incident.tensors]


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return first + next(at for at, line in enumerate(lines) if text in line)
