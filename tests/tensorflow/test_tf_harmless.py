"""Scripts that update by hand, or deal with NaN in their own way, under `install`."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf
from tf_training import COMPILERS, assert_close, batch, network, normalized, summary, values

import nanguard
from nanguard import NonFiniteError, Policy
from nanguard.backends.tensorflow import Guard

modes = pytest.mark.parametrize("mode", ["eager", "function"])


@pytest.fixture
def seen():
    incidents = []
    nanguard.install(on_incident=incidents.append)
    yield incidents
    nanguard.uninstall()


def all_finite(*owners):
    return all(np.isfinite(each).all() for each in values(*owners))


class Momentum(tf.Module):
    """It writes its own state before the weight, as Sonnet's does."""

    def __init__(self, weights, decay=0.5):
        self.velocities, self.decay = [tf.Variable(tf.zeros(w.shape)) for w in weights], decay

    def apply(self, gradients, weights):
        for velocity, gradient, weight in zip(self.velocities, gradients, weights, strict=True):
            velocity.assign(self.decay * velocity + gradient)
            weight.assign_sub(0.1 * velocity)


def gradients_of(model, x, y):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((model(x, training=True) - y) ** 2)
    return loss, tape.gradient(loss, model.trainable_weights)


def by_hand(model, optimizer, layout):
    plain = COMPILERS["eager"]
    outer, first, second = (tf.function if each == "f" else plain for each in layout)

    @first
    def differentiate(x, y):
        loss, gradients = gradients_of(model, x, y)
        return loss, [tf.clip_by_norm(each, 100.0) for each in gradients]

    apply = second(lambda gradients: optimizer.apply(gradients, model.trainable_weights))
    return outer(lambda x, y: apply(differentiate(x, y)[1]))


# Which of the step, its gradients and its update are compiled.
@pytest.mark.parametrize("layout", ["---", "-ff", "fff"])
def test_an_update_by_hand_gets_zeros_for_a_bad_batch(seen, layout, caplog):
    model, clean = normalized(), normalized()
    optimizer = Momentum(model.trainable_weights, decay=0.0)
    step = by_hand(model, optimizer, layout)
    for index in range(4):
        step(*batch(index, 2 if index in (0, 2) else None))
    assert summary(seen) == [(0, "nonfinite", "skip"), (2, "nonfinite", "skip")]
    assert "untouched" not in caplog.text and "its momentum" in caplog.text
    nanguard.uninstall()
    step = by_hand(clean, Momentum(clean.trainable_weights, decay=0.0), "---")
    for index in (1, 3):
        step(*batch(index))
    assert_close(values(model), values(clean))
    assert all_finite(optimizer)
    if layout != "-ff":
        assert seen[0].diagnosis.rows == [2]


@modes
def test_gradients_that_train_nothing_are_left_alone(seen, mode):
    weight, image = tf.Variable([1.0, 1.0]), tf.Variable([0.0, 1.0])

    @COMPILERS[mode]
    def train():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(weight**2)
        weight.assign_sub(0.1 * tape.gradient(loss, weight))

    @COMPILERS[mode]
    def sensitivity():
        with tf.GradientTape() as tape:
            score = tf.reduce_sum(tf.sqrt(image * weight))
        return tape.gradient(score, {"image": image, "weight": weight})

    for _ in range(2):
        train()
        found = sensitivity()
        assert np.isinf(found["image"][0]) and np.isnan(found["weight"][0])
    assert seen == []


@modes
@pytest.mark.parametrize("with_optimizer", [True, False])
def test_a_script_that_zeroes_its_own_nan_gradients_trains(seen, mode, with_optimizer):
    weight, optimizer = tf.Variable([0.0, 4.0]), keras.optimizers.SGD(1.0)

    @COMPILERS[mode]
    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.sqrt(weight**2))
        gradient = tape.gradient(loss, weight)
        gradient = tf.where(tf.math.is_nan(gradient), 0.0, gradient)
        if with_optimizer:
            optimizer.apply_gradients([(gradient, weight)])
        else:
            weight.assign_sub(gradient)

    for _ in range(3):
        step()
    assert weight.numpy().tolist() == [0.0, 1.0]
    assert [each.action for each in seen] == (["warn"] if with_optimizer else ["sanitize"] * 3)


@modes
def test_an_inf_that_a_clamp_hides_is_still_a_bad_step(mode):
    weight, guard = tf.Variable([0.0, 4.0]), Guard(Policy(replay=False))
    optimizer = guard.protect(keras.optimizers.SGD(1.0))

    @COMPILERS[mode]
    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.sqrt(weight))
        optimizer.apply_gradients([(tf.clip_by_value(tape.gradient(loss, weight), -1, 1), weight)])

    step()
    assert guard.skipped and weight.numpy().tolist() == [0.0, 4.0]


@modes
def test_a_batch_that_the_script_drops_costs_nothing_more(seen, mode):
    student, teacher, optimizer = normalized(), normalized(), keras.optimizers.SGD()
    optimizer.build(student.trainable_weights)

    @COMPILERS[mode]
    def step(x, y):
        loss, gradients = gradients_of(student, x, y + teacher(x, training=True))
        if tf.math.is_finite(loss):
            optimizer.apply(gradients, student.trainable_weights)

    for index in range(3):
        step(*batch(index, 2 if index == 1 else None))
    assert optimizer.iterations.numpy() == 2 and seen == []
    assert all_finite(student, teacher)


