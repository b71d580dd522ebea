"""Blame passes through every operation. Some are rerun through ctypes, which must never crash."""

import dynet as dy
import numpy as np
import pytest

import nanguard

# Each is applied to `m`, a 4 x 4 matrix of positive numbers, or to `v`, its first column.
OPERATIONS = """
    m + m; m - m; m * m; m * v; m * 2; m / 2; m + 1; m - 1; -m; m + v; m[1]; m[1:3]; m[:, 1:]; m[:]
    abs(m); affine_transform([v, m, v]); argmax(v, "straight_through_gradient"); asinh(m); atan(m)
    argmax(v, "zero_gradient"); average([m, m]); binary_log_loss(logistic(v), logistic(v))
    block_dropout(m, 0.5); bmax(m, m); bmin(m, m); cdiv(m, v); cmult(m, v); colwise_add(m, v)
    ceil(m, "straight_through_gradient"); circ_conv(v, v); circ_corr(v, v); concatenate([m, m])
    concatenate_cols([m, v]); concatenate_to_batch([v, v]); constrained_softmax(v, ones(4))
    contract3d_1d(reshape(m, (2, 2, 4)), v); cos(m); cube(m); cumsum(m, 0); dot_product(v, v)
    conv2d(reshape(m, (4, 4, 1)), reshape(v, (2, 2, 1, 1)), [1, 1]); dropout(m, 0.5)
    dropout_batch(m, 0.5); dropout_dim(m, 0, 0.5); elu(m); emax([m, m]); erf(m); esum([m, m, m])
    flip_gradient(m); floor(m, "zero_gradient"); fold_rows(m, 2); hinge(v, 1); huber_distance(v, -v)
    inverse(m); kmax_pooling(m, 2); l1_distance(v, -v); l2_norm(m); layer_norm(v, v, v); lgamma(m)
    log_sigmoid(m); log_softmax(m); log_softmax(v, [0, 2])[0]; logdet(m * transpose(m))
    logsumexp([v, v]); logsumexp_dim(m, 1); max_dim(m, 1); min_dim(m, 0); mean_dim(m, [1], False)
    maxpooling2d(reshape(m, (4, 4, 1)), [2, 2], [1, 1]); mean_elems(m); moment_elems(m, 2)
    nobackprop(m); noise(m, 0.1); pairwise_rank_loss(v[0], v[1]); pick(m, 0, 1)
    pick_batch(v, [0, 1]); pick_batch_elem(concatenate_to_batch([v, v]), 1); pick_range(m, 0, 2)
    pickneglogsoftmax(v, 1); poisson_loss(v[0], 1); pow(m, v[0]); rectify(m); reshape(m, (2, 8))
    scale_gradient(m, 2.0); select_cols(m, [0, 2]); select_rows(m, [3, 0]); selu(m); silu(m); sin(m)
    softmax(m); softmax(m, 1); softsign(v); sparsemax(v); squared_distance(m, -m); squared_norm(m)
    std_dim(m, [0], False); sum_dim(m, [1]); tan(m); trace_of_product(m, m); transpose(m)
    weight_norm(m, v[0]); vanilla_lstm_h(v, reshape(m, (16,))); vanilla_lstm_c(v, reshape(m, (16,)))
"""
CODES = [each.strip() for line in OPERATIONS.splitlines() for each in line.split(";") if each]


def explain(code, spoil, autobatching):
    values = np.random.default_rng(0).uniform(0.2, 1.0, (4, 4)) + np.eye(4)
    model = dy.ParameterCollection()
    w = model.parameters_from_numpy(values)

    def step():
        dy.renew_cg(autobatching=autobatching)
        losses = []
        for _ in range(3):
            m, extra = spoil(w * 1.0)
            result = eval(code, {**vars(dy), "m": m, "v": dy.pick(m, 0, 1)})
            losses.append(dy.sum_batches(dy.sum_elems(result)) + extra)
        dy.esum(losses).backward()

    return nanguard.explain(step)


@pytest.mark.parametrize("autobatching", [False, True])
def test_an_innocent_user_of_a_bad_gradients_node_is_not_blamed(autobatching):
    def spoil(m):
        return m, dy.sum_elems(dy.sqrt(m - dy.nobackprop(m)))

    found = {code: explain(code, spoil, autobatching) for code in CODES}
    assert {code: each for code, each in found.items() if each.op != "sqrt"} == {}


@pytest.mark.parametrize("autobatching", [False, True])
def test_an_operation_that_passes_nan_on_is_not_blamed(autobatching):
    def spoil(m):
        return dy.log(-m), 0.0

    found = {code: explain(code, spoil, autobatching) for code in CODES}
    assert {code: each for code, each in found.items() if each and each.op != "log"} == {}
    assert sum(each is not None for each in found.values()) > 0.9 * len(CODES)
