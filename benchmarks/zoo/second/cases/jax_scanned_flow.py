"""An affine coupling flow, with each epoch compiled as one lax.scan."""
import hashlib

import jax
import jax.numpy as jnp
import numpy as np
import optax

rng = np.random.default_rng(4)
data = rng.normal(size=(3, 8, 16, 4)).astype("float32")
data[1, 5, 6, :2] = [8000.0, 8000.0]
params = {"scale": jnp.array([[0.2, -0.2], [0.1, -0.1]]), "shift": jnp.zeros((2, 2))}
tx = optax.rmsprop(2e-3)


def nll(params, x):
    kept, moved = x[:, :2], x[:, 2:]
    log_scale = kept @ params["scale"]
    z = moved * jnp.exp(log_scale) + kept @ params["shift"]
    return jnp.mean(0.5 * z**2 - log_scale) + 0.92


@jax.jit
def run_epoch(params, opt_state, batches):
    def body(carry, x):
        params, opt_state = carry
        loss, grads = jax.value_and_grad(nll)(params, x)
        updates, opt_state = tx.update(grads, opt_state)
        return (optax.apply_updates(params, updates), opt_state), loss

    return jax.lax.scan(body, (params, opt_state), batches)


opt_state = tx.init(params)
for epoch, batches in enumerate(data):
    (params, opt_state), losses = run_epoch(params, opt_state, batches)
    print(epoch, float(losses.mean()))
arrays = [np.asarray(a) for a in jax.tree.leaves(params)]
print("weights digest:", hashlib.sha256(b"".join(a.tobytes() for a in arrays)).hexdigest()[:16])
print("weights finite:", all(np.isfinite(a).all() for a in arrays))
