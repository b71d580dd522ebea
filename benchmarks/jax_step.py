"""A jitted AdamW step of eight 512 x 512 layers on a batch of 256, with and without a guard."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import nanguard
from benchmarks.timing import Row, medians
from nanguard.backends.jax import Guard

LAYERS, WIDTH, BATCH = 8, 512, 256


def _loss(params: Any, x: Any) -> Any:
    hidden = x
    for layer in params:
        hidden = jnp.tanh(hidden @ layer["w"] + layer["b"])
    return jnp.mean((hidden - x) ** 2)


def _trainer(tx: Any, donate: bool, wrap: Callable[[Any], Any] | None = None) -> Any:
    rng = np.random.default_rng(0)
    weights = rng.normal(size=(LAYERS, WIDTH, WIDTH)).astype("float32") / WIDTH**0.5
    params = [{"w": jnp.array(each), "b": jnp.zeros(WIDTH)} for each in weights]
    x = jnp.array(rng.normal(size=(BATCH, WIDTH)), jnp.float32)
    state = [params, tx.init(params)]

    def train_step(params: Any, opt_state: Any, x: Any) -> Any:
        loss, grads = jax.value_and_grad(_loss)(params, x)
        updates, opt_state = tx.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), opt_state, loss

    step = jax.jit(train_step, donate_argnums=(0, 1) if donate else ())
    # A peer is compiled ahead of time, or `install` would have it traced again and guarded.
    step = wrap(step) if wrap else step.lower(*state, x).compile()

    def call() -> None:
        *state[:], _ = jax.block_until_ready(step(*state, x))

    call()
    return call


def run() -> Iterator[Row]:
    guard, groups = Guard(), {}
    for donate in (False, True):
        groups[donate] = {
            "unguarded": _trainer(optax.adamw(1e-4), donate),
            "apply_if_finite": _trainer(optax.apply_if_finite(optax.adamw(1e-4), 5), donate),
            "guarded": _trainer(guard.protect(optax.adamw(1e-4)), donate, guard.watch),
        }
    nanguard.install()
    for donate, contenders in groups.items():
        contenders["nanguard run"] = _trainer(optax.adamw(1e-4), donate, lambda step: step)
        seconds = medians(contenders, seconds=8)
        work = "JAX step, eight 512 x 512 layers" + ", donated" * donate
        for name in ("guarded", "nanguard run"):
            for peer, target in (("unguarded", 1.10), ("apply_if_finite", 1.00)):
                yield Row(f"{work}, {name}", peer, seconds[name], seconds[peer], target)
    nanguard.uninstall()
