import copy
import gc
import weakref

import keras
import pytest
import tensorflow as tf
from tf_training import (
    COMPILERS,
    ROWS,
    assert_close,
    batch,
    epoch,
    names,
    network,
    normalized,
    step_for,
    summary,
    values,
)

from nanguard import NonFiniteError
from nanguard.backends.tensorflow import Guard, Policy

Adam, SGD = keras.optimizers.Adam, keras.optimizers.SGD
NAN = float("nan")
BOTH = pytest.mark.parametrize("mode", ["eager", "function"])


def fit(model, data, **options):
    return model.fit(*data, batch_size=ROWS, shuffle=False, verbose=0, **options)


def given_gradients(guard, optimizer, mode, start=(1.0, 2.0), dtype="float32"):
    weight = tf.Variable(start, dtype=dtype, name="weight")
    guard.protect(optimizer)
    apply = COMPILERS[mode](lambda gradient: optimizer.apply([gradient], [weight]))
    return weight, lambda gradient: apply(tf.constant(gradient, dtype))


@pytest.mark.parametrize("mode", COMPILERS)
def test_a_skip_leaves_slots_iterations_ema_and_moving_statistics(mode):
    def run(batches, guard):
        model, optimizer = normalized(), SGD(0.1, momentum=0.9, use_ema=True, weight_decay=0.1)
        step = step_for(model, optimizer)
        if guard is not None:
            guard.protect(optimizer)
            step = COMPILERS[mode](step)
        for each in batches:
            step(*each)
        return values(model, optimizer)

    guard = Guard()
    guarded = run([batch(7, bad_row=0), batch(0), batch(8, bad_row=1), batch(1)], guard)
    assert_close(guarded, run([batch(0), batch(1)], None))
    assert summary(guard.incidents) == [(0, "nonfinite", "skip"), (2, "nonfinite", "skip")]
    assert any(name.endswith("moving_mean") for name in names(guard.incidents[0]))


@BOTH
def test_moving_statistics_that_overflow_alone_make_a_bad_step(mode):
    class Tracker(keras.layers.Layer):
        def build(self, shape):
            self.power = self.add_weight((), "zeros", trainable=False, name="power")

        def compute_output_shape(self, shape):
            return shape

        @tf.function  # the write is then in a function of its own
        def call(self, x):
            self.power.assign_add(tf.reduce_sum(x * x))
            return tf.tanh(x)

    model, guard = network(Tracker()), Guard()
    step = COMPILERS[mode](step_for(model, guard.protect(SGD(0.1))))
    x, y = batch(0)
    step(x, y)
    before = values(model)
    step(x * 1e25, y)
    assert_close(values(model), before)
    assert [name.rpartition("/")[2] for name in names(guard.incidents[0])] == ["power"]


def test_fit_with_protect_alone_skips_explains_and_keeps_its_loss_finite():
    guard, model, plain = Guard(), normalized(), normalized()
    model.compile(guard.protect(SGD(0.1)), "mse")
    plain.compile(SGD(0.1), "mse", run_eagerly=True)
    loss = fit(model, epoch(range(4), bad=[2])).history["loss"]
    assert_close([loss], [fit(plain, epoch([0, 1, 3])).history["loss"]])
    assert_close(values(model), values(plain))
    (incident,) = guard.incidents
    assert (incident.step, incident.diagnosis.cause, incident.diagnosis.rows) == (
        2,
        "bad-input",
        [2],
    )
    with pytest.raises(NonFiniteError) as caught:
        fit(model, epoch(range(9), bad=range(9)))
    assert caught.value.incident.step == 8


def test_fit_with_several_steps_in_a_call_is_explained():
    guard, model = Guard(), network()
    model.compile(guard.protect(SGD(0.1)), "mse", steps_per_execution=4)
    fit(model, epoch(range(8), bad=[1, 6]))
    assert [(each.step, each.diagnosis.rows) for each in guard.incidents] == [(1, [2]), (6, [2])]
    assert int(model.optimizer.iterations) == 6


def test_protecting_a_model_that_fit_has_traced_takes_effect():
    guard, model = Guard(), network()
    model.compile(SGD(0.1), "mse")
    fit(model, epoch([0]))
    guard.protect(model.optimizer, model)
    fit(model, epoch([1], bad=[1]))
    assert guard.skipped


@pytest.mark.parametrize("mode", COMPILERS)
def test_sparse_gradients_stay_sparse_and_none_is_passed_over(mode):
    seen = []

    class Spy(SGD):
        def update_step(self, gradient, variable, learning_rate):
            seen.append(type(gradient))
            super().update_step(gradient, variable, learning_rate)

    table, unused = tf.Variable(tf.ones((5, 2)), name="table"), tf.Variable(1.0)
    guard = Guard(Policy(action="sanitize", replay=False))
    optimizer = guard.protect(Spy(1.0))

    @COMPILERS[mode]
    def step(rows):
        gradient = tf.IndexedSlices(rows, tf.constant([1, 3]), tf.constant([5, 2]))
        optimizer.apply([gradient, None], [table, unused])

    with pytest.warns(UserWarning, match="Gradients do not exist"):
        step(tf.constant([[1.0, NAN], [1e21, 0.5]]))
    assert table.numpy()[[1, 3]].tolist() == [[0.0, 1.0], [1.0, 0.5]]
    assert seen and set(seen) == {tf.IndexedSlices}
    assert guard.incidents[0].tensors == [{"name": "table", "nan": 1, "posinf": 0, "neginf": 0}]


