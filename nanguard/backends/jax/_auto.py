"""What `nanguard.install` does once JAX is imported."""

from __future__ import annotations

from nanguard.backends.jax._modes import mode
from nanguard.backends.jax._patches import INSTALLING
from nanguard.backends.jax._versions import RELEASES
from nanguard.guard.automatic import automatic_supervisor
from nanguard.guard.run import RunSettings


def install(settings: RunSettings) -> None:
    supervisor = automatic_supervisor(mode().supervisor)
    with RELEASES.supported():
        supervisor.hold(settings)
        INSTALLING.apply(settings)
        supervisor.start()
