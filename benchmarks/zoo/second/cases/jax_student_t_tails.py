"""Robust regression with a piecewise loss, under rematerialisation."""
import hashlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
from typing import NamedTuple

rng = np.random.default_rng(9)
inputs = rng.normal(size=(20, 9, 4)).astype("float32")
targets = inputs[..., 0] + rng.standard_t(6, (20, 9)).astype("float32")
inputs[10, 5], targets[10, 5] = 0, 0


class Params(NamedTuple):
    inner: jax.Array
    outer: jax.Array


@jax.checkpoint
def penalty(residual):
    square = residual**2
    tail = 1 + jnp.log(square)
    return jnp.where(square < 1, square, tail)


class Learner:
    def __init__(self):
        self.tx = optax.inject_hyperparams(optax.adam)(learning_rate=1e-2)
        self.update = jax.jit(self._update)

    def loss(self, params, x, y):
        return penalty(jnp.tanh(x @ params.inner) @ params.outer - y).mean()

    def _update(self, params, opt_state, x, y):
        loss, grads = jax.value_and_grad(self.loss)(params, x, y)
        updates, opt_state = self.tx.update(grads, opt_state)
        return optax.apply_updates(params, updates), opt_state, loss


learner = Learner()
params = Params(jnp.asarray(rng.normal(0, 0.4, (4, 8))), jnp.asarray(rng.normal(0, 0.3, 8)))
opt_state = learner.tx.init(params)
for x, y in zip(inputs, targets):
    params, opt_state, loss = learner.update(params, opt_state, x, y)
arrays = [np.asarray(a) for a in params]
print("weights digest:", hashlib.sha256(b"".join(a.tobytes() for a in arrays)).hexdigest()[:16])
print("weights finite:", all(np.isfinite(a).all() for a in arrays))
