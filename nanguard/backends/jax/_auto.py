"""What `nanguard.install` does once JAX is imported."""

from __future__ import annotations

from nanguard.backends.jax._moments import INSTALLING
from nanguard.backends.jax._optax import AutomaticSupervisor
from nanguard.backends.jax._patches import apply_hooks
from nanguard.guard.automatic import automatic_supervisor
from nanguard.guard.run import RunSettings


def install(settings: RunSettings) -> None:
    apply_hooks(settings)
    INSTALLING.apply(settings)
    automatic_supervisor(AutomaticSupervisor).start()
