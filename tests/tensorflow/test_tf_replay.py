import keras
import numpy as np
import pytest
import tensorflow as tf
from tf_training import (
    COMPILERS,
    ROWS,
    assert_close,
    batch,
    epoch,
    line_of,
    network,
    normalized,
    step_for,
    values,
)

from nanguard import NonFiniteError
from nanguard.backends.tensorflow import Guard, Policy

SGD = keras.optimizers.SGD
BOTH = pytest.mark.parametrize("mode", ["eager", "function"])


def dataset(steps, bad):
    return tf.data.Dataset.from_tensor_slices(epoch(range(steps), bad)).batch(ROWS)


def explained(guard):
    return [(each.step, each.diagnosis and each.diagnosis.rows) for each in guard.incidents]


@BOTH
def test_a_replay_leaves_no_mark(mode):
    def run(replay):
        tf.random.set_seed(0)
        guard, metric = Guard(Policy(replay=replay)), keras.metrics.Sum()
        model = network(keras.layers.BatchNormalization(), keras.layers.Dropout(0.5, seed=1))
        generator, inner = (
            tf.random.Generator.from_seed(2),
            step_for(model, guard.protect(SGD(0.1))),
        )

        @guard.watch
        @COMPILERS[mode]
        def step(x, y):
            metric.update_state(1.0)
            inner(x + generator.normal(x.shape) + tf.random.normal(x.shape), y)

        for each in (batch(0), batch(1, bad_row=3), batch(2)):
            step(*each)
        assert explained(guard) == [(1, [3] if replay else None)]
        return [*values(model, metric), generator.state.numpy(), tf.random.normal([2]).numpy()]

    try:
        assert_close(run(True), run(False))
    finally:
        tf.random.set_seed(None)


@BOTH
def test_a_replay_draws_the_same_random_numbers(mode):
    guard, weight, seeds = Guard(), tf.Variable(1.0), keras.random.SeedGenerator(3)
    optimizer, generator = guard.protect(SGD(0.0)), tf.random.Generator.from_seed(0)

    @guard.watch
    @COMPILERS[mode]
    def step(x):
        with tf.GradientTape() as tape:
            noise = keras.random.uniform([32], seed=seeds) + generator.uniform([32])
            roots = tf.sqrt(noise * weight - x)
            loss = tf.reduce_sum(roots)
        optimizer.apply([tape.gradient(loss, weight)], [weight])
        return roots

    rows = np.flatnonzero(np.isnan(step(tf.fill([32], 0.6)))).tolist()
    assert rows and explained(guard) == [(0, rows)]


@BOTH
def test_a_replay_sees_the_weights_from_before_an_update_that_ran(mode):
    guard, weight = Guard(Policy(action="warn")), tf.Variable(0.0)
    optimizer = guard.protect(SGD(0.1))

    def step():
        with tf.GradientTape() as tape:
            loss = tf.sqrt(weight)
        optimizer.apply([tape.gradient(loss, weight)], [weight])

    guard.watch(COMPILERS[mode](step))()
    found = guard.incidents[0].diagnosis
    assert (found.cause, found.line) == ("singularity", line_of(step, "tf.sqrt"))
    assert weight.numpy() == -np.inf


@BOTH
def test_of_two_optimizers_in_a_step_only_the_one_at_fault_skips(mode):
    guard, first, second = Guard(), tf.Variable(1.0), tf.Variable(0.0)
    optimizers = [guard.protect(SGD(0.25)) for _ in range(2)]

    def step():
        with tf.GradientTape(persistent=True) as tape:
            losses = [first**2, tf.math.log(second)]
        for optimizer, loss, weight in zip(optimizers, losses, (first, second), strict=True):
            optimizer.apply([tape.gradient(loss, weight)], [weight])

    guard.watch(COMPILERS[mode](step))()
    assert (first.numpy(), second.numpy()) == (0.5, 0.0)
    (incident,) = guard.incidents
    assert incident.diagnosis.line == line_of(step, "tf.math.log")


def test_a_function_that_draws_its_batch_is_replayed_on_that_batch():
    guard = Guard()
    inner = step_for(normalized(), guard.protect(SGD(0.1)))
    step, batches = tf.function(lambda source: inner(*next(source))), iter(dataset(4, bad=[1]))
    for _ in range(4):
        step(batches)
    assert explained(guard) == [(1, [2])]


def test_a_watched_function_that_draws_its_batch_has_its_compiled_part_replayed():
    guard, batches = Guard(), iter(dataset(3, bad=[1]))
    compiled = tf.function(step_for(network(), guard.protect(SGD(0.1))))
    step = guard.watch(lambda: compiled(*next(batches)))
    for _ in range(3):
        step()
    assert explained(guard) == [(1, [2])]


@pytest.mark.parametrize("inner, rows", [("eager", None), ("function", [2])])
def test_a_compiled_loop_over_a_dataset_reports_and_stops(inner, rows):
    guard, model = Guard(), network()
    optimizer = guard.protect(SGD(0.1))
    optimizer.build(model.trainable_weights)
    step = COMPILERS[inner](step_for(model, optimizer))

    @tf.function
    def train(data):
        for x, y in data:
            step(x, y)

    train(dataset(4, bad=[2]))
    assert explained(guard) == [(2, rows)]
    with pytest.raises(NonFiniteError):
        train(dataset(9, bad=range(1, 7)))
    assert int(optimizer.iterations) == 3 + 1


