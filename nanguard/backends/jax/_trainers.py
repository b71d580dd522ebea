"""All that a trainer's integration needs of this adapter, besides its `Guard`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from nanguard.backends.jax._modes import mode
from nanguard.backends.jax._thread import thread, user_guarded
from nanguard.core.incident import NonFiniteError

__all__ = ["holding_stops", "show_scale", "user_guarded"]


@contextlib.contextmanager
def holding_stops() -> Iterator[list[NonFiniteError]]:
    """Collects the stops of its body without raising them, so that a step returns its state."""
    before = thread.held_stops
    stops: list[NonFiniteError] = []
    thread.held_stops = stops
    try:
        yield stops
    finally:
        thread.held_stops = before


def show_scale(scale: Any) -> None:
    """Says that the coming gradients were taken under a loss scale, and may overflow by design."""
    mode().supervisor.show_scale(scale)
