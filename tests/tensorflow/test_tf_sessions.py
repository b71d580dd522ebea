import numpy as np
import pytest
import tensorflow as tf
from tf_training import COMPILERS, ROWS, assert_close, batch, epoch, line_of, names, summary

from nanguard import NonFiniteError
from nanguard.backends.tensorflow import Guard, Policy, check_numerics

v1 = tf.compat.v1


@pytest.fixture(autouse=True)
def graph(request):
    if "mode" in request.fixturenames:
        yield None
    else:
        with tf.Graph().as_default() as graph:
            yield graph


def regression(x=None, y=None, use_resource=True):
    if x is None:
        x, y = v1.placeholder(tf.float32, (None, 3)), v1.placeholder(tf.float32, (None, 1))
    weight = v1.Variable(np.ones((3, 1), "float32"), name="weight", use_resource=use_resource)
    return (x, y), weight, tf.reduce_mean((tf.matmul(x, weight) - y) ** 2)


def started():
    session = v1.Session()
    session.run(v1.variables_initializer(v1.global_variables()))
    return session


@pytest.mark.parametrize("use_resource", [True, False])
def test_a_guarded_graph_saves_and_trains_as_a_plain_one(use_resource):
    def run(guard, batches):
        with tf.Graph().as_default():
            inputs, _, loss = regression(use_resource=use_resource)
            mean = v1.Variable([0.0] * 3, trainable=False, name="moving", use_resource=use_resource)
            moved = v1.assign_add(mean, tf.reduce_mean(inputs[0], 0))
            v1.add_to_collection(v1.GraphKeys.UPDATE_OPS, moved)
            optimizer = v1.train.AdamOptimizer(0.1)
            if guard is not None:
                guard.protect(optimizer)
            train = optimizer.minimize(loss, v1.train.get_or_create_global_step(), name="train")
            assert train.name == "train" and v1.get_collection(v1.GraphKeys.TRAIN_OP) == [train]
            session, variables = started(), v1.global_variables() + v1.local_variables()
            for each in batches:
                session.run({"a": "train", "b": moved}, dict(zip(inputs, each, strict=True)))
            return [each.name for each in variables], session.run(variables)

    guard = Guard()
    guarded, plain = run(guard, [batch(0), batch(5, 1), batch(1)]), run(None, [batch(0), batch(1)])
    assert guarded[0] == plain[0]
    assert_close(guarded[1], plain[1])
    assert names(guard.incidents[0]) == ["loss", "weight", "moving"]
    assert guard.incidents[0].diagnosis.rows == [1]


def test_a_graph_that_draws_its_data_is_replayed_on_the_same_draws():
    guard = Guard()
    data = tf.data.Dataset.from_tensor_slices(epoch(range(4), bad=[1])).batch(ROWS)
    _, _, loss = regression(*v1.data.make_one_shot_iterator(data).get_next())
    train = guard.protect(v1.train.GradientDescentOptimizer(0.1)).minimize(loss)
    with v1.train.MonitoredSession() as session:
        while not session.should_stop():
            session.run(train)
    assert [(each.step, each.diagnosis.rows) for each in guard.incidents] == [(1, [2])]
    assert guard.state_dict()["optimizers"][0]["step"] == 4


def test_a_callable_reports_and_stops():
    guard, weight = Guard(), v1.Variable(0.0)
    loss = tf.sqrt(weight)
    train = guard.protect(v1.train.MomentumOptimizer(0.1, 0.9)).minimize(loss)
    step = started().make_callable(train)
    with pytest.raises(NonFiniteError) as caught:
        for _ in range(9):
            step()
    assert caught.value.incident.diagnosis.line == line_of(
        test_a_callable_reports_and_stops, "sqrt"
    )


def test_accumulated_gradients_are_applied_without_a_feed_and_zeroed_on_a_skip():
    guard, (inputs, weight, loss) = Guard(), regression()
    total = v1.Variable(tf.zeros_like(weight), trainable=False)
    add = total.assign_add(tf.gradients(loss, weight)[0])
    optimizer = guard.protect(v1.train.GradientDescentOptimizer(0.1))
    with tf.control_dependencies([optimizer.apply_gradients([(total, weight)])]):
        apply_and_zero = total.assign(tf.zeros_like(total))
    session = started()
    for each in (batch(0, bad_row=0), batch(1)):
        session.run(add, dict(zip(inputs, each, strict=True)))
        session.run(apply_and_zero)
    assert summary(guard.incidents) == [(0, "nonfinite", "skip")] and not guard.skipped