@BOTH
def test_a_finite_gradient_that_would_freeze_adam_is_an_overflow(mode):
    guard = Guard()
    weight, apply = given_gradients(guard, Adam(0.1), mode)
    apply([1e21, 1.0])
    apply([1.0, 1.0])
    assert summary(guard.incidents) == [(0, "overflow", "skip")]
    assert_close([weight.numpy()], [[0.9, 1.9]])


@BOTH
def test_float64_gradients_have_their_own_limit(mode):
    guard = Guard()
    _, apply = given_gradients(guard, SGD(1e-30), mode, dtype="float64")
    for size in (1e30, 1e200):
        apply([size, 1.0])
    assert summary(guard.incidents) == [(1, "overflow", "skip")]


@BOTH
@pytest.mark.parametrize("dtype, epsilon", [("float16", 1e-9), ("float32", 0.0)])
def test_a_bad_update_from_good_gradients_is_undone(mode, dtype, epsilon):
    guard, optimizer = Guard(), Adam(0.1, epsilon=epsilon)
    weight, apply = given_gradients(guard, optimizer, mode, dtype=dtype)
    apply([0.0, 1.0])
    assert weight.numpy().tolist() == [1.0, 2.0]
    assert not any(each.any() for each in values(optimizer)[2:]) and optimizer.iterations == 0
    assert guard.incidents[0].diagnosis.cause == "optimizer"


@BOTH
def test_an_infinite_gradient_is_seen_before_the_user_clips_it(mode):
    guard, weight = Guard(), tf.Variable([0.0, 4.0], name="weight")
    optimizer = guard.protect(SGD(0.1))

    @COMPILERS[mode]
    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.sqrt(weight))
        optimizer.apply([tf.clip_by_value(tape.gradient(loss, weight), -1.0, 1.0)], [weight])

    step()
    assert guard.incidents[0].tensors == [{"name": "weight", "nan": 0, "posinf": 1, "neginf": 0}]
    assert weight.numpy().tolist() == [0.0, 4.0]


@BOTH
def test_a_loss_scaler_has_its_overflows_but_not_a_bad_batch(mode):
    guard, model = Guard(), network(dtype="mixed_float16")
    # As `compile` does, the scaler is put around an optimizer that is already protected.
    optimizer = keras.optimizers.LossScaleOptimizer(guard.protect(SGD(0.1)), initial_scale=2.0**20)
    step = COMPILERS[mode](step_for(model, optimizer))
    step(*batch(0))
    assert guard.skipped and float(optimizer.dynamic_scale) == 2.0**19
    for seed in range(9):
        step(*batch(seed))
    assert not guard.incidents and optimizer.iterations > 0
    before = values(model, optimizer)
    step(*batch(0, bad_row=1))
    assert summary(guard.incidents) == [(10, "nonfinite", "skip")]
    assert_close(values(model, optimizer), before)


def test_a_bfloat16_loss_and_weight_are_judged_and_rolled_back():
    guard = Guard(Policy(rollbacks=1, patience=1))
    weight, optimizer = tf.Variable(1.0, dtype="bfloat16"), guard.protect(SGD(0.5))
    for shift in (0.0, NAN):
        with tf.GradientTape() as tape:
            loss = weight + shift
        optimizer.apply([tape.gradient(loss, weight)], [weight])
    assert summary(guard.incidents) == [(1, "nonfinite", "rollback")] and weight.numpy() == 1.0


def test_an_unrelated_eager_pass_is_not_held_against_a_compiled_step():
    guard, other = Guard(), normalized()
    with tf.GradientTape():
        other(batch(0, bad_row=0)[0], training=True)
    _, apply = given_gradients(guard, SGD(), "function")
    apply([1.0, 1.0])
    assert not guard.incidents


@BOTH
def test_a_loss_scale_that_collapses_stops_the_run(mode):
    guard, optimizer = Guard(), keras.optimizers.LossScaleOptimizer(SGD(), initial_scale=1.0)
    _, apply = given_gradients(guard, optimizer, mode)
    with pytest.raises(NonFiniteError, match="loss scale has collapsed"):
        for _ in range(20):
            apply([NAN, 1.0])
    assert len(guard.incidents) == 1


