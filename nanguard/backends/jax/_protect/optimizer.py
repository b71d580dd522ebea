"""One protected optimizer, as the host sees it."""

from __future__ import annotations

import functools
from typing import cast

from nanguard.backends.jax._leaves import Shapes
from nanguard.backends.jax._protect.snapshot import Snapshot
from nanguard.guard.supervisor import Supervisor
from nanguard.guard.tracker import Tracker


class ProtectedOptimizer:
    """A marker's tag names one of these. A transformation has one for each model it updates."""

    def __init__(self, supervisor: Supervisor, names: tuple[str, ...], shapes: Shapes) -> None:
        self.supervisor = supervisor
        self.policy = supervisor.policy
        self.names = names  # of the gradients
        self.shapes = shapes
        self.mends_gradients = self.policy.action == "sanitize" or self.policy.spike == "clip"
        self.has_run = False
        self._restored: Snapshot | None = None

    @functools.cached_property
    def tracker(self) -> Tracker:
        """It is made at the first update, since a step may be traced and never run."""
        return self.supervisor.track(self)

    def restore(self, snapshot: object) -> None:
        """JAX's arrays cannot be written to, so the step returns the snapshot as its result."""
        self._restored = cast(Snapshot, snapshot)

    def take_restored(self) -> Snapshot | None:
        """The snapshot that the step must return, if it has just been rolled back."""
        snapshot, self._restored = self._restored, None
        return snapshot

    def start_new_model(self) -> None:
        """Forgets the usual loss and norm, unless they have just been loaded for a resume."""
        if self.has_run and not self.tracker.changed:
            self.tracker.forget_levels()

    def __repr__(self) -> str:
        return f"ProtectedOptimizer({len(self.names)} gradients)"
