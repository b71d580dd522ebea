"""What the TensorFlow recorder puts into a trace. Diagnoses are in test_tf_recorder_causes."""

import linecache
import logging
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.ops import control_flow_util

from nanguard.backends.tensorflow._explain import eager
from nanguard.backends.tensorflow._explain.call import trace_call
from nanguard.backends.tensorflow._explain.recorder import TensorFlowRecorder
from nanguard.backends.tensorflow._explain.session import trace_session
from nanguard.core.measurements import Role
from nanguard.diagnosis.diagnose import diagnose

v1 = tf.compat.v1
NAN = float("nan")


def source(record):
    return linecache.getline(record.site.file, record.site.line).strip()


def first_bad(trace):
    return next(record for record in trace.records if not record.finite)


def gradient_of(function, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        loss = tf.reduce_sum(function(x))
    return tape.gradient(loss, x)


def test_a_derivative_is_linked_to_its_forward_operation():
    def root(x):
        near = tf.sqrt(x + 1.0)
        far = tf.sqrt(x)
        return -near - far

    trace = trace_call(gradient_of, (root, tf.constant([0.0, 1.0])), {})

    bad = first_bad(trace)
    assert (bad.phase, bad.site, bad.forward.op) == ("backward", None, "sqrt")
    assert source(bad.forward) == "far = tf.sqrt(x)"
    assert bad.forward.site.call == "sqrt"
    # The tape keeps neither the input nor the output of a negation.
    negations = [each for each in trace.records if each.phase == "backward" and each.op == "neg"]
    assert {each.forward.op for each in negations} == {"neg", "sub"}
    assert [role for role, _ in trace.targets] == [Role.LOSS, Role.GRADIENT, Role.LOSS]


def test_a_custom_gradient_has_its_own_line_and_its_call_as_forward():
    @tf.custom_gradient
    def straight_through(x):
        def backward(upstream):
            return upstream / x

        return tf.round(x), backward

    bad = first_bad(trace_call(gradient_of, (straight_through, tf.constant([0.0, 1.0])), {}))

    assert (bad.phase, source(bad)) == ("backward", "return upstream / x")
    assert bad.forward.name == "straight_through"


def test_recomputation_marks_no_targets_of_its_own():
    block = tf.recompute_grad(lambda x: tf.sqrt(x))
    with TensorFlowRecorder() as recorder:
        gradient_of(block, tf.constant([0.0, 1.0]))

    assert len(recorder.trace.targets) == 2
    assert first_bad(recorder.trace).forward.op == "sqrt"


def test_layers_give_their_path_and_variables_their_role():
    layers = [keras.layers.Dense(2, name="dense"), keras.layers.BatchNormalization(name="norm")]
    model = keras.Sequential([keras.Input((3,)), *layers], name="net")
    with TensorFlowRecorder() as recorder:
        model(tf.fill((4, 3), NAN), training=True)
        recorder.target(Role.BUFFER, layers[1].moving_mean)

    records = recorder.trace.records
    product = next(each for each in records if each.op == "matmul")
    assert product.module.endswith("dense")
    assert (product.inputs[1].role, product.inputs[1].name[-12:]) == ("parameter", "dense/kernel")
    assert "state" in {value.role for each in records for value in each.inputs}
    ((_, moving_mean),) = recorder.trace.targets
    assert moving_mean.stats.nan == 2 and moving_mean.producer.module.endswith("norm")


def test_a_variable_that_is_read_in_cpp_is_still_a_parameter():
    weight = tf.Variable([NAN, 1.0], name="weight")
    with TensorFlowRecorder() as recorder:
        tf.raw_ops.Exp(x=weight)

    (value,) = first_bad(recorder.trace).inputs
    assert (value.role, value.name) == ("parameter", "weight")


@pytest.mark.parametrize(
    "move",
    [
        lambda x: x[1:, ::2],
        lambda x: tf.concat([x, 2 * x], 1),
        lambda x: tf.unstack(x)[1],
        lambda x: tf.split(x, [1, 3], 1)[1],
        lambda x: tf.pad(x, [[1, 0], [0, 2]], constant_values=3.0),
        lambda x: tf.tile(x, [2, 1]),
        lambda x: tf.gather(x, [[1, 0], [1, 1]]),
        lambda x: tf.gather(x, [0, 2, 1], batch_dims=1),
        lambda x: tf.gather(tf.Variable(x), [2, 1]),
        lambda x: tf.tensor_scatter_nd_update(x, [[0, 0]], [7.0]),
        lambda x: tf.linalg.band_part(x, 0, -1),
    ],
)
def test_a_move_can_be_repeated_on_other_values(move):
    values = np.arange(12, dtype="float32").reshape(3, 4)
    values[1, 2] = NAN
    with TensorFlowRecorder() as recorder:
        recorder.target(Role.LOSS, move(tf.constant(values)))

    record = recorder.trace.targets[0][1].producer
    marks = [None if each.dtype is None else each.kinds().astype(float) for each in record.inputs]
    for moved, output in zip(record.remap(marks), record.outputs, strict=True):
        np.testing.assert_array_equal(moved, output.kinds())


def test_a_result_that_went_through_the_host_keeps_its_origin():
    trace = trace_call(lambda x: float(tf.reduce_sum(tf.math.log(x))), (tf.zeros(2),), {})

    assert trace.targets[0][1].producer.op == "sum"


def test_a_compiled_function_runs_eagerly_on_tensors_and_only_meanwhile():
    @tf.function(jit_compile=True)
    def step(x):
        return tf.math.log(x) * x.shape.rank

    gradient = tf.GradientTape.gradient
    trace = trace_call(step, (np.zeros(2, "float32"),), {})

    assert first_bad(trace).inputs[0].name == "x"
    assert not tf.config.functions_run_eagerly() and tf.GradientTape.gradient is gradient


def test_a_traced_healthy_run_keeps_its_results():
    def train(recorder):
        keras.utils.set_random_seed(0)
        layers = keras.layers
        model = keras.Sequential(
            [
                layers.Embedding(9, 4),
                layers.GRU(4, dropout=0.2),
                layers.BatchNormalization(),
                layers.Dense(1),
            ]
        )
        optimizer = keras.optimizers.Adam()
        if recorder:
            recorder.start()
        for _ in range(2):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(
                    model(tf.random.uniform((4, 2), 0, 9, "int32"), training=True)
                )
            variables = model.trainable_variables
            optimizer.apply(tape.gradient(loss, variables), variables)
        if recorder:
            recorder.stop()
        return model.get_weights()

    recorder = TensorFlowRecorder()
    for plain, traced in zip(train(None), train(recorder), strict=True):
        np.testing.assert_array_equal(plain, traced)
    assert {each.phase for each in recorder.trace.records} == {"forward", "backward", "update"}
    assert len(recorder.trace.targets) > 2


def test_no_activation_is_kept():
    with TensorFlowRecorder() as recorder:
        hidden = tf.math.log(tf.zeros((4, 4)))[1:]
        alive = weakref.ref(hidden)
        recorder.target(Role.LOSS, tf.exp(hidden))
        del hidden

    assert alive() is None


def test_paused_operations_are_left_out():
    with TensorFlowRecorder() as recorder:
        with recorder.paused():
            x = tf.exp(1.0)
        tf.sqrt(x)

    assert [each.op for each in recorder.trace.records] == ["sqrt"]


@pytest.mark.own_failure
def test_a_broken_recorder_costs_one_warning_and_blames_nothing(monkeypatch, caplog):
    monkeypatch.setattr(eager, "add_call", lambda *_: 1 / 0)
    with caplog.at_level(logging.WARNING, "nanguard"), TensorFlowRecorder() as recorder:
        gradient = gradient_of(tf.square, tf.constant([3.0]))

    assert gradient.numpy().tolist() == [6.0]
    assert len(caplog.records) == 1 and recorder.result() is None


def test_a_session_is_traced_without_its_update():
    with tf.Graph().as_default(), v1.Session() as session:
        ids = v1.placeholder(tf.int32, (None,), name="ids")
        table = v1.get_variable("table", initializer=[[0.0], [4.0]])
        root = tf.sqrt(tf.gather(table, ids))
        loss = tf.reduce_sum(root)
        (gradient,) = tf.gradients(loss, [table])
        v1.train.GradientDescentOptimizer(1.0).apply_gradients([(gradient, table)])
        session.run(table.initializer)

        trace = trace_session(
            session, {ids: [1, 0]}, [(Role.LOSS, loss), (Role.GRADIENT, gradient)]
        )

        assert session.run(table).tolist() == [[0.0], [4.0]]
    bad = first_bad(trace)
    assert (bad.phase, source(bad.forward)) == ("backward", "root = tf.sqrt(tf.gather(table, ids))")
    lookup = next(each for each in trace.records if each.op == "gather")
    assert [(each.role, each.name) for each in lookup.inputs] == [
        ("parameter", "table"),
        ("input", "ids"),
    ]
    assert [value.stats.posinf for _, value in trace.targets] == [0, 1]


def test_v1_control_flow_is_blamed_as_a_whole(monkeypatch):
    monkeypatch.setattr(control_flow_util, "ENABLE_CONTROL_FLOW_V2", False)
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.float32, (3,), name="x")
        _, looped = tf.while_loop(lambda n, _: n < 2, lambda n, h: (n + 1, h * x), (0, x))
        loss = tf.cond(x[0] > 0, lambda: tf.reduce_sum(looped), lambda: 0.0)
        targets = [(Role.LOSS, loss), (Role.GRADIENT, tf.gradients(loss, x)[0])]
        bad_data = diagnose(trace_session(session, {x: [1.0, NAN, 1.0]}, targets))
        overflow = diagnose(trace_session(session, {x: [1.0, 1e20, 1.0]}, targets))

    assert bad_data.cause == "bad-input"
    assert overflow.cause == "overflow" and "tf.while_loop" in overflow.source
