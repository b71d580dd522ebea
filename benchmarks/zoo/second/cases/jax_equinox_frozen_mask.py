"""Local attention in Equinox, with its mask stored as a frozen leaf."""
import hashlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import equinox as eqx


class LocalAttention(eqx.Module):
    qkv: eqx.nn.Linear
    window: jax.Array

    def __call__(self, x):
        q, k, v = jnp.split(jax.vmap(self.qkv)(x), 3, -1)
        return jax.nn.softmax(q @ k.T / 2 + self.window) @ v


rng = np.random.default_rng(14)
near = np.abs(np.arange(7)[:, None] - np.arange(7)) <= 1
model = LocalAttention(eqx.nn.Linear(4, 12, key=jax.random.key(14)), jnp.where(near, 0.0, -jnp.inf))
trainable = eqx.tree_at(lambda m: m.window, jax.tree.map(lambda _: True, model), False)
tx = optax.lamb(1e-2)
opt_state = tx.init(eqx.filter(model, trainable))


@eqx.filter_jit(donate="all")
def step(model, opt_state, x):
    free, frozen = eqx.partition(model, trainable)
    loss, grads = jax.value_and_grad(lambda p: jnp.mean((jax.vmap(eqx.combine(p, frozen))(x) - jnp.roll(x, 1, 1)) ** 2))(free)
    updates, opt_state = tx.update(grads, opt_state, free)
    return eqx.apply_updates(model, updates), opt_state, loss


for _ in range(70):
    model, opt_state, loss = step(model, opt_state, jnp.asarray(rng.normal(size=(12, 7, 4))))
arrays = [np.asarray(a) for a in jax.tree.leaves(model.qkv)]
print("weights digest:", hashlib.sha256(b"".join(a.tobytes() for a in arrays)).hexdigest()[:16])
print("weights finite:", all(np.isfinite(a).all() for a in arrays))
