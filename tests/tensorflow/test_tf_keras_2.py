"""Keras 2: `tf_keras` beside Keras 3, or `keras` itself on TensorFlow 2.15."""

import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from tf_training import COMPILERS, assert_close, batch, epoch, summary

import nanguard
from nanguard import Policy
from nanguard.backends.tensorflow import Guard
from nanguard.integrations.keras import GuardCallback

if hasattr(keras, "ops"):
    keras = pytest.importorskip("tf_keras")

FAMILIES = {"current": keras.optimizers, "legacy": keras.optimizers.legacy}
family = pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)


def network(dtype=None):
    def dense(width, seed):
        start = keras.initializers.GlorotUniform(seed)
        return keras.layers.Dense(width, kernel_initializer=start, use_bias=False, dtype=dtype)

    layers = dense(4, 1), keras.layers.BatchNormalization(), dense(1, 2)
    return keras.Sequential([keras.Input((3,)), *layers])


def state(model, optimizer):
    return [each.numpy() for each in (*model.weights, *optimizer.variables())]


def fit(optimizer, data, callbacks=(), **options):
    model = network()
    model.compile(optimizer, "mse", metrics=["mae"], **options)
    logs = model.fit(*data, batch_size=4, shuffle=False, verbose=0, callbacks=list(callbacks))
    return model, logs.history


@pytest.mark.parametrize(
    ("name", "options"),
    [("current", {}), ("legacy", {"jit_compile": True}), ("legacy", {"run_eagerly": True})],
)
def test_fit_goes_as_if_the_bad_batch_had_never_come(name, options):
    callback = GuardCallback()
    model, logs = fit(FAMILIES[name].Adam(), epoch(range(3), bad=[1]), [callback], **options)
    clean, clean_logs = fit(FAMILIES[name].Adam(), epoch([0, 2]), run_eagerly=True)
    assert_close(state(model, model.optimizer), state(clean, clean.optimizer))
    assert_close([logs["loss"], logs["mae"]], [clean_logs["loss"], clean_logs["mae"]])
    assert logs["nanguard/bad_steps"] == [1.0]
    assert callback.guard.incidents[0].diagnosis.rows == [2]


def test_install_guards_fit_and_its_checkpoint_resumes(installed, tmp_path):
    model, logs = fit("adam", epoch(range(2), bad=[0]), run_eagerly=True)
    assert logs["nanguard/bad_steps"] == [1.0] and np.isfinite(logs["loss"]).all()
    model.save(str(tmp_path / "model.keras"))
    loaded, callback = keras.models.load_model(str(tmp_path / "model.keras")), GuardCallback()
    loaded.run_eagerly = True
    loaded.fit(*batch(0), verbose=0, callbacks=[callback])
    assert summary(callback.guard.incidents) == [(0, "nonfinite", "skip")]


@pytest.mark.parametrize("kind", ["unbuilt", "vocabulary"])
def test_install_guards_a_model_whose_weights_are_not_a_plain_list(installed, kind, tmp_path):
    x, y = epoch(range(2), bad=[1])
    if kind == "unbuilt":
        model = keras.Sequential([keras.layers.Dense(1)])
    else:
        numbers, ids = keras.Input((3,)), keras.Input((1,), dtype="int64")
        lookup = keras.layers.IntegerLookup(output_mode="one_hot")
        lookup.adapt([1, 2])
        joined = keras.layers.Concatenate()([numbers, lookup(ids)])
        model = keras.Model([numbers, ids], keras.layers.Dense(1)(joined))
        x = [x, np.ones((len(x), 1), "int64")]
    model.compile("sgd", "mse")
    saving = keras.callbacks.ModelCheckpoint(str(tmp_path / "saved"), save_weights_only=True)
    model.fit(x, y, batch_size=4, epochs=2, shuffle=False, verbose=0, callbacks=[saving])
    assert [each.step for each in installed] == [1, 3] and nanguard.scan(model).finite


def test_a_model_that_is_never_built_and_callbacks_without_a_model_stop_nothing(installed):
    idle, guard = keras.Sequential([keras.layers.Dense(1)]), Guard()
    optimizer = guard.protect(keras.optimizers.SGD(), idle)
    keras.callbacks.CallbackList([keras.callbacks.Callback()]).on_train_begin()
    fit("sgd", epoch(range(2), bad=[1]), run_eagerly=True)
    assert summary(installed) == [(1, "nonfinite", "skip")] and int(optimizer.iterations) == 0


def step_for(model, optimizer):
    def train_step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((tf.cast(model(x, training=True), tf.float32) - y) ** 2)
        optimizer.minimize(loss, model.trainable_weights, tape=tape)

    return train_step


@pytest.mark.parametrize(("name", "mode"), [("current", "eager"), ("legacy", "function")])
def test_overflows_are_the_scalers_until_its_scale_is_at_the_floor(name, mode):
    guard, model = Guard(Policy(replay=False)), network("mixed_float16")
    optimizer = keras.mixed_precision.LossScaleOptimizer(FAMILIES[name].SGD(), initial_scale=4)
    step = COMPILERS[mode](step_for(model, guard.protect(optimizer)))
    x, y = batch(0)
    before = [each.numpy() for each in model.trainable_weights]
    for scale in (2, 1):
        step(x, y + 1e6)
        assert optimizer.loss_scale == scale and guard.skipped and not guard.incidents
    step(x, y + 1e6)
    assert summary(guard.incidents) == [(2, "nonfinite", "skip")]
    assert_close([each.numpy() for each in model.trainable_weights], before)
    step(x, y)
    assert not guard.skipped


@family
@pytest.mark.parametrize("mode", ["eager", "function"])
def test_a_rollback_scales_a_schedules_rate(family, mode):
    weight, guard = tf.Variable(0.0), Guard(Policy(patience=1, rollbacks=1, replay=False))
    schedule = keras.optimizers.schedules.PiecewiseConstantDecay([100], [1.0, 0.0])
    optimizer = guard.protect(family.SGD(schedule))
    step = COMPILERS[mode](lambda gradient: optimizer.apply_gradients([(gradient, weight)]))
    for gradient in (1.0, np.nan, 1.0):
        step(tf.constant(gradient))
    assert [each.action for each in guard.incidents] == ["rollback"]
    assert weight.numpy() == pytest.approx(-Policy().lr_factor)


SCRIPT = f"""
import numpy as np, tensorflow as tf, nanguard
import {keras.__name__} as keras

tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)
seen = []
nanguard.install(nanguard.Policy(replay=False), on_incident=seen.append)
x = np.random.default_rng(0).normal(size=(12, 3)).astype("float32")
x[6, 0] = np.nan

def fit(optimizer):
    model = keras.Sequential([keras.layers.BatchNormalization(input_shape=(3,))])
    model.compile(optimizer(), "mse")
    model.fit(x, np.ones_like(x), batch_size=4, shuffle=False, verbose=0)
    assert all(np.isfinite(each).all() for each in model.get_weights())
    assert keras.backend.get_value(model.optimizer.iterations) == 2
    assert (seen.pop().step, seen) == (1, [])

with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
    fit(keras.optimizers.Adam)
tf.compat.v1.disable_eager_execution()
fit(keras.optimizers.legacy.Adam)
"""


def test_fit_is_guarded_on_two_replicas_and_in_a_session():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
