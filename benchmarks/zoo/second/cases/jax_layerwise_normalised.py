"""Two task heads trained with layer-wise normalised gradients."""
import hashlib

import jax
import jax.numpy as jnp
import numpy as np
import optax

rng = np.random.default_rng(10)
words = rng.integers(0, 60, (18, 8, 4))
topic, task = words[..., 0] % 3, np.tile([0, 1], (18, 4))
task[8] = 0
params = {name: jnp.asarray(rng.normal(0, 0.3, shape)) for name, shape in (("table", (60, 6)), ("news", (6, 3)), ("forum", (6, 3)))}


def unit_length(gradient, _):
    return gradient / jnp.linalg.norm(gradient)


tx = optax.chain(optax.stateless_with_tree_map(unit_length), optax.sgd(0.03, momentum=0.9))


def loss_fn(params, ids, task, y):
    text = params["table"][ids].mean(1)
    logits = jnp.where(task[:, None] == 0, text @ params["news"], text @ params["forum"])
    return optax.softmax_cross_entropy(logits, jax.nn.one_hot(y, 3)).mean()


@jax.jit
def step(params, opt_state, *batch):
    loss, grads = jax.value_and_grad(loss_fn)(params, *batch)
    updates, opt_state = tx.update(grads, opt_state, params)
    return optax.apply_updates(params, updates), opt_state, loss


opt_state = tx.init(params)
for batch in zip(words, task, topic):
    params, opt_state, loss = step(params, opt_state, *batch)
arrays = [np.asarray(a) for a in jax.tree.leaves(params)]
print("weights digest:", hashlib.sha256(b"".join(a.tobytes() for a in arrays)).hexdigest()[:16])
print("weights finite:", all(np.isfinite(a).all() for a in arrays))
