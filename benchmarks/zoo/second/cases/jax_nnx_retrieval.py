"""Two-tower retrieval in Flax NNX."""
import hashlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

rng = np.random.default_rng(2)
queries = rng.poisson(1.0, (20, 8, 12)).astype("float32")
documents = queries + rng.poisson(0.5, queries.shape).astype("float32")
queries[12, 4] = 0


class Tower(nnx.Module):
    def __init__(self, rngs):
        self.project = nnx.Linear(12, 6, use_bias=False, rngs=rngs)

    def __call__(self, counts):
        z = jnp.tanh(self.project(counts))
        return z / jnp.linalg.norm(z, axis=-1, keepdims=True)


class Retriever(nnx.Module):
    def __init__(self, rngs):
        self.query, self.document = Tower(rngs), Tower(rngs)


@nnx.jit
def train_step(model, optimizer, q, d):
    def loss_fn(model):
        scores = 3 * model.query(q) @ model.document(d).T
        return -jnp.diag(jax.nn.log_softmax(scores)).mean()

    loss, grads = nnx.value_and_grad(loss_fn)(model)
    optimizer.update(model, grads)
    return loss


model = Retriever(nnx.Rngs(0))
optimizer = nnx.Optimizer(model, optax.adamw(1e-2), wrt=nnx.Param)
for q, d in zip(queries, documents):
    loss = train_step(model, optimizer, q, d)
arrays = [np.asarray(a) for a in jax.tree.leaves(nnx.state(model, nnx.Param))]
print("weights digest:", hashlib.sha256(b"".join(a.tobytes() for a in arrays)).hexdigest()[:16])
print("weights finite:", all(np.isfinite(a).all() for a in arrays))
