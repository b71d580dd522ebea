"""All that nanguard patches in JAX, optax and Flax."""

from __future__ import annotations

import functools
from typing import Any

import jax

from nanguard.backends.jax import _internals, _optax
from nanguard.backends.jax._dispatch import runner_for
from nanguard.backends.jax._moments import DIFFERENTIATING, GUARDING, INSTALLING
from nanguard.backends.jax._protect.gradients import on_scaled_gradient, on_vjp
from nanguard.backends.jax._versions import supported
from nanguard.patching.patches import Hook, Patch, table


def apply_hooks(*holders: object) -> None:
    """Hooks `jit` and `grad` for as long as one of `holders` lives, or refuses this JAX.

    A supervisor cannot be the holder: markers name it, and JAX's caches keep those alive.
    """
    with supported():
        for holder in holders:
            GUARDING.apply(holder)
            DIFFERENTIATING.apply(holder)
        _check_dispatch()
    check_gradient_hook()


# A hook that JAX no longer calls would leave the run unguarded in silence.
_check_dispatch = functools.cache(_internals.check_dispatch)


@functools.cache
@supported()
def check_gradient_hook() -> None:
    if not _VJP.fires():
        raise RuntimeError("jax.grad went past the hook")


def _fresh_jit() -> Any:
    return jax.jit(lambda x: x + 1)


def _sgd() -> Any:
    import optax

    return optax.sgd(1.0)


def _multi_steps() -> Any:
    import optax

    return optax.MultiSteps(_sgd(), 2)


def _probe_multi_steps_update() -> None:
    tx, weights = _multi_steps(), jax.numpy.zeros(1)
    jax.eval_shape(tx.update, weights, tx.init(weights))


def _probe_loss_scale() -> None:
    from flax.training.dynamic_scale import DynamicScale

    DynamicScale().value_and_grad(abs)


def _field(field: Any, hook: Hook) -> property:
    """The replacement for a field of a named tuple."""
    return property(functools.partial(hook, field.__get__), doc=field.__doc__)


_AHEAD_OF_TIME = "A function that is compiled ahead of time does not remember its jaxpr."
_EARLIER = "A transformation that was made before `install` is guarded when it is next used."

_VJP = Patch(
    "jax._src.api:vjp",
    on_vjp,
    DIFFERENTIATING,
    "`grad` looks this up on each call, so the loss is seen also in functions made earlier.",
    lambda: jax.eval_shape(jax.grad(lambda x: x), 0.0),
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
    Patch(
        "optax:GradientTransformation.__new__",
        _optax.on_new,
        INSTALLING,
        "Every transformation is made here, also one that the script unpacks at once.",
        _sgd,
    ),
    *(
        Patch(
            f"optax:GradientTransformation.{name}",
            functools.partial(_optax.on_function, at),
            INSTALLING,
            _EARLIER,
            functools.partial(lambda name: getattr(_sgd(), name), name),
            _field,
        )
        for at, name in enumerate(("init", "update"))
    ),
    Patch(
        "optax:MultiSteps.update",
        _optax.on_multi_steps_update,
        INSTALLING,
        _EARLIER,
        _probe_multi_steps_update,
    ),
    Patch(
        "optax:MultiSteps.__init__",
        _optax.on_multi_steps,
        INSTALLING,
        "`MultiSteps` is a class of its own, and a NaN must be kept out of its accumulator.",
        _multi_steps,
    ),
)
