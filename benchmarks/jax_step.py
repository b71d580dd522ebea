"""Jitted AdamW steps on a batch of 256, with and without a guard, and their compilation."""

from __future__ import annotations

import functools
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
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


def _trainer(
    tx: Any,
    donate: bool,
    wrap: Callable[[Any], Any] | None = None,
    widths: Sequence[int] = (WIDTH,) * (LAYERS + 1),
) -> Any:
    """A function that takes one step. It has not run yet, and compiles at its first call."""
    rng = np.random.default_rng(0)
    params = [
        {
            "w": jnp.array(rng.normal(size=shape) / shape[0] ** 0.5, "float32"),
            "b": jnp.zeros(shape[1]),
        }
        for shape in itertools.pairwise(widths)
    ]
    x = jnp.array(rng.normal(size=(BATCH, widths[0])), jnp.float32)
    state = [params, tx.init(params)]

    def train_step(params: Any, opt_state: Any, x: Any) -> Any:
        loss, grads = jax.value_and_grad(_loss)(params, x)
        updates, opt_state = tx.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), opt_state, loss

    step = jax.jit(train_step, donate_argnums=(0, 1) if donate else ())
    # A peer is compiled ahead of time, or `install` would have it traced again and guarded.
    step = wrap(step) if wrap else step.lower(*state, x).compile()

    def call(pause: float = 0.0) -> None:
        *state[:], loss = step(*state, x)
        if pause:
            time.sleep(pause)
        loss.block_until_ready()

    return call


def _large_step() -> Iterator[Row]:
    guard, groups = Guard(), {}
    for donate in (False, True):
        groups[donate] = {
            "unguarded": _trainer(optax.adamw(1e-4), donate),
            "apply_if_finite": _trainer(optax.apply_if_finite(optax.adamw(1e-4), 5), donate),
            "guarded": _trainer(guard.protect(optax.adamw(1e-4)), donate, guard.watch),
        }
    nanguard.install()
    for donate, contenders in groups.items():
        contenders["nanguard run"] = _trainer(optax.adamw(1e-4), donate, _as_it_is)
        seconds = medians(contenders, seconds=8)
        work = "JAX step, eight 512 x 512 layers" + ", donated" * donate
        for name in ("guarded", "nanguard run"):
            for peer, target in (("unguarded", 1.10), ("apply_if_finite", 1.00)):
                yield Row(f"{work}, {name}", peer, seconds[name], seconds[peer], target)
    nanguard.uninstall()


def _small_step() -> Iterator[Row]:
    optimizers = {"unguarded": optax.adamw(1e-4), "guarded": Guard().protect(optax.adamw(1e-4))}
    seconds = medians({n: _trainer(tx, False, _as_it_is, [64] * 5) for n, tx in optimizers.items()})
    work = "JAX step, four 64 x 64 layers, guarded"
    yield Row(work, "unguarded", seconds["guarded"], seconds["unguarded"], 1.5)


def _first_call() -> Iterator[Row]:
    """Tracing and compiling. XLA compiles equal layers once, which flatters the unguarded step."""
    kinds = {"equal layers": [64], "layers of eight widths": range(32, 96, 8)}
    for kind, choices in kinds.items():
        for leaves in (100, 1000):
            widths = [*itertools.islice(itertools.cycle(choices), leaves // 2), choices[0]]
            seconds = []
            for tx in (Guard().protect(optax.adamw(1e-4)), optax.adamw(1e-4)):
                call, start = _trainer(tx, True, _as_it_is, widths), time.perf_counter()
                call()
                seconds.append(time.perf_counter() - start)
            work = f"JAX first call, {leaves:,} leaves in {kind}, guarded"
            yield Row(work, "unguarded", *seconds, 1.5)


def _with_loading() -> Iterator[Row]:
    """The host is away for as long as a step takes, as it is while it loads the next batch."""
    optimizers = {"unguarded": optax.adamw(1e-4), "guarded": Guard().protect(optax.adamw(1e-4))}
    steps = {name: _trainer(tx, False, _as_it_is) for name, tx in optimizers.items()}
    pause = medians(steps, seconds=1)["unguarded"]
    seconds = medians({name: functools.partial(step, pause) for name, step in steps.items()})
    work = "JAX step, eight 512 x 512 layers, beside as much loading, guarded"
    yield Row(work, "unguarded", seconds["guarded"], seconds["unguarded"], 1.10)


def _as_it_is(step: Any) -> Any:
    return step


def run() -> Iterator[Row]:
    for rows in (_large_step, _small_step, _with_loading, _first_call):
        yield from rows()
