"""Beta regression of vote shares, with donated buffers."""
import hashlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
from functools import partial
from jax.scipy import stats

rng = np.random.default_rng(5)
districts = rng.normal(size=(24, 10, 4)).astype("float32")
share = rng.beta(4, 4, (24, 10)).astype("float32")
share[15, [1, 8]] = 0
tx = optax.lion(3e-3)


def loss_fn(params, x, y):
    a, b = 1.5 + jax.nn.softplus(x @ params["w"] + params["b"]).T
    return 2 - stats.beta.logpdf(y, a, b).mean()


@partial(jax.jit, donate_argnums=(0, 1))
def update(params, opt_state, x, y):
    loss, grads = jax.value_and_grad(loss_fn)(params, x, y)
    updates, opt_state = tx.update(grads, opt_state, params)
    return optax.apply_updates(params, updates), opt_state, loss


params = {"w": jnp.asarray(rng.normal(0, 0.1, (4, 2))), "b": jnp.zeros(2)}
opt_state = tx.init(params)
for x, y in zip(districts, share):
    params, opt_state, loss = update(params, opt_state, x, y)
arrays = [np.asarray(a) for a in jax.tree.leaves(params)]
print("weights digest:", hashlib.sha256(b"".join(a.tobytes() for a in arrays)).hexdigest()[:16])
print("weights finite:", all(np.isfinite(a).all() for a in arrays))
