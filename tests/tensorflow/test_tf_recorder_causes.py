"""Faults that people report, diagnosed from TensorFlow's traces, eager and of v1 graphs.

Each case gets a batch `x`, whose row 2 is all zeros, and `h`, the same after a linear layer.
The line to blame ends in an arrow.
"""

import keras
import numpy as np
import pytest
import tensorflow as tf

import nanguard
from nanguard.backends.tensorflow._explain.session import trace_session
from nanguard.core.measurements import Role
from nanguard.diagnosis.diagnose import diagnose

v1 = tf.compat.v1
ROW = [2]
X = np.random.default_rng(0).uniform(0.5, 1.0, (6, 4)).astype("float32")
X[2] = 0.0
W = np.random.default_rng(1).uniform(0.1, 0.2, (4, 4)).astype("float32")
CASES = []


def case(cause, rows=ROW, *, graph=True):
    def register(function):
        for mode in ("eager", "graph")[: 1 + graph]:
            name = f"{function.__name__}-{mode}"
            CASES.append(pytest.param(function, mode, cause, rows, id=name))
        return function

    return register


def empty(x):
    """1 in row 2, else 0; a column."""
    return tf.cast(tf.reduce_sum(x, 1, keepdims=True) <= 0, tf.float32)


def labels(x, usual, odd):
    return usual + (odd - usual) * tf.cast(empty(x)[:, 0], tf.int32)


@case("singularity")
def log_of_zero(x, h):
    return tf.math.log(h)  # <-


@case("domain")
def log_of_negative(x, h):
    return tf.math.log(h - 0.01)  # <-


@case("domain")
def log1p_below_minus_one(x, h):
    return tf.math.log1p(h - 1.01)  # <-


@case("domain")
def root_of_negative(x, h):
    return tf.sqrt(h - 0.01)  # <-


@case("singularity")
def root_of_zero(x, h):
    return tf.sqrt(h)  # <-


@case("singularity")
def inverse_root_of_zero(x, h):
    return tf.math.rsqrt(h)  # <-


@case("singularity")
def reciprocal_of_zero(x, h):
    return tf.math.reciprocal(h)  # <-


@case("singularity")
def power_of_zero(x, h):
    return h**0.3  # <-


@case("domain")
def power_of_negative(x, h):
    return (h - 0.01) ** 1.5  # <-


@case("singularity")
def norm_of_zero(x, h):
    return tf.norm(h, ord=3, axis=1)  # <-


@case("singularity")
def normalised_zero_vector(x, h):
    length = tf.norm(h, axis=1, keepdims=True)
    return h / length  # <-


@case("singularity")
def std_of_a_constant(x, h):
    return tf.math.reduce_std(h, axis=1)  # <-


@case("singularity")
def dice_of_empty_masks(x, h):
    overlap = tf.reduce_sum(h * x, 1)
    return 2 * overlap / (tf.reduce_sum(h, 1) + tf.reduce_sum(x, 1))  # <-


@case("singularity")
def relative_error(x, h):
    return tf.abs((h + 1 - x) / x)  # <-


@case("singularity")
def angle_at_the_origin(x, h):
    return tf.atan2(h[:, 0], h[:, 1])  # <-


@case("domain")
def acos_above_one(x, h):
    return tf.acos(1.001 - h)  # <-


@case("singularity")
def asin_at_one(x, h):
    return tf.asin(1.0 - h)  # <-


@case("singularity")
def atanh_at_one(x, h):
    return tf.atanh(1.0 - h)  # <-


@case("domain")
def acosh_below_one(x, h):
    return tf.acosh(h + 0.99)  # <-


@case("singularity")
def lgamma_of_zero(x, h):
    return tf.math.lgamma(h)  # <-


@case("singularity")
def saturated_sigmoid(x, h):
    p = tf.sigmoid(h + 50 * empty(x))
    return -tf.math.log(1 - p)  # <-


@case("singularity")
def entropy_of_zero(x, h):
    p = tf.nn.softmax(h + 200 * empty(x) * [1, 0, 0, 0])
    logs = tf.math.log(p)  # <-
    return -p * logs


@case("singularity")
def divergence_from_a_target_with_zeros(x, h):
    logs = tf.math.log(x)  # <-
    return x * (logs - tf.nn.log_softmax(h))


