"""Rating prediction with Flax embeddings and dropout."""
import hashlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from flax.training.train_state import TrainState

rng = np.random.default_rng(8)
users, films = rng.integers(0, 25, (22, 10)), rng.integers(0, 15, (22, 10))
ratings = (1 + (users + films) % 5).astype("float32")
users[14, 7] = 31


class Ratings(nn.Module):
    def setup(self):
        self.users, self.films = nn.Embed(25, 4), nn.Embed(15, 4)
        self.drop, self.out = nn.Dropout(0.1, deterministic=False), nn.Dense(1)

    def __call__(self, user, film):
        taste = self.users(user)
        genre = self.films(film)
        return 3 + self.out(self.drop(taste * genre))[:, 0]


@jax.jit
def train_step(state, key, user, film, rating):
    def loss_fn(params):
        predicted = state.apply_fn(params, user, film, rngs={"dropout": jax.random.fold_in(key, state.step)})
        return optax.l2_loss(predicted, rating).mean()

    loss, grads = jax.value_and_grad(loss_fn)(state.params)
    return state.apply_gradients(grads=grads), loss


key = jax.random.PRNGKey(8)
state = TrainState.create(apply_fn=Ratings().apply, params=jax.jit(Ratings().init)(key, users[0], films[0]), tx=optax.adagrad(0.1))
for batch in zip(users, films, ratings):
    state, loss = train_step(state, key, *batch)
arrays = [np.asarray(a) for a in jax.tree.leaves(state.params)]
print("weights digest:", hashlib.sha256(b"".join(a.tobytes() for a in arrays)).hexdigest()[:16])
print("weights finite:", all(np.isfinite(a).all() for a in arrays))
