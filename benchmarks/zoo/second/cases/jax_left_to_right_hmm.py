"""A left-to-right hidden Markov model, trained in scanned epochs."""
import hashlib

import jax
import jax.numpy as jnp
import numpy as np
import optax

rng = np.random.default_rng(12)
observations = (rng.normal(size=(40, 16, 6)) + np.linspace(-1, 1, 6)).astype("float32")
ALLOWED = np.triu(np.ones((3, 3), bool))
tx = optax.adam(optax.warmup_cosine_decay_schedule(0.0, 1e-2, 20, 320))


def sequence_nll(params, sequence):
    moves = jax.nn.log_softmax(jnp.where(ALLOWED, params["moves"], -jnp.inf))
    emissions = jax.scipy.stats.norm.logpdf(sequence[:, None], params["means"])

    def advance(alpha, emission):
        return jax.nn.logsumexp(alpha[:, None] + moves, 0) + emission, None

    return -jax.nn.logsumexp(jax.lax.scan(advance, emissions[0] - jnp.log(3), emissions[1:])[0])


def step(carry, batch):
    params, opt_state, best = carry
    loss, grads = jax.value_and_grad(lambda p: jax.vmap(sequence_nll, (None, 0))(p, batch).mean())(params)
    updates, opt_state = tx.update(grads, opt_state)
    return (optax.apply_updates(params, updates), opt_state, jnp.minimum(best, loss)), loss


epoch = jax.jit(lambda carry: jax.lax.scan(step, carry, observations))
params = {"moves": jnp.zeros((3, 3)), "means": jnp.array([-0.5, 0.0, 0.5])}
carry = params, tx.init(params), jnp.array(jnp.inf)
for _ in range(8):
    carry, loss = epoch(carry)
arrays = [np.asarray(a) for a in jax.tree.leaves(carry[0])]
print("weights digest:", hashlib.sha256(b"".join(a.tobytes() for a in arrays)).hexdigest()[:16])
print("weights finite:", all(np.isfinite(a).all() for a in arrays))
