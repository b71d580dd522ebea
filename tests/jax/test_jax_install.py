"""JAX caches what it traces. Steps and optimizers still follow `install` and `uninstall`."""

import contextlib
import gc

import jax
import numpy as np
import optax
import pytest
from jax_toys import CLEAN, SPOILED, assert_same, batch, make_step, summary, train, weights

import nanguard
from nanguard.backends.jax import Guard, Policy

MAKERS = {
    "tuple": lambda: optax.sgd(0.1, momentum=0.9),
    "MultiSteps": lambda: optax.MultiSteps(optax.sgd(0.1), 2),
}


@contextlib.contextmanager
def installation():
    incidents = []
    nanguard.install(Policy(replay=False), on_incident=incidents.append)
    try:
        yield incidents
    finally:
        nanguard.uninstall()


def survives(step, tx):
    return nanguard.scan(train(step, (weights(), tx.init(weights())), SPOILED)).finite


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_a_step_that_ran_before_install_is_guarded_until_uninstall(make):
    tx = make()
    step = jax.jit(make_step(tx))
    assert not survives(step, tx)
    with installation() as incidents:
        assert survives(step, tx)
        assert tx.update == tx.update
    assert not survives(step, tx)
    assert [each.step for each in incidents] == [1]


def test_a_step_made_under_one_install_outlives_it_and_reports_to_the_next():
    with installation() as first:
        tx = MAKERS["tuple"]()
        step = jax.jit(make_step(tx))
        assert survives(step, tx)
        compiled = step.lower(weights(), tx.init(weights()), batch(0)).compile()
    assert not survives(step, tx)
    start = weights(), tx.init(weights())
    np.testing.assert_allclose(
        train(compiled, start, CLEAN)[0]["w"], train(step, start, CLEAN)[0]["w"], rtol=1e-6
    )
    with installation() as second:
        assert survives(step, tx)
    assert [[each.step for each in found] for found in (first, second)] == [[1], [1]]


def test_a_protected_transformation_stays_guarded_without_its_guard():
    incidents = []
    tx = Guard(Policy(replay=False), on_incident=incidents.append).protect(optax.sgd(0.1))
    step = jax.jit(make_step(tx))
    gc.collect()
    nanguard.uninstall()
    assert survives(step, tx)
    assert len(incidents) == 1


def test_a_loss_is_observed_by_its_own_guard_only():
    guard, other = Guard(), Guard()
    tx = guard.protect(optax.sgd(0.1))
    other.observe(float("nan"))
    assert_same(tx.update(weights(), tx.init(weights()))[0], {"w": -0.1 * weights()["w"]})
    jax.vmap(guard.observe)(np.array([1.0, np.nan], "f"))
    tx.update(weights(), tx.init(weights()))
    assert summary(guard) == [(1, "skip")]
