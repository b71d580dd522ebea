"""Updates that no hook can withhold are verified, and undone, under `install`."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from tf_training import COMPILERS, summary

import nanguard
from nanguard.guard import run

v1 = tf.compat.v1
modes = pytest.mark.parametrize("mode", ["eager", "function"])


def rows(index, bad=False):
    x = np.random.default_rng(index).uniform(1, 2, (4, 3)).astype("float32")
    x[2, 1] = -1 if bad else 1
    return x


def loss_of(x, weight):
    return tf.reduce_mean((tf.math.log(x) @ weight - 1) ** 2)


def raw_momentum(weight, velocity, gradient):
    settings = {"lr": 0.1, "grad": gradient, "momentum": 0.5}
    if not hasattr(weight, "handle"):
        return tf.raw_ops.ApplyMomentum(var=weight, accum=velocity, **settings)
    return tf.raw_ops.ResourceApplyMomentum(var=weight.handle, accum=velocity.handle, **settings)


WRITES = {
    "assign": lambda w, v, g: v1.assign(w, w - 0.1 * g),
    "momentum": lambda w, v, g: v1.assign_sub(w, 0.1 * v1.assign(v, 0.5 * v + g)),
    "raw": raw_momentum,
}


def train_in_session(write, resource, batches, drawn=False):
    with tf.Graph().as_default() as graph, v1.Session() as session:
        weight = v1.Variable(tf.ones((3, 1)), use_resource=resource)
        velocity = v1.Variable(tf.zeros((3, 1)), trainable=False, use_resource=resource)
        x = v1.placeholder(tf.float32, (4, 3))
        if drawn:
            x = v1.data.make_one_shot_iterator(
                v1.data.Dataset.from_tensor_slices(np.array(batches))
            ).get_next()
        train = WRITES[write](weight, velocity, tf.gradients(loss_of(x, weight), weight)[0])
        session.run(v1.global_variables_initializer())
        graph.finalize()
        for batch in batches:
            session.run(train, None if drawn else {x: batch})
        return np.array(session.run([weight, velocity]))


@pytest.mark.parametrize("resource", [True, False])
@pytest.mark.parametrize("write", WRITES)
def test_an_update_by_hand_in_a_session_is_skipped_whole(installed, write, resource):
    batches = [rows(index, index in (0, 2)) for index in range(4)]
    guarded = train_in_session(write, resource, batches, drawn=resource)
    assert summary(installed) == [(0, "nonfinite", "skip"), (2, "nonfinite", "skip")]
    assert (installed[0].diagnosis.op, installed[0].diagnosis.rows) == ("log", [2])
    nanguard.uninstall()
    assert np.array_equal(guarded, train_in_session(write, resource, batches[1::2]))


def test_loading_and_clipping_weights_in_a_session_are_no_updates(installed):
    with tf.Graph().as_default(), v1.Session() as session:
        weight, value = v1.Variable([1.0]), v1.placeholder(tf.float32, (1,))
        session.run(weight.initializer)
        session.run(weight.assign(value), {value: [-np.inf]})
        session.run(weight.assign(weight * 2))
        assert session.run(weight) == -np.inf and installed == []


def stepper(mode, write):
    weight, velocity = tf.Variable(tf.ones((3, 1))), tf.Variable(tf.zeros((3, 1)), trainable=False)

    @COMPILERS[mode]
    def step(x, *settings):
        with tf.GradientTape() as tape:
            loss = loss_of(x, weight)
        write(weight, velocity, tape.gradient(loss, weight), *settings)

    return step, weight, velocity


@modes
def test_raw_operations_do_not_ruin_the_weights(installed, mode):
    step, weight, velocity = stepper(mode, raw_momentum)
    for index in range(4):
        step(tf.constant(rows(index, index == 2)))
    assert summary(installed) == [(2, "nonfinite", "skip")]
    assert (installed[0].diagnosis.op, installed[0].diagnosis.rows) == ("log", [2])
    assert np.isfinite([weight, velocity]).all()


def test_a_first_raw_update_that_is_bad_is_put_back(installed):
    def descend(weight, _, gradient):
        tf.raw_ops.ResourceApplyGradientDescent(var=weight.handle, alpha=0.1, delta=gradient)

    step, weight, _ = stepper("eager", descend)
    for index in range(2):
        step(tf.constant(rows(index, index == 0)))
    assert summary(installed) == [(0, "nonfinite", "skip")] and installed[0].diagnosis.op == "log"
    assert np.isfinite(weight).all()


def scaled_momentum(weight, velocity, gradient, scale):
    velocity.assign(0.5 * velocity + gradient)
    weight.assign_sub(0.1 * velocity / scale)


@modes
def test_nan_from_good_gradients_is_undone(installed, mode):
    step, weight, velocity = stepper(mode, scaled_momentum)
    for index, scale in enumerate([0.0, 1.0, 0.0, 1.0]):
        before = np.array([weight, velocity])
        step(tf.constant(rows(index)), tf.constant(scale))
        assert np.array_equal(before, [weight, velocity]) == (not scale)
    assert summary(installed) == [(0, "nonfinite", "skip"), (2, "nonfinite", "skip")]
    assert installed[0].diagnosis.cause == "optimizer"


@modes
def test_updates_that_are_all_undone_are_no_progress(installed, mode):
    step, weight, _ = stepper(mode, scaled_momentum)
    for index in range(6):
        step(tf.constant(rows(index)), tf.constant(0.0))
    assert run.happened("stalled") and not run.happened("learning")
    assert np.isfinite(weight).all()


@modes
def test_an_update_that_cannot_take_zero_gradients_is_undone(installed, mode):
    step, weight, _ = stepper(mode, lambda w, _, g: w.assign_sub(0.1 * g / tf.norm(g)))
    for index in range(3):
        step(tf.constant(rows(index, index == 1)))
    assert summary(installed) == [(1, "nonfinite", "skip")] and np.isfinite(weight).all()


def test_gradients_that_reach_a_session_by_way_of_numpy_are_verified(installed):
    with tf.Graph().as_default(), v1.Session() as session:
        weight, x = v1.Variable(tf.ones((3, 1))), v1.placeholder(tf.float32, (4, 3))
        new = weight - 0.1 * tf.gradients(loss_of(x, weight), weight)[0]
        load = weight.assign(given := v1.placeholder(tf.float32, (3, 1)))
        session.run(weight.initializer)
        for index in range(3):
            session.run(load, {given: session.run(new, {x: rows(index, index == 1)})})
        assert summary(installed) == [(1, "nonfinite", "skip")]
        assert np.isfinite(session.run(weight)).all()


@modes
def test_gradients_that_a_function_only_adds_up_are_verified(installed, mode):
    step, weight, total = stepper("function", lambda _, total, g: total.assign_add(g))

    @COMPILERS[mode]
    def update():
        weight.assign_sub(0.1 * total)
        total.assign(tf.zeros_like(total))

    for index in range(3):
        step(tf.constant(rows(index, index == 1)))
        update()
    assert summary(installed) == [(1, "nonfinite", "skip")] and np.isfinite([weight, total]).all()


def test_a_fit_that_leaves_its_optimizer_unused_is_guarded(installed):
    class ByHand(keras.Sequential):
        def train_step(self, x):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(self(tf.math.log(x)))
            for weight, gradient in zip(
                self.weights, tape.gradient(loss, self.weights), strict=True
            ):
                weight.assign_sub(0.1 * gradient)
            return {"loss": loss}

    model = ByHand([keras.Input((3,)), keras.layers.Dense(1)])
    model.compile()
    model.fit(np.concatenate([rows(0), rows(1, bad=True)]), batch_size=4, verbose=0)
    assert [each.diagnosis.samples for each in installed] == [[6]]
    assert all(np.isfinite(each).all() for each in model.get_weights())


def test_a_model_that_is_built_in_a_function_after_a_bad_step_is_left_alone(installed):
    stepper("eager", lambda w, _, g: w.assign_sub(g))[0](tf.constant(rows(0, bad=True)))
    made = []

    @tf.function
    def build():
        made[:] = made or [tf.Variable(tf.ones((4, 3)))]
        return made[0] * 2

    assert np.all(build() == 2)


def test_a_line_search_sees_bad_points_as_they_are(installed):
    minimize = pytest.importorskip("scipy.optimize").minimize
    weight = tf.Variable(np.ones(2))

    def objective(point):
        weight.assign(point)
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum((weight + 1) ** 2 - 0.01 * tf.math.log(weight))
        return loss.numpy(), tape.gradient(loss, weight).numpy()

    guarded = minimize(objective, [0.5, 0.4], jac=True, method="L-BFGS-B").x
    assert installed == []
    nanguard.uninstall()
    assert np.array_equal(guarded, minimize(objective, [0.5, 0.4], jac=True, method="L-BFGS-B").x)


@pytest.mark.parametrize("trains", [True, False])
def test_weights_in_plain_tensors_are_named_when_they_die(installed, trains, caplog):
    weight = tf.ones((3, 1))
    for index in range(4):
        with tf.GradientTape() as tape:
            tape.watch(weight)
            loss = loss_of(rows(index, index == 1), weight)
        gradient = tape.gradient(loss, weight)
        weight = weight - 0.1 * gradient if trains else weight
    assert ("only in a tf.Variable" in caplog.text) == trains
