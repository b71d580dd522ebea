"""Under `nanguard.install`: code that knows nothing of nanguard."""

import gc
import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf
from tf_training import COMPILERS, ROWS, batch, epoch, network, step_for, summary, values

import nanguard
from nanguard.backends.tensorflow import Guard, Policy

v1, SGD, NAN = tf.compat.v1, keras.optimizers.SGD, float("nan")
Failed = tf.errors.InvalidArgumentError
# Looked up at each call: a function that was taken before `install` stays TensorFlow's own.
CHECKS = [
    lambda *args: tf.debugging.check_numerics(*args),
    lambda *args: tf.debugging.assert_all_finite(*args),
    lambda *args: v1.check_numerics(*args),
    lambda *args: v1.debugging.check_numerics(*args),
    lambda *args: v1.verify_tensor_all_finite(*args),
    lambda tensor, message: tf.raw_ops.CheckNumerics(tensor=tensor, message=message),
]


@pytest.fixture
def logged(installed):
    """A function that gives the step, kind and action of each incident of the test."""
    return lambda: summary(installed)


@pytest.mark.parametrize("mode", ["eager", "function"])
def test_checks_under_every_name_are_left_to_the_policy(mode, logged):
    weight, optimizer = tf.Variable(1.0), SGD(0.5)

    @COMPILERS[mode]
    def step(x):
        with tf.GradientTape() as tape:
            loss = weight * x
            for check in CHECKS:
                loss = check(loss, "loss")
        optimizer.apply([tape.gradient(loss, weight)], [weight])
        tf.debugging.check_numerics(loss, "after the update")

    for x in (NAN, 1.0):
        step(tf.constant(x))
    assert weight.numpy() == 0.5 and logged() == [(0, "nonfinite", "skip")]
    for check in CHECKS:
        with pytest.raises(Failed, match="evaluation"):
            COMPILERS[mode](lambda x, check=check: check(x, "evaluation") + 1)(tf.constant(NAN))


@pytest.mark.parametrize("mode", ["eager", "function"])
def test_a_check_in_a_function_that_the_step_calls_is_left_to_the_policy(mode, logged):
    weight, optimizer = tf.Variable(1.0), SGD(0.5)
    forward = tf.function(lambda x: tf.debugging.check_numerics(weight * x, "forward"))

    @COMPILERS[mode]
    def step(x):
        with tf.GradientTape() as tape:
            loss = forward(x)
        optimizer.apply([tape.gradient(loss, weight)], [weight])

    step(tf.constant(NAN))
    assert logged() == [(0, "nonfinite", "skip")]
    with pytest.raises(Failed, match="forward"):
        forward(tf.constant(NAN))


def test_a_hand_written_update_still_fails_its_check(installed):
    weight = tf.Variable([0.0])
    gc.collect()  # of optimizers that were never used, and might yet answer for the check
    optimizer = SGD()
    optimizer.apply([tf.zeros(1)], [weight])
    with pytest.raises(Failed, match="norm"):
        with tf.GradientTape() as tape:
            loss = tf.sqrt(weight)
        _, norm = tf.clip_by_global_norm(tape.gradient(loss, [weight]), 1.0)
        tf.debugging.check_numerics(norm, "norm")


def test_a_session_survives_a_norm_that_overflows_and_its_check(logged):
    with tf.Graph().as_default():
        weight, x = v1.Variable([0.0, 0.0]), v1.placeholder(tf.float32, [2])
        gradients = v1.gradients(tf.reduce_sum(weight * x), [weight])
        norm = v1.check_numerics(v1.global_norm(gradients), "Found Inf or NaN global norm.")
        clipped, _ = v1.clip_by_global_norm(gradients, 5.0, use_norm=norm)
        train = v1.train.GradientDescentOptimizer(1.0).apply_gradients([(clipped[0], weight)])
        with v1.Session() as running:
            running.run(weight.initializer)
            for each in ([3e30, 4e30], [NAN, 1.0]):
                running.run([train, norm], {x: each})
            np.testing.assert_allclose(running.run(weight), [-3.0, -4.0], rtol=1e-5)
    assert logged() == [(0, "overflow", "clip"), (1, "nonfinite", "skip")]


def test_a_session_with_checks_on_every_tensor_is_left_to_the_policy(logged):
    with tf.Graph().as_default():
        weight, x = v1.Variable(1.0), v1.placeholder(tf.float32, [])
        train = v1.train.AdamOptimizer().minimize(tf.math.log(weight * x))
        checks = v1.add_check_numerics_ops()
        with v1.Session() as running:
            running.run(v1.global_variables_initializer())
            for each in (1.0, 0.0, 1.0):
                running.run([train, checks], {x: each})
    assert logged() == [(1, "nonfinite", "skip")]


def test_a_fitted_model_is_protected_and_pickles(logged):
    model = network()
    model.compile("adam", "mse")
    model.fit(*epoch(range(3), bad=[1]), batch_size=ROWS, shuffle=False, verbose=0)
    stored = pickle.dumps(model)
    assert b"nanguard" not in stored and logged() == [(1, "nonfinite", "skip")]
    loaded = pickle.loads(stored)
    loaded.train_on_batch(*batch(0, bad_row=0))
    assert all(np.isfinite(each).all() for each in values(loaded)) and len(logged()) == 2


def test_a_scripts_own_guard_takes_over(logged):
    step = step_for(network(), Guard(Policy(action="sanitize")).protect(SGD()))
    step(*batch(0, bad_row=0))
    assert logged() == [(0, "nonfinite", "sanitize")]


@pytest.mark.parametrize("make", [SGD, lambda: v1.train.GradientDescentOptimizer(0.1)])
def test_an_optimizer_that_was_made_before_install_is_guarded(make, request):
    weight, optimizer = tf.Variable(1.0), make()
    optimizer.apply_gradients([(tf.constant(0.0), weight)])
    logged = request.getfixturevalue("logged")
    optimizer.apply_gradients([(tf.constant(NAN), weight)])
    assert weight.numpy() == 1.0 and logged() == [(0, "nonfinite", "skip")]


def test_a_step_that_was_traced_under_install_is_not_left_to_skip_in_silence(logged):
    step = tf.function(step_for(network(), SGD()))
    step(*batch(0))
    nanguard.uninstall()
    step(*batch(1, bad_row=0))
    assert logged() == [(1, "nonfinite", "skip")]


def test_a_model_that_was_fitted_under_install_is_unguarded_after_uninstall(logged):
    model = network()
    model.compile("sgd", "mse")
    model.fit(*batch(0), verbose=0)
    nanguard.uninstall()
    model.fit(*batch(1, bad_row=0), verbose=0)
    assert logged() == [] and np.isnan(values(model)[0]).any()
