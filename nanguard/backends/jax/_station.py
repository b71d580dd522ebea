"""One protected optimizer, as the host sees it."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from nanguard.backends.jax._markers import Shapes
from nanguard.backends.jax._snapshot import Snapshot
from nanguard.core.decision import State
from nanguard.core.monitor import Tracker
from nanguard.core.spikes import Level

if TYPE_CHECKING:
    from nanguard.backends.jax._guard import Guard


class Station:
    """A transformation that updates two models, as in a GAN, has a station for each."""

    def __init__(self, guard: Guard, names: tuple[str, ...], shapes: Shapes) -> None:
        self.guard = guard
        self.policy = guard._policy
        self.names = names  # of the gradients
        self.shapes = shapes
        self.prepares = self.policy.action == "sanitize" or self.policy.spike == "clip"
        self.restored: Snapshot | None = None  # for the caller of `_settle` to hand back
        self.state_before = State()  # of the last call
        self.has_run = False

    @functools.cached_property
    def monitor(self) -> Tracker:
        """Made at the first update, since a step may be traced and never run."""
        return self.guard._new_monitor(functools.partial(setattr, self, "restored"))

    def start_afresh(self) -> None:
        """A new model's first losses are no spikes against the last ones of the model before."""
        if self.has_run and not self.monitor.changed:
            self.monitor.state = self.monitor.state._replace(loss=Level(), norm=Level())

    def __repr__(self) -> str:
        return f"Station({len(self.names)} gradients)"
