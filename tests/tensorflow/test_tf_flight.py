"""Eager steps are explained from the log of their operations, and so are errors and evaluations."""

import gc
import sys
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf
from tf_training import batch, line_of, network, step_for, values

import nanguard
from nanguard.backends.tensorflow import Guard, Policy
from nanguard.backends.tensorflow._explain.flight import log as flight
from nanguard.guard.supervisor import show_uncaught

SGD = keras.optimizers.SGD


def only(guard):
    (incident,) = guard.incidents
    return incident.diagnosis


def descend(optimizer, weight, loss_of):
    with tf.GradientTape() as tape:
        loss = loss_of()
    optimizer.apply([tape.gradient(loss, weight)], [weight])
    return loss


def test_the_first_bad_step_of_a_bare_loop_is_explained_and_saved(tmp_path):
    guard = Guard(out=tmp_path)
    step = step_for(network(), guard.protect(SGD(0.1)))
    for each in (batch(0), batch(1, bad_row=3), batch(2)):
        step(*each)
    found = only(guard)
    assert (found.cause, found.rows) == ("bad-input", [3])
    assert found.detail.startswith("x held NaN in column 0")
    saved = nanguard.load_batch(tmp_path / guard.incidents[0].batch)[1]
    np.testing.assert_array_equal(saved["x"], batch(1, bad_row=3)[0])
    assert not tf.config.functions_run_eagerly()


def test_no_python_runs_again_and_the_random_numbers_are_the_same():
    guard, weight, calls = Guard(), tf.Variable(tf.ones([32, 1])), []
    optimizer, data = guard.protect(SGD(0.1)), tf.ones([32, 1])

    def loss_of():
        calls.append(tf.sqrt(data * weight - 2 * tf.random.uniform([32, 1])))
        return tf.reduce_sum(calls[-1])

    descend(optimizer, weight, loss_of)
    (roots,) = calls
    assert only(guard).rows == np.flatnonzero(np.isnan(roots)).tolist()


def test_a_fault_in_the_derivative_gets_its_line_and_a_patch():
    guard, weight = Guard(), tf.Variable(tf.eye(2))
    optimizer, x = guard.protect(SGD(0.1)), tf.constant([[1.0, 2.0], [0.0, 0.0], [3.0, 1.0]])

    def loss_of():
        squares = tf.reduce_sum(tf.square(tf.matmul(x, weight)), axis=1)
        return tf.reduce_mean(tf.sqrt(squares))

    descend(optimizer, weight, loss_of)
    found = only(guard)
    assert (found.phase, found.line, found.rows) == ("backward", line_of(loss_of, "sqrt"), [1])
    assert sys.version_info < (3, 11) or "+        return tf.reduce_mean(tf.sqrt(" in found.patch


@pytest.mark.parametrize("compiled", [False, True])
def test_a_nan_that_is_made_before_the_pass_is_followed_there(compiled):
    guard = Guard()
    step = step_for(network(), guard.protect(SGD(0.1)))
    x, y = np.abs(batch(0)[0]), batch(0)[1]
    x[2, 1] = -1

    def prepare():
        return tf.math.log(x)

    (tf.function(step) if compiled else step)(prepare(), y)
    assert (only(guard).line, only(guard).rows) == (line_of(prepare, "log"), [2])


def test_a_nan_is_followed_through_numpy():
    guard, weight = Guard(), tf.Variable(tf.ones([3]))
    optimizer = guard.protect(SGD(0.1))

    def targets():
        return tf.sqrt(weight - [0.0, 2.0, 0.0]).numpy()

    wanted = targets()
    descend(optimizer, weight, lambda: tf.reduce_sum((weight - wanted) ** 2))
    assert only(guard).line == line_of(targets, "sqrt")


@pytest.mark.parametrize("shift, phase", [(-1.0, "forward"), (0.0, "backward")])
def test_a_compiled_function_under_the_tape_is_looked_into(shift, phase):
    guard, weight = Guard(), tf.Variable(tf.ones([1, 1]))
    optimizer = guard.protect(SGD(0.1))

    def model(x):
        hidden = tf.matmul(x, weight)
        return tf.sqrt(hidden)

    compiled, x = tf.function(model), tf.constant([[1.0], [shift], [2.0]])
    descend(optimizer, weight, lambda: tf.reduce_sum(compiled(x)))
    found = only(guard)
    assert (found.line, found.phase, found.rows) == (line_of(model, "sqrt"), phase, [1])