@case("singularity")
def xlogy_of_zero(x, h):
    return tf.math.xlogy(x + 1, h)  # <-


@case("overflow")
def handwritten_softmax(x, h):
    scores = tf.exp(h + 100 * empty(x))  # <-
    return scores / tf.reduce_sum(scores, 1, keepdims=True)


@case("overflow")
def handwritten_softplus(x, h):
    return tf.math.log(1 + tf.exp(h + 100 * empty(x)))  # <-


@case("overflow")
def overflow_that_only_the_gradient_shows(x, h):
    return 1 / (1 + tf.exp(h + 100 * empty(x)))  # <-


@case("overflow")
def poisson_rate(x, h):
    return tf.nn.log_poisson_loss(x, h + 100 * empty(x))  # <-


@case("overflow")
def squared_outlier(x, h):
    return tf.math.squared_difference(h, 1e25 * empty(x))  # <-


@case("overflow")
def cast_to_half(x, h):
    half = tf.cast(h + 1e5 * empty(x), tf.float16)  # <-
    return tf.cast(half, tf.float32)


@case("overflow")
def product_in_half(x, h):
    half = tf.cast(h + 300 * empty(x), tf.float16)[:, None]
    return tf.cast(tf.einsum("bid,bjd->bij", half, half), tf.float32)  # <-


@case("overflow")
def sum_in_half(x, h):
    half = tf.cast(h + 3e4 * empty(x), tf.float16)
    return tf.cast(tf.reduce_sum(half, 1), tf.float32)  # <-


@case("overflow")
def running_product(x, h):
    return tf.math.cumprod(h + 1e12 * empty(x), axis=1)  # <-


@case("empty-reduction", None)
def mean_of_no_positives(x, h):
    return tf.reduce_mean(tf.boolean_mask(h, x[:, 0] > 5))  # <-


@case("empty-reduction", None)
def variance_of_nothing(x, h):
    return tf.math.reduce_variance(tf.boolean_mask(h, x[:, 0] > 5))  # <-


@case("empty-reduction", None)
def max_of_nothing(x, h):
    return tf.reduce_max(tf.boolean_mask(h, x[:, 0] > 5))  # <-


@case("empty-reduction")
def pooling_over_no_tokens(x, h):
    mask = tf.cast(x > 0, tf.float32)
    return tf.reduce_sum(h * mask, 1) / tf.reduce_sum(mask, 1)  # <-


@case("empty-reduction")
def pooling_by_length(x, h):
    lengths = tf.math.count_nonzero(x, 1, dtype=tf.float32)
    return tf.reduce_sum(h, 1) / lengths  # <-


@case("all-masked")
def softmax_of_padding(x, h):
    scores = tf.where(x > 0, h, -np.inf)
    return tf.nn.softmax(scores) * h  # <-


@case("all-masked")
def additive_mask(x, h):
    scores = h[:, :, None] * h[:, None] + tf.where(x > 0, 0.0, -np.inf)[:, None]
    return tf.nn.softmax(scores) @ h[:, :, None]  # <-


@case("all-masked")
def softmax_along_another_axis(x, h):
    scores = tf.where(x > 0, h, -np.inf)[:, :, None]
    return tf.nn.softmax(scores, axis=1)  # <-


@case("all-masked")
def logsumexp_of_padding(x, h):
    scores = tf.where(x > 0, h, -np.inf)
    return tf.reduce_logsumexp(scores, 1)  # <-


@case("all-masked")
def max_pooling_of_padding(x, h):
    scores = tf.where(x > 0, h, -np.inf)
    return tf.reduce_max(scores, 1)  # <-


@case("all-masked")
def cross_entropy_of_padding(x, h):
    scores = tf.where(x > 0, h, -np.inf)
    return tf.nn.sparse_softmax_cross_entropy_with_logits(labels(x, 0, 0), scores)  # <-


@case("infeasible")
def masked_target(x, h):
    scores = h + tf.constant([0, 0, 0, -np.inf])
    return tf.nn.sparse_softmax_cross_entropy_with_logits(labels(x, 0, 3), scores)  # <-


@case("masked-branch")
def where_over_log(x, h):
    logs = tf.math.log(h)  # <-
    return tf.where(h > 0, logs, 0.0)


