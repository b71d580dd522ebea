"""Updates inside `scan`, `while_loop`, `cond` and `vmap`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax_toys import CLEAN, SPOILED, assert_same, batch, make_step, summary, train, weights

from nanguard import NonFiniteError
from nanguard.backends.jax import Guard, Policy

PLAIN = optax.sgd(0.1, momentum=0.9)


def expected():
    return train(make_step(PLAIN), (weights(), PLAIN.init(weights())), CLEAN)[0]["w"]


def test_an_epoch_in_one_scan_names_the_step_and_its_rows():
    guard = Guard()
    tx = guard.protect(PLAIN)

    def body(carry, x):
        *state, loss = make_step(tx)(*carry[:2], x)
        return (*state, 0.5 * carry[2] + x.mean(axis=0)), loss

    start = weights(), tx.init(weights()), jnp.zeros(4)
    (params, _, mean), losses = lax.scan(body, start, np.stack(SPOILED))
    np.testing.assert_allclose(params["w"], expected(), atol=1e-6)
    assert np.isfinite(mean).all()
    assert np.isnan(losses).tolist() == [False, True, False, False]

    lax.scan(body, start, np.stack([*CLEAN, batch(3, 2)]))
    assert summary(guard) == [(1, "skip"), (7, "skip")]
    assert [each.diagnosis.rows for each in guard.incidents] == [[5], [2]]


def test_a_stop_ends_a_while_loop_that_would_wait_for_ever():
    guard = Guard(Policy(patience=2))
    tx = guard.protect(PLAIN)
    data = jnp.stack([batch(0), batch(1, 3)])

    def body(carry):
        step = lambda: make_step(tx)(*carry[:2], data[jnp.minimum(carry[3], 1)])  # noqa: E731
        return *lax.cond(carry[3] >= 0, step, lambda: carry[:3]), carry[3] + 1

    with pytest.raises(NonFiniteError, match="2 bad steps in a row"):
        lax.while_loop(lambda carry: ~(carry[2] < 0), body, (weights(), tx.init(weights()), 1.0, 0))
    assert summary(guard) == [(1, "skip"), (2, "raise")]
    assert guard.incidents[0].diagnosis.rows == [3]


def test_the_lanes_of_vmap_are_skipped_apart():
    guard = Guard(Policy(replay=False))
    tx = guard.protect(PLAIN)

    def run(data):
        def body(at, state):
            return make_step(tx)(*state, data[at])[:2]

        return lax.fori_loop(0, 4, body, (weights(), tx.init(weights())))[0]["w"]

    four = [*CLEAN, batch(3)]
    spoiled, healthy = guard.watch(jax.jit(jax.vmap(run)))(np.stack([SPOILED, four]))
    np.testing.assert_allclose(spoiled, expected(), atol=1e-6)
    alone = train(make_step(PLAIN), (weights(), PLAIN.init(weights())), four)[0]["w"]
    np.testing.assert_allclose(healthy, alone, atol=1e-6)
    assert summary(guard) == [(1, "skip")]


def test_the_loss_of_any_accumulated_part_counts():
    guard = Guard(Policy(replay=False))
    tx = guard.protect(PLAIN)

    @guard.watch
    @jax.jit
    def step(params, shifts):
        def add(total, shift):
            return total + jax.grad(lambda p: jnp.sum(p["w"]) + shift)(params)["w"], None

        grads = {"w": lax.scan(add, jnp.zeros(4), shifts)[0]}
        return optax.apply_updates(params, tx.update(grads, tx.init(params))[0])

    assert_same(step(weights(), np.array([np.inf, 0], "f")), weights())
    assert guard.incidents[0].tensors == [{"name": "loss", "nan": 0, "posinf": 1, "neginf": 0}]
