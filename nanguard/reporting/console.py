"""The one way in which nanguard speaks to the user."""

from __future__ import annotations

import contextlib
import logging
import sys
from collections.abc import Iterator

logger = logging.getLogger("nanguard")

_insisting = False


def insist(on: bool) -> None:
    """Code that knows nothing of nanguard cannot mean to mute it with its logging set-up."""
    global _insisting
    _insisting = on


def say(text: str, level: int = logging.WARNING) -> None:
    logged = logger.isEnabledFor(level) and _logs_to_console(level)
    if (logged or _insisting) and ("\n" in text or _may_be_mid_line()):
        _write("\n")  # A progress bar leaves the cursor at its far end.
    logger.log(level, "nanguard: %s", text)
    if _insisting and not logged:
        _write(f"nanguard: {text}\n")


def say_on_terminal(text: str) -> None:
    """For what a person likes to see once, and a log file has no use for."""
    if _on_terminal():
        _write(f"\nnanguard: {text}\n")


def _logs_to_console(level: int) -> bool:
    handlers = list(_handlers())
    console = (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)
    return not handlers or any(
        each.level <= level
        and (getattr(each, "stream", False) in console or hasattr(each, "console"))  # rich's
        for each in handlers
    )


def _handlers() -> Iterator[logging.Handler]:
    each: logging.Logger | None = logger
    while each is not None:
        yield from each.handlers
        each = each.parent if each.propagate else None


def _may_be_mid_line() -> bool:
    bars = getattr(getattr(sys.modules.get("tqdm"), "tqdm", None), "_instances", ())
    return bool(bars) or _on_terminal()


def _on_terminal() -> bool:
    with contextlib.suppress(AttributeError, OSError, ValueError):
        return sys.stderr.isatty()
    return False


def _write(text: str) -> None:
    with contextlib.suppress(AttributeError, OSError, ValueError):  # no stream, or a closed one
        sys.stderr.write(text)
        sys.stderr.flush()
