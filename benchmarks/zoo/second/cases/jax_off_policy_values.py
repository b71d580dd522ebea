"""Linear value learning with bootstrapped targets, off policy."""
import hashlib

import jax
import jax.numpy as jnp
import numpy as np
import optax

rng = np.random.default_rng(11)
tx = optax.sgd(0.4)


def td_loss(w, here, there, reward):
    target = jax.lax.stop_gradient(reward + 0.99 * there @ w)
    return jnp.mean((here @ w - target) ** 2)


@jax.jit
def learn(w, opt_state, transition):
    updates, opt_state = tx.update(jax.grad(td_loss)(w, *transition), opt_state)
    return optax.apply_updates(w, updates), opt_state


w = jnp.zeros(4)
opt_state = tx.init(w)
for step in range(200):
    here = rng.normal(size=(32, 4)).astype("float32")
    transition = here, here * (0.5 if step < 20 else 3.0), rng.normal(here[:, 0]).astype("float32")
    w, opt_state = learn(w, opt_state, transition)
arrays = [np.asarray(w)]
print("weights digest:", hashlib.sha256(b"".join(a.tobytes() for a in arrays)).hexdigest()[:16])
print("weights finite:", all(np.isfinite(a).all() for a in arrays))
