"""Run by test_tf_run.py, before anything has initialised TensorFlow's devices."""

import keras
import pytest
import tensorflow as tf
from tf_training import ROWS, assert_close, batch, epoch, network, normalized, summary, values

from nanguard import NonFiniteError
from nanguard.backends.tensorflow import Guard, Policy

tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)
STRATEGY = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
SGD = keras.optimizers.SGD


def spread(steps, bad=()):
    """Row 2 of 4, which is the bad one, is the first row of replica 1."""
    data = tf.data.Dataset.from_tensor_slices(epoch(steps, bad)).batch(ROWS)
    return iter(STRATEGY.experimental_distribute_dataset(data))


def copies(*owners):
    found = [each.value.values for owner in owners for each in owner.variables]
    return [copy.numpy() for each in found for copy in each]


def step_for(model, optimizer):
    def replica_step(x, y):
        with tf.GradientTape() as tape:
            error = tf.cast(model(x, training=True), tf.float32) - y
            loss = optimizer.scale_loss(tf.reduce_sum(error**2) / ROWS)
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

    return lambda batches: STRATEGY.run(replica_step, args=next(batches))


def test_fit_skips_on_all_replicas_and_names_the_one_at_fault():
    def fit(guard, data):
        with STRATEGY.scope():
            model = normalized()
            model.compile(guard.protect(SGD(0.1, momentum=0.9)), "mse")
        model.fit(*data, batch_size=ROWS, shuffle=False, verbose=0)
        return values(model, model.optimizer)

    guard = Guard()
    assert_close(fit(guard, epoch(range(3), bad=[1])), fit(Guard(), epoch([0, 2])))
    (incident,) = guard.incidents
    assert (incident.step, incident.rank) == (1, 1)
    assert (incident.diagnosis.cause, incident.diagnosis.rows) == ("bad-input", [0])


@pytest.mark.parametrize("compile_", [tf.function, lambda step: step])
def test_a_custom_loop_rolls_back_and_then_stops(compile_):
    guard = Guard(Policy(patience=2, rollbacks=1))
    with STRATEGY.scope():
        model, optimizer = normalized(), guard.protect(SGD(0.1, momentum=0.9))
        start = copies(model)
        step, batches = compile_(step_for(model, optimizer)), spread(range(5), bad=range(1, 5))
        with pytest.raises(NonFiniteError):
            for _ in range(5):
                step(batches)
    assert [each.action for each in guard.incidents] == ["skip", "rollback", "skip", "raise"]
    assert {each.rank for each in guard.incidents} == {1}
    assert_close(copies(model), start)
    if compile_ is tf.function:
        assert guard.incidents[0].diagnosis.rows == [0]


def test_an_overflow_on_the_second_replica_alone_lowers_the_loss_scale():
    guard = Guard()
    with STRATEGY.scope():
        model = network(dtype="mixed_float16")
        optimizer = guard.protect(keras.optimizers.LossScaleOptimizer(SGD(0.1), 64.0))
    x, y = batch(0)
    y[3] = 1e4
    data = STRATEGY.experimental_distribute_dataset(tf.data.Dataset.from_tensors((x, y)))
    before = copies(model)
    tf.function(step_for(model, optimizer))(iter(data))
    assert_close(copies(model), before)
    assert (summary(guard.incidents), optimizer.dynamic_scale.numpy()) == ([], 32.0)
