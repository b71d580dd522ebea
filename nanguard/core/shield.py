"""Keeps nanguard's own failures from costing a run."""

from __future__ import annotations

import contextlib
import logging
import threading
from collections.abc import Iterator

from nanguard.core.incident import printable

_local = threading.local()


class Shield:
    """`with shield("the tracer"): ...` turns an error into one warning for each such part."""

    def __init__(self) -> None:
        self._failed: set[str] = set()

    @contextlib.contextmanager
    def __call__(self, part: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.warn(part, error)

    def warn(self, part: str, error: Exception) -> None:
        held = getattr(_local, "held", None)
        if held is not None:
            held.append((self, part, error))
            return
        logger = logging.getLogger("nanguard")
        if part not in self._failed:
            self._failed.add(part)
            reason = printable(f"{type(error).__name__}: {error}"[:500])
            logger.warning("nanguard: %s failed (%s); protection goes on", part, reason)
        logger.debug("nanguard: %s failed", part, exc_info=error)


@contextlib.contextmanager
def warnings_held() -> Iterator[None]:
    """Delays the shields' warnings to its end, for a body that silences logging."""
    outer = getattr(_local, "held", None)
    held: list[tuple[Shield, str, Exception]] = []
    _local.held = held
    try:
        yield
    finally:
        _local.held = outer
        for shield, part, error in held:
            shield.warn(part, error)
