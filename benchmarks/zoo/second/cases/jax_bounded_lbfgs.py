"""A growth curve fitted with L-BFGS and a line search."""
import hashlib

import jax
import jax.numpy as jnp
import numpy as np
import optax

rng = np.random.default_rng(15)
days = np.linspace(0, 6, 40, dtype="float32")
height = (3 * (1 - np.exp(-0.7 * days)) + 0.2 * rng.normal(size=40)).astype("float32")
lower, upper = jnp.array([0.0, 0.01, -jnp.inf]), jnp.full(3, jnp.inf)
solver = optax.lbfgs()


def misfit(theta):
    top, rate, base = jnp.clip(theta, lower, upper)
    return jnp.mean((base + top * (1 - jnp.exp(-rate * days)) - height) ** 2)


@jax.jit
def iterate(theta, state):
    value, grad = jax.value_and_grad(misfit)(theta)
    updates, state = solver.update(grad, state, theta, value=value, grad=grad, value_fn=misfit)
    return optax.apply_updates(theta, updates), state, value


theta = jnp.array([1.0, 1.0, 0.0])
state = solver.init(theta)
for _ in range(10):
    theta, state, loss = iterate(theta, state)
arrays = [np.asarray(theta)]
print("weights digest:", hashlib.sha256(b"".join(a.tobytes() for a in arrays)).hexdigest()[:16])
print("weights finite:", all(np.isfinite(a).all() for a in arrays))
