import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf
from tf_training import COMPILERS, line_of, names, summary

from nanguard import NonFiniteError
from nanguard.backends.tensorflow import Guard, check_numerics, clip_by_global_norm

NAN, INF = float("nan"), float("inf")
MODES = pytest.mark.parametrize("mode", COMPILERS)


@pytest.mark.parametrize("options", [{}, {"use_norm": 20.0}, {"clip_norm": 1e3}])
def test_on_ordinary_input_the_clip_is_tensorflows(options):
    rng = np.random.default_rng(0)
    rows = tf.IndexedSlices(tf.constant([[1.0, 2.0], [3.0, 4.0]]), tf.constant([2, 2]))
    given = [tf.constant(rng.normal(size=(5, 3)), tf.float32), None, rows]
    options = {"clip_norm": 1.5, **options}
    if "use_norm" in options:
        options["use_norm"] = tf.constant(options["use_norm"])
    ours, norm = clip_by_global_norm(given, **options)
    theirs, their_norm = tf.clip_by_global_norm(given, **options)
    assert norm == their_norm and ours[1] is None and isinstance(ours[2], tf.IndexedSlices)
    np.testing.assert_array_equal(ours[0], theirs[0])
    np.testing.assert_array_equal(ours[2].values, theirs[2].values)


@MODES
@pytest.mark.parametrize(
    "dtype, size", [("float16", 300.0), ("float32", 1e25), ("float32", 8e37), ("float64", 1e200)]
)
def test_gradients_whose_squares_overflow_are_clipped(mode, dtype, size):
    given = [tf.constant([3 * size], dtype), tf.constant([-4 * size], dtype)]
    clipped, norm = COMPILERS[mode](lambda each: clip_by_global_norm(each, 0.01))(given)
    np.testing.assert_allclose(np.concatenate(clipped), [0.006, -0.008], rtol=2e-3)
    assert float(norm) == pytest.approx(5 * size, rel=0.15 if size == 8e37 else 1e-3)


@MODES
def test_a_nan_stays_where_it_is_among_mixed_dtypes(mode):
    given = [tf.constant([NAN, 3.0, -INF], "bfloat16"), tf.constant([4.0])]
    (spoilt, sound), norm = COMPILERS[mode](lambda each: clip_by_global_norm(each, 2.5))(given)
    np.testing.assert_allclose(tf.cast(spoilt, "float32"), [NAN, 1.5, -INF])
    assert (float(sound[0]), float(norm)) == pytest.approx((2.0, 5.0))


@MODES
def test_the_guard_judges_gradients_from_before_the_clip(mode):
    guard, weights = Guard(), [tf.Variable([0.0], name=name) for name in "ab"]
    optimizer = guard.protect(keras.optimizers.SGD(1.0))

    def step(gradients):
        clipped, _ = clip_by_global_norm(gradients, 5.0)
        optimizer.apply(clipped, weights)

    compiled = COMPILERS[mode](step)
    for gradients in ([3e30, 4e30], [1.0, NAN], [0.0, 0.0]):
        compiled([tf.constant([each]) for each in gradients])
    np.testing.assert_allclose(np.concatenate(weights), [-3.0, -4.0], rtol=1e-5)
    assert summary(guard.incidents) == [(0, "overflow", "clip"), (1, "nonfinite", "skip")]
    assert guard.incidents[0].diagnosis.line == line_of(step, "clip_by_global_norm")
    assert names(guard.incidents[1]) == ["b"]


def test_the_clip_refuses_what_makes_no_sense():
    with pytest.raises(ValueError, match="above 0"):
        clip_by_global_norm([tf.ones(1)], -1.0)
    with pytest.raises(TypeError, match="sequence"):
        clip_by_global_norm(tf.ones(1), 1.0)


@MODES
def test_a_check_names_and_counts_and_is_never_dropped(mode):
    @COMPILERS[mode]
    def double(x):
        check_numerics(x, "the logits")
        return 2 * x

    with pytest.raises(tf.errors.InvalidArgumentError, match=r"the logits.*(2 NaN, 1 -inf|2 0 1)"):
        double(tf.constant([NAN, NAN, -INF]))
    assert double(tf.ones(3)).numpy().tolist() == [2.0] * 3


def test_a_failed_check_is_also_nanguards_error():
    with pytest.raises(NonFiniteError) as caught:
        check_numerics(tf.constant(INF), "size")
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


@MODES
def test_a_failed_check_in_a_guarded_step_is_left_to_the_policy(mode):
    guard, weight = Guard(), tf.Variable(1.0)
    optimizer = guard.protect(keras.optimizers.SGD(0.5))

    @COMPILERS[mode]
    def step(extra):
        with tf.GradientTape() as tape:
            check_numerics(extra, "extra")
            loss = check_numerics(weight * 1.0, "loss")
        optimizer.apply([tape.gradient(loss, weight)], [weight])

    for extra in (NAN, 0.0):
        step(tf.constant(extra))
    assert weight.numpy() == 0.5
    assert [name.split()[0] for name in names(guard.incidents[0])] == ["extra"]
    with pytest.raises(tf.errors.InvalidArgumentError):
        check_numerics(tf.constant(NAN), "evaluation")


@pytest.mark.parametrize("mode", ["eager", "function"])
def test_a_bad_gradient_through_a_check_is_left_to_the_policy(mode):
    guard, weight = Guard(), tf.Variable(0.0)
    optimizer = guard.protect(keras.optimizers.SGD(0.5))

    @COMPILERS[mode]
    def step():
        with tf.GradientTape() as tape:
            loss = tf.sqrt(check_numerics(weight, "weight"))
        optimizer.apply([tape.gradient(loss, weight)], [weight])

    step()
    assert summary(guard.incidents) == [(0, "nonfinite", "skip")]
