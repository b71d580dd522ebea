"""Keeps nanguard's own failures from costing a run."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator

from nanguard.core.incident import printable
from nanguard.reporting.console import logger, say


class WarnOnError:
    """`with warn_on_error("the tracer"): ...` turns an error into one warning for each part."""

    def __init__(self) -> None:
        self._failed: set[str] = set()

    @contextlib.contextmanager
    def __call__(self, part: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.warn(part, error)

    def warn(self, part: str, error: Exception) -> None:
        """For an `except` clause, where `with` would cost too much on every step."""
        if part not in self._failed:
            self._failed.add(part)
            reason = printable(f"{type(error).__name__}: {error}"[:500])
            say(f"{part} failed ({reason}); protection goes on")
        logger.log(logging.DEBUG, "nanguard: %s failed", part, exc_info=error)
