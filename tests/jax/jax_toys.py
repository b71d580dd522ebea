"""A linear model and its data, shared by the JAX tests so that they share compiled operations."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

ROWS, FEATURES = 8, 4


def batch(seed, bad_row=None):
    x = np.random.default_rng(seed).normal(size=(ROWS, FEATURES)).astype("float32")
    if bad_row is not None:
        x[bad_row, 1] = np.nan
    return x


def weights():
    return {"w": jnp.array(np.full(FEATURES, 0.5, "float32"))}


def loss_fn(params, x):
    return jnp.mean((x @ params["w"] - 1) ** 2)


def make_step(tx, loss=loss_fn):
    def step(params, opt_state, x):
        value, grads = jax.value_and_grad(loss)(params, x)
        updates, opt_state = tx.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), opt_state, value

    return step


def train(step, state, batches):
    """For a step that takes its state and a batch, and returns its state and the loss."""
    for x in batches:
        *state, _ = step(*state, x)
    return state


CLEAN = [batch(0), batch(1), batch(2)]
SPOILED = [batch(0), batch(9, bad_row=5), batch(1), batch(2)]


def assert_same(tree, other):
    for left, right in zip(jax.tree.leaves(tree), jax.tree.leaves(other), strict=True):
        np.testing.assert_array_equal(left, right)
        assert not np.isnan(np.asarray(left, float)).any()


def assert_skip_is_whole(guard, step, start):
    """`start()` makes a fresh state. A run with a bad batch must end like one without."""
    assert_same(train(step, start(), SPOILED), train(step, start(), CLEAN))
    assert summary(guard) == [(1, "skip")]


def summary(guard):
    return [(each.step, each.action) for each in guard.incidents]
