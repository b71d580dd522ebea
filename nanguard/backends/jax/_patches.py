"""All that nanguard patches in optax. `_hooked/patches.py` has the rows for JAX and Flax."""

from __future__ import annotations

import functools
from typing import Any

import jax

from nanguard.backends.jax import _optax
from nanguard.backends.jax._modes import mode
from nanguard.backends.jax._moments import INSTALLING
from nanguard.patching.patches import Hook, Patch, table


def _sgd() -> Any:
    import optax

    return optax.sgd(1.0)


def _multi_steps() -> Any:
    import optax

    return optax.MultiSteps(_sgd(), 2)


def _probe_multi_steps_update() -> None:
    tx, weights = _multi_steps(), jax.numpy.zeros(1)
    jax.eval_shape(tx.update, weights, tx.init(weights))


def _field(field: Any, hook: Hook) -> property:
    """The replacement for a field of a named tuple."""
    return property(functools.partial(hook, field.__get__), doc=field.__doc__)


_EARLIER = "A transformation that was made before `install` is guarded when it is next used."

_IN_OPTAX = table(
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
PATCHES = (*mode().patches, *_IN_OPTAX)
