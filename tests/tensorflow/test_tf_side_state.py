"""What a skipped batch leaves in the script's own variables is named."""

import re

import keras
import numpy as np
import pytest
import tensorflow as tf
from tf_training import COMPILERS

from nanguard import Policy
from nanguard.backends.tensorflow import Guard

PATIENT = Policy(patience=99, max_bad_fraction=1)
v1 = tf.compat.v1


def chunks(bad, count=6):
    for index in range(count):
        chunk = np.random.default_rng(index).normal(size=(5, 3)).astype("float32")
        chunk[2, 0] = np.nan if index in bad else 0
        yield chunk


def recurrent_step(guard, mode):
    inner, outer = tf.Variable(tf.ones((4, 4)) / 9), tf.Variable(tf.ones((3, 4)))
    optimizer = guard.protect(keras.optimizers.SGD())

    def step(x, before):
        with tf.GradientTape() as tape:
            after = tf.tanh(x @ outer + before @ inner)
            loss = tf.reduce_mean(after**2)
        weights = [inner, outer]
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
        return loss, after

    return COMPILERS[mode](step)


def assert_state_is_blamed(guard):
    first, *later = (each.diagnosis for each in guard.incidents)
    assert (first.cause, first.rows, len(later)) == ("bad-input", [2], 3)
    assert all("carries from step" in each.detail and each.rows is None for each in later)
    return later[0].fix.partition("after each step, ")[2].partition(" ")[2]


@pytest.mark.parametrize("mode", ["eager", "function"])
@pytest.mark.parametrize("in_variable", [False, True])
def test_carried_state_is_blamed_and_its_cure_works(mode, in_variable):
    guard = Guard(PATIENT)
    step = recurrent_step(guard, mode)
    state = tf.Variable(tf.zeros((5, 4)), trainable=False) if in_variable else tf.zeros((5, 4))
    for x in chunks([2]):
        if in_variable:
            state.assign(step(x, state)[1])
        else:
            state = step(x, state)[1]
    cure, names = assert_state_is_blamed(guard), {"tf": tf, "state": state}
    exec(cure, names)
    assert np.isfinite(names["state"]).all()


def test_state_that_is_fed_back_to_a_session_is_blamed():
    guard = Guard(PATIENT)
    with tf.Graph().as_default(), v1.Session() as session:
        x, before = v1.placeholder(tf.float32, (5, 3)), v1.placeholder(tf.float32, (5, 4))
        after = tf.tanh(x @ v1.Variable(tf.ones((3, 4))) + before)
        train = guard.protect(v1.train.AdamOptimizer()).minimize(tf.reduce_mean(after))
        session.run(v1.global_variables_initializer())
        state = np.zeros((5, 4), "float32")
        for chunk in chunks([2]):
            _, state = session.run([train, after], {x: chunk, before: state})
    assert assert_state_is_blamed(guard).startswith("state = np.nan_to_num")


@pytest.mark.parametrize("mode", ["eager", "function"])
def test_bad_batches_in_a_row_are_not_taken_for_carried_state(mode):
    guard = Guard(PATIENT)
    step = recurrent_step(guard, mode)
    for x in chunks([2, 3]):
        _, _state = step(x, tf.zeros((5, 4)))
    assert [each.diagnosis.cause for each in guard.incidents] == ["bad-input"] * 2


@pytest.mark.parametrize("mode", ["eager", "function"])
@pytest.mark.parametrize("name", ["total", "metric", None])
def test_a_sum_of_losses_is_named(mode, name, caplog):
    step = recurrent_step(Guard(Policy(replay=False)), mode)
    total, metric = 0.0, keras.metrics.Mean()
    for x in chunks([1]):
        loss, _ = step(x, tf.zeros((5, 4)))
        total += loss if name == "total" else 0.0
        metric(loss if name == "metric" else 0.0)
    assert re.findall("the script's `(.*?)`", caplog.text) == [name] * bool(name)


def test_a_stateful_layer_outlasts_a_bad_batch_in_evaluation(installed):
    layer = keras.layers.SimpleRNN(2, stateful=True)
    first, second = (layer(x[:, None]) for x in chunks([0], 2))
    assert np.isnan(first[2]).all() and np.isfinite(second).all()