@BOTH
def test_a_rollback_scales_a_schedule_without_touching_it(mode):
    guard = Guard(Policy(rollbacks=1, patience=1))
    weight, apply = given_gradients(guard, SGD(lambda: 1.0), mode)
    for gradient in (1.0, NAN, 1.0):
        apply([gradient, 0.0])
    assert summary(guard.incidents) == [(1, "nonfinite", "rollback")]
    assert weight.numpy().tolist() == [0.5, 2.0]


def test_spikes_are_also_answered_eagerly():
    guard = Guard(Policy(spike="clip"))
    weight, apply = given_gradients(guard, SGD(1.0), "eager", start=[0.0])
    for size in [1.0] * 70 + [100.0]:
        apply([size])
    assert summary(guard.incidents) == [(70, "spike", "clip")]
    assert_close([weight.numpy()], [[-71.0]])


def test_eager_and_compiled_steps_share_one_count():
    guard, model = Guard(Policy(patience=3, replay=False)), network()
    eager = step_for(model, guard.protect(SGD(0.1)))
    compiled = tf.function(eager)
    compiled(*batch(0))
    eager(*batch(1, bad_row=0))
    compiled(*batch(2, bad_row=0))
    with pytest.raises(NonFiniteError):
        eager(*batch(3, bad_row=0))
    assert [each.step for each in guard.incidents] == [1, 2, 3]


def test_an_eager_pass_with_a_compiled_update_is_judged_and_restored_whole():
    guard, model = Guard(), normalized()
    apply = tf.function(guard.protect(SGD(0.1)).apply)
    before = values(model)
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(model(batch(0)[0], training=True)) + NAN
    apply(tape.gradient(loss, model.trainable_weights), [w.value for w in model.trainable_weights])
    assert names(guard.incidents[0]) == ["loss"]
    assert_close(values(model), before)


def test_a_step_that_the_user_drops_is_not_held_against_the_next():
    guard, model = Guard(), network()
    step = step_for(model, guard.protect(SGD(0.1)))
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(model(batch(0, bad_row=0)[0]))
    tape.gradient(loss, model.trainable_weights)
    step(*batch(1))
    assert not guard.incidents


@BOTH
def test_a_metric_may_be_nan_and_a_counter_moves_on(mode):
    guard, weight, metric = Guard(), tf.Variable(1.0), keras.metrics.Mean()
    counter, optimizer = tf.Variable(0), guard.protect(SGD(0.1))

    @guard.watch
    @COMPILERS[mode]
    def step(x):
        with tf.GradientTape() as tape:
            counter.assign_add(1)
            metric.update_state(NAN)
            loss = weight * x
        optimizer.apply([tape.gradient(loss, weight)], [weight])

    for x in (1.0, NAN):
        step(tf.constant(x))
    assert summary(guard.incidents) == [(1, "nonfinite", "skip")]
    assert counter.numpy() == 2


def test_the_guard_leaves_no_trace_in_what_is_saved(tmp_path):
    def saved(guard):
        module = tf.Module()
        module.weight, module.optimizer = tf.Variable([1.0]), SGD(0.5, momentum=0.5)
        if guard is not None:
            guard.protect(module.optimizer)
        module.step = tf.function(lambda g: module.optimizer.apply([g], [module.weight]))
        module.step(tf.constant([1.0]))
        path = tf.train.Checkpoint(module).write(str(tmp_path / "checkpoint"))
        tf.saved_model.save(module, str(tmp_path / "exported"))
        assert len(copy.deepcopy(module.optimizer).variables) >= 2
        return tf.train.list_variables(path), sorted(vars(module.optimizer))

    assert saved(Guard()) == saved(None)


@BOTH
def test_a_protected_optimizer_and_its_weights_are_freed(mode):
    guard, optimizer = Guard(), SGD(0.1)
    weight, apply = given_gradients(guard, optimizer, mode)
    apply([1.0, 1.0])
    alive = [weakref.ref(optimizer), weakref.ref(weight)]
    del optimizer, weight, apply
    gc.collect()
    gc.collect()  # the first has only emptied the weak mapping
    assert [each() for each in alive] == [None, None]


def test_a_protected_model_is_freed():
    guard, model = Guard(), network()
    model.compile(SGD(), "mse")
    guard.protect(model.optimizer, model)
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None


def test_mistakes_get_clear_errors():
    guard = Guard()
    with pytest.raises(TypeError, match="Keras optimizer"):
        guard.protect("adam")
    with pytest.raises(TypeError, match="model must be"):
        guard.protect(SGD(), [tf.Variable(1.0)])
    with pytest.raises(TypeError, match="observe needs a loss"):
        guard.observe(None)
    optimizer = guard.protect(SGD())
    with pytest.raises(ValueError, match="must already be built"):
        optimizer.apply([tf.constant(1.0)])
    with pytest.raises(ValueError, match="No gradients provided"):
        optimizer.apply([None], [tf.Variable(1.0)])
    with pytest.raises(ValueError, match="Unknown variable"):
        optimizer.apply([tf.constant(1.0)], [tf.Variable(1.0)])
