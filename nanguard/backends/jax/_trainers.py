"""All that a trainer's integration needs of this adapter, besides its `Guard`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from nanguard.backends.jax._compile.markers import show_scale
from nanguard.backends.jax._protect.gradients import user_guarded
from nanguard.backends.jax._thread import thread
from nanguard.core.incident import NonFiniteError

__all__ = ["holding_stops", "show_scale", "user_guarded"]


@contextlib.contextmanager
def holding_stops() -> Iterator[list[NonFiniteError]]:
    """Collects the stops of its body without raising them, so that a step returns its state."""
    before = thread.held_stops
    thread.held_stops = stops = []
    try:
        yield stops
    finally:
        thread.held_stops = before