def test_a_placeholder_that_only_the_loss_needs_may_stay_unfed():
    guard, weight, offset = Guard(), v1.Variable(1.0), v1.placeholder(tf.float32, ())
    train = guard.protect(v1.train.GradientDescentOptimizer(0.5)).minimize(weight + offset)
    session = started()
    session.run(train)
    session.run(train, {offset: np.nan})
    assert session.run(weight) == 0.5 and names(guard.incidents[0]) == ["loss"]


def test_gradients_may_be_fed_in_place_of_their_inputs():
    guard, (_, weight, loss) = Guard(), regression()
    optimizer = guard.protect(v1.train.GradientDescentOptimizer(1.0))
    gradient = tf.clip_by_value(v1.gradients(loss, weight)[0], -5.0, 5.0)
    train, session = optimizer.apply_gradients([(gradient, weight)]), started()
    for each in (np.nan, 1.0):
        session.run(train, {gradient: np.full((3, 1), each)})
    assert not session.run(weight).any() and names(guard.incidents[0]) == ["weight"]


def test_an_iterator_that_a_feed_replaces_is_left_alone():
    guard, data = Guard(), tf.data.Dataset.from_tensors(batch(0))
    drawn = v1.data.make_initializable_iterator(data).get_next()  # and never initialised
    inputs, _, loss = regression(*(v1.placeholder_with_default(each, None) for each in drawn))
    train = guard.protect(v1.train.GradientDescentOptimizer(0.1)).minimize(loss)
    started().run(train, dict(zip(inputs, batch(0, bad_row=0), strict=True)))
    assert guard.skipped and guard.incidents[0].diagnosis.rows == [0]


def test_a_check_raises_only_in_runs_without_the_update():
    guard, (inputs, _, loss) = Guard(), regression()
    checked = check_numerics(loss, "the loss")
    train = guard.protect(v1.train.GradientDescentOptimizer(0.1)).minimize(checked)
    late = check_numerics(checked, "again")
    session, feed = started(), dict(zip(inputs, batch(0, bad_row=0), strict=True))
    assert np.isnan(session.run([train, checked, late], feed)[1]) and guard.skipped
    with pytest.raises(tf.errors.InvalidArgumentError, match="the loss"):
        session.run(checked, feed)


def test_an_update_inside_a_branch_reports_and_stops():
    guard, (inputs, weight, loss) = Guard(Policy(patience=2)), regression()
    optimizer, wanted = guard.protect(v1.train.AdamOptimizer()), v1.placeholder(tf.bool, ())
    pairs = optimizer.compute_gradients(loss)
    train = tf.cond(wanted, lambda: optimizer.apply_gradients(pairs), tf.no_op)
    session, feed = started(), dict(zip(inputs, batch(0, bad_row=0), strict=True))
    with pytest.raises(NonFiniteError):
        for each in (True, False, True):
            session.run(train, {**feed, wanted: each})
    assert len(guard.incidents) == 2 and np.isfinite(session.run(weight)).all()


def test_statistics_that_a_branch_updates_are_restored():
    guard, (inputs, _, loss) = Guard(), regression()
    moving, training = v1.Variable(0.0, trainable=False), v1.placeholder_with_default(True, ())
    moved = tf.cond(training, lambda: tf.identity(moving.assign(loss)), lambda: loss)
    train = guard.protect(v1.train.GradientDescentOptimizer(0.1)).minimize(loss)
    session = started()
    session.run([train, moved], dict(zip(inputs, batch(0, bad_row=0), strict=True)))
    assert session.run(moving) == 0.0


