"""Ocean temperatures with NaN over land, and a rate that drops on a plateau."""
import hashlib

import jax
import jax.numpy as jnp
import numpy as np
import optax

rng = np.random.default_rng(13)
land = np.arange(6) % 3 == 0
tx = optax.chain(optax.adam(5e-3), optax.contrib.reduce_on_plateau(factor=0.5, patience=2, accumulation_size=25))


def loss_fn(params, x, y):
    predicted = x @ params["w"] + params["b"]
    error = jnp.where(jnp.isnan(y), 0.0, predicted - jnp.nan_to_num(y))
    return jnp.sum(error**2) / jnp.sum(~jnp.isnan(y)), {"bias_by_cell": jnp.mean(predicted - y, 0)}


@jax.jit
def train_step(params, opt_state, x, y):
    (loss, metrics), grads = jax.value_and_grad(loss_fn, has_aux=True)(params, x, y)
    updates, opt_state = tx.update(grads, opt_state, params, value=loss)
    return optax.apply_updates(params, updates), opt_state, loss, metrics


params = {"w": jnp.zeros((6, 6)), "b": jnp.zeros(6)}
opt_state = tx.init(params)
for _ in range(310):
    x = rng.normal(size=(24, 6)).astype("float32")
    y = np.where(land, np.nan, rng.normal(0.7 * x, 0.6)).astype("float32")
    params, opt_state, loss, metrics = train_step(params, opt_state, x, y)
arrays = [np.asarray(a) for a in jax.tree.leaves(params)]
print("weights digest:", hashlib.sha256(b"".join(a.tobytes() for a in arrays)).hexdigest()[:16])
print("weights finite:", all(np.isfinite(a).all() for a in arrays))
