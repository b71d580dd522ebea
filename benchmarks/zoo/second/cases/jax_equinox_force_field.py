"""A pair potential in Equinox."""
import hashlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import equinox as eqx

rng = np.random.default_rng(3)
positions = rng.normal(size=(16, 5, 4, 3)).astype("float32")
positions[7, 3, 2] = positions[7, 3, 0]
energies = 1 + 0.2 * positions.std((2, 3))
FIRST, SECOND = np.triu_indices(4, 1)


class Potential(eqx.Module):
    stretch: jax.Array
    radial: eqx.nn.MLP

    def __call__(self, atoms):
        offsets = (atoms[FIRST] - atoms[SECOND]) * self.stretch
        distance = jnp.linalg.norm(offsets, axis=-1)
        return jax.vmap(self.radial)(distance).mean()


@eqx.filter_jit
def make_step(model, opt_state, atoms, energy):
    loss, grads = eqx.filter_value_and_grad(lambda m: optax.huber_loss(jax.vmap(m)(atoms), energy).mean())(model)
    updates, opt_state = optim.update(grads, opt_state)
    return eqx.apply_updates(model, updates), opt_state, loss


model = Potential(jnp.ones(3), eqx.nn.MLP("scalar", "scalar", 8, 1, jax.nn.silu, key=jax.random.key(3)))
optim = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(3e-3))
opt_state = optim.init(eqx.filter(model, eqx.is_array))
for atoms, energy in zip(positions, energies):
    model, opt_state, loss = make_step(model, opt_state, atoms, energy)
arrays = [np.asarray(a) for a in jax.tree.leaves(eqx.filter(model, eqx.is_array))]
print("weights digest:", hashlib.sha256(b"".join(a.tobytes() for a in arrays)).hexdigest()[:16])
print("weights finite:", all(np.isfinite(a).all() for a in arrays))
