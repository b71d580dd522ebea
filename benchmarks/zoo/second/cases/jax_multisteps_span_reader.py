"""Extractive question answering with accumulated gradients."""
import hashlib

import jax
import jax.numpy as jnp
import numpy as np
import optax

rng = np.random.default_rng(6)
passages = rng.normal(size=(24, 6, 8, 5)).astype("float32")
lengths = rng.integers(4, 9, (24, 6))
answer = rng.integers(0, 4, (24, 6))
lengths[10, 3] = 0
tx = optax.MultiSteps(optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(5e-3)), every_k_schedule=2)


def loss_fn(params, passage, length, start):
    logits = jnp.tanh(passage @ params["hidden"]) @ params["start"]
    logits = jnp.where(jnp.arange(8) < length[:, None], logits, -jnp.inf)
    log_probs = jax.nn.log_softmax(logits)
    return -jnp.take_along_axis(log_probs, start[:, None], 1).mean()


@jax.jit
def micro_step(params, opt_state, batch):
    loss, grads = jax.value_and_grad(loss_fn)(params, *batch)
    updates, opt_state = tx.update(grads, opt_state, params)
    return optax.apply_updates(params, updates), opt_state, loss


params = {"hidden": jnp.asarray(rng.normal(0, 0.4, (5, 8))), "start": jnp.asarray(rng.normal(0, 0.3, 8))}
opt_state = tx.init(params)
for batch in zip(passages, lengths, answer):
    params, opt_state, loss = micro_step(params, opt_state, batch)
arrays = [np.asarray(a) for a in jax.tree.leaves(params)]
print("weights digest:", hashlib.sha256(b"".join(a.tobytes() for a in arrays)).hexdigest()[:16])
print("weights finite:", all(np.isfinite(a).all() for a in arrays))