@pytest.mark.parametrize(
    "outer, update", [("eager", "eager"), ("eager", "function"), ("function", "eager")]
)
def test_gradients_from_a_function_of_their_own_are_judged_with_their_pass(outer, update):
    guard, model = Guard(), normalized()
    optimizer, before = guard.protect(SGD(0.1)), values(model)
    optimizer.build(model.trainable_weights)
    apply = COMPILERS[update](lambda gradients: optimizer.apply(gradients))

    @tf.function
    def differentiate(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(model(x, training=True))
        return tape.gradient(loss, model.trainable_weights), loss

    COMPILERS[outer](lambda x: apply(differentiate(x)[0]))(batch(0, bad_row=3)[0])
    assert_close(values(model), before)
    assert explained(guard) == [(0, [3])] and guard.incidents[0].tensors[0]["name"] == "loss"


def test_a_replay_that_cannot_rewind_an_accumulator_does_not_call_the_fault_transient():
    guard, weight, total = Guard(), tf.Variable(1.0), tf.Variable(np.nan, dtype="float32")
    optimizer = guard.protect(SGD(0.1))

    @tf.function
    def step():
        with tf.GradientTape() as tape:
            loss = weight**2
        optimizer.apply([total.assign_add(tape.gradient(loss, weight))], [weight])
        total.assign(0.0)

    step()
    assert guard.incidents[0].diagnosis.cause == "unknown"


def test_a_concrete_function_reports_and_stops():
    guard = Guard(Policy(action="raise"))
    step = tf.function(step_for(network(), guard.protect(SGD(0.1))))
    with pytest.raises(NonFiniteError):
        step.get_concrete_function(*batch(0))(*map(tf.constant, batch(0, bad_row=0)))


def test_a_label_that_only_xla_turns_into_nan_is_explained():
    guard, logits = Guard(), tf.Variable(tf.zeros((2, 3)))
    optimizer = guard.protect(SGD(0.1))

    @tf.function(jit_compile=True, input_signature=[tf.TensorSpec([2], tf.int32)])
    def step(labels):
        with tf.GradientTape() as tape:
            loss = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)
        optimizer.apply([tape.gradient(loss, logits)], [logits])

    step(labels=[0, 3])
    assert (guard.incidents[0].diagnosis.cause, explained(guard)) == ("domain", [(0, [1])])


def test_watch_leaves_autograph_on():
    @Guard().watch
    @tf.function
    def size(x):
        if x < 0:
            x = -x
        return x

    assert size(tf.constant(-2)) == 2


def test_watch_serves_methods_and_is_harmless_inside_a_function():
    guard = Guard()

    class Trainer:
        inner = staticmethod(step_for(network(), guard.protect(SGD(0.1))))

        @tf.function
        @guard.watch
        def step(self, x, y):
            return self.inner(x, y)

    trainer = Trainer()
    trainer.step(*batch(0, bad_row=1))
    assert explained(guard) == [(0, [1])]


@BOTH
def test_the_buffers_of_a_loaded_saved_model_are_restored(mode, tmp_path):
    model, module = normalized(), tf.Module()
    module.kept = [each.value for each in model.weights]
    signature = [tf.TensorSpec((None, 3))]
    module.forward = tf.function(lambda x: model(x, training=True), input_signature=signature)
    tf.saved_model.save(module, str(tmp_path))
    loaded, guard = tf.saved_model.load(str(tmp_path)), Guard()
    optimizer, weights = guard.protect(SGD()), [each for each in loaded.kept if each.trainable]

    @COMPILERS[mode]
    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(loaded.forward(x) ** 2)
        optimizer.apply(tape.gradient(loss, weights), weights)

    step(batch(0)[0])
    before = [each.numpy() for each in loaded.kept]
    step(batch(1, bad_row=2)[0])
    assert_close([each.numpy() for each in loaded.kept], before)
    assert explained(guard) == [(1, [2])]


@pytest.mark.parametrize("with_tape", [True, False])
def test_a_step_that_calls_tf_gradients_is_explained(with_tape):
    model, guard = network(keras.layers.Activation("tanh")), Guard()
    optimizer, weights = guard.protect(SGD()), [each.value for each in model.trainable_weights]

    @tf.function
    def step(x):
        with tf.GradientTape() as tape:
            y = model(x)
            (slope,) = tf.gradients(y, x)
            loss = tf.reduce_mean((slope + y - tf.math.log(x)) ** 2)
        gradients = tape.gradient(loss, weights) if with_tape else tf.gradients(loss, weights)
        optimizer.apply(gradients, weights)

    x = np.abs(batch(0)[0])
    x[1, 2] = -1
    step(x)
    found = guard.incidents[0].diagnosis
    assert (found.cause, found.op, found.rows) == ("domain", "log", [1])


def test_a_queue_that_the_bad_step_has_spoiled_is_not_blamed_for_it():
    class Keys(tf.Module):
        queue = tf.Variable(tf.ones((ROWS, 3)), trainable=False)

        def add(self, x):
            self.queue.assign(x)

    guard, keys, weight = Guard(), Keys(), tf.Variable(tf.ones(3))
    optimizer = guard.protect(SGD())

    @tf.function
    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(keys.queue * weight) + tf.reduce_sum(x * weight)
        optimizer.apply([tape.gradient(loss, weight)], [weight])
        keys.add(x)

    step(batch(0, bad_row=3)[0])
    found = guard.incidents[0].diagnosis
    assert (found.cause, found.rows) == ("bad-input", [3])
    assert np.isnan(keys.queue.numpy()[3, 0])  # The replay leaves it as the script has.
