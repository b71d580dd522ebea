"""The contract's training run in JAX, compiled and with its state donated."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.dynamic_scale import DynamicScale
from harness import FEATURES, Probe, Run

from nanguard.backends.jax import Guard, clip_by_global_norm
from nanguard.backends.jax._modes import mode
from nanguard.guard.base import supervisor_of

EXPLAINS = mode().why_unhooked is None


def skip_without_hooks(guard, unless=True):
    """The wrapper for old releases has no rollback, and only warns of a spike."""
    asked = guard and supervisor_of(guard)._stated_policy
    if (
        not EXPLAINS
        and asked
        and (asked.rollbacks or asked.spike in ("skip", "clip") or not unless)
    ):
        pytest.skip("this needs the hooks into JAX")


def loss_fn(params, mean, batch):
    error = batch.x @ params["w"] + params["b"] - batch.y
    size = jnp.sqrt(batch.root * jnp.sum(params["w"] ** 2))
    loss = batch.scale * jnp.mean(error**2) + batch.shift + 1e-3 * size
    return loss, 0.9 * mean + 0.1 * batch.x.mean(axis=0)


class JitRun(Run):
    Guard = Guard
    framework = "jax"
    compiled = True

    @staticmethod
    def compile(step):
        return jax.jit(step, donate_argnums=(0, 1, 2) if EXPLAINS else ())

    def __init__(self, guard=None, *, optimizer="adam", lr=0.05, watch=True):
        skip_without_hooks(guard)
        tx = optax.inject_hyperparams(getattr(optax, optimizer))(learning_rate=lr)
        tx = guard.protect(tx) if guard else tx
        self.params = {"w": jnp.full((FEATURES, 1), 0.1, jnp.float32), "b": jnp.zeros(1)}
        self.opt_state, self.mean = tx.init(self.params), jnp.zeros(FEATURES)

        def step(params, opt_state, mean, batch):
            (loss, mean), grads = jax.value_and_grad(loss_fn, has_aux=True)(params, mean, batch)
            if guard and not watch:
                guard.observe(loss)
            updates, opt_state = tx.update(grads, opt_state, params)
            return optax.apply_updates(params, updates), opt_state, mean, loss

        step = self.compile(step)
        self._step = guard.watch(step) if guard and watch else step

    def step(self, batch):
        state = self.params, self.opt_state, self.mean
        self.params, self.opt_state, self.mean, _ = self._step(*state, batch)

    def weights(self):
        return [np.array(self.params[name]) for name in "wb"]

    def state(self):
        moments = self.opt_state.count, self.opt_state.inner_state
        buffers = self.mean if EXPLAINS else None  # Without hooks, only `watch` sees them.
        return [np.array(leaf) for leaf in jax.tree.leaves((self.params, buffers, moments))]

    def set_lr(self, lr):
        self.opt_state.hyperparams["learning_rate"] = jnp.float32(lr)

    def set_w(self, w):
        self.params["w"] = jnp.array(w, jnp.float32)


@jax.custom_vjp
def with_gradient(w, gradient):
    return jnp.float32(1)


with_gradient.defvjp(lambda w, gradient: (jnp.float32(1), gradient), lambda g, ct: (ct * g, None))


class EagerProbe(Probe):
    """Without `jit`, the gate is a program of its own, and the host brings it the losses."""

    Guard = Guard
    has_loss_scale = False
    compile = staticmethod(lambda step: step)

    def __init__(self, guard, *, max_norm=None, adam_epsilon=None, loss_scale=None):
        skip_without_hooks(guard, unless=not loss_scale)
        plain = optax.sgd(1.0) if adam_epsilon is None else optax.adam(1.0, eps=adam_epsilon)
        tx = guard.protect(plain)
        self.opt_state = tx.init(jnp.zeros(3))
        differentiate = (DynamicScale(scale=loss_scale) if loss_scale else jax).value_and_grad

        def step(w, opt_state, gradient, observed):
            grads = differentiate(with_gradient)(w, gradient)[-1]
            if max_norm:
                grads = clip_by_global_norm(grads, max_norm)[0]
            for loss in observed:
                guard.observe(loss)
            updates, opt_state = tx.update(grads, opt_state, w)
            return optax.apply_updates(w, updates), opt_state

        self._step = guard.watch(self.compile(step))

    def step(self, gradient, observe=()):
        given = jnp.zeros(3), self.opt_state, jnp.array(gradient, jnp.float32), list(observe)
        w, self.opt_state = self._step(*given)
        return np.array(w)


class JitProbe(EagerProbe):
    has_loss_scale = True
    compile = staticmethod(jax.jit)


if not EXPLAINS:  # A process says so once, which is then in no test's messages.
    JitProbe(Guard()).step([0.0] * 3)

RUNS = {"jax": JitRun}
PROBES = {"jit": JitProbe, "eager": EagerProbe}


def clip(arrays, max_norm):
    clipped, norm = clip_by_global_norm([jnp.asarray(each) for each in arrays], max_norm)
    return [np.asarray(each) for each in clipped], float(norm)
