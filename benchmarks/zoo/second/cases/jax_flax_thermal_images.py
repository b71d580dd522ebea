"""A small ConvNet with batch statistics, for thermal images."""
import hashlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
from typing import Any
from flax import linen as nn
from flax.training import train_state


class Net(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(use_running_average=not train)(nn.Conv(4, (3, 3))(x))
        return nn.Dense(2)(nn.relu(x).mean((1, 2)))


class State(train_state.TrainState):
    batch_stats: Any


@jax.jit
def train_step(state, images, labels):
    def loss_fn(params):
        variables = {"params": params, "batch_stats": state.batch_stats}
        logits, changed = state.apply_fn(variables, images, True, mutable=["batch_stats"])
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), changed

    (loss, changed), grads = jax.value_and_grad(loss_fn, has_aux=True)(state.params)
    return state.apply_gradients(grads=grads, batch_stats=changed["batch_stats"]), loss


def main():
    rng = np.random.default_rng(1)
    images, labels = rng.normal(size=(18, 6, 5, 5, 1)).astype("float32"), rng.integers(0, 2, (18, 6))
    images[9, 2, 3, 1] = -np.inf
    variables = jax.jit(Net().init, static_argnums=2)(jax.random.key(0), images[0], False)
    state = State.create(apply_fn=Net().apply, tx=optax.sgd(0.05, 0.9), **variables)
    for x, y in zip(images, labels):
        state, loss = train_step(state, x, y)
    arrays = [np.asarray(a) for a in jax.tree.leaves((state.params, state.batch_stats))]
    print("weights digest:", hashlib.sha256(b"".join(a.tobytes() for a in arrays)).hexdigest()[:16])
    print("weights finite:", all(np.isfinite(a).all() for a in arrays))


if __name__ == "__main__":
    main()