def test_a_bad_result_is_undone_in_reference_variables():
    guard, weight = Guard(), v1.Variable([1.0, 2.0], use_resource=False)
    optimizer = guard.protect(v1.train.AdamOptimizer(0.1, epsilon=0.0))
    train, session = optimizer.minimize(weight[1] * 1.0), started()
    before = [np.array(each) for each in session.run(v1.global_variables())]
    session.run(train)
    assert_close(session.run(v1.global_variables()), before)
    assert guard.incidents[0].diagnosis.cause == "optimizer"


def test_an_exported_graph_protects_itself_and_never_freezes_in_silence():
    inputs, _, loss = regression()
    Guard().protect(v1.train.GradientDescentOptimizer(0.1)).minimize(loss, name="train")
    exported = v1.train.export_meta_graph()
    with tf.Graph().as_default():
        v1.train.import_meta_graph(exported)
        session, feed = started(), dict(zip((t.name for t in inputs), batch(0, 0), strict=True))
        with pytest.raises(tf.errors.InvalidArgumentError, match="nanguard has stopped"):
            for _ in range(9):
                session.run("train", feed)
        assert np.isfinite(session.run(v1.global_variables())).all()


@pytest.mark.parametrize("mode", ["eager", "function"])
def test_a_v1_optimizer_is_also_guarded_without_a_session(mode):
    guard, weight, count = Guard(), tf.Variable(1.0), tf.Variable(0, dtype=tf.int64)
    optimizer = guard.protect(v1.train.AdamOptimizer(0.25))

    @COMPILERS[mode]
    def step(x):
        optimizer.minimize(lambda: weight * x, count, [weight])

    for x in (np.nan, 1.0):
        step(tf.constant(x, tf.float32))
    assert (weight.numpy(), count.numpy()) == (pytest.approx(0.75, rel=1e-4), 1)
    assert names(guard.incidents[0]) == ["loss", "Variable"]


def test_a_histogram_does_not_end_a_run_that_draws_from_a_queue(installed):
    data = np.ones((8, 2), "float32")
    data[3, 0] = np.nan
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        queue = tf.queue.RandomShuffleQueue(8, 0, tf.float32, [(2,)], seed=0)
        weight = tf.compat.v1.Variable([1.0, 1.0])
        scores = queue.dequeue_many(2) * weight
        histogram = tf.compat.v1.summary.histogram("scores", scores)
        train = tf.compat.v1.train.GradientDescentOptimizer(0.1).minimize(tf.reduce_sum(scores))
        session.run([weight.initializer, queue.enqueue_many(data)])
        for _ in range(4):
            session.run([train, histogram])
        assert [each.action for each in installed] == ["skip"]
        assert np.isfinite(session.run(weight)).all()
        with pytest.raises(tf.errors.InvalidArgumentError, match="histogram"):
            session.run(histogram, {scores: data[2:4]})


def test_a_bad_validation_loss_is_explained_once_and_a_mask_is_not(installed):
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        x, weight = v1.placeholder(tf.float32, (2, 1)), v1.Variable(1.0)
        loss = tf.reduce_mean(tf.sqrt(x * weight))
        least = tf.reduce_min(tf.where(x > 0, x * weight, -np.inf))
        session.run(weight.initializer)
        session.run(v1.train.GradientDescentOptimizer(0.1).minimize(loss), {x: [[1], [2]]})
        for fetch in (least, {"loss": loss}, loss):
            session.run(fetch, {x: [[1], [-2]]})
    found = [(each.action, each.diagnosis.op, each.diagnosis.rows) for each in installed]
    assert found == [("warn", "sqrt", [1])]


def test_a_monitored_session_survives_with_its_hooks(installed, tmp_path):
    inputs, weight, loss = regression()
    train = v1.train.AdamOptimizer().minimize(loss, v1.train.get_or_create_global_step())
    hooks = [v1.train.NanTensorHook(loss)]
    with v1.train.MonitoredTrainingSession(checkpoint_dir=str(tmp_path), hooks=hooks) as session:
        for each in (batch(0), batch(1, bad_row=2), batch(2)):
            values, _ = session.run([weight, train], dict(zip(inputs, each, strict=True)))
    assert np.isfinite(values).all()
    assert [(each.step, each.diagnosis.rows) for each in installed] == [(1, [2])]