@modes
def test_a_skip_takes_back_a_move_of_the_weights_before_the_update(seen, mode):
    model, optimizer = network(), keras.optimizers.SGD()

    @COMPILERS[mode]
    def step(x, y):
        moves = gradients_of(model, x, y)[1]
        for weight, move in zip(model.trainable_weights, moves, strict=True):
            weight.assign_add(0.01 * move)
        gradients = gradients_of(model, x, y)[1]
        for weight, move in zip(model.trainable_weights, moves, strict=True):
            weight.assign_sub(0.01 * move)
        optimizer.apply(gradients, model.trainable_weights)

    step(*batch(0))
    before = values(model)
    step(*batch(1, 2))
    assert summary(seen) == [(1, "nonfinite", "skip")]
    assert_close(values(model), before)


def test_a_skip_does_not_take_back_weights_that_were_loaded(seen):
    model, optimizer = network(), keras.optimizers.SGD()
    optimizer.apply(gradients_of(model, *batch(0))[1], model.trainable_weights)
    gradients_of(model, *batch(1))
    model.set_weights(loaded := values(network()))
    optimizer.apply(gradients_of(model, *batch(2, 2))[1], model.trainable_weights)
    assert summary(seen) == [(1, "nonfinite", "skip")]
    assert_close(values(model), loaded)


def test_a_rollback_restarts_the_average_of_the_weights():
    weight, guard = tf.Variable(1.0), Guard(Policy(patience=1, rollbacks=1))
    optimizer = guard.protect(keras.optimizers.SGD(1.0))
    average = tf.train.ExponentialMovingAverage(0.5)
    for gradient in (0.0, 1e9, np.nan):
        optimizer.apply_gradients([(tf.constant(gradient), weight)])
        average.apply([weight])
    assert weight.numpy() == average.average(weight).numpy() == 1.0


def how_to_load(caplog):
    return caplog.text.partition("load them with ")[2].splitlines()[0].partition(", with the")[0]


@pytest.mark.parametrize("model_is_known", [True, False])
def test_a_stop_saves_the_last_good_weights(tmp_path, caplog, model_is_known):
    trained, model = normalized(), normalized()
    guard = Guard(Policy(action="raise"), out=tmp_path)
    optimizer = guard.protect(keras.optimizers.SGD(), trained if model_is_known else None)
    with pytest.raises(NonFiniteError):
        for bad_row in (None, 2):
            optimizer.apply(gradients_of(trained, *batch(0, bad_row))[1], trained.trainable_weights)
    variables = [each.value for each in model.trainable_weights]
    eval(how_to_load(caplog), {"tf": tf, "model": model, "variables": variables})
    assert_close([each.numpy() for each in variables], values(trained)[:4] + values(trained)[6:])


def test_large_gradients_are_counted_under_xla():
    weight, guard = tf.Variable(tf.zeros((128, 128))), Guard(Policy(replay=False))
    optimizer = guard.protect(keras.optimizers.SGD())
    step = COMPILERS["xla"](lambda gradient: optimizer.apply_gradients([(gradient, weight)]))
    gradient = np.full((128, 128), 1e30, "float32")
    step(gradient)
    gradient[0, :3], gradient[5, 0] = np.nan, -np.inf
    step(gradient)
    assert [each.kind for each in guard.incidents] == ["overflow", "nonfinite"]
    assert [(each["nan"], each["neginf"]) for each in guard.incidents[1].tensors] == [(3, 1)]


def test_a_stop_in_a_session_saves_what_a_saver_restores(tmp_path, caplog):
    v1, guard = tf.compat.v1, Guard(Policy(action="raise"), out=tmp_path)
    with tf.Graph().as_default(), v1.Session() as session:
        weight, x = v1.Variable(1.0), v1.placeholder(tf.float32, ())
        train = guard.protect(v1.train.MomentumOptimizer(1.0, 0.5)).minimize(weight * x)
        session.run(v1.global_variables_initializer())
        session.run(train, {x: 3.0})
        with pytest.raises(NonFiniteError):
            session.run(train, {x: np.nan})
        session.run(weight.initializer)
        eval(how_to_load(caplog), {"tf": tf, "session": session})
        assert session.run(weight) == -2.0


def test_threads_run_a_sweep_whose_models_are_freed(seen):
    def trial(index):
        weight, optimizer = tf.Variable(1.0), keras.optimizers.SGD(0.1)
        for x in (1.0, np.nan, 1.0):
            with tf.GradientTape() as tape:
                loss = weight * x
            gradient = tape.gradient(loss, weight)
            if index % 2:
                optimizer.apply_gradients([(gradient, weight)])
            else:
                weight.assign_sub(0.1 * gradient)
        assert weight.numpy() == pytest.approx(0.8)
        return weakref.ref(weight)

    with ThreadPoolExecutor(4) as pool:
        weights = list(pool.map(trial, range(12)))
    gc.collect()
    assert len(seen) == 12
    assert sum(each() is not None for each in weights) <= 4  # at most the last of each thread
