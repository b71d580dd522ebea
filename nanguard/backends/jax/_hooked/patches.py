"""All that nanguard patches in JAX and Flax."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import jax

from nanguard.backends.jax import _internals, _versions
from nanguard.backends.jax._hooked import pmap
from nanguard.backends.jax._hooked.dispatch import runner_for
from nanguard.backends.jax._moments import DIFFERENTIATING, GUARDING
from nanguard.backends.jax._protect.gradients import on_scaled_gradient, on_vjp
from nanguard.patching.patches import Patch, table


def probe() -> None:
    """Raises unless the hooks fire. One that JAX no longer calls would fail in silence."""
    with GUARDING.applied():
        _internals.check_dispatch()
    if not _VJP.fires():
        raise RuntimeError("jax.grad went past the hook")


def _fresh_jit() -> Any:
    return jax.jit(lambda x: x + 1)


def _probe_tracing_ban() -> None:
    with jax.no_tracing(True), contextlib.suppress(RuntimeError):
        _fresh_jit()(0.0)


def _probe_loss_scale() -> None:
    from flax.training.dynamic_scale import DynamicScale

    DynamicScale().value_and_grad(abs)


_AHEAD_OF_TIME = "A function that is compiled ahead of time does not remember its jaxpr."

_VJP = Patch(
    f"jax._src.api:{_versions.VJP}",
    on_vjp,
    DIFFERENTIATING,
    "`grad` looks this up on each call, so the loss is seen also in functions made earlier.",
    lambda: jax.eval_shape(jax.grad(lambda x: x), 0.0),
)

_PMAP = Patch(
    "jax._src.interpreters.pxla:lower_parallel_callable",
    functools.partial(_internals.on_pmap, pmap.runner_for),
    GUARDING,
    "Until JAX 0.8, `pmap` does not run through `jit`.",
    lambda: jax.pmap(lambda x: x + 1)(jax.numpy.zeros(1)),
)

PATCHES = table(
    Patch(
        "jax._src.pjit:_pjit_call_impl_python",
        functools.partial(_internals.on_jit_equation, runner_for),
        GUARDING,
        "`jit`, `pmap`, `scan` and the wrappers of Flax and Equinox all run through here, so a "
        "step gets its checks while the script's functions and optimizer state stay as they are.",
        lambda: jax.vmap(_fresh_jit())(jax.numpy.zeros(1)),
    ),
    Patch(
        "jax._src.pjit:_run_python_pjit",
        functools.partial(_internals.on_jit_call, runner_for),
        GUARDING,
        "Taking a plain jitted call over here spares a second check of every argument.",
        lambda: _fresh_jit()(0.0),
        optional=True,
    ),
    Patch(
        "jax._src.pjit:_infer_input_type",
        _internals.InputTypes(),
        GUARDING,
        "A guarded step goes through JAX's Python dispatch, which would type its state each time.",
        lambda: _fresh_jit()(0.0),
        optional=True,
    ),
    Patch(
        "jax._src.config:no_tracing",
        _internals.on_tracing_ban,
        GUARDING,
        "`jax.no_tracing` would take the Python dispatch of a guarded step for a new trace.",
        _probe_tracing_ban,
        wrap=_internals.TracingBan,
    ),
    Patch(
        "jax.stages:Traced.lower",
        _internals.on_lower,
        GUARDING,
        _AHEAD_OF_TIME,
        lambda: _fresh_jit().lower(0.0),
    ),
    Patch(
        "jax.stages:Lowered.compile",
        functools.partial(_internals.on_compile, runner_for),
        GUARDING,
        _AHEAD_OF_TIME,
        lambda: _fresh_jit().lower(0.0).compile(),
    ),
    Patch(
        "flax.training.dynamic_scale:DynamicScale.value_and_grad",
        on_scaled_gradient,
        GUARDING,
        "Gradients under a dynamic loss scale overflow by design, which is no incident.",
        _probe_loss_scale,
    ),
    _VJP,
    *([_PMAP] if _versions.has_own_pmap() else []),
)