@case("masked-branch")
def where_over_root(x, h):
    roots = h**0.5  # <-
    return tf.where(h > 0, roots, 0.0)


@case("masked-branch")
def where_over_exp(x, h):
    z = h + 100 * empty(x)
    return tf.where(z > 20, z, tf.math.log1p(tf.exp(z)))  # <-


@case("masked-branch")
def where_over_division(x, h):
    return tf.where(x > 0, h / x, 0.0)  # <-


@case("masked-branch")
def boolean_mask_over_log(x, h):
    logs = tf.math.log(h)  # <-
    return tf.boolean_mask(logs, x > 0)


@case("singularity")
def fault_beside_a_causal_mask(x, h):
    causal = tf.constant(np.triu(np.full((4, 4), -np.inf, "float32"), 1))
    scores = h[:, :, None] * h[:, None] + causal
    mixed = tf.nn.softmax(scores) @ h[:, :, None]
    return tf.math.log(mixed)  # <-


@case("domain")
def cholesky_of_indefinite(x, h):
    matrices = tf.linalg.diag(h - 0.01)
    return tf.linalg.cholesky(matrices)  # <-


@case("singularity")
def log_of_a_determinant(x, h):
    return tf.linalg.slogdet(tf.linalg.diag(h))[1]  # <-


@case("singularity")
def magnitude_spectrum(x, h):
    return tf.math.log(tf.abs(tf.signal.rfft(h)))  # <-


@case("singularity")
def after_a_convolution(x, h):
    image = tf.nn.conv2d(tf.reshape(h, (-1, 2, 2, 1)), tf.ones((1, 1, 1, 6)), 1, "SAME")
    return tf.sqrt(tf.nn.max_pool2d(image, 2, 2, "VALID"))  # <-


@case("domain")
def before_max_pooling(x, h):
    image = tf.sqrt(tf.reshape(h, (-1, 2, 2, 1)) - 0.01)  # <-
    return 2 * tf.nn.max_pool2d(image, 2, 2, "VALID")


@case("domain")
def before_max_pooling_and_a_finite_product(x, h):
    image = tf.sqrt(tf.reshape(h, (-1, 2, 2, 1)) - 0.01)  # <-
    pooled = tf.reshape(tf.nn.max_pool2d(image, 2, 2, "VALID"), (-1, 1))
    return (pooled @ tf.fill((1, 3), 0.01)) ** 2


@case("singularity")
def in_time_major_order(x, h):
    steps = tf.stack(tf.unstack(h, axis=1))
    return tf.math.log(steps)  # <-


@case("singularity")
def in_a_custom_gradient(x, h):
    @tf.custom_gradient
    def rounded(value):
        def backward(upstream):
            return upstream / value  # <-

        return tf.round(value), backward

    return rounded(h)


@case("singularity")
def in_a_gradient_penalty(x, h):
    with tf.GradientTape() as tape:
        tape.watch(h)
        critic = tf.reduce_sum(h * h)
    slopes = tf.sqrt(tf.reduce_sum(tf.square(tape.gradient(critic, h)), 1))  # <-
    return tf.square(slopes - 1)


@case("singularity", graph=False)
def in_a_mapped_function(x, h):
    def one(row):
        return tf.math.log(row)  # <-

    return tf.map_fn(one, h)


@case("domain")
def in_a_loop(x, h):
    def body(step, state):
        return step + 1, tf.sqrt(state + 0.01 - 0.1 * tf.cast(step, tf.float32) ** 2)  # <-

    return tf.while_loop(lambda step, _: step < 3, body, (0, h * 50))[1]


@case("singularity")
def in_a_branch(x, h):
    def taken():
        return tf.sqrt(h)  # <-

    return tf.cond(tf.reduce_sum(x) > 0, taken, lambda: h)


@case("singularity")
def in_the_derivative_of_a_loop(x, h):
    def step(state, _):
        return tf.sqrt(state)  # <-

    return tf.scan(step, tf.range(2), h)


@case("singularity")
def in_a_compiled_function(x, h):
    @tf.function
    def block(value):
        return tf.sqrt(value)  # <-

    return block(h + 1) + block(h)


@case("singularity", graph=False)
def in_a_concrete_function(x, h):
    @tf.function(input_signature=[tf.TensorSpec((None, 4))])
    def block(value):
        return tf.math.log(value)  # <-

    return block.get_concrete_function()(h)


