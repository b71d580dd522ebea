"""Loan scoring with a penalty on the gap between two groups."""
import hashlib

import jax
import jax.numpy as jnp
import numpy as np
import optax

rng = np.random.default_rng(7)
applicants = rng.normal(size=(16, 12, 5)).astype("float32")
repaid = (applicants[..., 0] > 0).astype("float32")
minority = np.tile(np.arange(12) % 4 == 0, (16, 1))
minority[11] = False


def objective(weights, x, y, group):
    logits = x @ weights
    approval = jax.nn.sigmoid(logits)
    majority_rate = jnp.mean(approval, where=~group)
    minority_rate = jnp.mean(approval, where=group)
    return optax.sigmoid_binary_cross_entropy(logits, y).mean() + (majority_rate - minority_rate) ** 2


weights = jnp.asarray(rng.normal(0, 0.1, 5))
solver = optax.sgd(0.2)
state = solver.init(weights)
for x, y, group in zip(applicants, repaid, minority):
    loss, gradient = jax.value_and_grad(objective)(weights, x, y, group)
    change, state = solver.update(gradient, state)
    weights = optax.apply_updates(weights, change)
arrays = [np.asarray(weights)]
print("weights digest:", hashlib.sha256(b"".join(a.tobytes() for a in arrays)).hexdigest()[:16])
print("weights finite:", all(np.isfinite(a).all() for a in arrays))
