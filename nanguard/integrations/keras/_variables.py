"""Names for Keras's variables."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from nanguard.integrations.keras._versions import path_of


def by_name(variables: Iterable[Any]) -> dict[str, Any]:
    """By their paths, numbered where several share one."""
    named: dict[str, Any] = {}
    for position, variable in enumerate(variables):
        path = path_of(variable)
        named[f"{path}#{position}" if path in named else path] = variable
    return named