@case("singularity")
def in_a_vectorized_function(x, h):
    return tf.vectorized_map(tf.math.log, h)  # <-


@case("empty-reduction", None)
def mean_of_an_empty_segment(x, h):
    ids = [0, 0, 1, 1, 3, 3]
    counts = tf.math.unsorted_segment_sum(tf.ones_like(h), ids, 4)
    return tf.math.unsorted_segment_sum(h, ids, 4) / counts  # <-


@case("all-masked", graph=False)
def keras_logsumexp_of_padding(x, h):
    return keras.ops.logsumexp(tf.where(x > 0, h, -np.inf), axis=1)  # <-


@case("infeasible")
def ctc_with_too_few_frames(x, h):
    logits = tf.tile(h[None], (3, 1, 1))
    letters = tf.sparse.from_dense(tf.stack([labels(x, 1, 2), labels(x, 2, 2), labels(x, 1, 2)], 1))
    return tf.nn.ctc_loss(letters, logits, None, tf.fill((6,), 3), blank_index=0)  # <-


@case("singularity", graph=False)
def in_a_keras_loss(x, h):
    return keras.losses.Poisson()(x + 1, h - keras.config.epsilon())  # <-


@case("singularity", graph=False)
def in_a_keras_layer(x, h):
    return keras.layers.LayerNormalization(epsilon=0.0)(h)  # <-


@case("singularity", graph=False)
def in_keras_ops(x, h):
    return keras.ops.sqrt(keras.ops.sum(keras.ops.square(h), axis=1))  # <-


@case("overflow", graph=False)
def in_a_recurrent_layer(x, h):
    growing = keras.initializers.Constant(1e5)
    layer = keras.layers.SimpleRNN(
        3, "relu", kernel_initializer="ones", recurrent_initializer=growing
    )
    return layer((h + 1e25 * empty(x))[:, :, None])  # <-


def explain_eagerly(function, batch):
    weight = tf.Variable(W, name="weight")

    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(function(x, x @ weight))
        return tape.gradient(loss, weight)

    return nanguard.explain(step, tf.constant(batch))


def explain_graph(function, batch):
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.float32, (None, 4), name="x")
        weight = v1.get_variable("weight", initializer=W)
        loss = tf.reduce_mean(function(x, x @ weight))
        targets = [(Role.LOSS, loss), (Role.GRADIENT, tf.gradients(loss, weight)[0])]
        session.run(weight.initializer)
        return diagnose(trace_session(session, {x: batch}, targets))


EXPLAIN = {"eager": explain_eagerly, "graph": explain_graph}


@pytest.mark.parametrize(("function", "mode", "cause", "rows"), CASES)
def test_line_cause_and_rows(function, mode, cause, rows):
    found = EXPLAIN[mode](function, X)

    assert (found.source.endswith("# <-"), found.cause, found.rows) == (True, cause, rows), str(
        found
    )


@pytest.mark.parametrize("mode", EXPLAIN)
def test_bad_data_is_named(mode):
    batch = X.copy()
    batch[4, 1] = np.nan

    found = EXPLAIN[mode](lambda x, h: tf.tanh(h), batch)

    assert (found.cause, found.phase, found.rows) == ("bad-input", "input", [4])
    assert found.detail.startswith("x held NaN")


@pytest.mark.parametrize("mode", EXPLAIN)
def test_harmless_masks_are_no_fault(mode):
    def masked(x, h):
        weights = tf.nn.softmax(h + tf.constant([0, 0, 0, -np.inf]))
        return weights * tf.where(x > 0, tf.math.log(x), 0.0)

    assert EXPLAIN[mode](masked, X) is None


def test_a_label_out_of_range_is_nan_under_xla():
    weight = tf.Variable(W)

    @tf.function(jit_compile=True)
    def loss(x, y):
        return tf.nn.sparse_softmax_cross_entropy_with_logits(y, x @ weight)  # <-

    y = np.array([0, 1, 4, 3, 2, 1])
    assert np.isnan(loss(X, y)[2])
    found = nanguard.explain(loss, X, y)
    assert (found.source.endswith("# <-"), found.cause, found.rows) == (True, "domain", ROW)
