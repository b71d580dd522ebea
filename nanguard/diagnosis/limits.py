"""Bounds an explanation in time, and keeps signal handlers away from half-replayed state."""

from __future__ import annotations

import contextlib
import contextvars
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType

TIME_LIMIT = 60.0  # seconds, for the replay and the search for a patch together
_NOTICEABLE = 3.0
# These ask the run to end or to save, so the explanation makes way. Others merely wait for it.
_URGENT = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU")


class Abandoned(BaseException):
    """Ends an explanation, for the reason given. The step's own `except Exception` lets it pass."""


class Limit:
    def __init__(self, seconds: float = math.inf) -> None:
        self._deadline = time.monotonic() + seconds
        self._reason = f"it took more than {seconds:g} seconds"

    def check(self) -> None:
        """Each recorded operation calls this. So should any other long loop of an explanation."""
        if time.monotonic() > self._deadline:
            raise Abandoned(self._reason)

    def end(self, reason: str) -> None:
        self._deadline, self._reason = -math.inf, reason


_NO_LIMIT = Limit()
_current = contextvars.ContextVar("limit", default=_NO_LIMIT)


def current_limit() -> Limit:
    return _current.get()


@contextlib.contextmanager
def limited(on_slow: Callable[[], object]) -> Iterator[None]:
    """Puts its body under the time limit. Signals that come meanwhile are handled at its end."""
    limit, timer = Limit(TIME_LIMIT), threading.Timer(_NOTICEABLE, on_slow)
    with _signals_deferred(limit):
        token = _current.set(limit)
        timer.daemon = True
        with contextlib.suppress(RuntimeError):  # No thread can start while Python shuts down.
            timer.start()
        try:
            yield
        finally:
            timer.cancel()
            _current.reset(token)


@contextlib.contextmanager
def _signals_deferred(limit: Limit) -> Iterator[None]:
    """Only Python's handlers are touched: one that a C library has set could not be put back."""
    on_main = threading.current_thread() is threading.main_thread()
    found = {each: signal.getsignal(each) for each in signal.Signals} if on_main else {}
    handlers = {number: handler for number, handler in found.items() if callable(handler)}
    waiting: dict[signal.Signals, FrameType | None] = {}

    def defer(number: int, frame: FrameType | None) -> None:
        kind = signal.Signals(number)
        if kind in waiting and kind.name in _URGENT:  # The replay may be stuck: leave it by force.
            raise Abandoned(f"{kind.name} came twice")
        waiting[kind] = frame
        if kind.name in _URGENT:
            limit.end(f"{kind.name} came")

    for number in handlers:
        signal.signal(number, defer)
    try:
        yield
    finally:
        for number, handler in handlers.items():
            if signal.getsignal(number) is defer:
                signal.signal(number, handler)
        for number, frame in waiting.items():
            handlers[number](number, frame)
