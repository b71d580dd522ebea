"""Faults that the shape of a graph hides or causes: loops, the optimiser, state, iterators."""

import gc

import keras
import numpy as np
import pytest
import tensorflow as tf
from tf_training import line_of

import nanguard
from nanguard.backends.tensorflow import Guard
from nanguard.guard.supervisor import show_uncaught

v1 = tf.compat.v1
SATURATED = np.array([[0.0], [100.0], [1.0]], "float32")


def folded(logits):
    return -tf.reduce_mean(tf.math.log(-tf.sigmoid(logits) + 1.0 + 1e-8))


def run_session(guard, loss_of, data):
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.float32, data.shape)
        loss = loss_of(x @ v1.Variable(tf.eye(data.shape[1])))
        update = guard.protect(v1.train.GradientDescentOptimizer(0.1)).minimize(loss)
        session.run(v1.global_variables_initializer())
        session.run(update, {x: data})


@pytest.mark.parametrize("mode", ["session", "function"])
def test_an_epsilon_that_the_optimiser_folds_away_is_blamed(mode):
    guard = Guard()
    if mode == "session":
        run_session(guard, folded, SATURATED)
    else:
        weight, optimizer = tf.Variable(tf.eye(1)), guard.protect(keras.optimizers.SGD())

        @tf.function
        def step(x):
            with tf.GradientTape() as tape:
                loss = folded(x @ weight)
            optimizer.apply([tape.gradient(loss, weight)], [weight])

        step(SATURATED)
    found = guard.incidents[0].diagnosis
    assert (found.op, found.line, found.rows) == ("log", line_of(folded, "math.log"), [1])
    assert "optimiser" in found.detail and found.patch is None


@pytest.mark.parametrize("enters_as", ["state", "elements"])
def test_a_nan_that_enters_an_old_loop_is_followed_to_its_birth(enters_as):
    def loss_of(hidden):
        roots = tf.sqrt(hidden)
        start, steps = (roots, tf.ones([5, 3, 2])) if enters_as == "state" else (tf.ones(2), roots)
        return tf.reduce_mean(tf.scan(lambda state, x: tf.tanh(state + x), steps, start))

    guard = Guard()
    v1.disable_control_flow_v2()
    try:
        run_session(guard, loss_of, np.array([[1, 1], [-1, 1], [1, 1]], "float32"))
    finally:
        v1.enable_control_flow_v2()
    assert guard.incidents[0].diagnosis.line == line_of(loss_of, "sqrt")


def test_a_failed_assertion_in_a_session_names_the_birth_of_its_nan():
    def loss_of(hidden):
        roots = tf.sqrt(hidden)
        with tf.control_dependencies([tf.debugging.assert_non_negative(roots)]):
            return tf.reduce_sum(roots)

    gc.collect()
    guard = Guard()
    run_session(guard, loss_of, SATURATED + 1)
    with pytest.raises(tf.errors.InvalidArgumentError) as caught:
        run_session(guard, loss_of, SATURATED - 1)
    show_uncaught(caught.value)
    assert [each.diagnosis.line for each in guard.incidents] == [line_of(loss_of, "sqrt")]


def test_the_batch_that_a_session_drew_is_saved(tmp_path):
    guard = Guard(out=tmp_path)
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.data.make_one_shot_iterator(tf.data.Dataset.from_tensors(SATURATED - 1)).get_next()
        loss = tf.sqrt(x * v1.Variable(1.0))
        update = guard.protect(v1.train.GradientDescentOptimizer(0.1)).minimize(loss)
        session.run(v1.global_variables_initializer())
        session.run(update)
    ((saved,), _) = nanguard.load_batch(tmp_path / guard.incidents[0].batch)
    np.testing.assert_array_equal(*saved.values(), SATURATED - 1)


def test_a_replay_sees_the_scripts_own_sums_as_the_step_did():
    guard, weight, count = Guard(), tf.Variable(1.0), tf.Variable(0.0, trainable=False)
    optimizer = guard.protect(keras.optimizers.SGD(0.1))

    def step():
        count.assign_add(1.0)
        spread = tf.sqrt(count - 1.5)
        with tf.GradientTape() as tape:
            loss = weight * spread
        optimizer.apply([tape.gradient(loss, weight)], [weight])

    tf.function(step)()
    assert guard.incidents[0].diagnosis.line == line_of(step, "sqrt")
