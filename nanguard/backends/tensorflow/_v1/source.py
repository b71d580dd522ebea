"""What a `Session.run` can show of a bad step."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from nanguard.backends.tensorflow._explain.replay import leaves_of
from nanguard.diagnosis.trace import Trace
from nanguard.guard.interfaces import Replayable
from nanguard.reporting.reporter import Batch


class SessionReplay(Replayable):
    def __init__(
        self, batch: Batch, replay: Callable[[], Trace | None] | None, result: Any = None
    ) -> None:
        self._batch, self._replay, self.results = batch, replay, leaves_of(result)

    def batch(self) -> Batch:
        return self._batch

    def can_replay(self) -> bool:
        return self._replay is not None

    def replay(self) -> Trace | None:
        return None if self._replay is None else self._replay()


def batch_of(feed: Any) -> Batch:
    """What the user fed or the graph drew, as one dict by the tensors' names."""
    named = {getattr(each, "name", str(each)): value for each, value in feed.items()}
    return ({name: value for name, value in named.items() if "nanguard" not in name},), {}
