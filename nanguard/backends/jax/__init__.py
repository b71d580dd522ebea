"""The guard for JAX: optax, Flax, Equinox and hand-written updates."""

import importlib as _importlib
import typing as _typing

from nanguard.core import frameworks
from nanguard.core.policy import Policy

frameworks.require("jax", "jax")

if _typing.TYPE_CHECKING:
    from nanguard.backends.jax._clip import clip_by_global_norm
    from nanguard.backends.jax._guard import Guard

__all__ = ["Guard", "Policy", "clip_by_global_norm"]

# Loaded on first use: `nanguard.scan` imports this package, also on a JAX that cannot be guarded.
_HOMES = {"Guard": "_guard", "clip_by_global_norm": "_clip"}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(_importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