def test_a_bad_pass_among_accumulated_ones_is_found():
    guard, weight, total = Guard(), tf.Variable(1.0), tf.Variable(0.0)
    optimizer = guard.protect(SGD(0.1))

    def accumulate(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.sqrt(weight * x))
        total.assign_add(tape.gradient(loss, weight))

    for x in ([1.0, 2.0], [1.0, -2.0], [3.0, 1.0]):
        accumulate(tf.constant(x))
    optimizer.apply([total], [weight])
    assert (only(guard).line, only(guard).phase) == (line_of(accumulate, "sqrt"), "forward")


def test_the_log_changes_no_bit_and_holds_no_activation():
    def run(replay):
        model, guard = network(keras.layers.BatchNormalization()), Guard(Policy(replay=replay))
        step = step_for(model, guard.protect(SGD(0.1)))
        for seed in range(3):
            step(*batch(seed))
        assert not flight.current() or not flight.current().now.entries
        hidden = weakref.ref(model(batch(0)[0]))
        assert hidden() is None
        return values(model)

    for one, other in zip(run(True), run(False), strict=True):
        np.testing.assert_array_equal(one, other)


@pytest.mark.parametrize("summed", ["tensor", "metric", "compiled metric"])
def test_a_bad_batch_early_in_a_long_evaluation_is_explained(summed, monkeypatch):
    monkeypatch.setattr(flight, "_MOST_IDLE", 20)
    monkeypatch.setattr(flight, "_SHORTEST_SECONDS", 0)
    guard, weight, mean = Guard(), tf.Variable(tf.ones([2, 1])), keras.metrics.Mean()
    descend(guard.protect(SGD(0.0)), weight, lambda: tf.reduce_sum(weight))

    def evaluate(x):
        loss = tf.reduce_mean(tf.math.log(tf.matmul(x, weight)))
        return loss if summed == "tensor" else mean.update_state(loss) or 0.0

    step, total = tf.function(evaluate) if summed == "compiled metric" else evaluate, 0.0
    for at in range(40):
        total += step(tf.constant([[1.0, 1.0], [1.0, -3.0 if at == 5 else 1.0]]))
    assert sum(len(each.entries) for each in flight.current().stretches()) < 120
    float(total if summed == "tensor" else mean.result())
    assert (only(guard).line, only(guard).rows) == (line_of(evaluate, "log"), [1])
    assert guard.incidents[0].action == "warn" and not guard.skipped


def test_reading_a_mask_or_a_skipped_loss_is_no_incident():
    guard, weight = Guard(), tf.Variable([1.0, 2.0])
    optimizer = guard.protect(SGD(0.1))
    float(tf.reduce_min(tf.where([True, False], weight, -np.inf)))
    float(tf.constant(np.nan) + 1)
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(tf.sqrt(-weight))
    float(loss)
    optimizer.apply([tape.gradient(loss, weight)], [weight])
    float(loss / 2)
    assert [each.action for each in guard.incidents] == ["skip"]


def ending_with(script):
    gc.collect()
    guard, weight = Guard(), tf.Variable([1.0, -1.0])
    descend(guard.protect(SGD(0.0)), weight, lambda: tf.reduce_sum(weight))
    with pytest.raises(BaseException) as caught:
        script(weight)
    show_uncaught(caught.value)
    return [(each.action, each.diagnosis.line) for each in guard.incidents]


def checks(weight):
    scale = tf.sqrt(weight)
    tf.debugging.assert_positive(scale)


def asserts(weight):
    scale = tf.sqrt(weight)
    assert tf.reduce_all(scale * 2 >= 0)


def checks_numerics(weight):
    tf.debugging.check_numerics(tf.sqrt(weight), "scale")


def exits(weight):
    with tf.GradientTape():
        loss = tf.reduce_sum(tf.sqrt(weight))
    number = float(loss)
    if np.isnan(number):
        sys.exit(1)


@pytest.mark.parametrize("script", [checks, asserts, checks_numerics, exits])
def test_an_error_that_a_nan_caused_names_its_birth(script):
    assert ending_with(script) == [("warn", line_of(script, "sqrt"))]


@pytest.mark.parametrize("script", [checks, checks_numerics])
def test_so_does_one_in_a_compiled_function(script):
    assert ending_with(tf.function(script)) == [("warn", line_of(script, "sqrt"))]


def test_other_errors_get_no_word():
    def reshapes(weight):
        tf.reshape(tf.sqrt(weight), [3])

    def asserts_a_shape(weight):
        scale = tf.sqrt(weight)
        assert scale.shape == (3,)

    def checks_a_finite_value(weight):
        tf.sqrt(weight)
        tf.debugging.assert_positive(weight)

    for script in (reshapes, asserts_a_shape, checks_a_finite_value):
        assert ending_with(script) == []
