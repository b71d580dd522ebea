"""The one way in which nanguard speaks to the user."""

from __future__ import annotations

import logging

logger = logging.getLogger("nanguard")


def say(text: str, level: int = logging.WARNING) -> None:
    logger.log(level, "nanguard: %s", text)
